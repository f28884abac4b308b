"""Bad input to linear raises, naming the argument, and leaves the next call working."""

import pytest
import torch
from support.reference import Product, random_operand

import mxmm
from mxmm._functional.operands import operand
from mxmm._tensor.formats import DENSE_IDS, PACKED_IDS

CASES = {
    "x is a list": (lambda x, w: ([1.0], w), TypeError, "x is a list"),
    "w is None": (lambda x, w: (x, None), TypeError, "w is a NoneType"),
    "x is float64": (lambda x, w: (x.double(), w), TypeError, "x is torch.float64.*bfloat16"),
    "x is an integer": (lambda x, w: (x.int(), w), TypeError, "x is torch.int32"),
    "w is bare codes": (lambda x, w: (x, w.codes), TypeError, "w is torch.uint8.*QTensor"),
    "dense dtypes differ": (lambda x, w: (x, x.half()), TypeError, "share a dtype"),
    "w is transposed": (lambda x, w: (x, w.mT), ValueError, r"w is a transposed.*w\.mT"),
    "x is transposed": (lambda x, w: (w.mT, w), ValueError, "x is a transposed"),
    "w is a vector": (lambda x, w: (x, w[0]), ValueError, r"w has shape \[64\].*\[N, K\]"),
    "w is a batch": (lambda x, w: (x[None], w[None]), ValueError, r"w has shape \[1, 64, 64\]"),
    "x is a scalar": (lambda x, w: (x[0, 0], w), RuntimeError, "x .*scalar"),
    "K differs": (lambda x, w: (x[:, :32], w), RuntimeError, "32.*64"),
    "K differs without rows": (lambda x, w: (x[:0, :32], w), RuntimeError, "32.*64"),
    "bias is a number": (lambda x, w: (x, w, 1.0), TypeError, "bias is a float"),
    "bias is packed": (lambda x, w: (x, w, w[0]), TypeError, "bias is a QTensor"),
    "bias is short": (lambda x, w: (x, w, x[0, :63]), RuntimeError, "bias.*63"),
    "bias is long": (lambda x, w: (x, w, x.flatten()[:65]), RuntimeError, "bias.*65"),
    "bias is a matrix": (lambda x, w: (x, w, x), RuntimeError, "bias"),
    "bias is float64": (lambda x, w: (x, w, x[0].double()), RuntimeError, "bias"),
    "w is on meta": (lambda x, w: (x, w.to("meta")), RuntimeError, "w is on meta"),
    "bias is on meta": (lambda x, w: (x, w, x[0].to("meta")), RuntimeError, "bias is on meta"),
}


@pytest.fixture
def problem(device):
    x, w = random_operand("bf16", (3, 64), device), random_operand("nvfp4", (64, 64), device, "row")
    yield x, w
    Product(x, w).check(mxmm.linear(x, w))


@pytest.mark.parametrize("case", CASES)
def test_bad_arguments(case, problem):
    spoil, error, message = CASES[case]
    args = spoil(*problem)
    with pytest.raises(error, match=message):
        mxmm.linear(*args)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn, "bf16"])
def test_bad_out_dtype(dtype, problem):
    with pytest.raises(TypeError, match=r"out_dtype is .*torch\.bfloat16"):
        mxmm.linear(*problem, out_dtype=dtype)


def test_operands_split_between_cpu_and_gpu(cuda):
    x, w = random_operand("bf16", (3, 64), cuda), random_operand("nvfp4", (64, 64), cuda)
    for args in [(x.cpu(), w), (x, w.to("cpu")), (x, w, x[0].cpu()), (x.cpu(), w.to("cpu"), x[0])]:
        with pytest.raises(RuntimeError, match="one device"):
            mxmm.linear(*args)


def test_a_layers_weight_is_no_dense_tensor():
    """It is a torch.Tensor too, but has no memory."""
    x, ids = torch.ones(32, 32), torch.zeros(32, 1, dtype=torch.int32)
    w, experts = mxmm.quantize(x, "fp8"), mxmm.quantize(x[None], "fp8")
    weight = mxmm.nn.Linear(w).weight
    codes, whole = x.to(torch.float8_e4m3fn), torch.nn.functional.ScalingType.TensorWise
    scale = (x[0, 0], whole)
    for name, call in [
        ("bias", lambda: mxmm.linear(x, w, weight)),
        ("bias", lambda: mxmm.matmul(x, w, bias=weight)),
        ("bias", lambda: mxmm.matmul(x, w, bias=weight, alpha=2)),
        ("out_global_scale", lambda: mxmm.matmul(x, w, out_format="fp8", out_global_scale=weight)),
        ("x", lambda: mxmm.quantize(weight, "fp8")),
        ("global_scale", lambda: mxmm.quantize(x, "fp8", global_scale=weight)),
        ("codes", lambda: mxmm.QTensor("fp8", weight.to(codes.dtype))),
        ("global_scale", lambda: mxmm.QTensor("fp8", w.codes, None, weight)),
        ("x", lambda: mxmm.grouped_linear(weight, experts, ids[0])),
        ("bias", lambda: mxmm.grouped_linear(x, experts, ids[0], weight)),
        ("x", lambda: mxmm.moe(weight, experts, experts, ids, x[:, :1])),
        ("expert_weights", lambda: mxmm.moe(x, experts, experts, ids, weight)),
        ("mat_a", lambda: mxmm.scaled_mm(weight.to(codes.dtype), codes, *scale, *scale)),
        ("scale_b", lambda: mxmm.scaled_mm(codes, codes, *scale, weight, whole)),
        ("bias", lambda: mxmm.scaled_mm(codes, codes, *scale, *scale, bias=weight)),
        ("scales", lambda: mxmm.to_blocked(weight)),
        ("blocked", lambda: mxmm.from_blocked(weight, 32, 4)),
    ]:
        with pytest.raises(TypeError, match=f"^{name} is a Weight"):
            call()


def test_op_checks_what_would_let_it_read_out_of_bounds(problem):
    x, w = problem[0], problem[1][:48]
    good = [*operand(x, "x"), *operand(w, "w"), None, DENSE_IDS[torch.float32], False, None]
    for position, value, message in [
        (3, 99, "format"),
        (3, DENSE_IDS[torch.float32], "x"),
        (4, w.codes.float(), r"w\.codes"),
        (5, None, "scales"),
        (5, w.scales[:-1], r"w\.scales"),
        (5, w.scales[:, :-1], r"w\.scales"),
        (6, w.global_scale[:-1], r"w\.global_scale"),
        (6, w.global_scale.half(), r"w\.global_scale"),
        (10, True, "K = 64 but w has K = 48"),
        (9, PACKED_IDS["fp8"], "out_format is fp8"),
        (11, DENSE_IDS[torch.float32], "activations is fp32"),
        (11, 99, "format id 99"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch.ops.mxmm._product(*good[:position], value, *good[position + 1 :])


def test_op_quantises_only_a_dense_x_of_whole_blocks(problem):
    x, w = problem
    for left, right, message in [(w, w, "dense x"), (x[:, :48], x[:, :48], "multiple of 32")]:
        args = (*operand(left, "x"), *operand(right, "w"), None, DENSE_IDS[torch.float32])
        with pytest.raises(RuntimeError, match=message):
            torch.ops.mxmm._product(*args, activations=PACKED_IDS["mxfp8"])


def test_op_does_not_drop_the_global_scale_of_an_x_that_it_quantises(problem):
    x, w = problem
    left = (x, None, w.global_scale[:1], DENSE_IDS[x.dtype])
    with pytest.raises(RuntimeError, match="x has a global scale"):
        torch.ops.mxmm._product(*left, *operand(w, "w"), None, left[3], False, PACKED_IDS["fp8"])


def test_op_refuses_batches_of_different_sizes(problem):
    x, w = problem
    x_id, w_id = operand(x, "x")[3], operand(w, "w")[3]
    right = (w.codes.expand(3, -1, -1), w.scales.expand(3, -1, -1), None, w_id)
    with pytest.raises(RuntimeError, match="x"):
        torch.ops.mxmm._product(x.expand(2, -1, -1), None, None, x_id, *right, None, x_id)
