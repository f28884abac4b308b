"""`quantize` against the recipes in numpy. Each device must give those bytes, hence the other's."""

import math

import pytest
import torch
from support.recipes import (
    CASES,
    COMPUTE_GLOBAL,
    MX_RECIPES,
    SEARCHED,
    assert_same_bytes,
    misaligned,
    parts,
    varied,
    with_neighbours,
)
from support.recipes import quantize as expected_bytes
from support.reference import DTYPES, FORMATS, SPECS, decode, fit_k

import mxmm
from mxmm._tensor.formats import DENSE_IDS, PACKED_IDS


def check(x, format, recipe=None, global_scale="tensor"):
    q = mxmm.quantize(x, format, recipe=recipe, global_scale=global_scale)
    assert (q.format, q.shape, q.device) == (format, x.shape, x.device)
    note = f"{list(x.shape)} {x.stride()} {x.dtype}"
    assert_same_bytes(q, expected_bytes(x, format, recipe, global_scale), note)
    return q


# The default recipes, and mse, which has its own kernel.
KERNELS = [*((format, None) for format in FORMATS), *((format, "mse") for format in SEARCHED)]


@pytest.mark.parametrize(("format", "recipe"), CASES)
def test_recipes(format, recipe, device):
    for dtype in DTYPES.values():
        x = varied((2, 131, 288), device, dtype)
        given = [0.01 + torch.rand(shape, device=device) for shape in [(), (2, 1, 1), (131, 1)]]
        for global_scale in ("tensor", "row", *given):
            check(x, format, recipe, global_scale)


@pytest.mark.parametrize("format", FORMATS)
def test_round_trip_error(format, device):
    x = torch.randn(256, 512, device=device)
    error = (decode(mxmm.quantize(x, format)) - x).norm() / x.norm()
    limits = {"nvfp4": 0.1, "mxfp4": 0.12, "mxfp6_e2m3": 0.029}
    limits |= dict.fromkeys(["fp8_e5m2", "mxfp8_e5m2", "mxfp6_e3m2"], 0.055)
    assert error < limits.get(format, 0.028)


@pytest.mark.parametrize(("format", "recipe"), KERNELS)
def test_shapes(format, recipe, device):
    shapes = [(1, 1), (1, 464), (160, 2880), (130, 257), (3, 16416), (1100, 3), (300, 1, 48)]
    for *lead, k in [
        *shapes,
        (2, 3, 5, 40),
        (0, 32),
        (3, 0),
        (0, 3, 32),
        (2, 0, 32),
        (2, 0, 1, 32),
    ]:
        x = varied((*lead, fit_k(k, format)), device, torch.bfloat16)
        for global_scale in ("tensor", "row") if format in COMPUTE_GLOBAL else ("tensor",):
            check(x, format, recipe, global_scale)


@pytest.mark.parametrize("format", FORMATS)
def test_vector_is_one_row(format, device):
    x = varied((fit_k(300, format),), device)
    for mode in ("tensor", "row"):
        vector, row = (mxmm.quantize(v, format, global_scale=mode) for v in (x, x[None]))
        assert torch.equal(decode(vector), decode(row)[0])


def test_given_global_scale_broadcasts_over_many_dimensions(device):
    x = varied((2, 3, 4, 32), device)
    for shape in [(), (1,), (4, 1), (3, 1, 1), (2, 1, 4, 1)]:
        scale = 0.5 + torch.rand(shape, device=device)
        assert torch.equal(check(x, "nvfp4", None, scale).global_scale, scale)


@pytest.mark.parametrize(("format", "recipe"), KERNELS)
def test_strided_inputs(format, recipe, device):
    for dtype in DTYPES.values():
        x = varied((2, 160, 192), device, dtype)
        views = [x[0, :2, :32], x[..., 1:33], x[..., ::2], x[:, ::3], x.mT, misaligned(x)]
        views += [x[:1, :1].expand_as(x), x[..., :1].expand_as(x), x.transpose(0, 1)]
        for view in [*views, x.view(2, 4, 40, 192).transpose(0, 1)]:
            check(view, format, recipe, "row" if dtype == torch.float16 else "tensor")


@pytest.mark.parametrize(("format", "recipe"), CASES)
def test_whole_exponent_range(format, recipe, device):
    """Rows from subnormal to the largest fp32, with maxima on both sides of each recipe's steps."""
    steps = torch.tensor([1, 1.5, 1.75, 1.875, 1.9375], dtype=torch.float64)
    amax = with_neighbours((2.0 ** torch.arange(-148, 128).double()[:, None] * steps).float())
    amax = torch.cat([amax.flatten(), torch.tensor([torch.finfo().max])])[:, None]
    x = torch.cat([amax, amax * (2 * torch.rand(len(amax), 31) - 1)], 1).to(device)
    extremes = [torch.tensor(g, device=device) for g in (1e-45, 1e-38, 1.0, 1e30, 3e38)]
    for global_scale in ("tensor", "row", *extremes):
        check(x, format, recipe, global_scale)


@pytest.mark.parametrize(("format", "recipe"), KERNELS)
def test_every_16_bit_input(format, recipe, device):
    for dtype in (torch.bfloat16, torch.float16):
        x = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 32).to(device)
        for global_scale in ("tensor", "row", torch.ones((), device=device)):
            check(x, format, recipe, global_scale)


@pytest.mark.parametrize(("format", "recipe"), KERNELS)
def test_zeros(format, recipe, device):
    x = torch.zeros(3, 130, 256, device=device)
    x[1, :, 144:] = 0.01
    x[2] = -0.0
    for mode in ("tensor", "row"):
        values = decode(check(x, format, recipe, mode))  # NaN if a scale were not finite
        assert (values[x == 0] == 0).all()
        assert (values[x != 0] - 0.01).abs().max() < 0.002


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize(("format", "recipe"), KERNELS)
def test_inf_and_nan_spoil_only_their_block(format, recipe, special, device):
    spec = SPECS[format]
    spoilt = torch.zeros(260, 384, dtype=torch.bool, device=device)
    row, column = 131 - 131 % spec.block_rows, 217 - 217 % spec.block
    spoilt[row : row + spec.block_rows, column : column + spec.block] = True
    for dtype in DTYPES.values():
        clean = torch.ones(260, 384, device=device, dtype=dtype)
        x = clean.clone()
        x[131, 217] = special
        for layout, mode in [(x, "tensor"), (x, "row"), (misaligned(x), "tensor")]:
            values = check(layout, format, recipe, mode).dequantize()
            assert torch.equal(values.isnan(), spoilt)
            assert torch.equal(
                values[~spoilt], mxmm.quantize(clean, format, recipe=recipe).dequantize()[~spoilt]
            )


@pytest.mark.parametrize(("format", "recipe"), KERNELS)
def test_unusable_global_scale_gives_nan(format, recipe, device):
    scales = torch.tensor([0.5, 0, -0.0, -1, math.inf, math.nan], device=device)[:, None, None]
    x = torch.randn(6, 2, 64, device=device)
    x[:, 0] = 0
    values = check(x, format, recipe, scales).dequantize()
    assert values[0].isfinite().all()
    assert values[1:].isnan().all()


def test_known_values(device):
    one = torch.ones((), device=device)
    x = torch.full((16,), 6 * 2.0**-9, device=device)
    q = mxmm.quantize(x, "nvfp4", global_scale=one)
    assert q.scales.tolist() == [1]
    assert torch.equal(q.dequantize(), x)

    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 4, device=device)
    for format in ("nvfp4", "mxfp4"):
        values = mxmm.quantize(ties, format, global_scale=one).dequantize()
        assert values.tolist() == [6, 0, 1, 1, 2, 2, 4, 4] * 4

    x = torch.tensor([400.2, 272.15, 1e6, -1e38] * 4, device=device)
    values = mxmm.quantize(x, "fp8", global_scale=one).dequantize()
    assert values.tolist() == [416, 288, 448, -448] * 4


def test_default_recipes(device):
    x = varied((64, 256), device)
    for format in ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2"):
        default = mxmm.quantize(x, format).scales
        same = [torch.equal(default, check(x, format, recipe).scales) for recipe in MX_RECIPES]
        assert same == [False, False, True]


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        ("nvfp4", (8388609, 128)),
        ("fp8_block", (8388609, 128)),
        ("mxfp4", (1048577, 4096)),  # 2^32 elements and one row
        ("fp8", (524289, 4096)),
        ("fp8_group", (524289, 4099)),
    ],
)
def test_huge_matrix_equals_its_parts(format, shape, cuda):
    rows, columns = shape
    if torch.cuda.get_device_properties(cuda).total_memory < 70 << 30:
        pytest.skip("needs a GPU with 70 GiB")
    period = 384  # whole blocks, and no power of two, so that an offset that wraps is noticed
    piece = varied((period, columns), cuda, torch.bfloat16)
    x = piece.repeat(rows // period + 1, 1)[:rows]
    q = mxmm.quantize(x, format, global_scale="row")
    del x
    values = q.dequantize(torch.bfloat16)
    whole = rows - rows % period
    expected = check(piece, format, None, "row")
    for part in values[:whole].view(-1, period, columns).split(2**28 // piece.numel()):
        assert (part == expected.dequantize(torch.bfloat16)).all()
    last = check(piece[: rows - whole], format, None, "row")
    assert torch.equal(values[whole:], last.dequantize(torch.bfloat16))
    del q, values, part
    torch.cuda.empty_cache()  # other test processes share the GPU


def test_result_is_detached(device):
    weight = torch.nn.Parameter(torch.randn(4, 128, device=device))
    for format in FORMATS:
        assert not any(p.requires_grad for p in parts(check(weight, format)) if p is not None)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": "int4"}, ValueError, "format is 'int4'.*nvfp4"),
        ({"format": "bf16"}, ValueError, "format is 'bf16'"),
        ({"format": "fp8", "recipe": "mse"}, ValueError, r"recipe is 'mse'.*\['amax'\]"),
        ({"recipe": "even"}, ValueError, "recipe is 'even'; nvfp4"),
        ({"format": "mxfp4", "recipe": "amax"}, ValueError, "recipe is 'amax'.*rceil"),
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": torch.ones(4, 32).double()}, TypeError, "x is torch.float64.*float32"),
        ({"x": torch.ones(())}, ValueError, "x is a scalar"),
        ({"x": torch.ones(4, 24)}, ValueError, "K = 24.*multiple of 16"),
        ({"global_scale": "column"}, ValueError, "global_scale is 'column'.*'row'"),
        ({"global_scale": 2.0}, TypeError, "global_scale is 2.0.*fp32 tensor"),
        ({"global_scale": torch.ones(4)}, ValueError, r"shape \[4\].*\[4, 1\]"),
        ({"global_scale": torch.ones(1).half()}, TypeError, "global_scale is torch.float16"),
        ({"global_scale": torch.ones(1, device="meta")}, ValueError, "on meta but x is on cpu"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        mxmm.quantize(**{"x": torch.ones(4, 32), "format": "nvfp4"} | change)


def test_ops_check_their_arguments(device):
    x, ids, ops = torch.ones(4, 32, device=device), PACKED_IDS, torch.ops.mxmm
    for op, args, message in [
        (ops._quantize, (x, None, DENSE_IDS[torch.float16], 0), "packed format"),
        (ops._quantize, (x, None, ids["mxfp4"], 0), "recipe id 0"),
        (ops._quantize, (x, None, ids["mxfp4"], 257), "recipe id 257"),
        (ops._quantize, (x, None, ids["fp8_group"], 4), "recipe id 4"),
        (ops._quantize, (x[:, :31], None, ids["nvfp4"], 0), "K = 31"),
        (ops._quantize, (x, x[:3, :1], ids["fp8"], 0), "global_scale has shape"),
        (ops._quantize, (x[None, None], None, ids["fp8"], 0), "at most 3 dimensions"),
        (ops._global_scale, (x, ids["mxfp4"], False), "computes no global scale"),
        (ops._global_scale, (x.int(), ids["fp8"], False), "x is Int"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            op(*args)


def test_opcheck(device):
    ops = torch.ops.mxmm
    for x in (varied((2, 130, 32), device), varied((32, 16), device).mT, varied((32,), device)):
        for format in ("nvfp4", "fp8", "fp8_block"):
            q, format_id = mxmm.quantize(x, format), PACKED_IDS[format]
            torch.library.opcheck(ops._quantize.default, (x, q.global_scale, format_id, 0))
            torch.library.opcheck(
                ops._dequantize.default, (*parts(q), format_id, DENSE_IDS[x.dtype])
            )
        for per_row in (False, True):
            torch.library.opcheck(ops._global_scale.default, (x, PACKED_IDS["fp8"], per_row))


def test_compiles_once_for_any_number_of_rows(device):
    def round_trips(x, scale):
        cases = [("nvfp4", "tensor"), ("fp8", "row"), ("mxfp4", scale), ("fp8_group", "tensor")]
        tensors = [mxmm.quantize(x, format, global_scale=mode) for format, mode in cases]
        return tensors, [tensor.dequantize() for tensor in tensors]

    torch.compiler.reset()
    compiled = torch.compile(round_trips, fullgraph=True, dynamic=True, backend="aot_eager")
    scale = torch.tensor(0.3, device=device)
    for rows in (2, 17, 300):
        x = varied((rows, 256), device)
        with torch.compiler.set_stance("default" if rows == 2 else "fail_on_recompile"):
            tensors, values = compiled(x, scale)
        expected_tensors, expected_values = round_trips(x, scale)
        for tensor, expected in zip(tensors, expected_tensors, strict=True):
            assert_same_bytes(tensor, parts(expected))
        torch.testing.assert_close(values, expected_values, rtol=0, atol=0)


@pytest.mark.parametrize(("format", "recipe"), KERNELS)
def test_graph_replay_follows_the_input(format, recipe, cuda):
    x = varied((130, 256), cuda, torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = mxmm.quantize(x, format, recipe=recipe)
        values = q.dequantize()
    for size in (100, 0.01):  # a maximum left over from the larger input would show
        x.copy_(size * torch.randn_like(x))
        graph.replay()
        assert_same_bytes(q, expected_bytes(x, format, recipe))
        assert torch.equal(values, q.dequantize())


def test_parts_on_two_devices_are_refused(cuda):
    x, scale = torch.ones(4, 32), torch.ones((), device=cuda)
    with pytest.raises(RuntimeError, match="global_scale is on cuda:0 but x is on cpu"):
        torch.ops.mxmm._quantize(x, scale, PACKED_IDS["fp8"], 0)
