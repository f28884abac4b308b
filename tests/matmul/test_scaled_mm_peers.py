"""scaled_mm beside torch's own, and on torchao's tensors."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.reference import Product, assert_within, exact_operand
from support.scaled import BLACKWELL_RECIPES, E4M3, E8M0, FP4, HOPPER_RECIPES, problem
from torch.nn.functional import ScalingType, SwizzleType

import mxmm
from mxmm import QTensor

BLOCKED = SwizzleType.SWIZZLE_32_4_4
# How torch says that a card lacks a recipe.
REFUSAL = re.compile(
    "only supported in CUDA for|only supported on CUDA devices with|MXFP4 scaling supported on"
    "|CUBLAS_STATUS_NOT_SUPPORTED"
)


def assert_same_as_torch(kinds, args):
    # cuBLAS refuses a tensor's one scale unless it is aligned to 16 bytes.
    ones = [key for key in ("scale_a", "scale_b") if getattr(args[key], "ndim", 1) == 0]
    try:
        theirs = F.scaled_mm(**args | {key: args[key].clone() for key in ones})
    except RuntimeError as error:
        must_run = kinds in HOPPER_RECIPES and torch.cuda.get_device_capability() == (9, 0)
        refusal = REFUSAL.search(str(error))
        if must_run or not refusal:
            raise
        pytest.skip(f"F.scaled_mm refuses {kinds} on this card: {str(error)[:100]}")
    ours = mxmm.scaled_mm(**args)
    assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
    assert_within(ours.float(), theirs.double())


@pytest.mark.parametrize("kinds", HOPPER_RECIPES + BLACKWELL_RECIPES, ids="-".join)
def test_exact_products_equal_torchs(kinds, cuda):
    # Five blocks of 128 are padded to eight. In the square, only values show a missed transpose.
    for m, n, k in [(256, 384, 640), (512, 512, 512)]:
        assert_same_as_torch(kinds, problem(kinds, m, n, k, cuda, exact_operand, padding=0)[2])


@pytest.mark.parametrize("kinds", HOPPER_RECIPES[:4], ids="-".join)
def test_exact_products_equal_torchs_on_the_cpu(kinds):
    """There torch has only scales for the tensor and for each row."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm_v2", "CPU"):
        pytest.skip("this torch has no F.scaled_mm on the CPU")
    args = problem(kinds, 48, 64, 128, "cpu", exact_operand)[2] | {"output_dtype": torch.float32}
    assert_within(mxmm.scaled_mm(**args), F.scaled_mm(**args).double())


@pytest.mark.parametrize(
    ("kind", "dtype", "biased"),
    [
        ("tensor", torch.bfloat16, True),
        ("tensor", torch.float16, True),
        ("tensor", torch.float32, False),
        ("tensor", E4M3, False),
        ("tensor", None, False),
        ("row", torch.bfloat16, True),
    ],
)
def test_bias_and_output_dtype_are_as_in_torch(kind, dtype, biased, cuda):
    _, _, args = problem((kind, kind), 48, 64, 512, cuda, exact_operand)
    args["scale_a"].fill_(4)
    args["scale_b"].fill_(2)  # so that some results are past e4m3's range
    bias = torch.randint(-8, 9, (64,), device=cuda).to(dtype) if biased else None
    assert_same_as_torch((kind, kind), args | {"bias": bias, "output_dtype": dtype})


def test_torchaos_saved_nvfp4(reference_data, device):
    codes, scales, blocked, global_scale = (
        reference_data[f"torchao.nvfp4.{name}"].to(device)
        for name in ("data", "scale", "scale_blocked", "global")
    )
    q = QTensor("nvfp4", codes, scales, global_scale)
    assert torch.equal(mxmm.to_blocked(q.scales), blocked.view(torch.uint8).flatten())
    assert torch.equal(mxmm.from_blocked(blocked, *scales.shape).view(torch.uint8), q.scales)
    side = ([blocked.view(E4M3), global_scale], [ScalingType.BlockWise1x16, ScalingType.TensorWise])
    swizzles = [BLOCKED, SwizzleType.NO_SWIZZLE]
    y = mxmm.scaled_mm(codes.view(FP4), codes.view(FP4).T, *side, *side, swizzles, swizzles)
    Product(q, q).check(y)


@pytest.mark.parametrize(
    ("format", "element", "dtype"), [("mxfp4", "e2m1", FP4), ("mxfp8", "e4m3", E4M3)]
)
def test_torchaos_saved_mx(format, element, dtype, reference_data, device):
    codes, scales = (
        reference_data[f"torchao.mx.{element}.rceil.{name}"].to(device)
        for name in ("data", "scale")
    )
    side = (mxmm.to_blocked(scales.view(E8M0)), ScalingType.BlockWise1x32)
    y = mxmm.scaled_mm(codes.view(dtype), codes.view(dtype).T, *side, *side, BLOCKED, BLOCKED)
    q = QTensor(format, codes, scales)
    Product(q, q).check(y, kernel=mxmm.explain(q, q))


def torchao(module):
    return pytest.importorskip(f"torchao.prototype.mx_formats.{module}", reason="no torchao")


def dense_operands(device):
    return [torch.randn(rows, 288, device=device).bfloat16() for rows in (33, 144)]


def test_the_layout_is_torchaos(device):
    for size in [(1, 1), (128, 4), (130, 90)]:
        scales = torch.randint(256, size, dtype=torch.uint8, device=device)
        theirs = torchao("utils").to_blocked(scales)
        assert torch.equal(mxmm.to_blocked(scales), theirs)
        assert torch.equal(mxmm.from_blocked(theirs, *size), scales)


@pytest.mark.parametrize("dtype", [FP4, E4M3, torch.float8_e5m2])
def test_torchaos_mx_tensors(dtype, device):
    to_mx = torchao("mx_tensor").MXTensor.to_mx
    a, b = (to_mx(t, dtype, is_swizzled_scales=True) for t in dense_operands(device))
    recipe = ScalingType.BlockWise1x32
    codes = (a.qdata.view(dtype), b.t().qdata.view(dtype))
    y = mxmm.scaled_mm(*codes, a.scale, recipe, b.scale, recipe, BLOCKED, BLOCKED)
    Product(a.dequantize(torch.float32), b.dequantize(torch.float32)).check(y)


def test_torchaos_nvfp4_tensors(device):
    module = torchao("nvfp4_tensor")
    scales, codes, values = [], [], []
    for t in dense_operands(device):
        scale = module.per_tensor_amax_to_scale(t.abs().max())
        q = module.NVFP4Tensor.to_nvfp4(t, per_tensor_scale=scale, is_swizzled_scales=True)
        scales += [[q.scale, scale], [ScalingType.BlockWise1x16, ScalingType.TensorWise]]
        codes.append(q.qdata.view(FP4))
        values.append(q.dequantize(torch.float32))
    swizzles = [BLOCKED, SwizzleType.NO_SWIZZLE]
    Product(*values).check(mxmm.scaled_mm(codes[0], codes[1].T, *scales, swizzles, swizzles))


def test_torchaos_blackwell_path_runs_once_one_name_is_changed(device, monkeypatch):
    module = torchao("mx_tensor")
    native = module.KernelPreference.AUTO
    a, b = (module.MXTensor.to_mx(t, FP4, kernel_preference=native) for t in dense_operands(device))
    monkeypatch.setattr(F, "scaled_mm", mxmm.scaled_mm)
    Product(a.dequantize(torch.float32), b.dequantize(torch.float32)).check(torch.mm(a, b.t()))
