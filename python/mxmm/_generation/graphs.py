"""Captures CUDA graphs without waiting for the device, and all in the same memory."""

import threading
from collections.abc import Callable

import torch

# Held by whatever a capture in another thread could disturb.
capturing = threading.RLock()
# torch hands out the same 32 streams of each priority in turn. If another thread were given the one
# that captures, its work would end up in our graph. Programs ask for 0, or else for -1.
_SIDE_PRIORITY = -2


class _Lane:
    """For the graphs that one stream replays. They run in turn, and so can share their scratch."""

    def __init__(self) -> None:
        self.side = torch.cuda.Stream(priority=_SIDE_PRIORITY)
        self.spare_generator = torch.Generator(self.side.device)
        self.last: torch.cuda.CUDAGraph | None = None  # keeps the pool alive, and holds no tensor


_lanes: dict[torch.cuda.Stream, _Lane] = {}


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """What does `work` again on the current stream. It must leave its results in older tensors."""
    with capturing, torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        lane = _lanes.get(stream) or _lanes.setdefault(stream, _Lane())
        graph, last, lane.last = torch.cuda.CUDAGraph(), lane.last, None
        # A new thread's handle cannot be made during capture. Its workspace for the side stream has
        # to be, in the graph's pool: some releases free it when any graph of that stream goes.
        torch.cuda.current_blas_handle()
        # torch.cuda.graph would synchronise and empty the allocator's cache.
        lane.side.wait_stream(stream)
        with torch.cuda.stream(lane.side):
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
