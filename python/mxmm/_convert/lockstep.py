"""Takes many inputs through a model together, one block at a time, whatever the model's code.

Each input gets a real call of the model, in a thread that stops at every block and has the caller
run it. So nothing is traced or replayed, and blocks may exchange whatever they like. Only one
thread ever runs, in a fixed order: the threads are there to hold the calls' stacks.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from mxmm._tensor.torch_internals import pytree, tensors_held

Function = Callable[..., Any]
_LISTS = (ModuleList, ModuleDict, Sequential)


def blocks_of(model: Module) -> list[Module]:
    """The members of the model's outermost lists of modules, and the modules beside those lists."""

    def size(module: Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    def inside(parent: Module) -> Iterator[Module]:
        for child in parent.children():
            is_member = isinstance(parent, _LISTS) and not isinstance(
                child, ModuleList | ModuleDict
            )
            has_list = any(isinstance(each, _LISTS) for each in child.modules())
            # A whole encoder may be one member of a Sequential.
            is_whole = not has_list or (is_member and 2 * size(child) <= total)
            yield from [child] if is_whole else inside(child)

    total = size(model)
    return list(dict.fromkeys(inside(model)))


@contextlib.contextmanager
def intercepting(module: Module, function: Function) -> Iterator[None]:
    """`function` gets the calls of `module`, with its forward ahead of the arguments.

    Unlike a hook, it can have the forward run elsewhere.
    """
    own, forward = vars(module).get("forward"), module.forward
    vars(module)["forward"] = functools.wraps(forward)(functools.partial(function, forward))
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def moved(value: Any, device: torch.device) -> Any:
    """With all its tensors on `device`. If they are, the same object: a callee may fill it."""
    tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
    sources = {tensor.device for tensor in tensors} - {device}
    if not sources:
        return value
    # Without blocking, a copy to the host goes to pinned memory, which is several times as fast.
    value = pytree.tree_map_only(Tensor, lambda each: each.to(device, non_blocking=True), value)
    for source in sources:
        if source.type == "cuda":
            torch.cuda.current_stream(source).synchronize()
    return value


def in_lockstep(
    blocks: Sequence[Module],
    calls: Sequence[Callable[[], object]],
    device: torch.device | None,
    on_turn: Callable[[int], None],
) -> Generator[Module, None, None]:
    """Makes the calls, and yields each block once all that have come to it are through it.

    Closing the generator abandons the calls.

    Args:
        blocks: Where calls wait at several, the earliest goes first.
        calls: Each calls the model once.
        device: Where blocks run, as copies. Their results go back to where the block lies.
        on_turn: Is told whose turn it is, by its place in `calls`.
    """
    places = {block: place for place, block in enumerate(blocks)}
    runs: list[_Run] = []
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(intercepting(block, functools.partial(_wait_at, block)))
        threads = torch.get_num_threads()
        try:
            for turn, call in enumerate(calls):
                on_turn(turn)
                runs.append(_Run(call))
                # Last in, first out, in case a call has changed a setting that it means to restore.
                stack.callback(runs[-1].abandon)
                runs[-1].begin()
        finally:
            torch.set_num_threads(threads)  # which the runs have changed for threads yet to come

        while waiting := {run.request.block for run in runs if run.request}:
            block = min(waiting, key=places.__getitem__)
            visitor = _Visitor(block, device)
            for turn, run in enumerate(runs):
                while run.request and run.request.block is block:
                    on_turn(turn)
                    run.resume(visitor.answer(run.request))
            del visitor
            yield block


class _Request(NamedTuple):
    block: Module
    forward: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocasts: dict[str, torch.dtype]  # that the model's own code has entered, by type of device


class _Abandoned(BaseException):
    """Unwinds a call, past any `except Exception` of the model's."""


class _Run(threading.Thread):
    """One call of the model. `request` is what it waits for, and None once it has ended."""

    def __init__(self, call: Callable[[], object]) -> None:
        super().__init__(name="mxmm calibration", daemon=True)
        self.call = call
        self.stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self.request: _Request | None = None
        self.answers: SimpleQueue[Any] = SimpleQueue()
        self.requests: SimpleQueue[_Request | BaseException | None] = SimpleQueue()

    def run(self) -> None:
        try:
            # Else each run would keep a pool of threads. The first call initialises this thread.
            torch.get_num_threads()
            torch.set_num_threads(1)
            if self.stream is not None:
                torch.cuda.set_stream(self.stream)
            with torch.no_grad():
                self.call()
        except _Abandoned:
            pass
        except BaseException as error:
            self.requests.put(error)
        else:
            self.requests.put(None)

    def begin(self) -> None:
        self.start()
        self._listen()

    def resume(self, answer: Any) -> None:
        self.answers.put(answer)
        self._listen()

    def abandon(self) -> None:
        self.answers.put(_Abandoned)
        if self.is_alive():
            self.join()
        self.request = None

    def _listen(self) -> None:
        self.request = None
        message = self.requests.get()
        if isinstance(message, BaseException):
            raise message
        self.request = message


def _wait_at(block: Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    run = threading.current_thread()
    if not isinstance(run, _Run):  # one block calls another
        return forward(*args, **kwargs)
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    autocasts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
    run.requests.put(_Request(block, forward, args, kwargs, autocasts))
    answer = run.answers.get()
    if answer is _Abandoned:
        raise _Abandoned
    return answer


class _Visitor:
    """Runs a block on a device. Between calls it has its own tensors, for the model to see."""

    def __init__(self, block: Module, device: torch.device | None) -> None:
        held = [
            (tensors, name, tensor)
            for module in block.modules()
            for tensors in tensors_held(module)
            for name, tensor in tensors.items()
            if tensor is not None and device is not None and tensor.device != device
        ]
        copies = {tensor: tensor.to(device) for tensor in {tensor for *_, tensor in held}}
        self.held, self.copies, self.device = held, copies, device

    def answer(self, request: _Request) -> Any:
        with contextlib.ExitStack() as stack:
            for kind, dtype in request.autocasts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            if self.device is None or not self.held:
                return request.forward(*request.args, **request.kwargs)
            for tensors, name, tensor in self.held:
                stack.callback(tensors.__setitem__, name, tensor)
                tensors[name] = self.copies[tensor]
            args = [moved(each, self.device) for each in request.args]
            kwargs = {key: moved(each, self.device) for key, each in request.kwargs.items()}
            return moved(request.forward(*args, **kwargs), self.held[0][2].device)
