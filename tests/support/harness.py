"""Ways to run the library under test: on every kernel, in odd memory, in a fresh process."""

import functools
import os
import subprocess
import sys
from collections import defaultdict

import torch

from mxmm import QTensor
from mxmm._functional.plans import describe_plan, linear_with_plan, planner_input, plans_for
from support.reference import Product, mismatches


def run_plans(x, w, bias=None, out_dtype=None, activations=None, fast_accum=False):
    """Each plan's result, by name. All stay alive, so none inherits another's right answer.

    A transposed `w` gives the product that sums across its blocks. The planner's choice is first.
    """
    rounding = {"activations": activations, "fast_accum": fast_accum}
    run = functools.partial(linear_with_plan, x, w, bias, out_dtype=out_dtype, **rounding)
    return run_named(run, planner_input(x, w, **rounding), f"{describe(x)} x {describe(w)}")


def run_named(run, found, note):
    """`run(plan=...)` by the plan's name, for each plan that the planner's input `found` allows."""
    results = {}
    for plan in plans_for(found):
        name = f"plan {plan}"
        if found:
            name += f": {describe_plan(*found, plan)}"
        try:
            results[name] = run(plan=plan)
        except RuntimeError as error:
            raise AssertionError(f"{note}, {name}: {error}") from error
    return results


def kernel_of(name):
    """The kernel's description in a name from `run_plans`."""
    return name.partition(": ")[2]


def check_results(results, product, note=""):
    """Checks named results against a Product, waiting for the device once, and lists all faults."""
    alike = defaultdict(list)
    for name, result in results.items():
        assert result.shape == product.expected.shape, (note, name)
        alike[result.dtype, product.allowances(kernel_of(name))].append(name)
    at_once = max(1, 2**24 // max(1, product.expected.numel()))
    wrong = False
    for (dtype, _), names in alike.items():
        kernel = kernel_of(names[0])
        target, bound = product.target(kernel), product.bound(dtype, kernel)
        for start in range(0, len(names), at_once):
            stacked = torch.stack([results[name] for name in names[start : start + at_once]])
            wrong = wrong | mismatches(stacked, target, bound).any()
    if wrong:
        faults = []
        for name, result in results.items():
            try:
                product.check(result, name, kernel_of(name))
            except AssertionError as error:  # noqa: PERF203
                faults.append(str(error))
        summary = f"{note} -> {stacked.dtype}: {len(faults)} of {len(results)} results are wrong"
        raise AssertionError("\n".join([summary, *faults]))


def check_linear(
    x,
    w,
    bias=None,
    out_dtype=torch.float32,
    *,
    exact=False,
    activations=None,
    fast_accum=False,
    note="",
):
    """Checks every plan against float64, and returns the planner's own result."""
    results = run_plans(x, w, bias, out_dtype, activations, fast_accum)
    assert all(out_dtype in (None, result.dtype) for result in results.values())
    product = Product(x, w, bias, exact, activations)
    check_results(results, product, f"{note} {describe(x)} x {describe(w)}")
    return next(iter(results.values()))


def describe(operand):
    flag = ", transposed" if getattr(operand, "transposed", False) else ""
    return f"{getattr(operand, 'format', None) or operand.dtype}{list(operand.shape)}{flag}"


def map_parts(function, operand):
    """Applies `function` to a dense tensor, or to each tensor of a QTensor."""
    if not isinstance(operand, QTensor):
        return None if operand is None else function(operand)
    parts = (operand.codes, operand.scales, operand.global_scale)
    parts = [map_parts(function, part) for part in parts]
    return QTensor(operand.format, *parts, transposed=operand.transposed)


def among_nans(tensor, offset=0, row_gap=0, step=1):
    """A copy of `tensor` inside a buffer of 0xFF bytes, which are NaN in every type that has one.

    It starts `offset` elements past an aligned address, with `row_gap` more between its rows and
    `step` from each column to the next.
    """
    strides, span = [], step
    for size in reversed(tensor.shape):
        span += row_gap if len(strides) == 1 else 0
        strides.insert(0, span)
        span *= max(size, 1)
    margin = 4096
    size = (span + offset + 2 * margin) * tensor.element_size()
    buffer = torch.full((size,), 0xFF, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return buffer.as_strided(tensor.shape, strides, margin + offset).copy_(tensor)


def column_major(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor


def first_row_expanded(tensor):
    return tensor[:1].expand_as(tensor)


LAYOUTS = {
    "padded rows": functools.partial(among_nans, row_gap=64),
    "oddly padded rows": functools.partial(among_nans, row_gap=1),
    "one element in": functools.partial(among_nans, offset=1),
    "four elements in": functools.partial(among_nans, offset=4),
    "every other column": functools.partial(among_nans, step=2),
    "column-major": column_major,
    "expanded": first_row_expanded,
}


def with_each_part(layout, operand):
    """The operand several times over, each with one of its tensors laid out anew."""
    if not isinstance(operand, QTensor):
        return [layout(operand)]
    parts = [operand.codes, operand.scales, operand.global_scale]
    return [
        QTensor(operand.format, *parts[:at], layout(part), *parts[at + 1 :])
        for at, part in enumerate(parts)
        if part is not None
    ]


def capture(function):
    """Captures `function()` with no warm-up, and returns the CUDA graph and the call's result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def run_python(*args):
    """Runs a new interpreter that finds the same modules as this one."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *args]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
