"""Keeps transformers' remarks on each load, trial or real, out of the command's output."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers.utils import logging


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The hub's progress bars, for downloads, stay."""

    def without_bar(make: Any, args: Any, kwargs: Any) -> Any:
        return make(*args, **kwargs | {"disable": True})

    verbosity, hook = logging.get_verbosity(), logging.set_tqdm_hook(without_bar)
    logging.set_verbosity(logging.log_levels["error"])
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
