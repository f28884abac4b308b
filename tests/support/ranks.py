"""Runs a test file's `check_*` functions on two gloo processes, each given the mesh."""

import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from subprocess import Popen

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def _checks(names):
    return {name: check for name, check in names.items() if name.startswith("check_")}


def run_rank(names):
    """The file's main. It stops at the first failure, which leaves the ranks out of step."""
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=120), 2, rank)
    mesh, outcomes = init_device_mesh("cpu", (2,)), {}
    try:
        for name, check in _checks(names).items():
            torch.manual_seed(0)
            check(mesh)
            outcomes[name] = "passed"
    except BaseException:
        outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


def run_checks(file, names, folder):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}  # for `support`
    ranks = [Popen([sys.executable, file, str(rank), folder], env=env) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    outcomes = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    for name in _checks(names):
        results = [outcome.get(name, "did not run") for outcome in outcomes]
        assert results == ["passed"] * 2, "\n".join([name, *results])
