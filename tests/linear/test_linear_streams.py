"""linear on new threads, side streams and other devices, and in CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.harness import capture, check_linear, check_results, run_plans, run_python
from support.reference import FORMATS, Product, exact_operand, random_operand

import mxmm
from mxmm._functional.plans import every_plan, linear_with_plan

PAIRS = [*(("bf16", format) for format in [*FORMATS, "bf16"]), ("fp8", "fp8"), ("nvfp4", "mxfp4")]


def test_new_threads_share_a_weight(device):
    w = exact_operand("nvfp4", (264, 1024), device, "tensor")
    inputs = [exact_operand("bf16", (m, 1024), device) for m in (1, 5, 16, 70)]
    with ThreadPoolExecutor(len(inputs)) as pool:
        rounds = list(pool.map(lambda x: [run_plans(x, w) for _ in range(5)], inputs))
    for x, thread_results in zip(inputs, rounds, strict=True):
        for results in thread_results:
            check_results(results, Product(x, w, exact=True), f"M = {len(x)}")


@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_graph_follows_new_inputs_and_weights(pair, m, cuda):
    def draw():
        x = random_operand(pair[0], (m, 512), cuda, "row")
        w = random_operand(pair[1], (136, 512), cuda, "tensor")
        return x, w, random_operand("bf16", (136,), cuda)

    held = draw()
    graph, results = capture(lambda: run_plans(*held, torch.float32))
    for _ in range(2):
        fresh = draw()
        for target, source in zip(held, fresh, strict=True):
            target.copy_(source)
        graph.replay()
        check_results(results, Product(*fresh))


FIRST_CALL = """
import torch, mxmm
from support.harness import capture, check_results, run_plans
from support.reference import Product, random_operand
w = random_operand("nvfp4", (264, 1024), "cuda", "tensor")
inputs = [random_operand(*case, "cuda") for case in
          [("bf16", (1, 1024)), ("bf16", (70, 1024)), ("fp32", (3, 1024)), ("mxfp8", (3, 1024))]]
graph, captured = capture(lambda: [{"first": mxmm.linear(x, w), **run_plans(x, w)} for x in inputs])
graph.replay()
for x, results in zip(inputs, captured):
    check_results(results, Product(x, w))
"""


def test_first_call_of_a_process_can_be_captured(cuda):
    result = run_python("-c", FIRST_CALL)
    assert result.returncode == 0, result.stderr


def test_two_streams_share_a_layer(cuda):
    w = exact_operand("nvfp4", (2048, 4096), cuda, "tensor")
    inputs = [exact_operand("bf16", (m, 4096), cuda) for m in (1, 64)]
    streams = [torch.cuda.Stream() for _ in inputs]
    # Replayed graphs keep both streams busy at once, which eager launches are too slow to do.
    graphs = [capture(lambda x=x: [run_plans(x, w) for _ in range(3)]) for x in inputs]
    eager = [[], []]
    torch.cuda.synchronize()
    for _ in range(10):
        for x, stream, (graph, _), results in zip(inputs, streams, graphs, eager, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                results.append({"eager": mxmm.linear(x, w)})
    torch.cuda.synchronize()
    for x, (_, captured), results in zip(inputs, graphs, eager, strict=True):
        product = Product(x, w, exact=True)
        for named in captured + results:
            check_results(named, product, f"M = {len(x)}")


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
def test_launch_waits_for_the_kernels_that_write_its_operands(format, m, cuda):
    """Quantises, multiplies, and multiplies that result, 10,000 times with no gap between."""
    sources = [random_operand("bf16", (1024, 1024), cuda) * size for size in (1, 3)]
    x = random_operand("bf16", (m, 1024), cuda)

    def step(source, plan):
        w = mxmm.quantize(source, format)
        return linear_with_plan(linear_with_plan(x, w, plan=plan), w, plan=plan)

    def synchronised(source, plan):
        w, y = mxmm.quantize(source, format), x
        for _ in range(2):
            torch.cuda.synchronize()
            y = linear_with_plan(y, w, plan=plan)
        return y

    # Sources alternate and memory is reused, so reading early finds the other source's bytes.
    cases = [
        (s, plan) for plan in every_plan(x, mxmm.quantize(sources[0], format)) for s in sources
    ]
    expected = torch.stack([synchronised(*case) for case in cases])
    graph, results = capture(lambda: torch.stack([step(*case) for case in cases]))
    wrong = torch.zeros(len(cases), dtype=torch.bool, device=cuda)
    for _ in range(10_000 // len(cases) + 1):
        graph.replay()
        wrong |= (results != expected).flatten(1).any(1)
    assert not [plan for (_, plan), bad in zip(cases, wrong.tolist(), strict=True) if bad]


def test_operands_on_a_device_that_is_not_current(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    w = random_operand("nvfp4", (136, 512), "cuda:1", "tensor")
    for m in (1, 70):
        check_linear(random_operand("bf16", (m, 512), "cuda:1"), w)
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="one device"):
        mxmm.linear(random_operand("bf16", (1, 512), "cuda:0"), w)
