"""A step that a kernel takes in passing gives the bits of its own launch, on every plan.

A call that needs a gradient runs each step as an op, and those are checked against float64 in
test_mlp.py, test_moe.py and test_routes.py. Without one, the call is a single op.
"""

import random

import pytest
import torch
from support.experts_reference import ACTIVATIONS, inputs_of
from support.forced_plans import random_plans
from support.guards import Guards
from support.harness import LAYOUTS, among_nans, capture, map_parts, with_each_part
from support.reference import DTYPES, FORMATS, fit_k, random_operand

import mxmm
from mxmm import _C
from mxmm._functional.plans import grouped_planner_input, layer_with_plans, planner_input

KINDS = list(ACTIVATIONS.values())


def layer(tokens, device, format, dtype, activation, hidden, inner, experts=(), wide=False):
    """The arguments of `mlp`, or given a number of experts of `moe`. All lie among NaN."""
    format = dtype if format == "dense" else format
    hidden, inner = fit_k(hidden, format), fit_k(inner, format)
    outputs = inputs_of(activation) * inner
    args = {
        "x": random_operand(dtype, (tokens, hidden), device) / hidden**0.5,
        "gate_up": random_operand(format, (*experts, outputs, hidden), device, "row"),
        "down": random_operand(format, (*experts, hidden, inner), device, "matrix"),
        "gate_up_bias": random_operand(dtype, (*experts, outputs), device),
        "down_bias": random_operand(dtype, (*experts, hidden), device),
    }
    if experts:
        args["expert_ids"] = torch.randint(-1, experts[0] + 1, (tokens, 4), device=device)
        args["expert_weights"] = torch.rand(tokens, 4, device=device)
    else:
        args["residual"] = random_operand(dtype, (tokens, hidden), device)
        args["norm_weight"] = random_operand("fp32" if wide else dtype, (hidden,), device) / 32
    return {name: map_parts(among_nans, a) for name, a in args.items()} | {"activation": activation}


def check(args, plans=((None, None),), note=""):
    stepwise = args | {"x": args["x"].detach().requires_grad_()}
    with Guards(args["x"].device.type).allocating() as guards:
        found = [layer_with_plans(*pair, **args) for pair in plans]
    expected = [layer_with_plans(*pair, **stepwise) for pair in plans]
    assert all(each.requires_grad for each in expected)
    found, expected = torch.stack(found), torch.stack(expected).detach()
    wrong = (found != expected).flatten(1).any(1).tolist()  # NaN too, which neither may hold
    shown = {name: getattr(value, "shape", value) for name, value in args.items()}
    assert [pair for pair, is_wrong in zip(plans, wrong, strict=True) if is_wrong] == [], (
        note,
        shown,
    )
    assert not guards.damaged(), (note, shown)


def plans_of(args, rng, kernel):
    """The planner's own, then pairs with each listed plan of `kernel` and some of any kind."""
    ids, x = args.get("expert_ids"), args["x"]
    lists = []
    for w in (args["gate_up"], args["down"]):
        rows = x.new_empty(len(x) if ids is None else ids.numel(), w.shape[-1])
        ask = planner_input if ids is None else grouped_planner_input
        found = ask(rows, w, activations=args.get("activations"))
        plans = [plan for plan in _C.every_plan(*found) if kernel in plan.kernel.name]
        plans += [*random_plans(rng, found, 6), *_C.every_detour(*found)[:1]]
        lists.append([plan.integers() for plan in plans])
    return [(None, None), *((plan, rng.choice(lists[1])) for plan in lists[0])]


@pytest.mark.parametrize("experts", [(), (5,)], ids=["mlp", "moe"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("format", [*FORMATS, "dense"])
def test_on_every_plan(format, dtype, experts, cuda):
    """Among the sizes: scale rows at any byte, ups that begin inside a block of 128 rows, and K
    that ends inside a stage or before a block's share of it."""
    rng = random.Random(f"{format} {dtype} {experts}")
    sizes = [(1, 2336, 352), (1, 160, 1104), (3, 1056, 136), (8, 4128, 96), (13, 544, 200)]
    for at, (tokens, hidden, inner) in enumerate(sizes):
        for activation in ("swiglu", rng.choice(KINDS)):
            args = layer(tokens, cuda, format, dtype, activation, hidden, inner, experts, at % 2)
            check(args, plans_of(args, rng, "decode"))


@pytest.mark.parametrize("experts", [(), (5,)], ids=["mlp", "moe"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("format", [*FORMATS, "dense"])
def test_on_every_hopper_plan(format, dtype, experts, cuda):
    """Among the sizes: a ragged last tile of tokens, and gates that end inside a tile of rows."""
    rng = random.Random(f"{format} {dtype} {experts}")
    sizes = [(24, 2336, 352, "swiglu"), (301, 544, 200, "swiglu"), (70, 160, 1104, "gpt_oss")]
    for at, (tokens, hidden, inner, activation) in enumerate(sizes):
        args = layer(tokens, cuda, format, dtype, activation, hidden, inner, experts, at % 2)
        check(args, plans_of(args, rng, "hopper"))


@pytest.mark.parametrize("experts", [(), (5,)], ids=["mlp", "moe"])
@pytest.mark.parametrize("activations", [None, "fp8"])
@pytest.mark.parametrize("activation", KINDS, ids=ACTIVATIONS)
def test_every_activation(activation, activations, experts, device):
    for tokens, dtype in [(1, "bf16"), (9, "fp16"), (70, "bf16"), (2, "fp32")]:
        args = layer(tokens, device, "nvfp4", dtype, activation, 96, 80, experts)
        check(args | {"activations": activations})


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activations", [None, "fp8", "auto"])
def test_rows_of_any_length_are_normalised_alike(activations, dtype, wide, cuda):
    """The longest leave no room in shared memory for the weight, and then for the row."""
    for tokens, hidden in [(2, 8), (1, 4100), (300, 8200), (2, 14336), (1, 60_000), (2, 130_048)]:
        args = layer(tokens, cuda, "fp8", dtype, "swiglu", hidden, 40, wide=wide)
        check(args | {"activations": activations})


@pytest.mark.parametrize("experts", [(), (5,)], ids=["mlp", "moe"])
@pytest.mark.parametrize("activations", [None, "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, activations, experts, cuda):
    for tokens in (1, 3):
        args = layer(tokens, cuda, "nvfp4", "bf16", "swiglu", 1056, 96, experts)
        for name, value in args.items():
            for laid in with_each_part(LAYOUTS[layout], value) if name != "activation" else ():
                check(args | {name: laid, "activations": activations}, note=name)


@pytest.mark.parametrize("activations", [None, "auto"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_block", "dense"])
def test_a_real_layers_sizes(format, activations, cuda):
    """These get plans with several passes, clusters and many waves of blocks."""
    args = layer(600, cuda, format, "bf16", "swiglu", 4096, 14336) | {"activations": activations}
    for tokens in (1, 2, 4, 16, 64, 600):
        check(args | {name: args[name][:tokens] for name in ("x", "residual")})


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_lone_token_follows_ids_that_the_graph_has_just_written(dtype, cuda):
    args = layer(1, cuda, "mxfp4", "bf16", "gpt_oss", 1024, 512, (4,))
    choices = [[0, 1, 2, 3], [3, 3, 3, 0], [-1, 4, -1, 9], [2, -1, 4, 1], [1, 0, 3, 2]]
    choices = torch.tensor(choices, dtype=dtype, device=cuda)
    if dtype == torch.int64:
        choices[4, 0] += 2**32
    ids = torch.zeros_like(choices[:1])

    def run(**changes):
        return torch.cat(
            [mxmm.moe(**args | changes | {"expert_ids": ids.copy_(row)}) for row in choices]
        )

    graph, found = capture(run)
    for _ in range(5):
        choices.copy_(choices.roll(1, 0))
        graph.replay()
        assert torch.equal(found, run(x=args["x"].detach().requires_grad_()))


@pytest.mark.parametrize("activations", [None, "fp8"])
@pytest.mark.parametrize("tokens", [1, 16, 100])
def test_no_launch_reads_before_the_last_has_written(tokens, activations, cuda):
    """Each layer takes the last one's output as x, as its residual and as the norm's weight."""
    args = layer(tokens, cuda, "nvfp4", "bf16", "swiglu", 2048, 2048) | {"activations": activations}

    def run(between):
        x = args["x"]
        for _ in range(12):
            x = mxmm.linear(x, args["down"], norm_weight=args["norm_weight"])
            between()
            x = mxmm.mlp(**args | {"x": x, "residual": x, "norm_weight": x[0]})
            between()
        return x

    expected = run(torch.cuda.synchronize)
    assert expected.isfinite().all()
    graph, found = capture(lambda: run(lambda: None))
    for _ in range(5):
        graph.replay()
        assert torch.equal(found, expected)


def launches(run, args):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other cards plan otherwise")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        run(**args)
        torch.cuda.synchronize()
    return [event.name for event in trace.events() if "mxmm" in event.name]


def test_a_lone_token_takes_few_launches(cuda):
    for run, experts, count in [(mxmm.mlp, (), 2), (mxmm.moe, (8,), 3)]:
        names = launches(run, layer(1, cuda, "nvfp4", "bf16", "swiglu", 2048, 768, experts))
        assert len(names) == count, names


def test_the_gate_of_a_batch_takes_no_launch_of_its_own(cuda):
    args = layer(64, cuda, "nvfp4", "bf16", "swiglu", 4096, 14336)
    inner = args["x"].new_zeros(64, 14336)

    def bare():
        return mxmm.linear(args["x"], args["gate_up"]), mxmm.linear(inner, args["down"])

    names = launches(mxmm.mlp, args | {"norm_weight": None})
    assert len(names) == len(launches(bare, {})), names
