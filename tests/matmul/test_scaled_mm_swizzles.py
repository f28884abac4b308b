"""scaled_mm on the layouts of scales that newer releases of torch name, and on unknown enums."""

import itertools

import pytest
import torch
from support.harness import among_nans, capture
from support.reference import Product, assert_within, exact_operand
from support.scaled import E8M0, KINDS, make, problem, side
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import ScalingType, SwizzleType

import mxmm
from mxmm import QTensor

needs_swizzles = pytest.mark.skipif(
    not all(hasattr(SwizzleType, f"SWIZZLE_{name}") for name in ("32_8", "MN_K4", "128")),
    reason="this torch lacks the newer swizzles",
)
# A swizzle, the kind of operand, and the number of codes under a scale.
LAYOUTS = [
    ("SWIZZLE_MN_K4", "mxfp8", 32),
    ("SWIZZLE_MN_K4", "e5m2_mxfp8", 32),
    ("SWIZZLE_MN_K4", "mxfp8", 128),
    ("SWIZZLE_MN_K4", "e5m2_mxfp8", 128),
    ("SWIZZLE_32_8", "mxfp8", 32),
    ("SWIZZLE_32_8", "mxfp4", 32),
    ("SWIZZLE_128", "mxfp8", 32),
    ("SWIZZLE_128", "mxfp4", 32),
    ("SWIZZLE_128", "nvfp4", 16),
    ("SWIZZLE_128", "two_level", 16),
]
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)
some_layouts = pytest.mark.parametrize("layout", [LAYOUTS[2], LAYOUTS[5], LAYOUTS[9]], ids=str)


def swizzled(scales, name, block, padding=0xFF):
    """Each scale at its offset. By default the padding is NaN."""
    rows, columns = scales.shape
    r, c = (torch.arange(size, device=scales.device) for size in scales.shape)
    r = r[:, None]
    if name == "SWIZZLE_32_8":
        tile = r // 32 * -(-columns // 8) + c // 8
        offsets = tile * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
        size = -(-rows // 32) * -(-columns // 8) * 256
    else:
        run, height = (4, rows + -rows % 4) if name == "SWIZZLE_MN_K4" else (128 // block, rows)
        offsets, size = (c // run * height + r) * run + c % run, -(-columns // run) * run * height
    flat = scales.new_full((size,), padding)
    flat[offsets] = scales
    return flat


def swizzled_problem(layout, m, n, k, device="cpu"):
    """The keywords of a product that every kernel gets exactly, and its value."""
    name, kind, block = layout
    args, operands = {"output_dtype": torch.float32}, []
    for letter, rows in (("a", m), ("b", n)):
        q = make(kind, (rows, k), device, exact_operand)
        scales = q.scales[:, ::4] if block == 128 else q.scales
        if block == 128:
            q = QTensor(q.format, q.codes, scales.repeat_interleave(4, 1)[:, : k // 32])
        args |= side(letter, kind, q, 0)
        level = {
            f"scale_{letter}": swizzled(scales, name, block).view(KINDS[kind][3]),
            f"scale_recipe_{letter}": getattr(ScalingType, f"BlockWise1x{block}"),
            f"swizzle_{letter}": getattr(SwizzleType, name),
        }
        for key, value in level.items():
            args[key] = [value, *args[key][1:]] if kind == "two_level" else value
        operands.append(q)
    return args, Product(*operands).expected


@needs_swizzles
def test_the_layouts_are_those_of_torchs_own_tests():
    theirs = pytest.importorskip("torch.testing._internal.common_quantized")
    for size in [(1, 1), (32, 8), (70, 13)]:
        scales = torch.randint(1, 255, size, dtype=torch.uint8)
        for name, block, expected in [
            ("SWIZZLE_32_8", 32, theirs.to_blocked(scales, swizzle_32_8=True)),
            ("SWIZZLE_128", 32, theirs.to_mx_swizzled_gfx1250(scales, 32)),
            ("SWIZZLE_128", 16, theirs.to_mx_swizzled_gfx1250(scales, 16)),
            ("SWIZZLE_MN_K4", 32, theirs.to_mnk4(scales.view(E8M0).float()).view(torch.uint8)),
        ]:
            assert torch.equal(swizzled(scales, name, block, 0), expected), (name, size)


@needs_swizzles
@every_layout
def test_values(layout, device):
    # At the third size no layout has padding, so only values show a swizzle that is ignored.
    for m, n, k in [(1, 1, 32), (5, 70, 672), (32, 64, 1024), (0, 16, 128), (3, 16, 0)]:
        args, expected = swizzled_problem(layout, m, n, k, device)
        assert_within(mxmm.scaled_mm(**args), expected, note=f"{m} x {n} x {k}")


@needs_swizzles
@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[2], LAYOUTS[4], LAYOUTS[6]], ids=str)
def test_other_shapes_strides_and_a_short_last_block(layout, device):
    args, expected = swizzled_problem(layout, 32, 64, 1024, device)
    scales = args["scale_a"].view(torch.uint8)
    for other in (scales.view(32, -1), among_nans(scales, offset=1), among_nans(scales, step=2)):
        assert_within(mxmm.scaled_mm(**args | {"scale_a": other}), expected)
    y = mxmm.scaled_mm(**args | {"mat_a": args["mat_a"][:, :1008], "mat_b": args["mat_b"][:1008]})
    args["mat_a"].view(torch.uint8)[:, 1008:] = 0
    assert_within(y, mxmm.scaled_mm(**args).double())


@needs_swizzles
@some_layouts
def test_one_graph_serves_every_row_count(layout, device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(mxmm.scaled_mm, fullgraph=True, dynamic=True, backend=counter)
    for m in (5, 2, 32, 33):
        args, expected = swizzled_problem(layout, m, 130, 672, device)
        assert_within(compiled(**args), expected, note=f"M = {m}")
    assert counter.frame_count == 1


@needs_swizzles
@some_layouts
def test_a_captured_call_follows_its_scales(layout, cuda):
    args, expected = swizzled_problem(layout, 20, 64, 512, cuda)
    scales = torch.utils._pytree.tree_leaves(args["scale_a"])[0].view(torch.uint8)
    right = scales.clone()
    scales.zero_()
    graph, y = capture(lambda: mxmm.scaled_mm(**args))
    scales.copy_(right)
    graph.replay()
    assert_within(y, expected)


@needs_swizzles
def test_a_swizzle_that_does_not_fit_is_refused():
    mnk4, tiled = SwizzleType.SWIZZLE_MN_K4, SwizzleType.SWIZZLE_32_8
    for kind, swizzle, error, message in [
        ("nvfp4", mnk4, ValueError, "no layout for BlockWise1x16"),
        ("nvfp4", tiled, ValueError, "no layout for BlockWise1x16"),
        ("1x128", tiled, ValueError, "no layout for BlockWise1x128"),
        ("128x128", mnk4, ValueError, "no layout for BlockWise128x128"),
        ("1x128", mnk4, TypeError, "BlockWise1x128 needs a tensor of torch.float8_e8m0fnu"),
        ("mxfp8", mnk4, ValueError, "in SWIZZLE_MN_K4, 8 x 16 scales are padded to 128 elements"),
    ]:
        with pytest.raises(error, match=message):
            mxmm.scaled_mm(**problem((kind, kind), 8, 128, 512)[2] | {"swizzle_a": swizzle})


@pytest.mark.parametrize("kind", ["tensor", "row", "1x128", "128x128", "mxfp8", "two_level"])
def test_an_unknown_enum_is_refused_in_any_position(kind):
    _, _, args = problem((kind, kind), 128, 128, 512)
    for letter, (name, enum) in itertools.product(
        "ab", [("swizzle", SwizzleType), ("scale_recipe", ScalingType)]
    ):
        key = f"{name}_{letter}"
        values = args[key] if isinstance(args[key], list) else [args[key]]
        for at, unknown in itertools.product(range(len(values)), (7, 99)):
            with pytest.raises(ValueError, match=f"{key} .*{unknown}"):
                mxmm.scaled_mm(**args | {key: [*values[:at], enum(unknown), *values[at + 1 :]]})
