"""peft's wrapper for one parameter, round packed experts."""

from collections.abc import Mapping
from typing import Any, NoReturn

from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor
from torch.nn import Module

from mxmm._functional.moe import LowRank
from mxmm.integrations.peft.weights import dense_keys, placeholder, update_of
from mxmm.nn import Experts


class ParamWrapper(lora.ParamWrapper):
    """Hands the experts its factors, where peft's own would add their product to the weight.

    It has that one's state, and its name, by which peft knows it.
    """

    def get_param(self) -> Tensor:
        experts: Any = self.get_base_layer()
        return placeholder(experts, self.parameter_name)

    def forward(
        self, x: Tensor, *args: Any, updates: Mapping[str, LowRank] | None = None, **kwargs: Any
    ) -> Tensor:
        self._check_forward_args(x, *args, **kwargs)  # type: ignore[no-untyped-call]
        kwargs.pop("adapter_names", None)
        if self.disable_adapters and self.merged:
            self.unmerge()
        applies = not (self.disable_adapters or self.merged)
        adapters = [name for name in self.active_adapters if applies and name in self.lora_A]
        own = update_of(self, adapters)
        if any(each.first.is_meta for each in own.values()) and not x.is_meta:
            # accelerate brings weights back for a call of their module, and these get no call.
            raise ValueError(
                f"the adapter on the experts' {self.parameter_name} is on the meta device. Adapted "
                "experts cannot be offloaded; use a device_map that keeps them where they run"
            )
        updates = {**(updates or {}), **own}
        result: Tensor = self.base_layer(x, *args, updates=updates, **kwargs)
        return result

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if any(name in self.lora_A for name in check_adapters_to_merge(self, adapter_names)):
            _refuse("merged into")

    def unmerge(self) -> None:
        if self.merged:  # before the experts were packed
            _refuse("taken out of")


def _refuse(action: str) -> NoReturn:
    raise TypeError(
        f"an adapter cannot be {action} packed experts, since rounding would erase most of it; "
        "call mxmm.dequantize_model(model) first"
    )


def rewrap(root: Module) -> None:
    """Gives each wrapper inside `root` the class that suits the weight that it has now."""
    for parent in reversed(list(root.modules())):  # the inner ones of a nest first
        for name, wrapper in parent._modules.items():
            if isinstance(wrapper, lora.ParamWrapper) and type(wrapper) in _KINDS:
                base = wrapper.get_base_layer()
                is_packed = isinstance(base, Experts) and wrapper.parameter_name in dense_keys(base)
                if type(wrapper) is not _KINDS[is_packed]:
                    parent._modules[name] = other = object.__new__(_KINDS[is_packed])
                    vars(other).update(vars(wrapper))


_KINDS = (lora.ParamWrapper, ParamWrapper)
