"""How a model is to be quantised."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from mxmm._tensor.formats import Format, activation_format, packed_format


@dataclass(frozen=True)
class Settings:
    """The arguments of `quantize_model`, checked. `skip` becomes a tuple."""

    format: str
    _: KW_ONLY
    skip: str | Iterable[str] = ()
    recipe: str | None = None
    global_scale: Literal["tensor", "row"] = "tensor"
    activations: str | None = None

    def __post_init__(self) -> None:
        self.traits.checked_recipe(self.recipe)
        if self.activations is not None:
            activation_format(self.activations)
        if not isinstance(self.global_scale, str):
            kind = type(self.global_scale).__name__
            raise TypeError(f"global_scale is a {kind}; it must be 'tensor' or 'row'")
        if self.global_scale not in ("tensor", "row"):
            raise ValueError(f"global_scale is {self.global_scale!r}; it must be 'tensor' or 'row'")
        is_many = isinstance(self.skip, Iterable) and not isinstance(self.skip, str)
        object.__setattr__(self, "skip", tuple(self.skip) if is_many else (self.skip,))
        for pattern in self.skip:
            if not isinstance(pattern, str):
                raise TypeError(
                    f"skip holds a {type(pattern).__name__}; it takes names and patterns"
                )

    @property
    def traits(self) -> Format:
        """Of the weights' format."""
        return packed_format(self.format)

    @property
    def plain_recipe(self) -> str | None:
        """The recipe without calibration.

        Weights are rounded once, so they can afford the search. It brings NVFP4 models closer to
        the dense ones, and MX models not.
        """
        return self.recipe or ("mse" if self.format == "nvfp4" else None)

    @property
    def strictest(self) -> Format:
        """Of the weights' format and the activations', the one that asks more of K."""
        formats = [self.traits, activation_format(self.activations or self.format)]
        return max(formats, key=lambda each: each.k_multiple)
