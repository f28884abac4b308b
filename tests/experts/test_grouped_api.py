"""grouped_linear as torch sees it: gradients, autocast, tracing and bad arguments."""

import pytest
import torch
from support.groups import GroupedProduct, by_groups, ends_of, exact_case
from support.harness import capture, column_major, map_parts
from support.reference import FORMATS, assert_within, decode, exact_operand
from support.tracing import Call, reloaded
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import mxmm
from mxmm import QTensor
from mxmm._functional.operands import operand
from mxmm._functional.plans import grouped_linear_with_plan
from mxmm._ops.arguments import Product
from mxmm._tensor.formats import DENSE_IDS, PACKED_IDS

SIZES = [3, 0, 70, 1, 17]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def check_gradients(function, x, w, offsets, bias):
    """The result and both gradients, which must be exact. Rows of no expert get NaN from above."""
    x, bias = (tensor.detach().requires_grad_() for tensor in (x, bias))
    wide = [decode(tensor).requires_grad_() for tensor in (x, bias)]
    y, expected = function(x, w, offsets, bias), by_groups(wide[0], decode(w), offsets, wide[1])
    assert_within(y, expected.detach())
    dy = torch.randint_like(y, -4, 5)
    dy[int(offsets.max()) :] = torch.nan
    found = torch.autograd.grad(y, (x, bias), dy)
    wanted = torch.autograd.grad(expected, wide, dy.double())
    for name, gradient, right in zip(("x", "bias"), found, wanted, strict=True):
        assert_within(gradient, right, note=name)


@pytest.mark.parametrize("format", [*FORMATS, "bf16", "fp16", "fp32"])
def test_x_and_the_bias_get_gradients(format, device):
    check_gradients(mxmm.grouped_linear, *exact_case(format, SIZES, 136, 160, device, spare=3))


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("scale", ["row", (40, 1)], ids=str)
def test_backward_takes_row_scales_too_small_for_fp16(scale, dtype, device):
    x, w, _, bias = exact_case("mxfp4", SIZES, 40, 64, device, spare=3, dtype=dtype, scale=scale)
    w = QTensor("mxfp4", w.codes, w.scales + 30, w.global_scale * 2.0**-30)
    offsets = torch.tensor([-1, 20, 5, 21, 80], dtype=torch.int32, device=device)
    check_gradients(mxmm.grouped_linear, x, w, offsets, bias)


def test_a_dense_weight_stored_as_k_by_n(device):
    x, w, offsets, bias = exact_case("bf16", SIZES, 64, 64, device, spare=3)
    check_gradients(mxmm.grouped_linear, x, column_major(w), offsets, bias)


@pytest.mark.parametrize(("sizes", "spare"), [([], 4), ([0, 0], 0)])
def test_backward_without_experts_or_rows(sizes, spare, device):
    x, w, offsets, bias = exact_case("nvfp4", sizes, 8, 32, device, spare=spare, scale="row")
    mxmm.grouped_linear(x.requires_grad_(), w, offsets, bias.requires_grad_()).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))
    assert torch.equal(bias.grad, torch.zeros_like(bias))


def test_second_derivatives_and_torch_func(device):
    x, w, offsets, _ = exact_case(
        "nvfp4", [2, 1], 8, 16, device, spare=1, dtype="fp32", scale="row"
    )
    hessian = torch.autograd.functional.hessian

    def ours(x):
        return mxmm.grouped_linear(x, w, offsets).square().sum()

    def reference(x):
        return by_groups(x, decode(w), offsets).square().sum()

    assert_within(hessian(ours, x), hessian(reference, x.double()))
    assert_within(torch.func.grad(ours)(x), torch.func.grad(reference)(x.double()))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["w", "w.scales", "w.global_scale"])
def test_gradients_that_it_lacks_raise(name, compiled):
    x, w, offsets, _ = exact_case("bf16" if name == "w" else "fp8_group", [2, 1], 8, 16, "cpu")
    (w if name == "w" else getattr(w, name[2:])).requires_grad_()
    function = mxmm.grouped_linear
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    y = function(x, w, offsets)
    GroupedProduct(x, w, offsets, exact=True).check(y)
    with pytest.raises(RuntimeError, match=f"no gradient .* but {name} requires one"):
        y.sum().backward()


def test_forward_mode_raises():
    x, w, offsets, _ = exact_case("nvfp4", [2, 1], 8, 16, "cpu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        mxmm.grouped_linear(forward_ad.make_dual(x, x), w, offsets)


def test_backward_refuses_what_changed_or_may_have():
    x, w, offsets, bias = exact_case("nvfp4", [2, 1], 8, 16, "cpu")
    with torch.inference_mode():
        untracked_w, untracked_offsets = map_parts(torch.clone, w), offsets.clone()
    check_gradients(mxmm.grouped_linear, x, w, untracked_offsets, bias)
    y = mxmm.grouped_linear(x.requires_grad_(), untracked_w, offsets)
    with pytest.raises(RuntimeError, match="inference_mode"):
        y.sum().backward()
    y = mxmm.grouped_linear(x, w, offsets)
    offsets.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("format", ["mxfp4", "fp32"])
def test_autocast(format, device):
    x, w, offsets, bias = exact_case(format, SIZES, 24, 64, device, dtype="fp32")
    with torch.autocast(device, torch.bfloat16):
        y = mxmm.grouped_linear(x.requires_grad_(), w, offsets, bias)
    assert y.dtype == torch.bfloat16
    GroupedProduct(x, w, offsets, bias, exact=True).check(y)
    y.sum().backward()
    assert_within(x.grad.bfloat16(), by_groups(decode(torch.ones_like(y)), decode(w).mT, offsets))


def test_backward_can_be_captured(cuda):
    x, w, offsets, bias = exact_case("nvfp4", SIZES, 64, 64, cuda, spare=3, scale="row")
    dy = exact_operand("bf16", x.shape, cuda)

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in (x, bias)]
        return torch.autograd.grad(
            mxmm.grouped_linear(leaves[0], w, offsets, leaves[1]), leaves, dy
        )

    step()
    graph, (dx, dbias) = capture(step)
    offsets.copy_(ends_of(SIZES[::-1], cuda))
    graph.replay()
    assert_within(dx, by_groups(decode(dy), decode(w).mT, offsets))
    assert_within(dbias, torch.stack([part.sum(0) for part in decode(dy)[:-3].split(SIZES[::-1])]))


@pytest.mark.parametrize("trains", [False, True])
def test_one_graph_serves_every_row_count(trains, device):
    _, w, _, bias = exact_case("nvfp4", [0] * 3, 24, 64, device, scale="row")
    counter = CompileCounterWithBackend("aot_eager" if trains else "inductor")
    compiled = torch.compile(mxmm.grouped_linear, fullgraph=True, dynamic=True, backend=counter)
    for sizes in ([2, 0, 4], [1, 0, 0], [9, 17, 0], [0, 280, 19]):
        x, offsets = exact_operand("bf16", (sum(sizes) + 1, 64), device), ends_of(sizes, device)
        if trains:
            check_gradients(compiled, x, w, offsets, bias)
        else:
            GroupedProduct(x, w, offsets, bias, exact=True).check(compiled(x, w, offsets, bias))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_saves_and_differentiates(strict, device):
    x, w, offsets, bias = exact_case("nvfp4", SIZES, 24, 64, device, spare=3, scale="row")
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("rows")}
    args = (x, w, offsets, bias)
    program = torch.export.export(
        Call(mxmm.grouped_linear), args, dynamic_shapes=shapes, strict=strict
    )
    check_gradients(reloaded(program.run_decompositions({})), x[:50], w, offsets, bias)


@pytest.mark.parametrize("across", [False, True])
def test_opcheck(across, device):
    x, w, offsets, bias = exact_case("mxfp4", SIZES, 32, 64, device, spare=3, across=across)
    bf16, ops = DENSE_IDS[torch.bfloat16], torch.ops.mxmm
    args = (x, None, None, bf16, *operand(w, "w"), bias, bf16, across, None, 0, offsets)
    torch.library.opcheck(ops._product_forward, args)
    x.requires_grad_()
    bias.requires_grad_()
    torch.library.opcheck(ops._product, args)


def test_meta_tensors_give_the_shape():
    args = [
        map_parts(lambda part: part.to("meta"), arg)
        for arg in exact_case("mxfp4", SIZES, 8, 32, "cpu")
    ]
    y = mxmm.grouped_linear(*args)
    assert (y.shape, y.dtype, y.is_meta) == ((sum(SIZES), 8), torch.bfloat16, True)


BAD = [
    ("x", lambda x: x[None], ValueError, r"x has shape \[1, 3, 32\]; it must be \[T, K\]"),
    ("x", lambda x: x[:, :16], RuntimeError, "x has K = 16 but w has K = 32"),
    ("x", lambda x: x.double(), TypeError, "x is torch.float64"),
    ("x", lambda x: mxmm.quantize(x, "fp8"), TypeError, "x is a QTensor; it must be a dense"),
    ("w", lambda w: w[0], ValueError, r"w has shape \[8, 32\]; it must be \[E, N, K\]"),
    ("w", lambda w: w.mT, ValueError, "w is a transposed QTensor"),
    ("w", lambda w: w.dequantize(), TypeError, "two dense operands must share a dtype"),
    ("w", lambda w: [w[0], w[1]], TypeError, "w is a list"),
    ("offsets", lambda ends: ends.tolist(), TypeError, "offsets is a list"),
    ("offsets", lambda ends: ends.long(), RuntimeError, "offsets is Long; it must be int32"),
    ("offsets", lambda ends: ends[[0, 0, 1]], RuntimeError, r"shape \[3\]; it must be \[2\]"),
    ("offsets", lambda ends: ends[None], RuntimeError, r"offsets has shape \[1, 2\]"),
    ("bias", lambda bias: bias[0], RuntimeError, r"bias has shape \[8\]; it must be \[2, 8\]"),
    ("bias", lambda bias: bias[:1], RuntimeError, r"bias has shape \[1, 8\]"),
    ("bias", lambda bias: bias[:, :7], RuntimeError, r"bias has shape \[2, 7\]"),
    ("bias", lambda bias: bias.double(), RuntimeError, "bias is Double"),
    ("bias", lambda bias: 1.0, TypeError, "bias is a float"),
]


def good_arguments(device):
    names = ("x", "w", "offsets", "bias")
    return dict(zip(names, exact_case("nvfp4", [2, 1], 8, 32, device), strict=True))


@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD)
def test_bad_arguments_are_named(name, spoil, error, message):
    args = good_arguments("cpu")
    args[name] = spoil(args[name])
    with pytest.raises(error, match=message):
        mxmm.grouped_linear(**args)
    with pytest.raises(error, match=message):
        mxmm.explain(**args, op="grouped_linear")


@pytest.mark.parametrize("name", ["x", "w", "offsets", "bias"])
def test_operands_on_two_devices_are_refused(name, device):
    args = good_arguments(device)
    args[name] = args[name].to("meta" if device == "cpu" else "cpu")
    with pytest.raises(RuntimeError, match=f"{name} is on .*move them to one device"):
        mxmm.grouped_linear(**args)


def test_the_op_refuses_what_python_never_passes():
    x, w, offsets, _ = exact_case("nvfp4", [2, 1], 32, 32, "cpu", scale="row")
    bf16, fp8 = DENSE_IDS[torch.bfloat16], PACKED_IDS["fp8"]
    good = Product(*operand(x, "x"), *operand(w, "w"), None, bf16, offsets=offsets)
    for changes, message in [
        ({"transposed": True}, "a global scale for each row"),
        ({"x": x[0]}, r"x has shape \[32\]"),
        ({"w": w.codes[0]}, r"it must be \[E, N, K\]"),
        ({"out_format": good.w_format}, "offsets .* the output format is nvfp4; no kernel"),
        ({"x": x.to(torch.uint8), "x_format": fp8}, "offsets .* x is fp8; no kernel"),
        ({"x_global_scale": torch.ones(())}, "offsets .* x has a global scale; no kernel"),
        ({"c": x}, "offsets .* c; no kernel"),
        ({"alpha": 2}, "offsets .* alpha is not 1; no kernel"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch.ops.mxmm._product(*good._replace(**changes))
    with pytest.raises(RuntimeError, match="plan names a GPU kernel"):
        grouped_linear_with_plan(x, w, offsets, plan=[0])


def test_explain_needs_no_offsets(device):
    x, w, offsets, bias = good_arguments(device).values()
    text = mxmm.explain(x, w, op="grouped_linear")
    assert text == mxmm.explain(x, w, bias, op="grouped_linear", offsets=offsets)
    assert text.startswith("cpu" if device == "cpu" else "decode")
    with pytest.raises(ValueError, match="only grouped_linear takes offsets"):
        mxmm.explain(x, w[0], offsets=offsets)
    with pytest.raises(ValueError, match="takes no out_dtype"):
        mxmm.explain(x, w, op="grouped_linear", out_dtype=torch.float32)
