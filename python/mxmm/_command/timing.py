"""Times calls on weights that no cache holds."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from mxmm._tensor.torch_internals import pytree

Weight = TypeVar("Weight")
Timer = Callable[[Callable[[Any], object], Sequence[Any], bool], float]  # such as `seconds`

_COLD_BYTES = 256 << 20  # copies of a weight that add up to this outgrow every cache
MAX_COPIES = 64


def seconds(call: Callable[[Weight], object], weights: Sequence[Weight], cuda: bool) -> float:
    """The median time of a call. On a GPU the calls are replayed from a graph."""

    def run() -> None:
        for weight in weights:
            call(weight)

    run()
    if cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
    times: list[float] = []
    while len(times) < 50 and sum(times) < 0.5:
        if cuda:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the GPU busy while the timed replay is launched
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        else:
            began = time.perf_counter()
            run()
            times.append(time.perf_counter() - began)
    return statistics.median(times) / len(weights)


def cold_copies(weight: Weight, nbytes: int, most: int = MAX_COPIES) -> list[Weight]:
    return [
        pytree.tree_map(torch.clone, weight) for _ in range(min(most, _COLD_BYTES // nbytes + 1))
    ]
