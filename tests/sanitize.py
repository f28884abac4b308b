"""Runs every kernel under each of compute-sanitizer's tools, with a process and a log for each job.

python tests/sanitize.py --logs build/sanitizer
"""

import argparse
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

FAMILIES = ["decode", "detours", "hopper", "hopper_more", "others", "unseen"]  # see family_of
# Detours whose sums cuBLAS or the copy engine writes. initcheck sees neither's stores, and
# racecheck doesn't survive cuBLAS's kernels.
LEFT_OUT = {("initcheck", "unseen"), ("racecheck", "unseen")}
OURS = ["--kernel-name", "kns=mxmm"]
TOOLS = {
    "memcheck": [*OURS, "--padding", "1024", "--destroy-on-device-error", "kernel"],
    "racecheck": [*OURS, "--racecheck-num-workers", "2"],
    "initcheck": [],  # it would miss the writes of any kernel that a filter left out
    "synccheck": OURS,
}
GRACE = 10  # seconds that the last call may run past the deadline
PREFIX = "========= "


def start(tool, family, deadline, port, log):
    command = [
        *("compute-sanitizer", "--tool", tool, *TOOLS[tool], "--port", str(port)),
        *("--error-exitcode", "1", "--show-backtrace", "device", "--print-limit", "3000"),
        *(sys.executable, Path(__file__).with_name("kernel_tour.py"), tool, family, str(deadline)),
    ]
    # Without the cache each tensor is an allocation of its own size.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as file:
        return subprocess.Popen(
            command, stdout=file, stderr=subprocess.STDOUT, env=environment, start_new_session=True
        )


def summarise(log, status):
    """Whether a job is clean, and lines that say what it ran and what was found in which kernel."""
    lines = log.splitlines()
    ran, late = (
        Counter(line[5:].partition(":")[0] for line in lines if line.startswith(word))
        for word in ("CALL ", "LATE ")
    )
    found = Counter(line[:200] for line in lines if line.startswith("WRONG "))
    reports = [line.removeprefix(PREFIX) for line in lines if line.startswith(PREFIX)]
    totals = [report for report in reports if "SUMMARY" in report]
    for heading, below in itertools.pairwise([*reports, ""]):
        if heading[:1].strip() and heading not in ("COMPUTE-SANITIZER", *totals):
            kernel = re.search(
                r"mxmm::(?:[\w:]|<unnamed>|\(anonymous namespace\))+", heading + below
            )
            found[f"{heading.partition(' at ')[0]}{f' in {kernel[0]}' if kernel else ''}"] += 1
    finished = "DONE" in lines and bool(totals)
    verdict = "FAILED" if found or (status and finished) else "clean"
    if not found and (late or not finished):
        verdict = "INCOMPLETE"

    def listed(counts):
        return ", ".join(f"{name} {count}" for name, count in counts.items())

    summary = [f"{verdict}, {ran.total()} calls ({listed(ran)})"]
    summary += [f"  {count} x {finding}" for finding, count in found.most_common(8)]
    if found:
        summary += [f"  {total}" for total in totals]
    if late:
        summary.append(f"  no time for {listed(late)}")
    if not finished:
        summary += [f"  ended early, with status {status}:", *(f"  {s[:300]}" for s in lines[-3:])]
    return verdict == "clean", summary


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--logs", type=Path, default=Path("build/sanitizer"), help="the folder for the logs")
    add("--tools", nargs="+", choices=list(TOOLS), default=list(TOOLS))
    add("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    add("--seconds", type=float, default=300, help="start no call after this time")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)

    begin, jobs, clean = time.time(), [], True
    deadline = begin + options.seconds
    for at, (tool, family) in enumerate(itertools.product(options.tools, options.families)):
        if (tool, family) in LEFT_OUT:
            continue
        log = options.logs / f"{tool}-{family}.log"
        # Each tool talks to its program on one of the ten local ports from the given one.
        jobs.append((log, start(tool, family, deadline, 49152 + 10 * at, log)))
    for log, process in jobs:
        try:
            process.wait(max(deadline + GRACE - time.time(), 0.1))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
        is_clean, summary = summarise(log.read_text(errors="replace"), process.wait())
        clean &= is_clean
        seconds = log.stat().st_mtime - begin
        print(f"{log.stem} ({seconds:.0f} s):", "\n".join(summary), flush=True)
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main())
