"""Checks of arguments that many functions share."""

from collections.abc import Sequence

from torch import Tensor


def check_is_tensor(value: object, name: str, *, optional: bool = False) -> None:
    """Raises unless `value` is a dense tensor, or None where that is `optional`."""
    is_dense = isinstance(value, Tensor) and not hasattr(
        type(value), "transposed"
    )  # as a weight is
    if not is_dense and not (optional and value is None):
        needed = "a dense tensor or None" if optional else "a dense tensor"
        raise TypeError(f"{name} is a {type(value).__name__}; it must be {needed}")


def check_devices(main: Tensor, name: str, **others: Tensor | None) -> None:
    """Dispatch picks a fake kernel even when only some of the tensors are on the meta device."""
    for other_name, other in others.items():
        if other is not None and other.device != main.device:
            raise RuntimeError(
                f"{other_name} is on {other.device} but {name} is on {main.device}; move them to "
                "one device"
            )


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` expands to `target`."""
    extra = len(target) - len(shape)
    return extra >= 0 and all(
        size == 1 or size == target[extra + i] for i, size in enumerate(shape)
    )
