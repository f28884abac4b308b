"""matmul's shapes, layouts, defaults and errors."""

import itertools

import pytest
import torch
from support.harness import describe, map_parts
from support.matmul_harness import check_matmul, float64_matmul
from support.reference import (
    DTYPES,
    FORMATS,
    Product,
    assert_within,
    decode,
    exact_operand,
    random_operand,
)
from torch.utils._python_dispatch import TorchDispatchMode

import mxmm
from mxmm import QTensor


def check(a, b, bias=None, **options):
    y = mxmm.matmul(a, b, bias=bias, out_dtype=torch.float32, **options)
    assert y.is_contiguous()
    assert_within(y, float64_matmul(a, b, bias, **options), note=f"{describe(a)} x {describe(b)}")


def laid_out(format, shape, flipped, device, scale="row"):
    """An operand of `shape`, stored as its transpose if `flipped`."""
    if not flipped or len(shape) == 1:
        return exact_operand(format, shape, device, scale if len(shape) > 1 else "tensor")
    return exact_operand(format, (*shape[:-2], shape[-1], shape[-2]), device, scale).mT


class OpCalls(TorchDispatchMode):
    """Records the arguments of mxmm's ops, by name."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "mxmm":
            self.calls.append((op.__name__, args))
        return op(*args, **(kwargs or {}))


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


BATCHES = [
    ((), (3,)),
    ((1,), (3,)),
    ((3,), (1,)),
    ((1, 1), ()),
    ((2, 3), (2, 3)),
    ((2, 3), (3,)),
    ((2, 3), (2, 1)),
    ((2, 1), (3,)),
    ((2, 1, 3), (2, 1)),
    ((3,), (2, 1, 1)),
    ((0,), (1,)),
    ((2, 1), (0,)),
]


@pytest.mark.parametrize(
    "pair",
    [("bf16", "nvfp4"), ("fp16", "fp16"), ("fp8_block", "fp8_block"), ("mxfp4", "bf16")],
    ids="-".join,
)
@pytest.mark.parametrize(("m", "n"), [(32, 64), (160, 32), (None, 32), (32, None)])
def test_batches_broadcast_with_their_scales(m, n, pair, device):
    """None makes a vector. The layouts and the kinds of global scale take turns."""
    flips = itertools.cycle(
        [(False, True), (False, False), (True, True), (True, False), (False, True)]
    )
    for (a_batch, b_batch), scale in itertools.product(BATCHES, ["matrix", "row"]):
        a_flip, b_flip = next(flips)
        a = laid_out(pair[0], (*a_batch, m, 64) if m else (64,), a_flip, device, scale)
        b = laid_out(pair[1], (*b_batch, 64, n) if n else (64,), b_flip, device, scale)
        c = exact_operand("bf16", float64_matmul(a, b).shape, device)
        check(a, b)
        check(a, b, exact_operand("fp16", (n or m,), device), alpha=0.5, c=c, beta=-3)


def test_global_scales_that_span_only_some_batch_dimensions(device):
    for shape in [(1,), (1, 1, 1), (3, 1, 1), (2, 1, 1, 1), (32, 1), (2, 1, 32, 1)]:
        q = exact_operand("nvfp4", (2, 3, 32, 32), device, shape)
        for batch in [(), (3,), (2, 1), (4, 1, 1)]:
            other = exact_operand("mxfp4", (*batch, 32, 32), device)
            for operand in (q, q.mT):
                check(operand, other)
                check(other, operand)


@pytest.mark.parametrize("a_format", [*FORMATS, *DTYPES])
def test_each_operand_in_each_direction(a_format, device):
    b_formats = ["nvfp4", "mxfp8", "fp8_block", *([a_format] if a_format in DTYPES else DTYPES)]
    scales = itertools.cycle(["row", "tensor", None])
    for b_format, a_flip, b_flip in itertools.product(b_formats, [False, True], [False, True]):
        a = laid_out(a_format, (64, 192), a_flip, device, next(scales))
        check(a, laid_out(b_format, (192, 128), b_flip, device))


@pytest.mark.parametrize("format", FORMATS)
def test_a_transposed_left_operand_loses_nothing(format, device):
    """The identity shows each value, with scales that 16 bits would round or that fp16 lacks."""
    for dtype, scale in itertools.product(DTYPES.values(), [None, "tensor", "row"]):
        a = random_operand(format, (64, 32), device, scale).mT
        if format.startswith("mx"):
            a.scales[::2] -= 40
        eye = torch.eye(64, dtype=dtype, device=device)
        y = mxmm.matmul(a, eye, out_dtype=torch.float32)
        assert_within(y, decode(a), decode(a).abs() * 2.0**-22, f"{dtype}, scale {scale}")


def test_a_transposed_left_operand_keeps_to_tensor_cores(cuda):
    for a_format, b_format in [("nvfp4", "fp16"), ("mxfp4", "bf16"), ("fp8", "nvfp4")]:
        a = exact_operand(a_format, (3, 256, 64), cuda, "matrix").mT
        b = exact_operand(b_format, (3, 160, 256), cuda).mT
        assert not mxmm.explain(a, b, op="matmul").startswith("general")
        check_matmul(a, b)
        check_matmul(a[0], b, alpha=2.0)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
@pytest.mark.parametrize("other", ["bf16", "nvfp4"])
def test_a_weight_on_the_left_is_read_in_place(format, other, device):
    w = exact_operand(format, (160, 128), device, "tensor")
    for a, columns in itertools.product([w, w.mT], [(), (1,), (5,), (2, 5)]):
        b = exact_operand(other, (*columns, a.shape[-1]), device, "row" if columns else None)
        b = b.mT if columns else b
        bias = exact_operand("bf16", columns[-1:] or (1,), device)
        c = exact_operand("fp16", float64_matmul(a, b).shape, device)
        check_matmul(a, b, bias=bias)
        check_matmul(a, b, bias=bias, alpha=-2.0, c=c, beta=0.25)
        with OpCalls() as seen:
            mxmm.matmul(a, b)
        ((_, args),) = seen.calls
        assert args[4].data_ptr() == w.codes.data_ptr()
        assert "a as the weight" in mxmm.explain(a, b, op="matmul")


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block", "bf16"])
def test_a_broadcast_weight_is_not_copied_and_is_read_once(format, device):
    w = exact_operand(format, (3, 40, 64), device, "matrix")
    a = exact_operand("bf16", (2, 3, 5, 64), device)
    repeated = map_parts(lambda part: part.expand(2, -1, -1, -1), w)
    for b, shape in [(w, (3, 10, 64)), (repeated, (3, 10, 64)), (w[:1], (30, 64))]:
        with OpCalls() as seen:
            check(a, b.mT)
        ((_, args),) = seen.calls
        assert args[0].shape == shape
        assert args[4].data_ptr() == getattr(w, "codes", w).data_ptr()


def test_repeated_codes_keep_scales_that_differ(device):
    w, scale = exact_operand("nvfp4", (40, 64), device), torch.arange(3.0, device=device)
    b = QTensor(
        "nvfp4", w.codes.expand(3, -1, -1), w.scales.expand(3, -1, -1), scale[:, None, None]
    )
    check_matmul(exact_operand("bf16", (3, 21, 64), device), b.mT)


@pytest.mark.parametrize("a_format", ["bf16", "nvfp4"])
@pytest.mark.parametrize("size", [1, 5])
def test_a_vector_takes_a_bias_of_one_value_or_one_for_each_row(size, a_format, device):
    a, b = exact_operand(a_format, (5, 64), device), exact_operand("mxfp4", (64,), device)
    check(a, b, torch.arange(3.0, 3 + size, device=device))


def test_default_dtype(device):
    w, v = exact_operand("nvfp4", (32, 64), device), exact_operand("fp16", (64,), device)
    c = torch.ones((), device=device)
    assert mxmm.matmul(w, v, c=c).dtype == mxmm.matmul(v, w.mT, c=c).dtype == torch.float16
    assert mxmm.matmul(w.mT, w, c=c).dtype == torch.bfloat16
    with torch.autocast(device, torch.float16):
        assert mxmm.matmul(w.mT, w).dtype == mxmm.matmul(w, v.float()).dtype == torch.float16
        assert mxmm.matmul(w, v.float(), out_format="mxfp4").format == "mxfp4"


@pytest.mark.parametrize("activations", FORMATS)
def test_linear_rounds_activations_to_any_format(activations, device):
    x, w = random_operand("bf16", (2, 3, 160), device), random_operand("nvfp4", (24, 160), device)
    y = mxmm.linear(x, w, out_dtype=torch.float32, activations=activations)
    kernel = mxmm.explain(x, w, activations=activations)
    Product(x, w, activations=activations).check(y, kernel=kernel)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_transposed_weight_gives_linear(dtype, device):
    x, w = torch.randn(7, 64, device=device), mxmm.quantize(torch.randn(24, 64), "nvfp4").to(device)
    x, bias = x.to(DTYPES[dtype]), torch.randn(24, device=device)
    y = mxmm.matmul(x, w.mT, bias=bias)
    assert y.dtype == x.dtype
    assert torch.equal(y, mxmm.linear(x, w, bias))
    assert mxmm.explain(x, w.mT, op="matmul") == mxmm.explain(x, w)


def test_explain_names_the_transposed_kernel_and_its_copy(cuda):
    dy, w = exact_operand("bf16", (300, 256), cuda), exact_operand("fp8", (256, 1040), cuda)
    assert not mxmm.explain(dy, w, op="matmul").startswith("general")
    ragged = mxmm.QTensor("fp8", w.codes[:, :1001])
    assert "w is first copied" in mxmm.explain(dy, ragged, op="matmul")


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
    "batches differ": (
        lambda a, b: (a.expand(2, 3, 64), b[None][[0, 0, 0]]),
        ValueError,
        r"\[2, 3, 64\].*\[3, 64, 96\].*equal, or one be 1",
    ),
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


ONE = torch.ones(())
BAD_OPTIONS = [
    ({"alpha": ONE}, TypeError, "alpha is a Tensor.*real number"),
    ({"beta": None}, TypeError, "beta is a NoneType"),
    ({"c": 1.0}, TypeError, "c is a float"),
    ({"c": ONE.double()}, TypeError, "c is torch.float64"),
    ({"c": torch.ones(3, 95)}, ValueError, r"c has shape \[3, 95\].*\[3, 96\]"),
    ({"c": torch.ones(1, 3, 96), "beta": 0}, ValueError, r"c has shape \[1, 3, 96\]"),
    ({"c": ONE.to("meta")}, RuntimeError, "c is on meta but a"),
    ({"bias": torch.ones(3, 96), "alpha": 2}, RuntimeError, r"bias has shape \[3, 96\].*\[96\]"),
    ({"bias": 1.0, "alpha": 2}, TypeError, "bias is a float"),
    ({"out_dtype": torch.int8, "alpha": 2}, TypeError, "out_dtype is torch.int8"),
    ({"out_format": "bf16"}, ValueError, "out_format is 'bf16'.*nvfp4"),
    ({"out_format": "nvfp4", "out_dtype": torch.float32}, ValueError, "only one"),
    ({"out_global_scale": ONE}, ValueError, "without out_format"),
    ({"out_format": "nvfp4", "out_global_scale": 2.0}, TypeError, "out_global_scale is a float"),
    ({"out_format": "fp8", "out_global_scale": ONE.half()}, TypeError, "scale is torch.float16"),
    ({"out_format": "mxfp4", "out_global_scale": torch.ones(3)}, ValueError, r"\[3\].*\[3, 1\]"),
    ({"out_format": "mxfp4", "out_global_scale": ONE.to("meta")}, RuntimeError, "scale is on meta"),
]


@pytest.mark.parametrize(("options", "error", "message"), BAD_OPTIONS)
def test_bad_options_raise_before_any_op(options, error, message):
    a, b = exact_operand("fp8", (64, 3)).mT, exact_operand("nvfp4", (64, 96))
    with OpCalls() as seen, pytest.raises(error, match=message):
        mxmm.matmul(a, b, **options)
    assert not seen.calls
    with pytest.raises(error, match=message):
        mxmm.explain(a, b, op="matmul", **options)


def test_a_packed_result_needs_whole_blocks():
    a, b = exact_operand("bf16", (3, 64)), exact_operand("nvfp4", (64, 48))
    with pytest.raises(ValueError, match=r"shape \[3, 48\].*multiple of 32"):
        mxmm.matmul(a, b, out_format="mxfp4")
    with pytest.raises(ValueError, match=r"shape \[\]"):
        mxmm.matmul(a[0], a[0], out_format="fp8")


def test_explain_names_the_steps_around_the_kernel():
    a, b = exact_operand("fp8_block", (64, 32)).mT, exact_operand("nvfp4", (64, 64))
    text = mxmm.explain(a, b, op="matmul", out_format="fp8")
    assert text.endswith("a is first expanded to fp32; an fp32 result is then quantised to fp8")


def test_bias_must_match_the_columns_of_b(device):
    a, b = exact_operand("bf16", (3, 64), device), exact_operand("nvfp4", (64, 96), device)
    with pytest.raises(RuntimeError, match=r"bias has shape \[64\]; it must be \[96\]"):
        mxmm.matmul(a, b, bias=a[0])


def test_explain_checks_its_own_options():
    a, b = exact_operand("bf16", (3, 64)), exact_operand("nvfp4", (64, 64))
    with pytest.raises(ValueError, match="op is 'bmm'"):
        mxmm.explain(a, b, op="bmm")
    with pytest.raises(ValueError, match="neither activations"):
        mxmm.explain(a, b, op="matmul", activations="fp8")
    with pytest.raises(ValueError, match="only matmul"):
        mxmm.explain(a, b, alpha=2.0)
