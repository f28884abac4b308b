"""The float64 reference for grouped_linear, and a way to check every kernel against it."""

import itertools

import torch

from mxmm._functional.plans import grouped_linear_with_plan, grouped_planner_input
from support.harness import check_results, describe, run_named
from support.reference import DTYPES, Product, exact_operand, fit_k


def ends_of(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def row_ranges(offsets, rows):
    """Each expert's slice of the rows."""
    ends = itertools.accumulate([0, *offsets.tolist()], lambda a, b: min(max(a, b), rows))
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def by_groups(x, w, offsets, bias=None):
    """grouped_linear on dense tensors, one expert at a time."""
    out = x.new_zeros(len(x), w.shape[1])
    for expert, rows in enumerate(row_ranges(offsets, len(x))):
        if rows.start < rows.stop:
            out[rows] = x[rows] @ w[expert].T + (0 if bias is None else bias[expert])
    return out


class GroupedProduct(Product):
    def __init__(self, x, w, offsets, bias=None, exact=False, activations=None):
        self.offsets = offsets
        super().__init__(x, w, bias, exact, activations)

    def combine(self, left, right, bias):
        return by_groups(left, right, self.offsets, bias)


def exact_case(format, sizes, n, k, device, *, spare=0, dtype=None, scale="matrix", across=False):
    """x, w, offsets and a bias, with `spare` rows past the last offset.

    With `across` w is transposed, as in backward, and so its blocks run along N.
    """
    dtype = dtype or (format if format in DTYPES else "bf16")
    n, k = (fit_k(n, format), k) if across else (n, fit_k(k, format))
    w = exact_operand(format, (len(sizes), *((k, n) if across else (n, k))), device, scale)
    x = exact_operand(dtype, (sum(sizes) + spare, k), device)
    bias = exact_operand(dtype, (len(sizes), n), device)
    return x, w.mT if across else w, ends_of(sizes, device), bias


def check_grouped(x, w, offsets, bias=None, *, out_dtype=None, exact=True, note="", **rounding):
    """Checks every plan against float64. `rounding` may hold `activations` and `fast_accum`."""
    shape, dtype = (len(x), w.shape[1]), out_dtype or x.dtype

    def run(plan):
        # The allocator hands this memory to the output, where it shows what nobody wrote.
        torch.full(shape, torch.nan, dtype=dtype, device=x.device)
        return grouped_linear_with_plan(
            x, w, offsets, bias, out_dtype=out_dtype, plan=plan, **rounding
        )

    note = f"{note} {describe(x)} x {describe(w)}, offsets {offsets[:24].tolist()}"
    results = run_named(run, grouped_planner_input(x, w, offsets, bias, **rounding), note)
    assert all(result.dtype == dtype for result in results.values())
    product = GroupedProduct(x, w, offsets, bias, exact, rounding.get("activations"))
    check_results(results, product, note)
