"""`batch_invariant`, and how a call learns of it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mxmm._tensor.torch_internals import constant_in_traces, current_trace

# The values of the product op's `invariance` argument, as in csrc/ops/gpu_linear.h.
NONE, ROWS, ROWS_AND_COLUMNS = 0, 1, 2


class _Thread(threading.local):
    def __init__(self) -> None:
        self.invariant = False


thread = _Thread()
# For each function that torch.compile has traced, whether it first did so in the mode.
_first_traces: dict[int | None, bool] = {}


@contextmanager
def batch_invariant() -> Iterator[None]:
    """A context in which a row's bits don't depend on the other rows or on their number.

    It covers `linear`, `matmul`, `scaled_mm`, `grouped_linear`, `mlp`, `moe` and the layers built
    on them, on the calling thread. It costs speed, most of all with few rows. Backward follows the
    mode of its forward. Compiled, exported and captured code keeps the mode that it was traced in,
    but a function that was compiled outside the mode is compiled again when it is called inside.
    """
    before = thread.invariant
    thread.invariant = True
    try:
        yield
    finally:
        thread.invariant = before


def current_invariance() -> int:
    """What this thread's calls are to pass to the ops."""
    if torch.compiler.is_dynamo_compiling() and _trace_keeps_mode():
        return ROWS
    # A tracer that reads the flag guards on it, and so traces again when it differs.
    return ROWS if thread.invariant else NONE


@constant_in_traces
def _trace_keeps_mode() -> bool:
    """Whether the graph being traced is to stay invariant wherever it is called.

    If the function already has a graph for calls outside the mode, one without a guard would take
    those calls over.
    """
    trace = current_trace()
    if trace is None:
        return False
    function, earlier_traces = trace
    if earlier_traces == 0:
        _first_traces[function] = thread.invariant
    return thread.invariant and _first_traces.get(function, False)
