"""Every pair of formats, in each direction, on each family of kernels that can run it."""

import itertools
import random
from collections import defaultdict

import pytest
import torch
from support.harness import check_linear, check_results, describe
from support.matmul_harness import named_plans
from support.reference import (
    DTYPES,
    E4M3,
    FORMATS,
    SPECS,
    Product,
    encode,
    fit_k,
    pack,
    random_operand,
    scales_shape,
)

import mxmm
from mxmm import QTensor
from mxmm._functional.plans import matmul_with_plan

# Two dense operands share a dtype.
PAIRS = [
    (a, b)
    for a, b in itertools.product([*FORMATS, *DTYPES], repeat=2)
    if a == b or a in FORMATS or b in FORMATS
]
every_pair = pytest.mark.parametrize("pair", PAIRS, ids="-".join)
# Whether each operand's stored rows run across the sum, as in a transposed QTensor on the left.
DIRECTIONS = list(itertools.product([False, True], repeat=2))
# (M, N, K). Rows of 64 codes suit every format's fast kernels, and 448 ends in half a block of 128.
FEW_ROWS, MANY_ROWS = (3, 64, 448), (70, 136, 192)
TALL = (256, 64, 192)  # matmul reads a packed `a` of this shape as the weight


def one_plan_of_each_family(a, b):
    """The planner's choice, and a plan drawn from those of each kernel and way to stage x."""
    first, *others = named_plans(a, b).items()
    families = defaultdict(list)
    for name, plan in others:
        kernel, _, staging = name.rpartition(", plan")[0].partition(";")
        families[kernel.partition(",")[0], staging].append((name, plan))
    rng = random.Random(describe(a) + describe(b))
    return dict([first, *map(rng.choice, families.values())])


def check(a, b, note, exact):
    """Checks `a @ b` against float64, and returns that."""
    results = {
        f"matmul: {name}": matmul_with_plan(a, b, plan=plan, out_dtype=torch.float32)
        for name, plan in one_plan_of_each_family(a, b).items()
    }
    product = Product(a, b.mT, exact=exact)
    check_results(results, product, f"{note}: {describe(a)} @ {describe(b)}")
    return product.expected


def operands(makers, pair, shape, device, directions=(False, False)):
    """`a` and `b`. A maker takes the format, the stored shape and whether that is `[K, rows]`."""
    *counts, k = shape
    k = fit_k(k, *pair)
    a, w = (
        make(format, (k, fit_k(rows, format)), True).to(device).mT
        if across
        else make(format, (rows, k), False).to(device)
        for make, format, rows, across in zip(makers, pair, counts, directions, strict=True)
    )
    return a, w.mT


def pattern(elements, exponents=(0,)):
    """A maker of `elements(shape)` under powers of two, drawn for each block or else each row."""

    def make(format, shape, across):
        def powers(shape):
            return 2.0 ** torch.tensor(exponents)[torch.randint(len(exponents), shape)]

        values, spec = elements(shape), SPECS.get(format)
        # Scales that differ along the sum would keep some pairs off the fast kernels.
        row_scales = powers((1 if across else shape[0], 1))
        if spec is None:
            return (values * row_scales).to(DTYPES[format])
        codes = pack(encode(values, spec.element), format)
        if spec.scale is None:
            return QTensor(format, codes, None, row_scales)
        scales, global_scale = powers(scales_shape(format, shape)), None
        if spec.scale is E4M3 and max(exponents) > 8:  # e4m3 ends at 448
            scales, global_scale = scales / 2, torch.tensor(2.0)
        return QTensor(format, codes, encode(scales, spec.scale), global_scale)

    return make


def constant(value, exponent=0):
    return pattern(lambda shape: torch.full(shape, value), [exponent])


counting = pattern(lambda shape: (torch.arange(shape[0])[:, None] + torch.arange(shape[1])) % 9 - 4)
# Products are multiples of 2^-10, and at these sizes their magnitudes sum to less than 2^14.
small_integers = pattern(lambda shape: torch.randint(-3, 4, shape), range(-5, 2))


def drawn(distribution):
    def make(format, shape, across):
        values = distribution(shape)
        if format in DTYPES:
            return values.to(DTYPES[format])
        return mxmm.quantize(values, format, global_scale="tensor" if across else "row")

    return make


@every_pair
def test_patterns_whose_answer_is_exact(pair, device):
    large, small = constant(1.0, 9), constant(1.0, -9)
    for shape in (FEW_ROWS, MANY_ROWS):
        k = shape[-1]
        for note, makers, answer in [
            ("constants", (constant(1.5), constant(-3.0)), -4.5 * k),
            ("512 against 1/512", (large, small), k),
            ("1/512 against 512", (small, large), k),
            ("counting", (counting, counting), None),
            ("small integers", (small_integers, small_integers), None),
        ]:
            expected = check(*operands(makers, pair, shape, device), note, exact=True)
            assert answer is None or (expected == answer).all(), note


@every_pair
def test_each_operand_along_or_across_the_sum(pair, device):
    for directions, shape in itertools.product(DIRECTIONS, [FEW_ROWS, TALL]):
        a, b = operands([small_integers] * 2, pair, shape, device, directions)
        check(a, b, f"across {directions}", exact=True)


@every_pair
def test_uniform_and_normal_data(pair, device):
    # K = 96 and 480 end FP6 rows in half a chunk.
    cases = [(torch.rand, (1, 130, 256)), (torch.rand, (40, 70, 96)), (torch.randn, (11, 40, 480))]
    for distribution, shape in cases:
        a, b = operands([drawn(distribution)] * 2, pair, shape, device)
        check(a, b, distribution.__name__, exact=False)
    for directions in DIRECTIONS:
        a, b = operands([drawn(torch.randn)] * 2, pair, (64, 128, 192), device, directions)
        check(a, b, f"randn, across {directions}", exact=False)


@pytest.mark.parametrize("activations", FORMATS)
def test_linear_takes_each_format_of_activations_against_each_weight(activations, device):
    dtypes = itertools.cycle(DTYPES)
    for w_format, (m, k) in itertools.product([*FORMATS, *DTYPES], [(3, 448), (70, 192)]):
        x = random_operand(w_format if w_format in DTYPES else next(dtypes), (m, k), device)
        check_linear(x, random_operand(w_format, (72, k), device, "row"), activations=activations)


@pytest.mark.parametrize("w_format", FORMATS)
def test_pairs_that_bf16_holds_are_off_the_general_kernel(w_format, cuda):
    w = random_operand(w_format, (192, 448), cuda)
    held = [format for format in FORMATS if format not in ("fp8_block", "fp8_group")]
    for x_format, m in itertools.product([*held, "bf16", "fp16"], [1, 133]):
        kernel = mxmm.explain(random_operand(x_format, (m, 448), cuda), w)
        assert not kernel.startswith("general"), (x_format, m, kernel)
