"""Many calls, from eight threads and then from one, checking each result and all memory.

python tests/soak.py --calls 1000000
"""

import argparse
import contextlib
import ctypes
import gc
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from support.experts_reference import layer
from support.forced_plans import variant
from support.groups import GroupedProduct, ends_of
from support.reference import Product, assert_within, exact_activations, exact_operand

import mxmm
from mxmm import _C
from mxmm._functional.plans import linear_with_plan, planner_input

N, K = 128, 512
ROUND = 250  # calls whose results are compared at once
# What may come and go by chance. The least that malloc can leak is 32 bytes a call. Resident memory
# wanders with the holes in the threads' heaps, and is here for what doesn't come from malloc.
SLACK = {
    "heap bytes": 2**21,
    "Python blocks": 1000,
    "resident bytes": 2**27,
    "the driver's device bytes": 2**22,
}


def make_weights():
    weights = {
        name: exact_operand(name, (N, K), "cpu", "row") for name in ("nvfp4", "mxfp4", "fp8")
    }
    return weights | {
        "across": exact_operand("nvfp4", (K, N)).mT,
        "experts": exact_operand("mxfp4", (3, N, K)),
        "gate_up": exact_operand("mxfp4", (3, 128, N)),
        "down": exact_operand("mxfp4", (3, N, 64)),
    }


def make_round(weights, shared, device):
    """ROUND calls on new inputs, and their right results, one below the other.

    `shared` holds the `weights` on the device. Most calls are the usual ones of decoding, and the
    others take each kind of workspace.
    """

    def linear(x, name, function=mxmm.linear, **options):
        right = Product(x, weights[name], None, True, options.get("activations")).expected
        return partial(function, x.to(device), shared[name], **options), right.bfloat16()

    usual = [
        linear(exact_operand("bf16", (m, K)), name) for m, name in [(1, "nvfp4"), (5, "mxfp4")]
    ]
    x, offsets = exact_operand("bf16", (40, K)), ends_of([7, 0, 30], "cpu")
    rare = [
        linear(x, "nvfp4"),
        linear(x, "across", lambda x, w: mxmm.matmul(x, w.mT)),
        linear(exact_operand("nvfp4", (3, K)), "mxfp4"),
        linear(exact_activations("bf16", (40, K)), "fp8", activations="fp8"),
        (
            partial(mxmm.grouped_linear, x.to(device), shared["experts"], offsets.to(device)),
            GroupedProduct(x, weights["experts"], offsets, exact=True).expected.bfloat16(),
        ),
        _moe_call(weights, shared, device),
    ]
    if found := planner_input(x.to(device), shared["nvfp4"]):
        plans = {variant(plan): plan.integers() for plan in _C.every_plan(*found)}
        rare += [linear(x, "nvfp4", linear_with_plan, plan=plan) for plan in plans.values()]
    calls, results = zip(*(rare + usual * ROUND)[:ROUND], strict=True)
    return calls, torch.cat(results).to(device)


def _moe_call(weights, shared, device):
    """Its sums are not exact, so later results are held to the bits of a first that was checked."""
    x, routes = exact_operand("bf16", (4, N)) / 16, (torch.randint(3, (4, 2)), torch.rand(4, 2))
    arguments = x.to(device), shared["gate_up"], shared["down"], *(t.to(device) for t in routes)
    first = mxmm.moe(*arguments).cpu()
    assert_within(first, *layer(x, weights["gate_up"], weights["down"], *routes))
    return partial(mxmm.moe, *arguments), first


class _Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def memory_in_use(device, alone):
    """`alone` says that no other process uses the GPU, so that the driver's figure is ours."""
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # free pages in the threads' heaps would count as resident
    libc.mallinfo2.restype = _Mallinfo
    heap = libc.mallinfo2().counts
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    memory = {
        "heap bytes": heap[4] + heap[7],  # in mapped blocks, and in the others
        "Python blocks": sys.getallocatedblocks(),
        "resident bytes": pages * resource.getpagesize(),
    }
    if device != "cpu":
        memory["allocated device bytes"] = torch.cuda.memory_allocated()
        memory["reserved device bytes"] = torch.cuda.memory_reserved()
        if alone:
            free, total = torch.cuda.mem_get_info()
            memory["the driver's device bytes"] = total - free
    return memory


def soak(calls, threads, device, alone=False):
    """Makes at least `calls` calls. Returns the wrong elements and the growth of each memory."""
    weights = make_weights()
    shared = {name: weight.to(device) for name, weight in weights.items()}
    # Two rounds take turns, so the memory that an output is given holds the other's result.
    rounds = [[make_round(weights, shared, device) for _ in range(2)] for _ in range(threads)]
    streams = [torch.cuda.Stream() if device != "cpu" else None for _ in range(threads)]
    if device != "cpu":
        torch.cuda.synchronize()

    def work(thread, count):
        stream = streams[thread]
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            wrong = torch.zeros((), dtype=torch.int64, device=device)
            for turn in range(count):
                functions, expected = rounds[thread][turn % 2]
                wrong += (torch.cat([function() for function in functions]) != expected).sum()
            return wrong.item()

    count = -(-calls // (ROUND * threads))
    # A pool for each thread, since one pool starts its threads only as it finds need.
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(threads)]

        def run(count):
            futures = [pool.submit(work, thread, count) for thread, pool in enumerate(pools)]
            return sum(future.result() for future in futures)

        warm_up = max(2, count // 20)  # fills the caches of torch and of the driver
        wrong = run(warm_up)
        before = memory_in_use(device, alone)
        wrong += run(count - warm_up)
        after = memory_in_use(device, alone)
    return wrong, {name: after[name] - before[name] for name in before}


def leaks(growth):
    return {name: amount for name, amount in growth.items() if amount > SLACK.get(name, 0)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--calls", type=int, default=1_000_000, help="from one thread")
    add("--threaded-calls", type=int, default=80_000, help="from eight threads together")
    add("--device", default="cuda" if _C.cuda_targets and torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    failed = False
    for calls, threads in [(options.threaded_calls, 8), (options.calls, 1)]:
        start = time.monotonic()
        wrong, growth = soak(calls, threads, options.device, alone=True)
        bad = bool(wrong or leaks(growth))
        failed |= bad
        print(
            f"{'FAILED' if bad else 'passed'}: {calls} calls from {threads} threads on "
            f"{options.device} in {time.monotonic() - start:.1f} s; {wrong} wrong elements; growth "
            f"of {growth}",
            flush=True,
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
