"""No write to one weight changes another, except those that share its codes."""

import copy
import itertools
import pickle
import weakref

import pytest
import torch
from support.harness import capture
from support.reference import Product, decode, exact_operand, random_operand
from support.tracing import both_modes, traced
from torch.utils import _pytree as pytree

import mxmm
from mxmm import QTensor, quantize
from mxmm.nn import Experts, Linear


def weight(shape=(256, 32), device="cpu", format="nvfp4", scale="tensor"):
    return random_operand(format, shape, device, scale)


def like(w):
    """Other values, and another global scale, for all of `w`'s parts."""
    scale = None if w.global_scale is None else w.global_scale.shape
    return weight(w.shape, w.device, w.format, scale)


def under(scale, w):
    return QTensor(w.format, w.codes, w.scales, scale)


def write(target, *spared):
    """Overwrites a QTensor, or reloads a layer. The tensors and weights in `spared` must stay."""
    before = [decode(each) for each in spared]
    if isinstance(target, QTensor):
        new = like(target)
        target.copy_(new)
    else:
        new = like(target.weight)
        target.load_state_dict(Linear(new).state_dict())
    assert torch.equal(decode(getattr(target, "weight", target)), decode(new))
    for each, values in zip(spared, before, strict=True):
        assert torch.equal(decode(each), values)


def refused(target, *spared):
    before = [decode(each) for each in (target, *spared)]
    with pytest.raises(ValueError, match=r"shares its global scale|under other block scales"):
        target.copy_(like(target))
    for each, values in zip((target, *spared), before, strict=True):
        assert torch.equal(decode(each), values)


@pytest.mark.parametrize(
    ("format", "scale", "cut"),
    [("nvfp4", "tensor", 128), ("fp8", "tensor", 128), ("fp8_block", None, 100)],
)
def test_layers_over_parts_of_one_weight_reload_apart(format, scale, cut, device):
    w = weight(device=device, format=format, scale=scale)
    first, second = Linear(w[:cut]), Linear(w[cut:])
    assert torch.equal(decode(second.weight), decode(w)[cut:])
    write(first, second.weight, w)
    write(second.weight, first.weight, w)
    write(w, first.weight, second.weight)


@pytest.mark.parametrize(
    ("format", "scale"), [("nvfp4", "row"), ("mxfp4", None), ("fp8_block", None)]
)
def test_layers_over_rows_with_scales_of_their_own_are_views(format, scale, device):
    w = weight(device=device, format=format, scale=scale)
    first, second = Linear(w[:128]), Linear(w[128:])
    write(first, second.weight)
    assert torch.equal(decode(w)[:128], decode(first.weight))
    write(w)
    assert torch.equal(decode(w)[128:], decode(second.weight))


def test_tied_layers_hold_the_same_tensors_and_change_together(device):
    w = weight(device=device)
    first, second, third = Linear(w), Linear(w.mT.mT[:]), Linear(weight(device=device))
    third.load_state_dict(first.state_dict(), assign=True)
    for target in (first, second, third, w):
        write(target)
        for layer in (first, second, third):
            assert layer.weight_codes.data_ptr() == w.codes.data_ptr()
            assert torch.equal(decode(layer.weight), decode(w))


@both_modes
@pytest.mark.parametrize("format", ["nvfp4", "fp8", "mxfp4"])
def test_quantize_copies_a_given_scale(format, wrap, device):
    torch.compiler.reset()
    scale, x = torch.tensor(0.125, device=device), torch.randn(8, 32, device=device)
    first, second = (wrap(quantize)(x, format, global_scale=scale) for _ in range(2))
    write(first, second, scale)
    before = decode(second)
    scale.mul_(2)
    assert torch.equal(decode(second), before)


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_no_write_reaches_out_global_scale(format, device):
    a, w = exact_operand("bf16", (8, 32), device), weight(device=device)

    def result(scale, function=mxmm.matmul):
        return function(a, w.mT, out_format=format, out_global_scale=scale)

    scale = torch.tensor(0.125, device=device)
    q = result(scale)
    for target in (q, q[:], q[2:4], pytree.tree_map(lambda part: part, q)):
        refused(target, scale)
    write(Linear(q), q, scale)
    fresh = quantize(torch.randn(8, 256, device=device), format, global_scale=scale)
    assert torch.equal(decode(q.copy_(fresh)), decode(fresh))

    q = result(w.global_scale)
    refused(w, q)
    torch.compiler.reset()
    q = result(w.global_scale, traced(mxmm.matmul))
    write(w, q)


def test_qtensors_over_one_scale_tensor(device):
    scale = torch.tensor(0.125, device=device)
    first, second = (under(scale, weight(device=device, scale=None)) for _ in range(2))
    refused(first, second, scale)
    refused(second, first, scale)
    other = under(scale.clone(), weight(device=device, scale=None))  # an equal scale is no change
    assert torch.equal(decode(first.copy_(other)), decode(other))
    layers = Linear(first), Linear(second)
    write(layers[0], layers[1].weight, first, second, scale)
    del second
    write(first, layers[0].weight, layers[1].weight)


def test_layers_built_one_by_one_over_one_scale_tensor(device):
    scale = torch.tensor(0.125, device=device)
    stored = [weight(device=device, scale=None) for _ in range(2)]
    first, second = (Linear(under(scale, each)) for each in stored)
    write(second, first.weight, scale)
    write(first, second.weight)


def test_qtensors_over_one_tensor_of_block_scales(device):
    first, other = (weight(device=device, format="mxfp4", scale=None) for _ in range(2))
    second = QTensor("mxfp4", other.codes.clone(), first.scales)
    refused(first, second)
    write(Linear(second), first, second)


def test_codes_under_two_global_scales(device):
    w = weight(device=device)
    doubled = under(w.global_scale * 2, w)
    refused(w, doubled)
    refused(doubled, w)
    write(Linear(doubled), w, doubled)
    expected = decode(doubled)
    assert torch.equal(decode(w.copy_(doubled)), expected)


ROWS = [slice(None), slice(4), slice(4, None), slice(2, 6), slice(0, None, 2), slice(1, None, 2)]
PIECES = [*((rows, slice(0, 2)) for rows in ROWS), (ROWS[0], slice(0, 1)), (ROWS[0], slice(1, 2))]


@pytest.mark.parametrize("scale", [None, "tensor", "row"])
def test_pieces_cut_from_stored_tensors(scale):
    """A write is made exactly if the other piece's codes change where, and as, its values do."""

    def piece(rows, blocks):
        global_scale = stored[2][rows] if scale == "row" else stored[2]
        codes = stored[0].unflatten(1, (2, 8))[rows, blocks].flatten(1)
        return QTensor("nvfp4", codes, stored[1][rows, blocks], global_scale)

    for ours, theirs in itertools.product(PIECES, repeat=2):
        stored = [*pytree.tree_leaves(weight((8, 32), scale=scale)), None]
        target, other = piece(*ours), piece(*theirs)
        written, scaled = torch.zeros(2, 8, 2, dtype=torch.bool)
        written[ours] = True
        scaled[ours[0] if scale == "row" else ROWS[0]] = scale is not None
        if (scaled & ~written)[theirs].any():
            refused(target, other)
            continue
        expected = torch.zeros(8, 2, 16, dtype=torch.float64)
        expected[theirs] = decode(other).unflatten(1, (-1, 16))
        write(target)
        expected[ours] = decode(target).unflatten(1, (-1, 16))
        assert torch.equal(decode(other), expected[theirs].flatten(1)), (ours, theirs)


@pytest.mark.parametrize(
    "again",
    [
        lambda w: pytree.tree_map(lambda part: part, w),
        lambda w: pytree.tree_map(torch.Tensor.detach, w),
        lambda w: QTensor(w.format, w.codes, w.scales, w.global_scale),
        lambda w: w.to(w.device),
        copy.copy,
        traced(lambda w: w[:]),
    ],
    ids=["pytree", "detached", "rebuilt", "to", "copy", "compiled"],
)
def test_a_view_stays_one(again, device):
    torch.compiler.reset()
    w = weight(device=device)
    refused(again(w[:128]), w)
    layer = Linear(weight(device=device))
    view = again(layer.weight[:128])  # of which only the layer has the rest
    refused(view)


def test_a_row_under_an_expanded_scale():
    w = weight((8, 32))
    w = under(w.global_scale.expand(8, 1), w)
    refused(w[3], w)
    write(Linear(w[3:4]), w)


def test_copies_and_moves_are_free_to_change(device):
    w = weight()
    for other in (copy.deepcopy(w[:128]), pickle.loads(pickle.dumps(w[:128])), w[[1, 2]]):
        write(other, w)
    if device != "cpu":
        write(w[:128].to(device), w)
    whole, rows = copy.deepcopy((w, w[:128]))
    refused(rows, whole)


@pytest.mark.parametrize("scale", [None, "row"])
def test_fp8_block_cut_inside_a_block_follows_the_whole(scale, device):
    w = weight((300, 256), device, "fp8_block", scale)
    cut = w[5:200]
    part, returned = cut[10:20], traced(lambda w: w[5:200])(w)
    for target in (w, w[128:256], Linear(w)):
        write(target, returned)
        assert torch.equal(decode(cut), decode(w)[5:200])
        assert torch.equal(decode(part), decode(w)[15:25])
    for target in (cut, part, pytree.tree_map(lambda part: part, cut)):
        refused(target, w)


def test_a_state_dict_with_one_scale_tensor_for_two_layers(device):
    model = torch.nn.Sequential(*(Linear(weight().to("meta")) for _ in range(2)))
    state = torch.nn.Sequential(*(Linear(weight(device=device)) for _ in range(2))).state_dict()
    state["1.weight_global_scale"] = state["0.weight_global_scale"]
    model.load_state_dict(state, assign=True)
    assert model[0].weight_codes.data_ptr() == state["0.weight_codes"].data_ptr()
    write(model[0], model[1].weight)
    write(model[1], model[0].weight)


@pytest.mark.parametrize(
    "again",
    [lambda model: model, copy.deepcopy, lambda model: model._apply(torch.Tensor.detach)],
    ids=["assigned", "copied", "applied"],
)
def test_a_scale_that_is_assigned_to_a_second_layer(again):
    model = torch.nn.Sequential(Linear(weight()), Linear(weight()))
    write(model[0])
    model[1].weight_global_scale = model[0].weight_global_scale
    model = again(model)
    refused(model[0].weight)
    with pytest.raises(RuntimeError, match="shares its global scale"):
        model[0].load_state_dict(Linear(weight()).state_dict())


def test_fused_layers_leave_the_weights_that_they_were_built_from(device):
    weights = {name: weight(device=device) for name in ("gate_proj", "up_proj")}
    model = torch.nn.ModuleDict({name: Linear(w) for name, w in weights.items()})
    mxmm.fuse_projections(model)
    write(model.gate_proj, model.up_proj.weight, *weights.values())
    write(weights["up_proj"], model.up_proj.weight)


def test_experts_over_parts_of_one_weight_reload_apart(device):
    def weights(experts):
        return weight((experts, 64, 32), device), weight((experts, 32, 32), device)

    gate_up, down = weights(4)
    down = under(gate_up.global_scale, down)
    modules = [Experts(gate_up[at], down[at]) for at in (slice(2), slice(2, 4), slice(4))]
    for module in modules:
        others = [gate_up, down, *(m.down for m in modules if m is not module)]
        before, new = list(map(decode, others)), Experts(*weights(module.num_experts))
        module.load_state_dict(new.state_dict())
        assert torch.equal(decode(module.gate_up), decode(new.gate_up))
        assert torch.equal(decode(module.down), decode(new.down))
        assert all(map(torch.equal, map(decode, others), before))


def test_nothing_is_kept_alive():
    layer = Linear(weight())
    write(layer)
    gone = [weakref.ref(each) for each in (layer, layer.weight_codes.untyped_storage())]
    del layer
    assert [each() for each in gone] == [None, None]


def test_a_graph_sees_a_layer_over_a_view_reloaded(cuda):
    w, x = weight((256, 64), cuda), random_operand("bf16", (3, 64), cuda)
    layer = Linear(w[:128])
    graph, y = capture(lambda: layer(x))
    write(layer, w)
    graph.replay()
    Product(x, layer.weight).check(y)


def test_a_graph_writes_rows_under_their_shared_scale(cuda):
    cache, x = weight((8, 32), cuda), torch.zeros(2, 32, device=cuda)
    rows, expected = cache[2:4], decode(cache)
    graph, _ = capture(lambda: rows.copy_(quantize(x, "nvfp4", global_scale=rows.global_scale)))
    x.normal_()
    graph.replay()
    expected[2:4] = decode(quantize(x, "nvfp4", global_scale=cache.global_scale))
    assert torch.equal(decode(cache), expected)
