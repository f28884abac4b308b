"""Runs the random cases of a range of seeds against float64, over several processes.

python tests/differential.py --count 50000 --seconds 120
"""

import argparse
import dataclasses
import multiprocessing
import os
import random
import sys
import time
from collections import Counter, deque
from multiprocessing.connection import wait

import torch
from support.forced_plans import random_plans, variant
from support.guards import Guards, fetch_together, move_together
from support.random_cases import check_result, draw_case
from torch.utils import _pytree as pytree

from mxmm import _C
from mxmm._functional.plans import describe_plan

FORCED_PLANS = 2  # for each case, beside the planner's choice, and as many detours
BATCH = 40  # cases for each wait on the device


def run_seeds(seeds, device, listed_only=False, announce=None):
    """Returns the counts by (heading, name), and the failures as (seed, text).

    With `announce`, each call is told to it beforehand and waited for, so that a crash has a name.
    """
    cases = {seed: draw_case(seed) for seed in seeds}
    arguments = [(case.operands, case.options) for case in cases.values()]
    arguments, memory = _for_all_tensors(lambda found: move_together(found, device), arguments)
    untouched = memory.clone()

    counts, faults, results = Counter(), [], {}
    with Guards(device).allocating() as guards:
        for (seed, case), (operands, options) in zip(cases.items(), arguments, strict=True):
            counts.update([("total", "cases"), *case.tags()])
            moved = dataclasses.replace(case, operands=operands, options=options)
            with case.mode():
                guards.owner = (seed, "planning")
                for name, kernel, plan in _plans(moved, random.Random(seed), listed_only):
                    counts.update([("total", "calls"), ("kernel", kernel)])
                    guards.owner = (seed, name)
                    if announce:
                        announce(f"{case}\n  {name}")
                    try:
                        results[seed, name] = moved.call(plan)
                    except RuntimeError as error:
                        faults.append((seed, f"{name}: raised {error}"))
                    if announce and device != "cpu":
                        torch.cuda.synchronize(device)

    expected = {seed: case.expected() for seed, case in cases.items()}  # while the device works
    results, _ = _for_all_tensors(lambda found: (fetch_together(found), None), results)
    for (seed, name), result in results.items():
        try:
            assert (seed, name) in guards.owners, f"{name}: its output has no guards"
            check_result(result, *expected[seed], name)
        except AssertionError as error:  # noqa: PERF203
            faults.append((seed, str(error)))
    for (seed, name), damage in guards.damaged().items():
        faults.append((seed, f"{name}: {', '.join(damage)}"))
    if not torch.equal(memory, untouched):
        faults.append((seeds[0], f"one of the {len(seeds)} cases from here wrote to an operand"))

    failures = {}
    for seed, fault in faults:
        failures[seed] = f"{failures.get(seed, cases[seed])}\n  {fault}"
    return counts, list(failures.items())


def _for_all_tensors(function, tree):
    """Replaces the tensors in `tree` by the first thing that `function` makes of their list."""
    leaves, structure = pytree.tree_flatten(tree)
    tensors, extra = function([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])
    tensors = iter(tensors)
    leaves = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    return pytree.tree_unflatten(leaves, structure), extra


def _plans(case, rng, listed_only):
    """The name, the kernel and the integers of each plan to run."""
    found = case.planner_input()
    if found is None:
        return [("no plan", "cpu or none", None)]
    chosen = _C.choose_detour(*found) or _C.choose(*found)
    detours = _C.every_detour(*found)
    plans = [chosen, *random_plans(rng, found, FORCED_PLANS, listed_only)]
    plans += rng.sample(detours, min(FORCED_PLANS, len(detours)))
    names = [f"{plan.integers()} {describe_plan(*found, plan.integers())}" for plan in plans]
    return [
        (f"{'forced' if at else 'chosen'} {name}", variant(plan), plan.integers() if at else None)
        for at, (plan, name) in enumerate(zip(plans, names, strict=True))
    ]


def _serve(connection, device, listed_only):
    torch.set_num_threads(1)
    try:
        while True:
            seeds = connection.recv()
            announce = connection.send if len(seeds) == 1 else None
            connection.send(run_seeds(seeds, device, listed_only, announce))
    except Exception as error:  # after a CUDA error the process is of no more use
        connection.send(f"{type(error).__name__}: {str(error).splitlines()[0][:300]}")
        os._exit(1)


class _Worker:
    """A forked process, which spares it the imports. The parent therefore never starts CUDA."""

    def __init__(self, options):
        self.connection, theirs = multiprocessing.Pipe()
        arguments = (theirs, options.device, options.listed_plans)
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def give(self, seeds):
        self.seeds, self.since, self.last_words = seeds, time.monotonic(), deque(maxlen=2)
        self.connection.send(seeds)

    def poll(self, patience):
        """`run_seeds`' result, or a text if the worker is lost, or None while it is at work."""
        try:
            while self.connection.poll():
                message = self.connection.recv()
                if not isinstance(message, str):
                    return message
                self.last_words.append(message)
        except (EOFError, OSError):
            self.process.join()
            return "\n  ".join([f"crashed with status {self.process.exitcode}", *self.last_words])
        if time.monotonic() - self.since < patience:
            return None
        self.process.kill()
        return "\n  ".join([f"hung for {patience} s", *self.last_words])


def run_in_workers(options, report):
    """Returns the counts, and calls `report(seeds, text)` for each failure."""
    seeds = range(options.first, options.first + options.count)
    waiting = deque(seeds[at : at + BATCH] for at in range(0, len(seeds), BATCH))
    deadline = time.monotonic() + options.seconds
    counts, busy, idle = Counter(), [], []
    while True:
        while waiting and len(busy) < options.workers and time.monotonic() < deadline:
            busy.append(idle.pop() if idle else _Worker(options))
            busy[-1].give(waiting.popleft())
        if not busy:
            break
        wait([worker.connection for worker in busy], timeout=1)
        for worker in busy.copy():
            outcome = worker.poll(options.patience)
            if outcome is None:
                continue
            busy.remove(worker)
            batch = worker.seeds
            if isinstance(outcome, str):
                report(batch, outcome)
                if len(batch) > 1:  # one by one, to find the culprit and lose no other case
                    waiting.extendleft(range(seed, seed + 1) for seed in reversed(batch))
                continue
            idle.append(worker)
            counts += outcome[0]
            for seed, text in outcome[1]:
                report(range(seed, seed + 1), text)
    for worker in idle:
        worker.process.kill()
    return counts


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--first", type=int, default=0, help="the first seed")
    add("--count", type=int, default=2000, help="the number of seeds")
    add("--device", help="by default cuda, if it is usable")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)))
    add("--seconds", type=float, default=600, help="start no case after this time")
    add("--patience", type=float, default=30, help="seconds until a worker counts as hung")
    add("--listed-plans", action="store_true", help="force only the plans of every_plan")
    add("--show", type=int, default=20, help="failures to print in full")
    options = parser.parse_args(arguments)
    if options.device is None:
        options.device = "cuda" if _C.cuda_targets and torch.cuda.device_count() else "cpu"

    failed = []

    def report(seeds, text):
        failed.append(str(seeds[0]) if len(seeds) == 1 else f"{seeds[0]}-{seeds[-1]}")
        if len(failed) <= options.show:
            print(f"FAILED seed {failed[-1]}: {text}", flush=True)

    start = time.monotonic()
    counts = run_in_workers(options, report)
    for heading in sorted({heading for heading, _ in counts} - {"total"}):
        names = sorted((name, count) for (other, name), count in counts.items() if other == heading)
        print(f"{heading}: {', '.join(f'{name} {count}' for name, count in names)}")
    done = counts["total", "cases"]
    print(
        f"{done} of {options.count} cases ({counts['total', 'calls']} calls) on {options.device} "
        f"in {time.monotonic() - start:.0f} s; {len(failed)} failures",
        *failed[:200],
    )
    return 1 if failed or not done else 0


if __name__ == "__main__":
    sys.exit(main())
