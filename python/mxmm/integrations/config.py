"""`QuantConfig`, and its counterpart for a diffusers model that is packed already."""

import dataclasses
import enum
from typing import Any

from mxmm._checkpoints.dialects import native
from mxmm._tensor.settings import Settings
from mxmm.integrations.libraries import in_use


class Method(str, enum.Enum):
    """diffusers wants a method's name as an enum's value, and transformers as a string."""

    MXMM = native.METHOD


@dataclasses.dataclass
class Described:
    """What a saved folder says of its packed layers."""

    members: dict[str, Any]
    quant_method = Method.MXMM

    def to_dict(self) -> dict[str, Any]:
        """As JSON holds it."""
        return {**self.members, "quant_method": native.METHOD}


class QuantConfig(Settings):
    """`quantize_model`'s settings, for quantising a model while it loads.

    Pass it as `quantization_config` to `from_pretrained`, of transformers, diffusers or mxmm. The
    result has the bytes that `quantize_model` gives, but the dense model is never whole in memory.

    Args:
        format: As in `quantize_model`, and so are `skip`, `recipe`, `global_scale` and
            `activations`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        in_use("quantizer")  # diffusers' pipelines check a config before they ask for its method

    @classmethod
    def from_dict(cls, members: dict[str, Any]) -> "Described":
        """What diffusers calls with a saved `quantization_config`."""
        return Described(members)

    @property
    def quant_method(self) -> Method:
        """What a library looks its quantiser up by, so this is when it has to have ours."""
        in_use("quantizer")
        return Method.MXMM

    def to_dict(self) -> dict[str, Any]:
        """The settings, as JSON holds them."""
        return {"quant_method": native.METHOD, **dataclasses.asdict(self), "skip": [*self.skip]}
