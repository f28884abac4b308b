"""matmul's shapes, defaults and errors. test_linear and test_transposed cover its kernels."""

import itertools

import pytest
import torch
from reference import DTYPES, FORMATS, assert_within, decode, exact_operand

import mxmm


def check(a, b, bias=None):
    expected = torch.matmul(decode(a), decode(b)) + (0 if bias is None else decode(bias))
    y = mxmm.matmul(a, b, bias=bias, out_dtype=torch.float32)
    assert y.is_contiguous()
    assert_within(y, expected, note=f"{a.shape} x {b.shape}")


@pytest.mark.parametrize("a_format", ["bf16", "nvfp4", "fp8_block"])
@pytest.mark.parametrize("b_format", [*FORMATS, "bf16"])
def test_shapes_are_those_of_torch(a_format, b_format, device):
    across = exact_operand(b_format, (64, 96), device, "row")
    along = exact_operand(b_format, (96, 64), device, "row").mT
    vector = exact_operand(b_format, (64,), device, "tensor")
    bias = exact_operand("fp32", (96,), device)
    for leading in [(), (5,), (2, 3), (2, 1, 3), (2, 0)]:
        a = exact_operand(a_format, (*leading, 64), device, "row")
        check(a, across, bias)
        check(a, along, bias)
        check(a, vector)


@pytest.mark.parametrize("a_format", ["bf16", "mxfp4", "fp8_block"])
@pytest.mark.parametrize("b_format", ["nvfp4", "fp8_block", "bf16"])
def test_batches(a_format, b_format, device):
    for batches, scale in itertools.product([0, 1, 3], ["matrix", "row"]):
        a = exact_operand(a_format, (batches, 5, 64), device, scale)
        check(a, exact_operand(b_format, (batches, 64, 96), device, scale))
        check(a, exact_operand(b_format, (batches, 96, 64), device, scale).mT)


def test_a_vector_takes_a_bias_of_one_value(device):
    a, b = exact_operand("bf16", (5, 64), device), exact_operand("mxfp4", (64,), device)
    check(a, b, torch.tensor([3.0], device=device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_transposed_weight_gives_linear(dtype, device):
    x, w = torch.randn(7, 64, device=device), mxmm.quantize(torch.randn(24, 64), "nvfp4").to(device)
    x, bias = x.to(DTYPES[dtype]), torch.randn(24, device=device)
    y = mxmm.matmul(x, w.mT, bias=bias)
    assert y.dtype == x.dtype
    assert torch.equal(y, mxmm.linear(x, w, bias))
    assert mxmm.explain(x, w.mT, op="matmul") == mxmm.explain(x, w)


def test_explain_names_the_transposed_kernel_or_says_why_not(cuda):
    dy, w = exact_operand("bf16", (300, 256), cuda), exact_operand("fp8", (256, 1040), cuda)
    assert not mxmm.explain(dy, w, op="matmul").startswith("general")
    ragged = mxmm.QTensor("fp8", w.codes[:, :1001])
    assert "multiples of 16 bytes" in mxmm.explain(dy, ragged, op="matmul")


def test_autocast_casts_both_dense_operands(device):
    a, b = exact_operand("fp32", (5, 64), device), exact_operand("fp16", (64, 24), device)
    with torch.autocast(device, torch.bfloat16):
        y = mxmm.matmul(a, b)
    assert y.dtype == torch.bfloat16
    assert_within(y, decode(a) @ decode(b))


@pytest.mark.parametrize("shape", [(64, 96), (64,), (2, 64, 96)])
def test_compiled_and_meta(shape, device):
    torch.compiler.reset()
    a, b = exact_operand("bf16", (2, 5, 64), device), exact_operand("nvfp4", shape, device, "row")
    expected = decode(a) @ decode(b)
    compiled = torch.compile(mxmm.matmul, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_within(compiled(a, b), expected)
    assert mxmm.matmul(a.to("meta"), b.to("meta")).shape == expected.shape


CASES = {
    "a is a list": (lambda a, b: ([1.0], b), TypeError, "a is a list"),
    "b is bare codes": (lambda a, b: (a, b.codes), TypeError, "b is torch.uint8.*QTensor"),
    "dense dtypes differ": (lambda a, b: (a, a.half().T), TypeError, "a is .* b is .*a dtype"),
    "a is a scalar": (lambda a, b: (a[0, 0], b), ValueError, r"a has shape \[\]"),
    "b is a scalar": (lambda a, b: (a, a[0, 0]), ValueError, r"b has shape \[\]"),
    "K differs": (lambda a, b: (a, b.mT), ValueError, r"\[3, 64\].*\[96, 64\].*must match"),
    "K differs from a vector's": (lambda a, b: (a, b[0]), ValueError, r"\[96\].*must match"),
    "only b is a batch": (lambda a, b: (a, b[None]), ValueError, "do not broadcast"),
    "batches differ": (lambda a, b: (a.expand(2, 3, 64), b[None]), ValueError, "do not broadcast"),
    "two batch dimensions": (lambda a, b: (a[None, None], b[None, None]), ValueError, "B, K, N"),
    "a is transposed": (lambda a, b: (b.mT, b), ValueError, r"a is a transposed.*b\.mT, a\.mT"),
    "b is on meta": (lambda a, b: (a, b.to("meta")), RuntimeError, "b is on meta but a"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("function", ["matmul", "explain"])
def test_bad_arguments(function, case):
    spoil, error, message = CASES[case]
    args = spoil(exact_operand("bf16", (3, 64)), exact_operand("nvfp4", (64, 96)))
    options = {"op": "matmul"} if function == "explain" else {}
    with pytest.raises(error, match=message):
        getattr(mxmm, function)(*args, **options)


def test_bias_must_match_the_columns_of_b(device):
    a, b = exact_operand("bf16", (3, 64), device), exact_operand("nvfp4", (64, 96), device)
    with pytest.raises(RuntimeError, match=r"bias has shape \[64\]; it must be \[96\]"):
        mxmm.matmul(a, b, bias=a[0])


def test_explain_checks_its_own_options():
    a, b = exact_operand("bf16", (3, 64)), exact_operand("nvfp4", (64, 64))
    with pytest.raises(ValueError, match="op is 'bmm'"):
        mxmm.explain(a, b, op="bmm")
    with pytest.raises(ValueError, match="only linear"):
        mxmm.explain(a, b, op="matmul", activations="fp8")
