"""Ways to run the library under test: on every kernel, in odd memory, in a fresh process."""

import os
import subprocess
import sys

import torch
from reference import Product, mismatches

from mxmm import QTensor
from mxmm._explain import every_plan
from mxmm._linear import linear_with_plan


def run_plans(x, w, bias=None, out_dtype=None):
    """Each plan's result, by name. All stay alive, so none inherits another's right answer."""
    results = {}
    for plan in every_plan(x, w):
        name = f"plan {plan}"
        try:
            results[name] = linear_with_plan(x, w, bias, out_dtype=out_dtype, plan=plan)
        except RuntimeError as error:
            raise AssertionError(f"{describe(x)} x {describe(w)}, {name}: {error}") from error
    return results


def check_results(results, product, note=""):
    """Checks named results against a Product, waiting for the device once, and lists all faults."""
    stacked = torch.stack(list(results.values()))
    assert stacked.shape[1:] == product.expected.shape, note
    if mismatches(stacked, product.expected, product.bound(stacked.dtype)).any():
        faults = []
        for name, result in results.items():
            try:
                product.check(result, name)
            except AssertionError as error:  # noqa: PERF203
                faults.append(str(error))
        summary = f"{note} -> {stacked.dtype}: {len(faults)} of {len(results)} results are wrong"
        raise AssertionError("\n".join([summary, *faults]))


def check_linear(x, w, bias=None, out_dtype=torch.float32, *, exact=False, note=""):
    """Checks every plan against float64, and returns the planner's own result."""
    results = run_plans(x, w, bias, out_dtype)
    assert all(out_dtype in (None, result.dtype) for result in results.values())
    check_results(results, Product(x, w, bias, exact), f"{note} {describe(x)} x {describe(w)}")
    return results["plan None"]


def describe(operand):
    return f"{getattr(operand, 'format', None) or operand.dtype}{list(operand.shape)}"


def map_parts(function, operand):
    """Applies `function` to a dense tensor, or to each tensor of a QTensor."""
    if not isinstance(operand, QTensor):
        return None if operand is None else function(operand)
    parts = (operand.codes, operand.scales, operand.global_scale)
    return QTensor(operand.format, *(map_parts(function, part) for part in parts))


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
