"""The quantisation rules of docs/reference/formats.md in numpy's fp32, rounded by ml_dtypes."""

import ml_dtypes
import numpy as np
import torch

from support.reference import E4M3, E8M0, SPECS, encode, pack, table

F32 = np.finfo(np.float32)
MX_RECIPES = ("floor", "rceil", "even")
COMPUTE_GLOBAL = ("nvfp4", "fp8", "fp8_e5m2")
CASES = [
    (format, recipe)
    for format, spec in SPECS.items()
    for recipe in (MX_RECIPES if spec.scale is E8M0 else ["amax"])
]
SEARCHED = [format for format, spec in SPECS.items() if spec.scale in (E4M3, E8M0)]
CASES += [(format, "mse") for format in SEARCHED]


def largest(kind):
    return np.float32(ml_dtypes.finfo(kind).max)


def _global_scale(x, spec, mode):
    magnitudes = np.where(np.isfinite(x), np.abs(x), 0)
    amax = magnitudes.max(-1 if mode == "row" else (-2, -1), keepdims=True, initial=0)
    top = largest(spec.element) * (largest(spec.scale) if spec.scale else 1)
    return np.maximum(amax / top, F32.tiny)


def _block_max(values, axis, size):
    if values.shape[axis] == 0:
        return values
    return np.maximum.reduceat(values, np.arange(0, values.shape[axis], size), axis)


def _mx_scales(amax, element, recipe):
    info = ml_dtypes.finfo(element)
    if recipe == "rceil":
        fraction, exponent = np.frexp(amax * (1 / largest(element)))
        exponent = exponent - (fraction == 0.5)
    else:
        fraction, exponent = np.frexp(amax)
        exponent = exponent - info.maxexp
        if recipe == "even":
            exponent += 2 * fraction >= 2 - 2.0 ** -(info.nmant + 1)
    scales = np.ldexp(np.float32(1), np.where(fraction == 0, -127, exponent.clip(min=-127)))
    return np.where((recipe == "even") & (exponent + info.maxexp > 128), np.nan, scales)


def _block_scales(x, g, spec, recipe):
    """The value of each block's scale."""
    amax = _block_max(np.abs(x), -1, spec.block)
    per_code = g if spec.scale is E8M0 else np.minimum(largest(spec.element) * g, F32.max)
    demand = np.where(np.isfinite(amax), np.minimum(amax / per_code, F32.max), np.nan)
    demand = _block_max(demand, -2, spec.block_rows)
    if spec.scale is E8M0:
        scales = _mx_scales(demand, spec.element, recipe)
    elif spec.scale is E4M3:
        scales = demand.clip(2.0**-9, 448).astype(E4M3).astype(np.float32)
    else:
        scales = np.maximum(demand, F32.tiny)
    return np.where(np.isnan(demand), np.float32(np.nan), scales)


def _divisors(scales, g):
    return (scales * g).clip(F32.smallest_subnormal, F32.max)


def _searched_scales(x, g, spec):
    """The mse recipe with the library's roundings. test_quantize_mse.py judges it in float64."""

    def nearest(values):
        return np.fmin(values, largest(spec.element)).astype(spec.element).astype(np.float32)

    blocks = np.abs(x).reshape(*x.shape[:-1], x.shape[-1] // spec.block, spec.block)
    amax = blocks.max(-1)
    unit = np.ldexp(np.float32(1), (1 - np.frexp(amax)[1]).clip(-100, 100))
    blocks = blocks * unit[..., None]
    usual, centre = (_block_scales(x, g, spec, recipe) for recipe in ("even", "floor"))
    values = table(spec.scale).float().numpy()
    offsets, limits = (range(-1, 2), (0, 254)) if spec.scale is E8M0 else (range(-3, 8), (1, 126))
    best, least = centre, np.float32(np.inf)
    for offset in offsets:
        scales = values[(encode(centre, spec.scale).int().numpy() + offset).clip(*limits)]
        divisors = _divisors(scales, g)
        codes = nearest(blocks * (1 / (divisors * unit))[..., None])
        error = (blocks - codes * (scales * (g * unit))[..., None]) ** 2
        while error.shape[-1] > 1:
            error = np.add(*np.split(error, 2, -1))
        error = np.where(np.isfinite(nearest(amax / divisors) * scales * g), error[..., 0], np.nan)
        better = (error < least) | ((error == least) & (scales == usual))
        best, least = np.where(better, scales, best), np.where(better, error, least)
    return np.where(np.isnan(centre), centre, best)


@np.errstate(all="ignore")
def quantize(x, format, recipe=None, global_scale="tensor"):
    """Codes, scales and global scale, on the CPU, of a tensor with at least two dimensions."""
    spec = SPECS[format]
    x = x.detach().cpu().float().numpy()
    if isinstance(global_scale, torch.Tensor):
        global_scale = global_scale.cpu()
    elif format in COMPUTE_GLOBAL:
        computed = torch.from_numpy(_global_scale(x, spec, global_scale))
        global_scale = computed.reshape(()) if x.ndim == 2 and global_scale != "row" else computed
    else:
        global_scale = None
    g = np.float32(1) if global_scale is None else global_scale.numpy()
    divisor = g = np.where((g > 0) & np.isfinite(g), g, np.float32(np.nan))

    scales = None
    if spec.scale:
        if recipe == "mse":
            values = _searched_scales(x, g, spec)
        else:
            values = _block_scales(x, g, spec, recipe or "even")
        scales = encode(values, spec.scale)
        values = values.repeat(spec.block_rows, -2).repeat(spec.block, -1)
        divisor = _divisors(values[..., : x.shape[-2], : x.shape[-1]], g)
    top = largest(spec.element)
    codes = encode((x / divisor).clip(-top, top), spec.element)
    codes[torch.from_numpy(~np.isfinite(x) | np.isnan(divisor))] = 127 if spec.bits == 8 else 0
    return pack(codes, format), scales, global_scale


def parts(tensor):
    return tensor.codes, tensor.scales, tensor.global_scale


def _bits(part):
    if part is None:
        return None
    return (part.view(torch.int32) if part.is_floating_point() else part).cpu()


def assert_same_bytes(tensor, expected, note=""):
    """Compares a QTensor with another's parts, bit for bit."""
    names = ("codes", "scales", "global_scale")
    ours, theirs = (
        dict(zip(names, map(_bits, side), strict=True)) for side in (parts(tensor), expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text: f"{note}: {text}")


def varied(shape, device, dtype=torch.float32):
    """Normal values whose size changes from row to row and along each row."""
    rows, columns = torch.randn(*shape[:-1], 1), torch.linspace(0, 20, shape[-1]).sin()
    return (torch.randn(shape) * 4**rows * 4**columns).to(device, dtype)


def misaligned(tensor):
    """A copy that starts one element into its buffer, which the GPU reads on its scalar path."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def with_neighbours(values, distance=1):
    """Positive fp32 `values`, each with the numbers up to `distance` places from it."""
    steps = torch.arange(-distance, distance + 1, dtype=torch.int32)
    return (values.view(torch.int32)[..., None] + steps).view(torch.float32).flatten(-2)
