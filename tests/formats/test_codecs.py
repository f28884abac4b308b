"""Every code and every rounding boundary, against ml_dtypes, and dequantising in any layout."""

import numpy as np
import pytest
import torch
from support.recipes import SEARCHED, assert_same_bytes, largest, misaligned, with_neighbours
from support.recipes import quantize as expected_bytes
from support.reference import (
    DTYPES,
    E2M1,
    E4M3,
    FORMATS,
    SPECS,
    decode,
    encode,
    fit_k,
    pack,
    random_operand,
    table,
    unpack,
)

import mxmm
from mxmm import QTensor
from mxmm._tensor.formats import DENSE_IDS, PACKED_IDS


def assert_identical(actual, expected):
    """Equal values, with zeros of the same sign, or NaN on both sides."""
    expected = expected.to(actual.device)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all()


def dequantized(tensor, dtype):
    """Two fp32 products, then a cast."""
    values = decode(QTensor(tensor.format, tensor.codes, tensor.scales)).float()
    return (values if tensor.global_scale is None else values * tensor.global_scale).to(dtype)


def boundaries(kind):
    """The positive values of a type and the ties between them, up to twice the largest."""
    values = table(kind)
    values = values[values.isfinite() & (values >= 0)].unique().float()
    values = torch.cat([values, 2 * values[-1:] - values[-2:-1], 2 * values[-1:]])
    return torch.cat([values[1:], (values[:-1] + values[1:]) / 2])


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_under_every_scale(format, device):
    spec = SPECS[format]
    codes = (torch.arange(256) % 2**spec.bits).byte()
    codes = pack(torch.stack([codes, codes.roll(1)]).repeat(256, 1), format).to(device)
    scales = None
    if spec.scale is np.float32:
        scales = torch.logspace(-149, 127, 1024 // spec.block_rows, 2).view(-1, 2).to(device)
    elif spec.scale:
        scales = (torch.arange(512) // 2).byte()[:, None].repeat(1, 256 // spec.block).to(device)
    for dtype in DTYPES.values():
        expected = dequantized(QTensor(format, codes, scales), dtype)
        for layout in (codes, misaligned(codes)):
            assert_identical(QTensor(format, layout, scales).dequantize(dtype), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_and_boundary(dtype, device):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).to(device)
    widened = torch.ops.mxmm._dequantize(
        values, None, None, DENSE_IDS[dtype], DENSE_IDS[torch.float32]
    )
    assert_identical(widened, values.float())

    exact = values[values.isfinite() & (values >= 0)].cpu().double().unique()
    exact = torch.cat([exact, 2 * exact[-1:] - exact[-2:-1]])
    wide = with_neighbours(((exact[:-1] + exact[1:]) / 2).float())
    wide = torch.cat([wide, -wide, widened.cpu(), torch.tensor([3.4e38, 1e-45])])[:, None]
    ones = encode(np.ones((len(wide), 8)), E4M3).to(device)
    for codes in (ones, misaligned(ones)):
        narrowed = QTensor("fp8", codes, None, wide.to(device)).dequantize(dtype)
        assert_identical(narrowed, wide.to(dtype).expand(-1, 8))


@pytest.mark.parametrize("format", FORMATS)
def test_every_rounding_boundary(format, device):
    spec = SPECS[format]
    top = float(largest(spec.element))
    values = torch.cat([with_neighbours(boundaries(spec.element)), torch.tensor([0, 1e-45, 1e-30])])
    if spec.scale:
        values = values[values <= top]
    # Each value visits every place of a word. The largest code's value pins the scale at 1.
    x = torch.cat([values, -values])[:, None].repeat(1, 32)
    x[:, ::16] = top
    expected = encode(x.clamp(-top, top), spec.element)
    recipe = "floor" if format.startswith("mx") else None
    for layout in (x.to(device), misaligned(x.to(device))):
        q = mxmm.quantize(layout, format, recipe=recipe, global_scale=layout.new_ones(()))
        assert torch.equal(unpack(q.codes, format).cpu(), expected)


@pytest.mark.parametrize("format", [*SEARCHED, "fp8", "fp8_e5m2"])
def test_quotients_beside_ties(format, device):
    """A division that is off in its last place moves some of these across a boundary."""
    element = SPECS[format].element
    ties = boundaries(element)
    ties = ties[ties <= float(largest(element))]
    rows = 4096 if element is E2M1 else 256
    g = torch.logspace(-140, 105, rows, 2)[:, None] * (1 + torch.rand(rows, 1))
    g[::4] = (g[::4].view(torch.int32) | 0x7FFFFF).view(torch.float32)  # hardest to invert
    x = with_neighbours((ties * g).clamp(min=1e-44), 2)
    x = torch.nn.functional.pad(x, (0, -x.shape[1] % 30)).view(rows, -1, 15)
    top = (float(largest(element)) * g)[:, None].expand(-1, x.shape[1], 1)
    x = torch.cat([top, x], -1).flatten(1) * torch.randn(rows, 1).sign()
    q = mxmm.quantize(x.to(device), format, global_scale=g.to(device))
    assert_same_bytes(q, expected_bytes(x, format, None, g))


def test_every_nvfp4_scale_boundary(device):
    x = with_neighbours(6 * boundaries(E4M3), 2)[:, None].repeat(1, 16)
    q = mxmm.quantize(x.to(device), "nvfp4", global_scale=torch.ones((), device=device))
    assert torch.equal(q.scales.cpu(), encode((x[:, :1] / 6).clamp(2**-9, 448), E4M3))
    assert q.scales.unique().tolist() == list(range(1, 127))


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_shapes(format, device):
    shapes = [(5,), (1, 464), (130, 257), (3, 129, 136), (2, 3, 5, 40), (3, 16416), (700, 4)]
    for *lead, k in [*shapes, (0, 32), (3, 0), (0, 3, 32)]:
        for mode, dtype in zip((None, "tensor", "row"), DTYPES.values(), strict=True):
            q = random_operand(format, (*lead, fit_k(k, format)), device, mode)
            assert_identical(q.dequantize(dtype), dequantized(q, dtype))


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_strided_parts(format, device):
    q = random_operand(format, (2, 131, 288), device, "row")
    layouts = [
        misaligned,
        lambda part: part.mT.contiguous().mT,
        lambda part: torch.nn.functional.pad(part, (0, 16))[..., :-16],
        lambda part: part[:1, :1].expand_as(part),
    ]
    for layout in layouts:
        for name in ("codes", "scales", "global_scale"):
            parts = {"codes": q.codes, "scales": q.scales, "global_scale": q.global_scale}
            if parts[name] is not None:
                view = QTensor(format, **parts | {name: layout(parts[name])})
                assert_identical(view.dequantize(torch.bfloat16), dequantized(view, torch.bfloat16))


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_many_rows_to_16_bits(format, cuda):
    """Smaller matrices take a kernel of their own."""
    q = random_operand(format, (2, 700, 1056), cuda, "row")
    by_columns = None if q.scales is None else q.scales.mT.contiguous().mT
    for dtype, scales in [(torch.bfloat16, q.scales), (torch.float16, by_columns)]:
        values = QTensor(format, q.codes, scales, q.global_scale).dequantize(dtype)
        assert_identical(values, dequantized(q, dtype))


def test_dequantize_op_checks_its_arguments(device):
    q = random_operand("mxfp4", (4, 64), device)
    op, mxfp4, fp32 = torch.ops.mxmm._dequantize, PACKED_IDS["mxfp4"], DENSE_IDS[torch.float32]
    for args, message in [
        ((q.codes, q.scales, None, mxfp4, mxfp4), "out_format is mxfp4"),
        ((q.codes, q.scales, None, 99, fp32), "format id 99"),
        ((q.codes, None, None, mxfp4, fp32), "needs scales"),
        ((q.codes, q.scales[:3], None, mxfp4, fp32), r"scales has shape \[3, 2\]"),
        ((q.codes, q.scales.to("meta"), None, mxfp4, fp32), "scales is on meta"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            op(*args)
