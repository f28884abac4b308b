"""What the formats mean, stated apart from the library: ml_dtypes tables and float64 arithmetic.

Random data comes from torch's global generator, which conftest.py seeds before each test.
"""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

from mxmm import QTensor, quantize

E2M1, E4M3, E5M2 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E2M3, E3M2 = ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn
E8M0 = ml_dtypes.float8_e8m0fnu


class Spec(NamedTuple):
    element: type
    scale: type | None = None
    block: int = 1
    block_rows: int = 1

    @property
    def bits(self):
        return ml_dtypes.finfo(self.element).bits

    @property
    def k_multiple(self):
        return self.block if self.scale in (E4M3, E8M0) else 1


SPECS = {
    "nvfp4": Spec(E2M1, E4M3, 16),
    "mxfp4": Spec(E2M1, E8M0, 32),
    "mxfp8": Spec(E4M3, E8M0, 32),
    "fp8": Spec(E4M3),
    "fp8_e5m2": Spec(E5M2),
    "fp8_block": Spec(E4M3, np.float32, 128, 128),
    "fp8_group": Spec(E4M3, np.float32, 128),
    "mxfp6_e2m3": Spec(E2M3, E8M0, 32),
    "mxfp6_e3m2": Spec(E3M2, E8M0, 32),
    "mxfp8_e5m2": Spec(E5M2, E8M0, 32),
}
FORMATS = list(SPECS)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@functools.cache
def table(kind, device="cpu"):
    """The float64 value of every code of an ml_dtypes type."""
    codes = np.arange(2 ** ml_dtypes.finfo(kind).bits, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(codes.view(kind).astype(np.float64)).to(device)


def encode(values, kind):
    """The codes (uint8, one each) that ml_dtypes rounds `values` to; the floats for np.float32."""
    values = np.asarray(values, dtype=np.float32).astype(kind)
    return torch.from_numpy(values if kind is np.float32 else values.view(np.uint8))


def pack(codes, format):
    """Packs one code per byte into the format's layout, a little-endian bit stream."""
    if SPECS[format].bits == 6:
        a, b, c, d = (codes[..., i::4] for i in range(4))
        return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -1).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4 if SPECS[format].bits == 4 else codes


def unpack(codes, format):
    """One code per byte."""
    if SPECS[format].bits == 4:
        return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    if SPECS[format].bits == 6:
        a, b, c = (codes[..., i::3] for i in range(3))
        return torch.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], -1).flatten(-2) & 63
    return codes


def decode(tensor):
    """The exact float64 values of a QTensor or dense tensor, on its device."""
    if not hasattr(tensor, "codes"):
        return tensor.detach().double()
    spec = SPECS[tensor.format]
    values = table(spec.element, tensor.device)[unpack(tensor.codes, tensor.format).int()]
    if spec.scale is not None:
        scales = tensor.scales.detach()
        if spec.scale is not np.float32:
            scales = table(spec.scale, tensor.device)[scales.int()]
        if spec.block_rows > 1 and values.ndim > 1:
            scales = scales.repeat_interleave(spec.block_rows, -2)[..., : values.shape[-2], :]
        values *= scales.repeat_interleave(spec.block, -1)[..., : values.shape[-1]]
    if tensor.global_scale is not None:
        values *= tensor.global_scale.detach()
    return values.mT if tensor.transposed else values


def scales_shape(format, shape):
    spec = SPECS[format]
    rows = [-(-size // spec.block_rows) for size in shape[-2:-1]]
    return (*shape[:-2], *rows, -(-shape[-1] // spec.block))


def fit_k(k, *formats):
    """`k` rounded up to a size that all the formats allow. Dense formats allow any."""
    multiple = max(SPECS[format].k_multiple if format in SPECS else 1 for format in formats)
    return -(-k // multiple) * multiple


def _draw(pool, shape, device):
    return pool.to(device)[torch.randint(len(pool), shape, device=device, dtype=torch.int32)]


def _assemble(format, shape, device, elements, scales, global_scale, global_scales):
    """A QTensor whose codes and scales are drawn from the given numbers."""
    spec = SPECS[format]
    codes = pack(_draw(encode(elements, spec.element), shape, device), format)
    scales = spec.scale and _draw(encode(scales, spec.scale), scales_shape(format, shape), device)
    if global_scale is not None:
        shapes = {"tensor": (), "matrix": (*shape[:-2], 1, 1), "row": (*shape[:-1], 1)}
        global_shape = shapes.get(global_scale, global_scale)
        global_scale = _draw(encode(global_scales, np.float32), global_shape, device)
    return QTensor(format, codes, scales, global_scale)


def random_operand(format, shape, device="cpu", global_scale=None):
    """Roughly normal values: a dense tensor for "bf16", "fp16" or "fp32", else a QTensor.

    A QTensor is built from raw bytes, with block scales that vary from 1/8 to 2. `global_scale` is
    None, "tensor", "matrix", "row" or a shape; dense tensors ignore it.
    """
    if format in DTYPES:
        return torch.randn(shape, device=device).to(DTYPES[format])
    rng = np.random.default_rng(0)
    elements = (2 * rng.standard_normal(4096)).clip(-6, 6)
    scales, global_scales = 2 ** rng.uniform(-3, 1, 4096), rng.uniform(0.3, 1.5, 4096)
    return _assemble(format, shape, device, elements, scales, global_scale, global_scales)


def exact_operand(format, shape, device="cpu", global_scale=None):
    """Like `random_operand`, but small integers under scales of 1/2, 1 and 2.

    Before the global scales, which are powers of two, a product is a multiple of 1/4 of at most 16.
    So every partial sum is exact in fp32 up to K = 2^18, in any order and with any rounding.
    """
    if format in DTYPES:
        return torch.randint(-4, 5, shape, device=device).to(DTYPES[format])
    return _assemble(format, shape, device, range(-2, 3), [0.5, 1, 2], global_scale, [0.25, 0.5, 2])


def constant(format, shape, value, device, scales=None, global_scale=None):
    """Codes that all mean `value`. `scales` is a byte, or one row of them."""
    codes = pack(encode([value], SPECS[format].element).repeat(*shape), format)
    if scales is not None:
        scales = torch.tensor(scales, dtype=torch.uint8).expand(scales_shape(format, shape)).clone()
    global_scale = None if global_scale is None else torch.tensor(global_scale)
    return QTensor(format, codes, scales, global_scale).to(device)


def mismatches(actual, expected, bound=0.0):
    """Marks what is neither within `bound` of float64 `expected`, nor its rounding, nor its NaN."""
    actual = actual.detach()
    close = ((actual.double() - expected).abs() <= bound) & expected.isfinite()
    return ~(close | (actual == expected.to(actual.dtype)) | (actual.isnan() & expected.isnan()))


def assert_within(actual, expected, bound=0.0, note=""):
    """Checks each element, and says where the wrong ones lie."""
    assert actual.shape == expected.shape, note
    where = mismatches(actual, expected, bound).nonzero()
    if len(where):
        first = tuple(where[0].tolist())
        allowed = torch.as_tensor(bound).expand(expected.shape)[first].item()
        raise AssertionError(
            f"{note}: {len(where)} of {list(actual.shape)} wrong, from {where.amin(0).tolist()} to "
            f"{where.amax(0).tolist()}; at {list(first)} got {actual[first].item()!r}, expected "
            f"{expected[first].item()!r} within {allowed:.3g}"
        )


def exact_activations(dtype, shape, device="cpu"):
    """Small integers that `activations="fp8"` keeps, under a power of two for each row.

    A row's one 7 becomes e4m3's 448. Against `exact_operand`, 128 terms sum within 13 bits.
    """
    x = torch.randint(-2, 3, shape, device=device)
    if shape[-1]:
        x.scatter_(-1, torch.randint(shape[-1], (*shape[:-1], 1), device=device), 7)
    return (x * 2.0 ** torch.randint(-2, 3, (*shape[:-1], 1), device=device)).to(DTYPES[dtype])


# The binades by which a row's largest MX scale is kept above 1 when it is folded into the codes.
LIFTS = {"mxfp4": 6, "mxfp6_e2m3": 1, "mxfp6_e3m2": 3, "mxfp8": 0, "mxfp8_e5m2": 0}
FOLDED = ["nvfp4", *LIFTS]


def fold(w):
    """The float64 values that a kernel which folds w's block scales into FP8 multiplies by."""
    spec, values = SPECS[w.format], decode(QTensor(w.format, w.codes, w.scales))
    scales = table(spec.scale, w.device)[w.scales.int()]
    largest = scales.abs().amax(-1, keepdim=True)
    if w.format == "nvfp4":
        exponent = largest.clamp(min=2**-9).frexp().exponent
        unit = (2.0 ** exponent.cpu().double()).to(w.device) / 64 + 0 * largest
    else:
        unit = largest / 2 ** LIFTS[w.format]
    if w.format == "mxfp8_e5m2":  # which is cut short, and never scaled down past fp16's range
        factors = (scales / unit).clamp(min=2**-24).repeat_interleave(spec.block, -1)
        halves = (table(E5M2, w.device)[w.codes.int()] * factors).half()
        rounded = (halves.view(torch.int16) & -256).view(torch.half)
    else:
        rounded = (values / unit).float().to(torch.float8_e4m3fn)
    return rounded.double() * unit * (1 if w.global_scale is None else w.global_scale)


def rounded_rows(x, activations):
    """The float64 values of x under `activations`."""
    if activations is None:
        return decode(x)
    # A dimension between the rows keeps them out of one block.
    return decode(quantize(x.unsqueeze(-2), activations, global_scale="row")).squeeze(-2)


class Product:
    """`x @ w.T + bias` in float64, with the error that an fp32 sum of it may have.

    Each of the K additions, and the few operations on scales and bias, loses at most one unit in
    fp32's last place (tensor cores truncate rather than round) of a partial sum, and no partial sum
    exceeds the sum of the terms' magnitudes. With `exact`, the sum may lose nothing.

    Three documented cases may lose more, each only on the kernels that `allowances` names. With
    `activations`, x is first quantised row by row.
    """

    def __init__(self, x, w, bias=None, exact=False, activations=None):
        self.left, self.w, self.exact = rounded_rows(x, activations), w, exact
        self.bias = None if bias is None else decode(bias)
        self.expected = self.combine(self.left, decode(w), self.bias)
        formats = [activations or getattr(x, "format", None), getattr(w, "format", None)]
        self.both_8_bit = all(name in SPECS and SPECS[name].bits == 8 for name in formats)
        self.may_fold = activations == "fp8" and formats[1] in FOLDED

    @functools.cached_property
    def magnitude(self):
        sizes = None if self.bias is None else self.bias.abs()
        return self.combine(self.left.abs(), decode(self.w).abs(), sizes)

    def combine(self, left, right, bias):
        return torch.matmul(left, right.mT) + (0 if bias is None else bias)

    def target(self, kernel):
        """What a kernel, as `explain` describes it, should give."""
        folds = self.allowances(kernel)[1]
        return self.combine(self.left, fold(self.w), self.bias) if folds else self.expected

    def allowances(self, kernel):
        """What a kernel may lose beyond an fp32 sum.

        That is a share of the terms' magnitudes, and whether it folds block scales.
        """
        relative, folds = 0.0, self.may_fold and "folded" in kernel
        if "fp8 tensor cores" in kernel.lower() and (self.both_8_bit or self.may_fold):
            # Each term of a run, and its sum now and then, is cut to 14 bits of the largest. Longer
            # runs are held to this too, which terms of both signs allow.
            relative = (min(self.left.shape[-1], 128) + 8) * 2.0**-13
        on_tensor_cores = kernel != "" and not kernel.startswith(("cpu", "general", "few_rows"))
        if on_tensor_cores and isinstance(self.w, QTensor) and self.w.transposed:
            scale = self.w.global_scale
            roundings = 2 * (SPECS[self.w.format].scale is np.float32)
            roundings += scale is not None and scale.ndim > 1 and scale.shape[-2] > 1
            relative += (1 + 2.0**-8) ** roundings - 1
        return relative, folds

    def bound(self, dtype, kernel=""):
        """The sum's error and one rounding to `dtype`."""
        if self.exact:
            return 0.0
        error = (self.allowances(kernel)[0] + (self.left.shape[-1] + 8) * 2.0**-23) * self.magnitude
        limits = torch.finfo(dtype)
        largest = (self.target(kernel).abs() + error).clamp(min=limits.smallest_normal)
        return error + largest * limits.eps / 2

    def check(self, actual, note="", kernel=""):
        assert_within(actual, self.target(kernel), self.bound(actual.dtype, kernel), note)
