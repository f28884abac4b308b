"""Seeded valid calls of each native op, as dicts of arguments, and ways to spoil them."""

import math

import torch

from mxmm import _C
from support.reference import DTYPES, FORMATS, SPECS, fit_k, scales_shape

IDS = {format.name: id for id, format in enumerate(_C.formats)}
LIMIT = 2**31 - 2**16  # of each dimension
TOO_LARGE = [2**32 + 64, 2**40, 2**61 + 64]  # the first and last wrap round to small sizes
INTEGERS = [*range(-1, 15), 256, 259, 1025, 2**31, 2**32 + 3, 2**63 - 1, -(2**63)]
OTHER_DTYPES = [*DTYPES.values(), torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool]
OTHER_DTYPES += [torch.float64, torch.complex64, torch.float8_e4m3fn, torch.float4_e2m1fn_x2]


def dense(rng, *shape, format=None):
    return torch.randn(shape).to(DTYPES[format or rng.choice(list(DTYPES))])


def indices(rng, shape, end, dtype=torch.int32):
    """Mostly from 0 to `end`, and otherwise anything."""
    bounds = torch.iinfo(dtype)
    wild = torch.tensor([-1, end + 1, 2**30, bounds.max, bounds.min, bounds.min + 1], dtype=dtype)
    values = torch.randint(end + 1, shape, dtype=dtype)
    wanted = torch.rand(shape) < rng.choice([0, 0.3])
    return torch.where(wanted, wild[torch.randint(len(wild), shape)], values)


def operand(rng, format, shape):
    """Codes, scales, global scale and format id. A packed one holds any bytes."""
    if format in DTYPES:
        return [dense(rng, *shape, format=format), None, None, IDS[format]]
    spec = SPECS[format]
    codes = torch.randint(120, (*shape[:-1], shape[-1] * spec.bits // 8), dtype=torch.uint8)
    scales = None
    if spec.k_multiple > 1:
        scales = torch.randint(100, 127, scales_shape(format, shape), dtype=torch.uint8)
    elif spec.scale:
        scales = torch.rand(scales_shape(format, shape))
    global_scale = rng.choice([None, torch.rand(()), torch.rand(*shape[:-1], 1)])
    return [codes, scales, global_scale, IDS[format]]


def _named(name, parts):
    keys = (name, f"{name}_scales", f"{name}_global_scale", f"{name}_format")
    return dict(zip(keys, parts, strict=True))


def _size(rng):
    return rng.choice([0, 1, 1, 3, 17, 33, 64, 130])


def _operands(rng, batch, x_formats=(*DTYPES, "bf16", "bf16", *FORMATS)):
    """The arguments that all products share, and the output's rows and columns."""
    x_format, w_format = rng.choice(x_formats), rng.choice([*DTYPES, *FORMATS])
    m, n, k = _size(rng), _size(rng), fit_k(rng.choice([0, 5, 64, 96, 288]), x_format, w_format)
    transposed = rng.random() < 0.3
    n = fit_k(n, w_format) if transposed else n
    call = _named("x", operand(rng, x_format, (*batch, m, k)))
    call |= _named("w", operand(rng, w_format, (*batch, k, n) if transposed else (*batch, n, k)))
    return call | {"bias": rng.choice([None, dense(rng, n)]), "transposed": transposed}, m, n


def _options(rng):
    options = {"out_format": rng.randrange(3), "plan": None, "invariance": rng.randrange(3)}
    absent = dict.fromkeys(["activations", "offsets", "c", "out_global_scale"])
    return (
        options
        | absent
        | {"alpha": 1.0, "beta": 1.0, "only_if_faster": False, "fast_accum": rng.random() < 0.3}
    )


def _activations(rng, call):
    """Any format that x can be quantised to, or None. fp8 has kernels of its own."""
    if call["x_format"] >= len(DTYPES) or rng.random() < 0.6:
        return None
    k = call["x"].shape[-1]
    return IDS[rng.choice(["fp8", rng.choice([f for f in FORMATS if fit_k(k, f) == k])])]


def _plain(rng):
    """With the output's shape."""
    batch = rng.choice([(), (), (2,)])
    call, m, n = _operands(rng, batch)
    if call["x_format"] < len(DTYPES) and not batch and rng.random() < 0.3:
        call["x"], batch = call["x"].expand(2, 2, -1, -1), (2, 2)
    return call | _options(rng) | {"activations": _activations(rng, call)}, (*batch, m, n)


def linear(rng):
    return _plain(rng)[0]


def matmul(rng):
    call, shape = _plain(rng)
    call |= {"alpha": 0.5, "beta": 2.0}
    if shape[-1] % 32 == 0 and rng.random() < 0.7:
        call["out_format"] = IDS[rng.choice(["nvfp4", "mxfp4", "mxfp8"])]
        rows = shape[:-1] if len(shape) < 4 else (math.prod(shape[:-1]),)
        call["out_global_scale"] = rng.choice([None, torch.rand(()), torch.rand(*rows, 1)])
    return call | {"c": rng.choice([None, dense(rng, *shape)])}


def grouped_linear(rng):
    experts = rng.choice([1, 3, 5])
    call, m, n = _operands(rng, (experts,), list(DTYPES))
    if call["transposed"]:
        call["w_global_scale"] = None
    call |= _options(rng) | {"bias": rng.choice([None, dense(rng, experts, n)])}
    call["activations"] = _activations(rng, call)
    return call | {"x": call["x"][0].clone(), "offsets": indices(rng, (experts,), m)}


def _values(rng, format="fp8"):
    columns = fit_k(rng.choice([0, 1, 100, 128, 1040]), format)
    return dense(rng, *rng.choice([(), (_size(rng),), (2, _size(rng))]), columns)


def global_scale(rng):
    format = rng.choice(["nvfp4", "fp8", "fp8_e5m2"])
    return {"x": _values(rng), "format": IDS[format], "per_row": rng.random() < 0.5}


def quantize(rng):
    format = rng.choice(FORMATS)
    x = _values(rng, format)
    recipes = [1, 2, 3, 4] if format.startswith("mx") else [0, 4] if format == "nvfp4" else [0]
    scale = rng.choice([None, torch.rand(()), torch.rand(*x.shape[:-1], 1)])
    return {"x": x, "global_scale": scale, "format": IDS[format], "recipe": rng.choice(recipes)}


def quantize_rows(rng):
    return {"x": _values(rng), "interleaved": False}


def dequantize(rng):
    format = rng.choice([*DTYPES, *FORMATS])
    parts = operand(rng, format, _values(rng, format).shape)
    names = ("codes", "scales", "global_scale", "format", "out_format")
    return dict(zip(names, [*parts, rng.randrange(3)], strict=True))


def sort_routes(rng):
    tokens, experts = rng.choice([0, 1, 7, 300]), rng.choice([0, 1, 8, 1100])
    dtype = rng.choice([torch.int32, torch.int64])
    ids = indices(rng, (tokens, rng.choice([0, 1, 4, 9])), experts, dtype)
    return {"x": dense(rng, tokens, _size(rng)), "expert_ids": ids, "experts": experts}


def _activation(rng):
    call = {"function": rng.randrange(5), "gates": rng.randrange(3), "slope": 1.5, "up_offset": 1.0}
    return call | {"limit": rng.choice([None, 2.0]), "limit_after": rng.random() < 0.5}


def activate(rng):
    return {"gate_up": dense(rng, _size(rng), 2 * _size(rng))} | _activation(rng)


def rms_norm(rng):
    x = _values(rng)
    return {"x": x, "weight": dense(rng, x.shape[-1]), "eps": 0.5}


def _layer(rng, x, weights, experts=()):
    call = {"x": x, "invariance": rng.randrange(3)}
    for name, n, k in weights:
        call |= _named(name, operand(rng, rng.choice(FORMATS), (*experts, n, k)))
        bias = rng.choice([None, dense(rng, *experts, n)])
        prefix = "" if name == "w" else f"{name}_"
        call |= {f"{prefix}bias": bias, f"{prefix}plan": None}
    return call | {flag: rng.random() < 0.5 for flag in ("fp8", "only_if_faster", "fast_accum")}


def _both_products(rng, x, experts=()):
    call, inner = _activation(rng), rng.choice([32, 96])
    weights = [("gate_up", inner * (1 if call["gates"] == 2 else 2), 64), ("down", 64, inner)]
    return call | _layer(rng, x, weights, experts)


def _terms(rng, x, n):
    residual = rng.choice([None, dense(rng, *x.shape[:-1], n)])
    norm = {"norm_weight": rng.choice([None, dense(rng, 64)]), "norm_eps": 0.5}
    return norm | {"residual": residual, "out_format": rng.randrange(3)}


def fused_linear(rng):
    x, n = dense(rng, _size(rng), 64), _size(rng)
    return _layer(rng, x, [("w", n, 64)]) | _terms(rng, x, n)


def mlp(rng):
    x = dense(rng, _size(rng), 64)
    return _both_products(rng, x) | _terms(rng, x, 64)


def moe(rng):
    tokens, experts = rng.choice([0, 1, 1, 7, 300]), rng.choice([1, 4])
    ids = indices(rng, (tokens, rng.choice([0, 1, 4])), experts)
    routes = {"expert_ids": ids, "expert_weights": dense(rng, *ids.shape)}
    return _both_products(rng, dense(rng, tokens, 64), (experts,)) | routes


def sum_routes(rng):
    y, shape = dense(rng, _size(rng), _size(rng)), (_size(rng), rng.choice([0, 1, 4, 9]))
    return {"y": y, "rows": indices(rng, shape, len(y)), "expert_weights": dense(rng, *shape)}


def rotate(rng):
    tokens, size, dtype = rng.choice([0, 1, 5]), rng.choice([16, 48, 128]), rng.choice(list(DTYPES))
    heads, rows = rng.choice([1, 3]), rng.choice([0, 1, 9])
    call = {"queries": dense(rng, tokens, 2 * heads * size, format=dtype)}
    for name, count in [("keys", tokens), ("values", tokens), ("key_cache", rows)]:
        call[name] = dense(rng, count, heads * size, format=dtype)
    call |= {name: rng.choice([None, torch.randn(size)]) for name in ("query_norm", "key_norm")}
    call |= {"value_cache": call["key_cache"].clone(), "slots": indices(rng, (tokens,), rows)}
    angles = torch.randn(tokens, rng.choice([16, size]))
    return call | {"angles": angles, "eps": 1e-6, "head_size": size, "spans": rng.choice([0, 1, 3])}


def merge_spans(rng):
    groups, members, spans = rng.choice([1, 3]), rng.choice([1, 2]), rng.choice([1, 3, 40])
    rows, size = rng.choice([0, 1, 6]) * spans * members, rng.choice([8, 48])
    call = {"parts": dense(rng, rows, groups * size), "log_sums": torch.randn(groups, rows)}
    sinks = rng.choice([None, torch.randn(groups * members)])
    return call | {"sinks": sinks, "head_size": size, "spans": spans, "members": members}


def choose_experts(rng):
    logits = dense(rng, _size(rng), rng.choice([4, 33, 200]))
    return {"logits": logits, "top_k": rng.choice([1, 4]), "renormalize": rng.random() < 0.5}


def pick_tokens(rng):
    logits = torch.randn(rng.choice([0, 1, 3]), rng.choice([1, 40, 1500]))
    call = {"logits": logits, "noise": rng.choice([None, torch.rand(logits.shape)])}
    return call | {
        "temperature": 0.7,
        "top_k": rng.choice([1, 50]),
        "top_p": rng.choice([0.5, 1.0]),
    }


# By the op's name, and after a space the kind of call.
def round_panel(rng):
    format = rng.choice([format for format in FORMATS if SPECS[format].block < 128])
    columns, rows = fit_k(rng.choice([0, 16, 48, 128]), format), _size(rng)
    weights, targets = (torch.randn(columns, rows) for _ in range(2))
    call = {"weights": weights, "targets": targets, "feedback": torch.randn(columns, columns) / 16}
    call |= {"importance": torch.rand(columns), "global_scale": torch.rand(rows) / 100}
    return call | {"format": IDS[format], "recipe": rng.choice([0, 3, 4, 4])}


CALLS = {
    **{
        f"{op} {kind.__name__}": kind
        for op in ("_product", "_product_forward", "_planner_input")
        for kind in (linear, matmul, grouped_linear)
    },
    "_global_scale": global_scale,
    "_quantize": quantize,
    "_quantize_rows": quantize_rows,
    "_dequantize": dequantize,
    "_round_panel": round_panel,
    "_sort_routes": sort_routes,
    "_activate": activate,
    "_rms_norm": rms_norm,
    "_fused_linear": fused_linear,
    "_mlp": mlp,
    "_moe": moe,
    "_sum_routes": sum_routes,
    "_rotate": rotate,
    "_merge_spans": merge_spans,
    "_choose_experts": choose_experts,
    "_pick_tokens": pick_tokens,
}


def _strided(rng, tensor, shape, strides, dtype=None):
    """Small random bytes, in a storage that ends with the last element."""
    dtype, offset = dtype or tensor.dtype, rng.choice([0, 0, 1, 4])
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    elements = offset + (0 if 0 in shape else reach + 1)
    memory = torch.randint(2 if dtype == torch.bool else 66, (elements * dtype.itemsize,))
    storage = memory.to(torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, offset, shape, strides)


def _shaped(rng, tensor, shape, dtype=None):
    return _strided(rng, tensor, shape, torch.empty(shape, device="meta").stride(), dtype)


def _spoil_tensor(rng, tensor):
    shape = list(tensor.shape) or [1]
    at = rng.randrange(len(shape))
    size = shape[at]
    how = rng.choice(["size", "size", "rank", "dtype", "strides", "strides", "strides", "huge"])
    if max(shape) > LIMIT or how == "huge":
        shape = [min(size, 1) for size in shape]
        shape[at] = rng.choice(TOO_LARGE)
        return _strided(rng, tensor, shape, [0] * len(shape))
    if how == "size":
        shape[at] = rng.choice([0, 1, size + 1, max(size - 1, 0), size // 2, size * 2, size + 16])
    elif how == "rank":
        shape = rng.choice([shape[1:], shape[:-1], [1, *shape], [2, *shape], shape[::-1]])
    elif how == "strides":
        # Torch takes any stride that no step is taken along.
        free = [2**62 if 0 in shape or size == 1 else 3 for size in shape]
        strides = [rng.choice([0, 1, 2, 16, shape[-1], shape[-1] + 1, big]) for big in free]
        return _strided(rng, tensor, shape, strides)
    return _shaped(rng, tensor, shape, rng.choice(OTHER_DTYPES) if how == "dtype" else None)


def spoil(rng, call):
    """The call with one argument changed, which may or may not leave it valid."""
    tensors = [name for name, value in call.items() if isinstance(value, torch.Tensor)]
    name = rng.choice([*call, *tensors, *tensors])
    value = call[name]
    if name.endswith("plan"):
        value = [rng.choice(INTEGERS) for _ in range(rng.choice([0, 1, 16]))]
    elif isinstance(value, bool):
        value = not value
    elif isinstance(value, int) or name == "activations":
        value = rng.choice(INTEGERS)
    elif isinstance(value, float) or name == "limit":
        value = rng.choice([0.0, 1e300, -1e-300, float("inf"), float("nan")])
    elif value is None or rng.random() < 0.1:
        value = rng.choice([None, *(call[other] for other in tensors)])
    else:
        value = _spoil_tensor(rng, value)
    return call | {name: value}
