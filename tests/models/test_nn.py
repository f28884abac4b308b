"""mxmm.nn.Linear: computing, moving, saving and loading."""

import copy
import io
import itertools

import pytest
import safetensors.torch
import torch
from support.harness import capture
from support.reference import FORMATS, Product, decode, fit_k, random_operand
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import prune
from torch.optim import swa_utils

import mxmm
from mxmm.nn import Linear


def random_layer(format, device="cpu", global_scale="tensor", n=130):
    weight = random_operand(format, (n, 256), device, global_scale)
    return Linear(weight, torch.randn(n, device=device))


def same(layer, other):
    weights = [decode(each.weight).cpu() for each in (layer, other)]
    return torch.equal(*weights) and torch.equal(layer.bias.cpu(), other.bias.cpu())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_from_linear(format, bias, device):
    dense = torch.nn.Linear(256, 130, bias, device, torch.bfloat16).eval()
    layer = Linear.from_linear(dense, format)
    assert (layer.in_features, layer.out_features, layer.training) == (256, 130, False)
    assert f"bias={bias}, format={format}" in repr(layer)
    assert torch.equal(decode(layer.weight), decode(mxmm.quantize(dense.weight, format)))
    x = random_operand("bf16", (2, 3, 256), device)
    Product(x, layer.weight, dense.bias).check(layer(input=x))
    layer.float()
    assert {parameter.dtype for parameter in dense.parameters()} == {torch.bfloat16}


def test_from_linear_passes_options_on():
    dense = torch.nn.Linear(64, 8)
    assert Linear.from_linear(dense, "fp8", global_scale="row").weight.global_scale.shape == (8, 1)
    scales = Linear.from_linear(dense, "mxfp8", recipe="floor").weight.scales
    assert torch.equal(scales, mxmm.quantize(dense.weight, "mxfp8", recipe="floor").scales)
    assert not torch.equal(scales, mxmm.quantize(dense.weight, "mxfp8").scales)


def test_layers_given_one_global_scale_load_apart():
    dense, scale = torch.nn.Linear(256, 130), torch.tensor(2.0)
    first, second = (Linear.from_linear(dense, "fp8", global_scale=scale) for _ in range(2))
    first.load_state_dict(random_layer("fp8").state_dict())
    assert second.weight.global_scale == scale == 2


def test_bias_that_a_wrapper_computes():
    layer, x = random_layer("fp8"), random_operand("bf16", (3, 256))
    prune.l1_unstructured(layer, "bias", 0.5)
    Product(x, layer.weight, layer.bias).check(layer(x))


def test_bad_arguments():
    w = random_operand("fp8", (8, 32))
    for call, error, message in [
        (lambda: Linear(32, 8), TypeError, "weight is a int.*from_linear"),
        (lambda: Linear(w.mT), ValueError, "not transposed"),
        (lambda: Linear(w[None]), ValueError, "must be a matrix"),
        (lambda: Linear(w, True), TypeError, "bias is a bool"),
        (lambda: Linear(w, torch.ones(7)), ValueError, r"bias has shape \[7\]"),
        (lambda: Linear.from_linear(torch.nn.Embedding(8, 32), "fp8"), TypeError, "Embedding"),
        (lambda: Linear.from_linear(torch.nn.Linear(24, 8), "nvfp4"), ValueError, "multiple of 16"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("format", FORMATS)
def test_casts_change_only_the_bias(format, device):
    layer = random_layer(format, device)
    model, before = torch.nn.Sequential(layer), list(layer.buffers())
    for cast, dtype in [
        (model.half, torch.float16),
        (model.double, torch.float64),
        (lambda: model.type(torch.float32), torch.float32),
        (lambda: model.to(device, torch.bfloat16), torch.bfloat16),
    ]:
        cast()
        assert layer.bias.dtype == dtype
        assert all(now is old for now, old in zip(layer.buffers(), before, strict=True))


def test_moves_between_devices_with_a_cast(device):
    original = random_layer("fp8_block")
    layer = copy.deepcopy(original).to(device, torch.float16)
    assert layer.weight_codes.data_ptr() != original.weight_codes.data_ptr()
    x = random_operand("fp16", (3, 256), device)
    Product(x, original.weight.to(device), layer.bias).check(layer(x))
    assert torch.equal(decode(layer.cpu().weight), decode(original.weight))


def stored(codes, scales=None, global_scale=None, dtype=torch.uint8):
    """A state dict written out by hand, whose one row starts with the given bytes."""
    state = {"weight_codes": torch.tensor([codes], dtype=torch.uint8).view(dtype)}
    if scales is not None:
        kind = torch.uint8 if isinstance(scales, int) else torch.float32
        state["weight_scales"] = torch.tensor([[scales]], dtype=kind)
    if global_scale is not None:
        state["weight_global_scale"] = torch.tensor(global_scale)
    return {**state, "bias": torch.tensor([100.0])}


# Files that users have saved look like this. Add to the table; never change a row.
STORED = {
    "nvfp4": (stored([0x72] + [0] * 7, 0x40, 0.25), [0.5, 3]),
    "mxfp4": (stored([0x72] + [0] * 15, 128), [2, 12]),
    "mxfp8": (stored([0x38, 0xC4] + [0] * 30, 126), [0.5, -1.5]),
    "fp8": (stored([0x38, 0xC4], None, 0.25), [0.25, -0.75]),
    "fp8_e5m2": (stored([0x38, 0xC4], None, 0.25, torch.float8_e5m2), [0.125, -1]),
    "fp8_block": (stored([0x38, 0xC4], 0.5), [0.5, -1.5]),
    "fp8_group": (stored([0x38, 0xC4], 0.5), [0.5, -1.5]),
    "mxfp6_e2m3": (stored([0x08, 0x0D] + [0] * 22, 128), [2, -6]),
    "mxfp6_e3m2": (stored([0x08, 0x0D] + [0] * 22, 128, None, torch.int8), [1, -8]),
    "mxfp8_e5m2": (stored([0x38, 0xC4] + [0] * 30, 126, None, torch.float8_e5m2), [0.25, -2]),
}


@pytest.mark.parametrize("format", FORMATS)
def test_stored_layout_is_stable(format):
    state, weights = STORED[format]
    k = fit_k(2, format)
    layer = Linear.from_linear(torch.nn.Linear(k, 1), format)
    layer.load_state_dict(state)
    assert (layer(torch.eye(2, k)).flatten() - 100).tolist() == weights
    layouts = [
        {key: (t.dtype, t.shape) for key, t in s.items()} for s in (layer.state_dict(), state)
    ]
    assert layouts[0] == layouts[1]


@pytest.mark.parametrize("format", FORMATS)
def test_round_trip_through_files(format, device, tmp_path):
    saved = torch.nn.Sequential(random_layer(format, device))
    safetensors.torch.save_file(saved.state_dict(), tmp_path / "a.safetensors")
    torch.save(saved.state_dict(), tmp_path / "a.pt")
    for state in (
        safetensors.torch.load_file(tmp_path / "a.safetensors"),
        torch.load(tmp_path / "a.pt"),
    ):
        loaded = torch.nn.Sequential(random_layer(format, device))
        loaded.load_state_dict(state)
        assert same(loaded[0], saved[0])


@pytest.mark.parametrize("options", [{}, {"assign": True}, {"strict": False}], ids=str)
def test_another_format_is_refused_and_changes_nothing(options):
    for (ours, theirs), scale in itertools.product(itertools.permutations(FORMATS, 2), [None, ()]):
        layer, state = (
            random_layer(ours, "cpu", scale),
            random_layer(theirs, "cpu", scale).state_dict(),
        )
        before = copy.deepcopy(layer)
        with pytest.raises(RuntimeError, match=f"cannot load weight_\\* as {ours}"):
            layer.load_state_dict(state, **options)
        assert same(layer, before), (ours, theirs)


@pytest.mark.parametrize("strict", [True, False])
def test_damaged_state_is_refused_and_changes_nothing(strict):
    model, good = (torch.nn.Sequential(random_layer("nvfp4")) for _ in range(2))
    before, good = copy.deepcopy(model[0]), good.state_dict()
    cases = [
        ({key: t for key, t in good.items() if key != lost}, f"{lost} is missing")
        for lost in ("0.weight_codes", "0.weight_scales", "0.weight_global_scale")
    ]
    cases += [
        ({**good, "0.weight_global_scale": torch.ones(()).half()}, "global_scale is torch.float16"),
        ({**good, "0.weight_global_scale": torch.ones(130, 1)}, "must broadcast"),
        ({**good, "0.bias": torch.ones(129)}, "bias has shape"),
        (random_layer("nvfp4", n=131).state_dict(prefix="0."), "131"),
    ]
    for state, message in cases:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state, strict=strict)
        assert same(model[0], before), message


def test_state_without_a_packed_weight_reports_its_keys():
    layer, dense = random_layer("fp8"), torch.nn.Linear(256, 130).state_dict()
    result = layer.load_state_dict({"bias": dense["bias"], "other": dense["weight"]}, strict=False)
    assert result.missing_keys == ["weight_codes", "weight_global_scale"]
    assert result.unexpected_keys == ["other"]
    with pytest.raises(RuntimeError, match="weight is dense"):
        layer.load_state_dict(dense, strict=False)


@pytest.mark.parametrize("format", FORMATS)
def test_meta_layer_takes_saved_tensors_as_they_are(format, device):
    saved = random_layer(format, device, "row")
    layer = Linear.from_linear(torch.nn.Linear(256, 130, device="meta"), format)
    with pytest.raises(RuntimeError, match="assign=True"):
        layer.load_state_dict(saved.state_dict())
    layer.load_state_dict(saved.state_dict(), assign=True)
    assert layer.weight_codes.data_ptr() == saved.weight_codes.data_ptr()
    x = random_operand("bf16", (3, 256), device)
    Product(x, saved.weight, saved.bias).check(layer(x))


def test_meta_layer_can_be_allocated_and_then_loaded(device):
    saved = random_layer("nvfp4")
    layer = Linear.from_linear(torch.nn.Linear(256, 130, device="meta"), "nvfp4")
    layer.to_empty(device=device).load_state_dict(saved.state_dict())
    assert same(layer, saved)


@pytest.mark.parametrize("format", FORMATS)
def test_graph_sees_weights_loaded_after_capture(format, cuda):
    layer, loaded, copied = (random_layer(format, cuda) for _ in range(3))
    x = random_operand("bf16", (3, 256), cuda)
    graph, y = capture(lambda: layer(x))
    layer.load_state_dict({key: tensor.cpu() for key, tensor in loaded.state_dict().items()})
    graph.replay()
    Product(x, loaded.weight, loaded.bias).check(y)
    layer.weight.copy_(copied.weight)
    graph.replay()
    Product(x, copied.weight, loaded.bias).check(y)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_e5m2", "fp8_block", "mxfp6_e3m2"])
def test_compiles_once_and_sees_new_weights(format, device):
    torch.compiler.reset()
    layer, counter = random_layer(format, device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for m in (2, 3, 16, 17, 300):
        layer.load_state_dict(random_layer(format).state_dict())
        x = random_operand("bf16", (m, 256), device)
        Product(x, layer.weight, layer.bias).check(compiled(x))
    assert counter.frame_count == 1


def test_compiled_with_cuda_graphs(cuda):
    torch.compiler.reset()
    layer = random_layer("nvfp4", cuda)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warm-up, recording, then replays
        x = random_operand("bf16", (3, 256), cuda)
        with torch.no_grad():
            Product(x, layer.weight, layer.bias).check(compiled(x))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_e5m2", "mxfp6_e3m2"])
def test_exports(format):
    layer, x = random_layer(format), random_operand("bf16", (3, 256))
    Product(x, layer.weight, layer.bias).check(torch.export.export(layer, (x,)).module()(x))


@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.9)], ids=["swa", "ema"])
def test_averaging_a_model_leaves_its_bytes(average):
    layer = random_layer("nvfp4")
    averaged = swa_utils.AveragedModel(layer, multi_avg_fn=average)
    for _ in range(3):
        averaged.update_parameters(layer)
    assert same(averaged.module, layer)


def test_a_state_dict_of_parameters_needs_no_allow_list():
    layer, other, file = random_layer("nvfp4"), random_layer("nvfp4"), io.BytesIO()
    torch.save(layer.state_dict(keep_vars=True), file)
    file.seek(0)
    other.load_state_dict(torch.load(file))
    assert same(other, layer)
    assert {type(tensor) for tensor in layer.state_dict().values()} == {torch.Tensor}


def test_casts_that_swap_parameters():
    layer = random_layer("nvfp4")
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert same(copy.deepcopy(layer).double().float(), layer)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
