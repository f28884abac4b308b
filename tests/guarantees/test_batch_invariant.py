"""batch_invariant: a row's bits, whatever rows come with it, and however the call is made."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from support.attention import K as FUSED_K
from support.attention import fused
from support.cards import CARDS, HOPPER, IDS, every_card, problem
from support.groups import GroupedProduct, ends_of
from support.harness import capture, check_results, map_parts, run_plans
from support.reference import DTYPES, FORMATS, Product, decode, fit_k, random_operand
from support.tracing import Call, reloaded
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import ScalingType
from torch.utils.checkpoint import checkpoint

import mxmm
from mxmm import _C, QTensor, batch_invariant
from mxmm._functional.plans import grouped_linear_with_plan, linear_with_plan, planner_input

ROWS = 300
# As (first, count): alone and among others, and in several places of a tile.
PARTS = [(0, 1), (ROWS - 1, 1), (5, 2), (3, 7), (11, 13), (40, 17), (9, 64), (101, 130), (30, 257)]
# On an H100 the first is summed by one block, the others by 2 and by 4. Each ends inside a stage.
GPU_SHAPES = [(200, 2880), (200, 4160), (272, 8256)]
CPU_SHAPE = (56, 576)
PAIRS = [
    *(("bf16", w) for w in (*FORMATS, "bf16")),
    *(("fp16", w) for w in ("fp16", "nvfp4", "mxfp4", "mxfp6_e2m3", "fp8_block")),
    *((x, x) for x in ("fp32", "nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_e5m2", "fp8_block")),
    *[("fp32", "nvfp4"), ("nvfp4", "bf16"), ("fp8_group", "fp8_block"), ("fp8_group", "mxfp4")],
]
every_pair = pytest.mark.parametrize(("x_format", "w_format"), PAIRS)
# Rounding to 16 bits would hide most differences in a sum's order.
linear = functools.partial(mxmm.linear, out_dtype=torch.float32)
matmul = functools.partial(mxmm.matmul, out_dtype=torch.float32)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def same_bits(a, b):
    return torch.equal(*(t.detach().contiguous().view(torch.uint8) for t in (a, b)))


def parts_that_differ(run, *inputs, parts=PARTS):
    """`run` takes the same rows of each input."""
    whole = run(*inputs)
    assert whole.isfinite().all()
    cuts = [slice(first, first + count) for first, count in parts]
    return [cut for cut in cuts if not same_bits(run(*(t[cut] for t in inputs)), whole[cut])]


def check_invariant(run, *inputs):
    with batch_invariant():
        assert parts_that_differ(run, *inputs) == []


def shapes(device):
    return GPU_SHAPES if device == "cuda" else [CPU_SHAPE]


def operands(device, x_format="bf16", w_format="nvfp4", shape=None):
    n, k = shape or shapes(device)[0]
    return (
        random_operand(x_format, (ROWS, k), device, "row"),
        random_operand(w_format, (n, k), device, "row"),
    )


def both_modes(x, w):
    """The default result and the invariant one, which differ."""
    default = linear(x, w)
    with batch_invariant():
        invariant = linear(x, w)
    assert not same_bits(default, invariant)
    return default, invariant


@every_pair
def test_linear(x_format, w_format, device):
    for shape in shapes(device):
        x, w = operands(device, x_format, w_format, shape)
        bias = torch.randn(shape[0], device=device)
        check_invariant(functools.partial(linear, w=w, bias=bias), x)
        with batch_invariant():
            Product(x, w, bias).check(linear(x, w, bias), kernel=mxmm.explain(x, w))


@pytest.mark.parametrize("w_format", ["bf16", "mxfp4", "mxfp8", "fp8_block", "fp8_group"])
def test_a_sum_of_negative_zeros_has_one_sign(w_format, device):
    """Every product is negative and underflows. A bias of -0 lets the sum's own sign through."""
    for n, k in [*shapes(device), (16, 8192)]:
        x = torch.full((ROWS, k), -(2.0**-100), dtype=torch.bfloat16, device=device)
        w = torch.full((n, k), 2.0**-100, dtype=torch.bfloat16, device=device)
        w = w if w_format == "bf16" else mxmm.quantize(w, w_format)
        bias = torch.full((n,), -0.0, device=device)
        with batch_invariant():
            results = run_plans(x, w, bias, torch.float32)
            results |= {f"{m} rows": linear(x[:m], w, bias) for _, m in PARTS}
        assert [name for name, y in results.items() if y.view(torch.int32).any()] == []


@pytest.mark.parametrize("w_format", ["nvfp4", "mxfp4", "fp8", "bf16"])
def test_the_default_mode_differs_on_these_inputs(w_format, device):
    x, w = operands(device, "bf16", w_format)
    assert parts_that_differ(functools.partial(linear, w=w), x)


@every_pair
def test_every_plan_of_the_mode_agrees(x_format, w_format, cuda):
    for shape in GPU_SHAPES:
        x, w = operands(cuda, x_format, w_format, shape)
        with batch_invariant():
            results = run_plans(x, w, None, torch.float32)
        chosen = next(iter(results.values()))
        assert len(results) > 1
        assert [name for name, y in results.items() if not same_bits(y, chosen)] == []


def test_clusters_in_many_waves_are_right(cuda):
    x, w = random_operand("bf16", (2100, 4160), cuda), random_operand("nvfp4", (2056, 4160), cuda)
    with batch_invariant():
        check_results(run_plans(x, w), Product(x, w))


@every_pair
@pytest.mark.parametrize("card", ["RTX 3060", "RTX 4090"])
def test_the_plans_of_other_cards(x_format, w_format, card, cuda):
    x, w = operands(cuda, x_format, w_format)

    def run(rows):
        case, own_card = planner_input(rows, w)
        plan = _C.choose(case, CARDS[card])
        if reason := _C.obstacle(case, own_card, plan):
            pytest.skip(reason)
        return linear_with_plan(rows, w, out_dtype=torch.float32, plan=plan.integers())

    check_invariant(run, x)


@pytest.mark.parametrize("filler", [torch.nan, torch.inf, 3e37, 0])
@pytest.mark.parametrize(("w_format", "activations"), [("nvfp4", None), ("mxfp4", "fp8")])
def test_other_rows_may_hold_anything(filler, w_format, activations, device):
    x, w = operands(device, "bf16", w_format, shapes(device)[-1])
    with batch_invariant():
        alone = linear(x[0], w, activations=activations)
        for rows, place in [(2, 0), (2, 1), (17, 16), (257, 100), (257, 256), (1030, 777)]:
            batch = x.new_full((rows, x.shape[1]), filler)
            batch[place] = x[0]
            assert same_bits(linear(batch, w, activations=activations)[place], alone), rows


@pytest.mark.parametrize(
    ("activations", "w_format"),
    [
        ("fp8", "fp8"),
        ("fp8", "mxfp4"),
        ("auto", "nvfp4"),
        ("fp8", "mxfp8"),
        ("fp8_block", "fp8_block"),
        ("nvfp4", "nvfp4"),
    ],
)
def test_quantised_activations(activations, w_format, device):
    for shape in shapes(device):
        x, w = operands(device, "bf16", w_format, shape)
        check_invariant(functools.partial(linear, w=w, activations=activations), x)
        check_invariant(mxmm.nn.Linear(w, activations=activations), x)


def test_layouts_of_x_and_cpu_threads(device):
    x, w = operands(device)
    threads = torch.get_num_threads()
    with batch_invariant():
        whole = linear(x, w)
        assert same_bits(linear(x.T.contiguous().T[3:20], w), whole[3:20])
        assert same_bits(linear(x.view(3, 100, -1)[:, 1:5], w), whole.view(3, 100, -1)[:, 1:5])
        torch.set_num_threads(threads + 2)
        try:
            assert same_bits(linear(x, w), whole)
        finally:
            torch.set_num_threads(threads)


def test_the_layer_without_gradients(device):
    x, w = operands(device, "fp32")
    layer = mxmm.nn.Linear(w, torch.randn(w.shape[0], device=device))
    with torch.no_grad():
        check_invariant(layer, x)
        assert parts_that_differ(layer, x)


@pytest.mark.parametrize("a_format", ["bf16", "nvfp4", "fp8"])
@pytest.mark.parametrize("b_format", ["bf16", "mxfp4"])
@pytest.mark.parametrize("across", [False, True])
def test_the_rows_of_matmul(a_format, b_format, across, device):
    """The default mode turns a packed `a` round once it has many more rows than `b` has columns."""
    k = shapes(device)[-1][1]
    a, w = operands(device, a_format, b_format, (64, k))
    b = random_operand(b_format, (k, 64), device, "tensor") if across else w.mT
    bias, c = torch.randn(64, device=device), torch.randn(ROWS, 64, device=device)
    check_invariant(lambda a: matmul(a, b), a)
    check_invariant(lambda a, c: matmul(a, b, bias=bias, alpha=0.3, c=c, beta=0.7), a, c)
    with batch_invariant():
        y, kernel = matmul(a, b, bias=bias), mxmm.explain(a, b, op="matmul")
    Product(a, b.mT, bias).check(y, kernel=kernel)


def test_matmul_with_the_weight_on_the_left(device):
    x, w = operands(device, shape=shapes(device)[-1])
    bias = torch.randn(ROWS, device=device)
    check_invariant(lambda x, bias: matmul(w, x.mT, bias=bias, alpha=0.3).mT, x, bias)
    with batch_invariant():
        assert same_bits(matmul(w, x[7]), matmul(w, x.mT)[:, 7])


def test_a_weight_on_the_left_is_summed_alike_for_any_number_of_its_rows(cuda):
    """The rows of a packed `a` may be tokens too, and `linear` splits K only for few of them."""
    a, b = random_operand("nvfp4", (9000, 4096), cuda), random_operand("bf16", (4096, 24), cuda)
    check_invariant(lambda a: matmul(a, b), a)


@pytest.mark.parametrize("a_format", ["bf16", "nvfp4"])
def test_matmul_by_a_vector(a_format, device):
    a, w = operands(device, a_format, "bf16")
    bias = torch.randn(ROWS, device=device)
    check_invariant(lambda a, bias: matmul(a, w[0], bias=bias, alpha=0.3), a, bias)


def test_batches_and_packed_results(device):
    k = shapes(device)[-1][1]
    a, w = random_operand("bf16", (5, 40, k), device), random_operand("nvfp4", (5, 64, k), device)
    with batch_invariant():
        whole = matmul(a, w.mT)
        assert same_bits(matmul(a[3:4, 2:4], w[3:4].mT), whole[3:4, 2:4])
        packed = mxmm.matmul(a[3, 2:4], w[3].mT, out_format="mxfp8")
    assert torch.equal(decode(packed), decode(mxmm.quantize(whole[3, 2:4], "mxfp8")))


def test_scaled_mm(device):
    x, w = operands(device, "fp8", "fp8")

    def run(x):
        a, b = (t.codes.view(torch.float8_e4m3fn) for t in (x, w))
        scales = x.global_scale, ScalingType.RowWise, w.global_scale.T, ScalingType.RowWise
        return mxmm.scaled_mm(a, b.T, *scales, output_dtype=torch.float32)

    check_invariant(run, x)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_block", "bf16"])
def test_grouped_linear(format, device):
    n, k = shapes(device)[0]
    x, w = random_operand("bf16", (ROWS, k), device), random_operand(format, (4, n, k), device)
    bias, owners = torch.randn(4, n, device=device), torch.tensor([0] * 9 + [2] * 90 + [3] * 201)

    def run(x, owners):
        offsets = ends_of(owners.bincount(minlength=4).tolist(), device)
        return grouped_linear_with_plan(x, w, offsets, bias, out_dtype=torch.float32, plan=None)

    check_invariant(run, x, owners)
    assert parts_that_differ(run, x, owners)
    with batch_invariant():
        GroupedProduct(x, w, ends_of([9, 0, 90, 201], device), bias).check(run(x, owners))


def expert_layer(device, dtype="fp16", activation="swiglu"):
    """A layer, and its inputs. Some routes name no expert."""
    hidden, inner = (1088, 576) if device == "cuda" else (320, 64)
    gate_up, down = (
        mxmm.quantize(torch.randn(6, n, k, device=device) * k**-0.5, "nvfp4")
        for n, k in [(2 * inner, hidden), (hidden, inner)]
    )
    bias = torch.randn(6, hidden, device=device)
    layer = mxmm.nn.Experts(gate_up, down, down_bias=bias, activation=activation)
    ids, weights = torch.randint(-1, 6, (ROWS, 4), device=device), torch.rand(ROWS, 4).to(device)
    return layer, (random_operand(dtype, (ROWS, hidden), device), ids, weights)


@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_moe(dtype, activation, device):
    layer, (x, ids, weights) = expert_layer(device, dtype, activation)
    check_invariant(layer, x, ids, weights)
    if dtype != "bf16":  # in which too few outputs differ to be sure of one
        assert parts_that_differ(layer, x, ids, weights)
    others, rerouted = torch.full_like(x, torch.nan), torch.zeros_like(ids)
    others[77], rerouted[77] = x[77], ids[77]
    with batch_invariant():
        assert same_bits(layer(others, rerouted, weights)[77], layer(x, ids, weights)[77])


def test_nesting_exceptions_and_threads(device):
    x, w = operands(device)
    default, invariant = both_modes(x[:2], w)
    run = functools.partial(linear, x[:2], w)
    with batch_invariant(), ThreadPoolExecutor(1) as pool:
        with batch_invariant():
            assert same_bits(run(), invariant)
        assert same_bits(run(), invariant)
        assert same_bits(pool.submit(run).result(), default)
    with pytest.raises(RuntimeError, match="K = "), batch_invariant():
        linear(x[:, :32], w)
    assert same_bits(run(), default)
    decorated = batch_invariant()(run)
    assert same_bits(decorated(), invariant)
    assert same_bits(decorated(), invariant)
    assert same_bits(run(), default)


def test_explain_follows_the_mode(device):
    x, w = operands(device)
    experts = map_parts(lambda part: part[None], w)
    for op, right in [("linear", w), ("matmul", w.mT), ("grouped_linear", experts)]:
        assert "invariant" not in mxmm.explain(x[:1], right, op=op)
        with batch_invariant():
            few, many = (mxmm.explain(rows, right, op=op) for rows in (x[:1], x))
        assert "batch-invariant" in few
        assert few.split(":")[0] == many.split(":")[0]


class Modes(torch.utils._python_dispatch.TorchDispatchMode):
    """Records whether each product was asked to be invariant."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        names = [argument.name for argument in op._schema.arguments]
        if "invariance" in names:
            self.seen.append(dict(zip(names, args, strict=False)).get("invariance", 0) != 0)
        return op(*args, **(kwargs or {}))


def products(device):
    """An x, and functions of it that reach each op that a program may hold."""
    x, w = operands(device)
    experts, offsets = map_parts(lambda part: part[None], w), ends_of([ROWS], device)
    return x[:2], {
        "linear": lambda x: linear(x, w),
        "rounded": lambda x: linear(x, w, activations="mxfp8"),
        "matmul": lambda x: matmul(x, w.mT, alpha=0.3),
        "grouped": lambda x: mxmm.grouped_linear(x.float(), experts, offsets),
    }


every_product = pytest.mark.parametrize("name", ["linear", "rounded", "matmul", "grouped"])


@every_product
@pytest.mark.parametrize("forward_in_mode", [False, True])
def test_backward_follows_its_forward(name, forward_in_mode, device):
    x, functions = products(device)
    wrap = batch_invariant()
    x.requires_grad_()
    y = (wrap(functions[name]) if forward_in_mode else functions[name])(x).sum()
    with Modes() as modes:
        (y.backward if forward_in_mode else wrap(y.backward))()
    assert modes.seen == [forward_in_mode]


def test_the_gradient_of_x_is_invariant(device):
    n, k = shapes(device)[-1]
    w = random_operand("nvfp4", (k, fit_k(n, "mxfp4")), device, "row")

    def gradient(dy):
        x = dy.new_zeros(len(dy), w.shape[1], requires_grad=True)
        return torch.autograd.grad(mxmm.linear(x, w), x, dy)[0]

    check_invariant(gradient, random_operand("bf16", (ROWS, k), device))


def test_a_checkpoint_can_recompute_in_the_mode(device):
    x, w = operands(device)
    rows, results = x[:2].requires_grad_(), []

    def block(x):
        results.append(linear(x, w))
        return results[-1].square().sum()

    def contexts():
        return nullcontext(), batch_invariant()

    with batch_invariant():
        loss = checkpoint(block, rows, use_reentrant=False, context_fn=contexts)
    loss.backward()
    invariant = both_modes(rows, w)[1]
    assert [same_bits(y, invariant) for y in results] == [True, True]


def compiled(function, **options):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter


def test_a_function_compiled_outside_follows_its_caller(device):
    x, w = operands(device)
    default, invariant = both_modes(x[:2], w)
    function, counter = compiled(lambda x: linear(x, w))
    for _ in range(2):
        assert same_bits(function(x[:2]), default)
        with batch_invariant(), ThreadPoolExecutor(1) as pool:
            assert same_bits(function(x[:2]), invariant)
            assert same_bits(pool.submit(function, x[:2]).result(), default)
    assert counter.frame_count == 2


def test_a_function_compiled_inside_keeps_the_mode(device):
    x, w = operands(device)
    function, counter = compiled(lambda x: linear(x, w), dynamic=True)
    check_invariant(function, x)
    assert parts_that_differ(function, x) == []
    assert same_bits(function(x[:2]), both_modes(x[:2], w)[1])
    assert counter.frame_count == 2  # a single row always gets a graph of its own


def test_entering_the_mode_in_a_compiled_function(device):
    x, w = operands(device)
    default, invariant = both_modes(x[:2], w)
    decorated = batch_invariant()(lambda x: linear(x, w))

    def function(x):
        with batch_invariant():
            inside = linear(x, w)
        return inside, decorated(x), linear(x, w)

    function, _ = compiled(function)
    assert all(map(same_bits, function(x[:2]), (invariant, invariant, default)))
    assert same_bits(linear(x[:2], w), default)
    with batch_invariant():
        assert all(same_bits(y, invariant) for y in (*function(x[:2]), linear(x[:2], w)))


def test_compiled_experts(device):
    layer, inputs = expert_layer(device)
    function, _ = compiled(layer, dynamic=True)
    with batch_invariant():
        assert parts_that_differ(function, *inputs, parts=PARTS[2:]) == []


def test_compiled_fused_projections(device):
    """The default mode leaves the scales and biases of few rows to the compiler."""
    model, x = fused(device=device), random_operand("fp32", (ROWS, FUSED_K), device)
    function, _ = compiled(lambda x: torch.cat(model(x), 1), dynamic=False)
    with batch_invariant(), torch.no_grad():
        assert parts_that_differ(function, x, parts=[(5, 2)]) == []


@every_product
def test_an_exported_program_keeps_the_mode(name, device):
    x, functions = products(device)
    function = functions[name]
    default = reloaded(torch.export.export(Call(function), (x,)))
    with batch_invariant():
        invariant = reloaded(torch.export.export(Call(function), (x,)))
        expected = function(x)
    assert same_bits(invariant(x), expected)
    assert not same_bits(default(x), expected)
    x.requires_grad_()
    y = invariant(x).sum()
    with Modes() as modes:
        y.backward()
    assert modes.seen == [True]


@pytest.mark.parametrize("strict", [False, True])
def test_entering_the_mode_in_an_exported_module(strict, device):
    x, w = operands(device)

    class Layer(mxmm.nn.Linear):
        def forward(self, x):
            with batch_invariant():
                return linear(x, self.weight)

    program = torch.export.export(Layer(w), (x[:2],), strict=strict)
    assert same_bits(program.module()(x[:2]), both_modes(x[:2], w)[1])


def test_a_captured_graph_keeps_the_mode(cuda):
    x, w = operands(cuda, shape=GPU_SHAPES[1])
    rows = torch.zeros_like(x[:2])
    with batch_invariant():
        graph, y = capture(lambda: linear(rows, w))
    rows.copy_(x[:2])
    graph.replay()
    assert same_bits(y, both_modes(x[:2], w)[1])


def test_the_ops_refuse_an_unknown_invariance():
    x, w = torch.ones(2, 8), QTensor("fp8", torch.ones(3, 8, dtype=torch.uint8))
    arguments = (x, None, None, IDS["fp32"], w.codes, None, None, IDS["fp8"], None, IDS["fp32"])
    with pytest.raises(RuntimeError, match="invariance is 3"):
        torch.ops.mxmm._product_forward(*arguments, invariance=3)


def invariant(case, in_n=False):
    case.invariant, case.invariant_in_n = True, in_n
    return case


def order_of(case, plan):
    """What a plan's order of summation follows from, as the kernels' sources have it."""
    text = _C.describe(case, plan)
    # A field that follows `tall` counts too, until it is known to leave the order alone.
    kernel, staging = plan.kernel.name, (text.partition(";")[2], *plan.integers()[16:])
    if kernel == "hopper":
        assert plan.deal.sharers == 0 or plan.deal.cluster > 1, text
        return kernel, staging, plan.deal.cluster, "x 256" in text
    if kernel in ("transposed", "fp8_tile"):
        return kernel, staging
    return kernel, staging, plan.tokens, plan.tall, plan.split


@every_card
def test_a_weight_has_one_order_on_each_card(card):
    rng = random.Random(0)
    for _ in range(150):
        x, w = rng.choice(PAIRS)
        n, k = int(2 ** rng.uniform(0, 17)), fit_k(int(2 ** rng.uniform(0, 16)), x, w)
        flags = [rng.random() < chance for chance in (0.9, 0.5, 0.2, 0.3)]
        flags += [x == "fp8" and not flags[2] and rng.random() < 0.5]
        flags += [x in DTYPES and rng.random() < 0.3]
        orders = set()
        for m in (1, 2, 8, 9, 16, 17, 33, 64, 129, 257, 1000, 4096, 2**19):
            case = invariant(_C.Problem(IDS[x], IDS[w], rng.choice([1, 1, 3, 32]), m, n, k, *flags))
            for plan in [_C.choose(case, card), *_C.every_plan(case, card)]:
                assert _C.obstacle(case, card, plan) is None
                orders.add(order_of(case, plan))
        assert len(orders) == 1, (x, w, n, k, flags, orders)


@every_card
def test_the_mode_keeps_to_portable_or_hopper_tensor_cores(card):
    for x, w in [*PAIRS[:16], ("nvfp4", "nvfp4"), ("mxfp8", "mxfp4"), ("fp8", "fp8")]:
        kernel = _C.choose(invariant(problem(x, w, 64)), card).kernel.name
        assert kernel in (["hopper"] if card.has_wgmma else ["decode", "fp8_tile"]), (x, w)


def test_blackwell_gets_the_same_plans_before_and_after_its_self_check():
    before, after = (_C.Device(120, 170, 101_376, 102_400, False, on) for on in (False, True))
    for format in ("nvfp4", "mxfp4", "mxfp8"):
        for m in (1, 64, 4096):
            case = problem(format, format, m)
            assert _C.choose(case, after).kernel.name.startswith("blackwell")
            invariant(case)
            assert _C.choose(case, after).integers() == _C.choose(case, before).integers()


def test_hopper_splits_k_for_narrow_weights_and_fits_its_tile_to_the_rows():
    def plan(m, n, k, in_n=False):
        return _C.choose(invariant(problem("bf16", "nvfp4", m, n, k), in_n), HOPPER)

    assert [plan(1, *shape).deal.cluster for shape in GPU_SHAPES] == [1, 2, 4]
    assert [plan(1, n, 8192).deal.cluster for n in (1024, 4096, 28672)] == [4, 2, 1]
    assert plan(1, 1024, 8192, in_n=True).deal.cluster == 1
    assert (plan(1, 4096, 4096).tokens, plan(4096, 4096, 4096).tokens) == (32, 256)
