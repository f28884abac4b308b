"""What peft would leave out of an adapter in silence."""

from typing import Any

from mxmm.integrations.adoption import holds_packed
from mxmm.nn import Experts


def check_adapters(model: Any) -> None:
    """Raises if one of the model's adapters is meant to cover weights that are packed."""
    for adapter, config in model.peft_config.items():
        targets = tuple(f".{each}" for each in getattr(config, "target_parameters", None) or ())
        for name, module in model.named_modules():
            weights = [f".{name}.{key}_proj" for key in ("gate_up", "up", "down")]
            if isinstance(module, Experts) and any(each.endswith(targets) for each in weights):
                raise ValueError(
                    f"the adapter {adapter!r} covers {name}, but packed experts take no adapters; "
                    "quantise with skip='experts', or target other layers only"
                )
            path, is_copy, _ = name.partition(f".modules_to_save.{adapter}")
            if is_copy and holds_packed(module):
                raise ValueError(
                    f"the adapter {adapter!r} is to train {path} whole, but packed weights are "
                    f"frozen; quantise with skip={path!r}"
                )
