"""Small calls that between them reach every kernel, for sanitize.py to run under a sanitizer.

Inputs are made on the CPU, so the library's kernels are the only ones that run. Each ends where its
allocation does.
"""

import functools
import random
import sys
import time

import torch
from support.forced_plans import variant
from support.groups import exact_case
from support.guards import move_together
from support.harness import column_major, describe
from support.random_cases import Case, check_result
from support.raw_calls import CALLS
from support.reference import DTYPES, FORMATS, exact_activations, exact_operand, random_operand
from torch.utils import _pytree as pytree

import mxmm
from mxmm import _C, QTensor
from mxmm._functional.plans import describe_plan, layer_with_plans, planner_input
from mxmm._ops.pointwise import activate, rms_norm
from mxmm._ops.routes import sort_routes, sum_routes
from mxmm._tensor.activation import fields_of

# (M, N, K), with K long enough to come round every ring. The second has rows of scales that start
# at any byte, a last word of them that is cut short, and outputs that TMA can't store.
EVEN, ODD = (37, 264, 1024), (19, 137, 1088)


def shifted(tensor):
    """A copy that starts one element into its memory."""
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def products():
    def matmul(x_format, w_format, shape, batch=(), across=False, scale="row", **options):
        m, n, k = shape
        x = exact_operand(x_format, (*batch, m, k), "cpu", "row")
        w = exact_operand(w_format, (*batch, k, n) if across else (*batch, n, k), "cpu", scale)
        options["bias"] = exact_operand("bf16", (n,))
        return Case("matmul", [x, w if across else w.mT], options, exact=True)

    def grouped(format, sizes=(3, 0, 41, 9), **options):
        *operands, bias = exact_case(format, [*sizes], 160, 1088, "cpu", spare=2, **options)
        return Case("grouped_linear", operands, {"bias": bias}, exact=True)

    def linear(x, w, **options):
        return Case("linear", [x, w], options, exact=True)

    def rounded(format, shape, **options):
        x, w = exact_activations("bf16", shape[::2]), exact_operand(format, shape[1:])
        return linear(x, w, activations="fp8", **options)

    m, n, k = ODD
    yield matmul("bf16", "nvfp4", EVEN)
    yield matmul("bf16", "mxfp4", ODD)
    yield matmul("bf16", "nvfp4", (37, 160, 601), across=True)
    yield matmul("fp8", "fp8", EVEN)
    yield grouped("mxfp4")
    packed = {"out_format": "nvfp4", "out_global_scale": torch.ones(())}
    yield matmul("bf16", "nvfp4", (37, 160, 1024), **packed)
    yield matmul("fp8_group", "fp8_block", ODD)
    yield rounded("mxfp4", ODD)
    yield rounded("nvfp4", (37, 264, 1280))
    yield matmul("nvfp4", "nvfp4", ODD)
    yield matmul("bf16", "bf16", (19, 136, 520), (2,), c=exact_operand("fp32", (2, 19, 136)))
    yield matmul("bf16", "mxfp6_e2m3", ODD)
    yield matmul("fp16", "fp8_block", ODD, out_dtype=torch.float32)
    yield matmul("fp16", "mxfp8", (19, 160, 1088), out_format="mxfp8")
    yield matmul("bf16", "mxfp8", (19, 160, 301), across=True, scale="tensor")
    yield grouped("nvfp4", across=True)
    yield matmul("mxfp6_e3m2", "mxfp4", (19, 160, 1088), out_format="mxfp4")
    yield matmul("fp8_block", "fp8_group", ODD)
    yield matmul("mxfp4", "mxfp4", ODD)
    w = exact_operand("nvfp4", (n, k))
    w = QTensor("nvfp4", w.codes, shifted(w.scales))
    yield linear(column_major(exact_operand("bf16", (m, k))), w)
    yield matmul("fp32", "mxfp6_e2m3", (5, 33, 96))
    # A lone row of scales is aligned, however short.
    yield matmul("bf16", "nvfp4", (m, 1, k))
    yield matmul("mxfp8", "mxfp8", (1, n, k))
    yield matmul("bf16", "fp8_group", ODD)
    yield matmul("bf16", "mxfp4", (m, 1056, 137), across=True)
    yield linear(exact_operand("bf16", (1, k)).expand(m, k), exact_operand("fp8", (n, k)))
    yield rounded("mxfp6_e2m3", ODD)
    # Rows that are no multiple of 16 bytes are copied.
    yield matmul("bf16", "nvfp4", (m, n, 1072))
    yield matmul("fp8", "fp8", (m, n, 1001))
    yield matmul("bf16", "fp8", (m, 131, 301), across=True, scale="tensor")
    yield rounded("mxfp8", ODD, fast_accum=True)
    # Wide tiles, with a carry, and with groups that share them out.
    yield rounded("nvfp4", (171, 136, 1280))
    yield matmul("bf16", "fp8", (331, 136, 384))
    yield grouped("nvfp4", sizes=[259, 0, 40])
    # Detours that the cases above don't reach.
    yield matmul("fp32", "fp8_group", (131, 133, 301), across=True)
    yield matmul("fp32", "fp32", (m, n, 301), (2,))
    yield matmul("fp8_group", "nvfp4", (131, n, 272))
    yield linear(exact_operand("fp8_block", (131, 288)), exact_operand("mxfp4", (136, 288)))
    yield grouped("mxfp6_e3m2", dtype="fp32")
    yield matmul("fp16", "mxfp4", (m, 160, 301), across=True)
    yield matmul("mxfp4", "fp16", (131, n, 96))


def some_plans(found, turn):
    """One plan of each variant, with its usual rings and with its shortest.

    Each `turn` picks other tile sizes.
    """
    alike = {}
    for plan in _C.every_plan(*found):
        alike.setdefault((variant(plan), plan.overlap), []).append(plan)
    plans = [group[(turn + at) % len(group)] for at, group in enumerate(alike.values())]
    for plan in plans:
        if plan.kernel == _C.Kernel.hopper and not plan.overlap:  # one worker takes all the tiles
            plan.deal.workers, plan.deal.sharers = 1, 0
    return plans


def family_of(case, plan):
    if isinstance(plan, _C.Detour):
        stored_by_tma = plan.way == _C.Way.swap and "bias" not in case.options
        return "unseen" if stored_by_tma or plan.by_torch or plan.way == _C.Way.torch else "detours"
    if plan.kernel == _C.Kernel.hopper:
        x, w = case.operands[:2]
        is_plain = case.op == "matmul" and getattr(w, "transposed", True) and torch.is_tensor(x)
        return "hopper" if is_plain else "hopper_more"
    return "decode" if "decode" in plan.kernel.name else "others"


def small_kernels(device):
    """Functions and their arguments: quantising, dequantising and the steps of a layer."""
    for at, format in enumerate(FORMATS):
        x = random_operand(list(DTYPES)[at % 3], (2, 131, 160))
        packed = mxmm.quantize(x, format)
        yield mxmm.quantize, (x, format)
        yield functools.partial(mxmm.quantize, global_scale="row"), (shifted(x[0]), format)
        yield QTensor.dequantize, (packed, torch.bfloat16)
        yield QTensor.dequantize, (packed, torch.float32)
        yield QTensor.dequantize, (QTensor(format, shifted(packed.codes), packed.scales),)
        if format in ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8"):
            yield functools.partial(mxmm.quantize, recipe="mse"), (x[0, :9], format)
    for format in ("fp8", "fp8_block", "fp8_group"):
        yield mxmm.quantize, (random_operand("bf16", (131, 133)), format)
    for shape in [(3, 1024), (5, 131), (1, 130_001)]:  # the last doesn't fit shared memory
        yield torch.ops.mxmm._quantize_rows, (random_operand("bf16", shape), device != "cpu")
    # The sort changes kernels past 1024 routes, and counts 1024 experts at a time.
    for dtype, tokens, width, experts in [
        ("bf16", 5, 64, 8),
        ("fp16", 5, 35, 8),
        ("bf16", 300, 64, 36),
        ("fp32", 300, 35, 1100),
    ]:
        x, ids = random_operand(dtype, (tokens, width)), torch.randint(-1, experts + 1, (tokens, 4))
        y, _, rows = sort_routes(x, ids, experts)
        yield sort_routes, (x, ids, experts)
        yield sum_routes, (y, rows, random_operand(dtype, ids.shape))
        yield rms_norm, (x, random_operand(dtype, (width,)), 1e-6)
        for name in ("swiglu", "gpt_oss", "gelu"):
            yield activate, (random_operand(dtype, (tokens, 2 * width)), *fields_of(name))
    for name in ("_rotate", "_merge_spans", "_choose_experts", "_pick_tokens", "_round_panel"):
        op, rng = getattr(torch.ops.mxmm, name), random.Random(name)
        for call in (CALLS[name](rng) for _ in range(8)):
            yield op, [call[argument.name] for argument in op.default._schema.arguments]
    # Quantising sorts and gates. In fp32, since initcheck doesn't see what TMA stores.
    weights = [random_operand("nvfp4", shape) for shape in [(3, 96, 160), (3, 160, 48)]]
    for tokens, activation in [(5, "swiglu"), (301, "gpt_oss")]:
        x, ids = random_operand("fp32", (tokens, 160)), torch.randint(-1, 4, (tokens, 4))
        rounded = functools.partial(mxmm.moe, activation=activation, activations="fp8")
        yield rounded, (x, *weights, ids, torch.rand(ids.shape))
    yield dense_layer, (x, *(w[0] for w in weights), x[0], "fp8", None)


def dense_layer(x, gate_up, down, norm_weight, activations, plan):
    terms = {"residual": x, "norm_weight": norm_weight, "activations": activations}
    return layer_with_plans(plan, None, x=x, gate_up=gate_up, down=down, **terms)


def fused_steps(device):
    """As `small_kernels`, for the steps that the decode kernel takes."""
    for turn, (format, tokens) in enumerate([("mxfp4", 1), ("fp8_block", 2), ("bf16", 11)]):
        x, weight = random_operand("bf16", (tokens, 1088)), random_operand("fp32", (1088,))
        weights = [random_operand(format, shape) for shape in [(5, 320, 1088), (5, 1088, 160)]]
        dense = [random_operand(format, w.shape[1:]) for w in weights]
        found = planner_input(x.to(device), dense[0].to(device))
        for plan in some_plans(found, turn) if found else ():
            if plan.kernel in (_C.Kernel.decode, _C.Kernel.decode_row):
                yield dense_layer, (x, *dense, weight if turn else x[0], None, plan.integers())
        ids = torch.tensor([[4, -1, 0, 4]]).repeat(tokens, 1)
        yield mxmm.moe, (x, *weights, ids, torch.rand(ids.shape))


def calls(family, device):
    """For each call its kernel, its name, the function to call, and its case if it has one."""

    def move(tensor):
        return move_together([tensor], device)[0][0]

    if family in ("others", "decode"):
        for function, arguments in (small_kernels if family == "others" else fused_steps)(device):
            name = getattr(function, "func", function).__name__
            shown = (describe(a) if hasattr(a, "shape") else str(a) for a in arguments)
            moved = pytree.tree_map_only(torch.Tensor, move, arguments)
            yield name, " ".join(shown), functools.partial(function, *moved), None
    for turn, case in enumerate(products()):
        there = case.map(move)
        found = there.planner_input()
        for plan in [*some_plans(found, turn), *_C.every_detour(*found)]:
            if family_of(case, plan) == family:
                name = f"{case} {plan.integers()} {describe_plan(*found, plan.integers())}"
                yield variant(plan), name, functools.partial(there.call, plan.integers()), case


def main(tool, family, deadline, device="cuda"):
    """Prints the lines that sanitize.py counts: CALL, WRONG, LATE and, at the end, DONE."""
    torch.manual_seed(0)
    for kernel, name, call, case in calls(family, device):
        if time.time() > float(deadline):
            print(f"LATE {kernel}: {name}", flush=True)
            continue
        print(f"CALL {kernel}: {name}", flush=True)
        result = call()
        if device == "cuda":
            torch.cuda.synchronize()
        # initcheck is to judge the kernels' reads, not this copy. An output that is left unwritten
        # is a wrong result under the other tools.
        if case is not None and tool != "initcheck":
            try:
                check_result(result.to("cpu"), *case.expected(), kernel)
            except AssertionError as error:
                print(f"WRONG {error}", flush=True)
    print("DONE", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
