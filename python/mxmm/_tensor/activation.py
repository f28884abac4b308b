"""The one family of activations that `mlp` and `moe` take."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from mxmm._tensor.checks import check_is_flag, check_number
from mxmm._tensor.torch_internals import constant_in_traces

# In the order of the enums in csrc/formats/activation.h. Saved programs hold the places.
FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
GATES = ("first", "even", None)
Fields = tuple[int, int, float, float | None, bool, float]


@dataclass(frozen=True)
class Activation:
    """What lies between the products of `mlp` and `moe`, where no name says it.

    Its value is `function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.

    Args:
        function: "silu", "gelu", "gelu_tanh", "relu", or "relu2", which is its square.
        gates: Which rows of `gate_up` are the gates: the "first" half, or the "even" ones. With
            None there are no ups, and the value is the first factor alone.
        slope: For "silu", which is then `g * sigmoid(slope * g)`.
        limit: A positive number, or None for no clamps.
        limit_after: Whether the limit holds down the function's value instead of its argument.
        up_offset: Added to the ups, after their clamp.
    """

    function: str = "silu"
    _: KW_ONLY
    gates: str | None = "first"
    slope: float = 1
    limit: float | None = None
    limit_after: bool = False
    up_offset: float = 0

    def __post_init__(self) -> None:
        for name, value, known in (
            ("function", self.function, FUNCTIONS),
            ("gates", self.gates, GATES),
        ):
            if value not in known:
                raise ValueError(f"{name} is {value!r}; it must be one of {list(known)}")
        check_number(self.slope, "slope")
        check_number(self.up_offset, "up_offset")
        check_is_flag(self.limit_after, "limit_after")
        if self.limit is not None:
            check_number(self.limit, "limit")
            if self.limit <= 0:
                raise ValueError(f"limit is {self.limit}; it must be positive, or None")
        elif self.limit_after:
            raise ValueError("limit_after is set, but there is no limit")
        if self.slope != 1 and self.function != "silu":
            raise ValueError(f"slope is {self.slope}, but only 'silu' has one")
        if self.up_offset != 0 and self.gates is None:
            raise ValueError(f"up_offset is {self.up_offset}, but without gates there are no ups")

    @property
    def inputs(self) -> int:
        """How many of the first product's outputs make one value."""
        return 1 if self.gates is None else 2


# `moe` also takes any function, which runs between its two products.
AnyActivation = str | Activation | Callable[[Tensor], Tensor]

NAMED = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "geglu_tanh": Activation("gelu_tanh"),
    "gpt_oss": Activation("silu", gates="even", slope=1.702, limit=7, up_offset=1),
    **{function: Activation(function, gates=None) for function in FUNCTIONS},
}


def checked_activation(activation: str | Activation) -> Activation:
    """What an `activation` argument means."""
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str) or activation not in NAMED:
        raise ValueError(
            f"activation is {activation!r}; it must be one of {list(NAMED)}, or an mxmm.Activation"
        )
    return NAMED[activation]


def shaped_like(
    activation: AnyActivation, gate_up: Sequence[int], down: Sequence[int]
) -> Activation:
    """A checked `activation`. For a function, one that fits experts of the same shapes."""
    if callable(activation):
        return NAMED["silu" if gate_up[-2:-1] == down[-1:] else "swiglu"]
    return checked_activation(activation)


def fields_of(activation: str | Activation) -> Fields:
    """A checked `activation` as the ops take it."""
    if isinstance(activation, str):
        return _fields_of_name(activation)
    a = activation
    function, gates = FUNCTIONS.index(a.function), GATES.index(a.gates)
    return function, gates, a.slope, a.limit, a.limit_after, a.up_offset


_NAMED_FIELDS = {name: fields_of(activation) for name, activation in NAMED.items()}


@constant_in_traces  # torch.compile(dynamic=True) traces twice for a float that it can see
def _fields_of_name(name: str) -> Fields:
    return _NAMED_FIELDS[name]
