"""`batch_invariant`, and how a call learns of it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# The values of the ops' `invariance` argument, as in csrc/ops/gpu_linear.h.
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

    It covers `linear`, `matmul`, `scaled_mm`, `grouped_linear`, `moe` and the layers built on them,
    on the calling thread. It costs speed, most of all with few rows. Backward follows the mode of
    its forward. Compiled, exported and captured code keeps the mode that it was traced in, but a
    function that was compiled outside the mode is compiled again when it is called inside.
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


def invariance_in(args: tuple[Any, ...], index: int) -> int:
    """An op's last argument, which the dispatcher leaves out if it has its default."""
    return int(args[index]) if len(args) > index else NONE


def _trace_keeps_mode() -> bool:
    """Whether the graph being traced is to stay invariant wherever it is called.

    If the function already has a graph for calls outside the mode, one without a guard would take
    those calls over.
    """
    trace = torch._guards.CompileContext.current_compile_id()
    if trace is None:
        return False
    if trace.frame_compile_id == 0:
        _first_traces[trace.frame_id] = thread.invariant
    return thread.invariant and _first_traces.get(trace.frame_id, False)


_trace_keeps_mode._dynamo_marked_constant = True  # type: ignore[attr-defined]  # see is_exporting
