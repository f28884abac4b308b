"""The command's report on Blackwell's native kernels."""

from functools import partial

import torch

import mxmm
from mxmm import _C, QTensor
from mxmm._command.problem import Problem, verdict, worst_error
from mxmm._command.timing import MAX_COPIES, Timer, cold_copies
from mxmm._functional.plans import linear_with_plan, planner_input

_NATIVE_FORMATS = ("nvfp4", "mxfp4", "mxfp8")  # one for each of Blackwell's instructions
_NATIVE_ROWS = (1, 16, 1024)
_NATIVE_STATES = {
    _C.Native.absent: "not in this build; it takes CUDA 12.9 and 12.0 in TORCH_CUDA_ARCH_LIST",
    _C.Native.off: "turned off by MXMM_BLACKWELL=0",
    _C.Native.unchecked: "not checked yet",
    _C.Native.agreed: "in use, having agreed with the portable ones: ",
    _C.Native.disagreed: "NOT IN USE, having disagreed with the portable ones: ",
}


def _race(x: QTensor, w: QTensor, seconds: Timer) -> bool:
    """Checks and times the planner's choice, beside its choice without native kernels."""
    found = planner_input(x, w)
    assert found is not None
    problem, card = found
    portable = _C.Device(card.arch, card.sms, card.shared_bytes, card.shared_bytes_per_sm)
    plans = [_C.choose(problem, device).integers() for device in (card, portable)]
    name = f"{x.format} {list(x.shape)} x {list(w.shape)}"
    if plans[0] == plans[1]:
        print(f"native    {name}: the planner keeps to a portable kernel")
        return True
    calls = [partial(linear_with_plan, x, plan=plan) for plan in plans]
    worst = worst_error(calls[0](w), Problem(x, w, 1, 0, None, torch.bfloat16), False)
    if not worst <= 1:
        return verdict(False, f"native {name} is off by {worst:.2g} of the bound")
    # Caches make no difference to the model, and each copy would cost a slow call.
    weights = cold_copies(w, w.nbytes, 1 if _C.blackwell_model else MAX_COPIES)
    ours, theirs = (seconds(call, weights, True) * 1e6 for call in calls)
    print(f"native    {name}: {ours:.1f} us, portable {theirs:.1f} us, {theirs / ours:.2f} x")
    return True


def report_native(n: int, k: int, seconds: Timer) -> bool:
    """Where Blackwell's own kernels stand on the current GPU. False if one gives a wrong result."""

    def operand(rows: int, format: str) -> QTensor:
        return mxmm.quantize(torch.randn(rows, -(-k // 128) * 128, device="cuda"), format)

    planner_input(operand(1, "nvfp4"), operand(1, "nvfp4"))  # runs the check, if it is due
    state, finding = _C.native_status(torch.cuda.current_device())
    print(f"native    Blackwell's kernels are {_NATIVE_STATES[state]}{finding}")
    if state != _C.Native.agreed:
        return True
    pairs = ((m, format) for format in _NATIVE_FORMATS for m in _NATIVE_ROWS)
    results = [_race(operand(m, format), operand(n, format), seconds) for m, format in pairs]
    return all(results)
