"""What peft would leave out of an adapter in silence."""

from typing import Any

from mxmm.nn import Experts


def refuse_adapted_experts(model: Any) -> None:
    """Raises if one of the model's adapters is meant to cover experts that are packed."""
    for adapter, config in model.peft_config.items():
        targets = tuple(f".{each}" for each in getattr(config, "target_parameters", None) or ())
        for name, module in model.named_modules() if targets else ():
            weights = (f".{name}.gate_up_proj", f".{name}.down_proj")
            if isinstance(module, Experts) and any(each.endswith(targets) for each in weights):
                raise ValueError(
                    f"the adapter {adapter!r} covers {name}, but packed experts take no adapters; "
                    "quantise with skip='experts', or target other layers only"
                )
