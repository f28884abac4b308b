"""Captures CUDA graphs without waiting for the device, and all in the same memory."""

import threading
from collections.abc import Callable

import torch

# Held by whatever a capture in another thread could disturb.
capturing = threading.RLock()


class _Lane:
    """For the graphs that one stream replays. They run in turn, and so can share their scratch."""

    def __init__(self) -> None:
        self.side = torch.cuda.Stream()
        self.spare_generator = torch.Generator(self.side.device)
        self.last: torch.cuda.CUDAGraph | None = None  # keeps the pool alive, and holds no tensor


_lanes: dict[torch.cuda.Stream, _Lane] = {}


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """What does `work` again on the current stream. It must leave its results in older tensors."""
    with capturing, torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        lane = _lanes.get(stream) or _lanes.setdefault(stream, _Lane())
        graph, last, lane.last = torch.cuda.CUDAGraph(), lane.last, None
        # torch.cuda.graph would synchronise and empty the allocator's cache.
        lane.side.wait_stream(stream)
        with torch.cuda.stream(lane.side):
            torch.cuda.current_blas_handle()  # a new thread's cannot be made during capture
            # Until the end, torch lets no other thread draw from the generator that it finds here.
            generator = torch.cuda.default_generators[stream.device_index]
            state = generator.graphsafe_get_state()
            generator.graphsafe_set_state(lane.spare_generator)
            try:
                graph.capture_begin(None if last is None else last.pool(), "relaxed")
            finally:
                generator.graphsafe_set_state(state)
            try:
                work()
            finally:
                graph.capture_end()
        stream.wait_stream(lane.side)
        lane.last = graph

    def replay() -> None:
        with capturing, torch.cuda.stream(stream):
            graph.replay()

    return replay
