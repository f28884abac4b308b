"""Runs an `Engine` in a process of its own, so that several can start at once and take turns."""

import multiprocessing
import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# Keeps vLLM on this machine. The engine's tests use it too.
LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def _serve(pipe: Connection, folder: Path, options: dict[str, Any]) -> None:
    os.environ.update(LOCAL_ONLY)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the loader is registered here alone
    os.dup2(2, 1)  # vLLM's log would mix with the tables
    from benchmarks.serving.engine import Engine

    engine = Engine(folder, options)
    while True:
        method, args = pipe.recv()
        pipe.send(getattr(engine, method)(*args))


class Remote:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, folder, options))
        self._process.start()
        theirs.close()

    def ask(self, method: str, *args: Any) -> None:
        """Doesn't wait, not even for the engine to start."""
        self._pipe.send((method, args))

    def answer(self, seconds: float | None = None) -> Any:
        """To the oldest question. Raises EOFError or OSError if the engine has died or is late."""
        if not self._pipe.poll(seconds):
            raise TimeoutError
        return self._pipe.recv()

    def call(self, method: str, *args: Any) -> Any:
        self.ask(method, *args)
        return self.answer()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
