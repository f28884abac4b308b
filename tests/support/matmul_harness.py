"""Runs `matmul` on every kernel, and checks its dense and its packed results."""

import pytest
import torch

import mxmm
from mxmm._functional.plans import describe_plan, matmul_planner_input, matmul_with_plan, plans_for
from mxmm._ops.invariance import current_invariance
from support.harness import describe
from support.reference import DTYPES, SPECS, assert_within, decode, mismatches

# Between them, these pairs reach each kernel and each way in which one applies scales.
ALONG = [
    ("bf16", "nvfp4"),
    ("fp16", "mxfp4"),
    ("bf16", "mxfp6_e2m3"),
    ("bf16", "mxfp8"),
    ("bf16", "fp8_block"),
    ("fp16", "fp8"),
    ("bf16", "bf16"),
    ("fp32", "nvfp4"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
    ("fp8", "fp8"),
    ("fp8_group", "fp8_block"),
    ("fp8_group", "fp8_group"),
    ("fp8_block", "fp8"),
]
ACROSS = [("bf16", "nvfp4"), ("fp16", "fp8"), ("bf16", "fp8_block"), ("bf16", "bf16")]
PATHS = [*((*pair, "along") for pair in ALONG), *((*pair, "across") for pair in ACROSS)]
every_path = pytest.mark.parametrize("path", PATHS, ids="-".join)
# One for each way in which kernels store their results.
few_paths = pytest.mark.parametrize(
    "path",
    [("bf16", "nvfp4", "along"), ("fp8_group", "fp8_block", "along"), ("bf16", "nvfp4", "across")],
    ids="-".join,
)


def operands(make, path, shape, device, batch=()):
    """`a` and `b`, with `b`'s blocks along the sum or across it, where N is rounded up to fit."""
    (a_format, b_format, direction), (m, n, k) = path, shape
    a = make(a_format, (*batch, m, k), device, "row")
    if direction == "along":
        return a, make(b_format, (*batch, n, k), device, "row").mT
    bits = 16 if b_format in DTYPES else SPECS[b_format].bits
    n += -n % (128 // bits)  # the fast kernels need rows of whole 16-byte chunks
    return a, make(b_format, (*batch, k, n), device, "matrix")


def named_plans(a, b):
    """Each plan by its description. The planner's own choice, None, is first."""
    found = matmul_planner_input(a, b)
    if found is None:
        return {"cpu or empty": None}
    return {f"{describe_plan(*found, plan)}, plan {plan}": plan for plan in plans_for(found)}


def run_matmul_plans(a, b, **options):
    """Each plan's result, by name. All stay alive, so none inherits another's right answer."""
    plans = named_plans(a, b)
    return {name: matmul_with_plan(a, b, plan=plan, **options) for name, plan in plans.items()}


def float64_matmul(a, b, bias=None, alpha=1.0, c=None, beta=1.0, **_):
    expected = alpha * torch.matmul(decode(a), decode(b))
    if c is not None and beta != 0:
        expected = expected + beta * decode(c)
    return expected if bias is None else expected + decode(bias)


def check_matmul(a, b, note="", out_dtype=torch.float32, **options):
    """Holds every plan to the rounded float64 result, so the data must sum exactly in fp32."""
    results = run_matmul_plans(a, b, out_dtype=out_dtype, **options)
    expected = float64_matmul(a, b, **options)
    for result in results.values():
        assert (result.shape, result.dtype) == (expected.shape, out_dtype)
        assert result.is_contiguous()
    wrong = mismatches(torch.stack(list(results.values())), expected)
    if wrong.any():
        names = [name for name, marks in zip(results, wrong, strict=True) if marks.any()]
        note = "\n".join([f"{note} {describe(a)} x {describe(b)} is wrong on", *names[::-1]])
        assert_within(results[names[0]], expected, note=note)


def check_packed(a, b, format, scale=None, note="", **options):
    """Holds each plan's bytes to those of its own fp32 result. Returns those results, stacked."""
    dense = run_matmul_plans(a, b, out_dtype=torch.float32, **options)
    packed = run_matmul_plans(a, b, out_format=format, out_global_scale=scale, **options)
    wide = torch.stack(list(dense.values()))
    for result in packed.values():
        assert (result.format, result.shape, result.transposed) == (format, wide.shape[1:], False)
        assert scale is None or result.global_scale is scale
    # With a dimension between them, vectors share no block of fp8_block.
    matrices = wide if wide.ndim > 2 else wide[:, None]
    computed = "row" if current_invariance() else "tensor"
    expected = mxmm.quantize(matrices, format, global_scale=computed if scale is None else scale)
    faults = []
    for part in ("global_scale", "scales", "codes")[scale is not None :]:
        if getattr(expected, part) is None:
            assert all(getattr(result, part) is None for result in packed.values())
            continue
        found = torch.stack([torch.atleast_1d(getattr(each, part)) for each in packed.values()])
        found = found.view(torch.uint8)
        wanted = getattr(expected, part).view(torch.uint8).reshape(found.shape)
        if torch.equal(found, wanted):
            continue
        for name, ours, theirs in zip(packed, found, wanted, strict=True):
            if len(where := (ours != theirs).nonzero()):
                first = tuple(where[0].tolist())
                faults.append(
                    f"{name}: {len(where)} bytes of {part}, from {where.amin(0).tolist()} to "
                    f"{where.amax(0).tolist()}; at {first} {ours[first]:#x}, not {theirs[first]:#x}"
                )
    scale_shape = None if scale is None else list(scale.shape)
    heading = f"{note} {describe(a)} x {describe(b)} -> {format}, global scale {scale_shape}"
    if faults:
        raise AssertionError("\n".join([f"{heading}: these differ", *faults]))
    return wide
