"""Checks of arguments that many functions share."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeGuard

from torch import Tensor

from mxmm._tensor.torch_internals import is_recorded

_FLOAT32_MAX = 3.4028234663852886e38


class Packed:
    """The base of QTensor, for the checks that it needs itself."""


def is_dense(value: object) -> TypeGuard[Tensor]:
    """Whether `value` is a tensor and no QTensor. A layer's weight is both."""
    return type(value) is Tensor or (isinstance(value, Tensor) and not isinstance(value, Packed))


def kind_of(value: object) -> str:
    """For an error: a dense tensor's dtype, or what else `value` is."""
    if is_dense(value):
        return str(value.dtype)
    return "None" if value is None else f"a {type(value).__name__}"


def check_is_flag(value: object, name: str) -> None:
    if value is not True and value is not False:
        raise TypeError(f"{name} is {value!r}; it must be True or False")


def check_number(value: float, name: str) -> None:
    """Raises unless `value` is a Python number that float32 holds."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a number")
    if not -_FLOAT32_MAX <= value <= _FLOAT32_MAX:
        raise ValueError(f"{name} is {value}; it must be finite in float32")


def check_is_tensor(value: object, name: str, *, optional: bool = False) -> None:
    """Raises unless `value` is a dense tensor, or None where that is `optional`."""
    if type(value) is not Tensor and not (optional and value is None) and not is_dense(value):
        needed = "a dense tensor or None" if optional else "a dense tensor"
        raise TypeError(f"{name} is a {type(value).__name__}; it must be {needed}")


def check_traceable(weight: Any) -> None:
    """`make_fx` follows a layer's weight and not its parts, which it would take for constants."""
    codes = weight.codes
    if isinstance(weight, Tensor) and is_recorded(weight) and not is_recorded(codes):
        raise TypeError(
            "a layer's weight cannot be an input of this trace; pass "
            "mxmm.QTensor(w.format, w.codes, w.scales, w.global_scale)"
        )


def check_devices(main: Tensor, name: str, **others: Tensor | None) -> None:
    """Dispatch picks a fake kernel even when only some of the tensors are on the meta device."""
    device = main.device
    for other_name, other in others.items():
        if other is not None and other.device != device:
            raise RuntimeError(
                f"{other_name} is on {other.device} but {name} is on {device}; move them to one "
                "device"
            )


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` expands to `target`."""
    extra = len(target) - len(shape)
    return extra >= 0 and all(
        size == 1 or size == target[extra + i] for i, size in enumerate(shape)
    )


def refuse_unscaled() -> NoReturn:
    """For a use of a layer's weight that would leave out the scale of its input."""
    raise TypeError(
        "this weight lacks its layer's pre_quant_scale; call the layer, or fold the scale in "
        "with mxmm.dequantize_model(model)"
    )
