"""The methods that `optimize` gives a model, and the choice between our loop and the ordinary."""

import copy
import inspect
import logging
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import GenerationMixin, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode

from mxmm._convert.fuse import join_siblings
from mxmm.integrations.adoption import Bound, bind
from mxmm.integrations.transformers.generation import loop
from mxmm.integrations.transformers.generation.checking import check
from mxmm.integrations.transformers.generation.modules import UnsupportedError, require
from mxmm.integrations.transformers.generation.prompt import Prompt
from mxmm.integrations.transformers.generation.reading import Reading, body_of
from mxmm.integrations.transformers.interface import GENERATING, require_members

require_members(GENERATING)

_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_log = logging.getLogger("mxmm")
# All that is kept between calls: each model's code that has passed its check, and its log lines.
_checked: weakref.WeakKeyDictionary[Module, set[tuple[Any, ...]]] = weakref.WeakKeyDictionary()
_told: weakref.WeakKeyDictionary[Module, set[str]] = weakref.WeakKeyDictionary()


def optimize(root: Module) -> None:
    """For the outermost transformers models in `root` that can generate."""
    models = _generators(root)
    if not models:
        raise TypeError(
            f"model is a {type(root).__name__}, which neither is nor holds a transformers model "
            "that can generate"
        )
    for model in models:
        _adopt(model)


def _adopt(model: Any) -> None:
    try:
        is_usual = "generate" not in vars(model) or isinstance(vars(model)["generate"], Bound)
        require(is_usual, "it has a generate of its own")
        body = body_of(model)
    except UnsupportedError as reason:
        _tell(model, str(reason))
    else:
        join_siblings(body)
        bind(model, generate=_generate, _extract_generation_mode_kwargs=_mode_kwargs)


def _generators(module: Module) -> list[Any]:
    if isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin):
        return [module]
    return [model for child in module.children() for model in _generators(child)]


def _tell(model: Module, reason: str) -> None:
    told = _told.setdefault(model, set())
    if reason not in told:
        told.add(reason)
        _log.warning("mxmm.optimize: generate runs the ordinary way, because %s", reason)


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    ordinary = type(model).generate
    given = inspect.signature(ordinary).bind(model, *args, **kwargs).arguments
    rest = given.get("kwargs", {})
    if given.get("custom_generate") is not None or rest.get("cache_implementation") == "paged":
        _tell(model, "the call names another way to generate")
        return ordinary(model, *args, **kwargs)
    config = _merged(model.generation_config, given.get("generation_config"), rest)
    mode = config.get_generation_mode(given.get("assistant_model"))
    if mode not in _MODES:
        _tell(model, f"it does {mode.value.replace('_', ' ')}")
        return ordinary(model, *args, **kwargs)
    return ordinary(model, *args, **kwargs | {"custom_generate": _decode})


def _merged(own: Any, given: Any, keywords: dict[str, Any]) -> Any:
    """The call's config, unchecked. transformers' own merging takes a millisecond."""
    config = copy.copy(own)
    vars(config).update(own._get_default_generation_params())
    for each in (own, own if given is None else given):
        vars(config).update({key: value for key, value in vars(each).items() if value is not None})
    vars(config).update(keywords)
    return config


def _mode_kwargs(model: Any, custom_generate: Any, *args: Any, **kwargs: Any) -> Any:
    """For a custom loop, transformers would drop the streamer and stop strings' tokenizer."""
    method = type(model)._extract_generation_mode_kwargs
    return method(model, None if custom_generate is _decode else custom_generate, *args, **kwargs)


def _decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Any:
    """Stands in for transformers' `_sample`."""
    config = generation_config
    assert config.get_generation_mode() in _MODES
    try:
        require(not synced_gpus, "it is synchronised between GPUs")
        require(not config.is_assistant, "it assists another model")
        stopping = loop.Stopping(stopping_criteria)
        steps = max(0, stopping.max_length - input_ids.shape[1] - 1)
        prompt, logits = _start(model, input_ids, config, inputs, steps)
    except UnsupportedError as reason:
        _tell(model, str(reason))
    else:
        return loop.run(prompt, logits, input_ids, logits_processor, stopping, config, streamer)
    rest = (logits_processor, stopping_criteria, config, synced_gpus, streamer)
    return type(model)._sample(model, input_ids, *rest, **inputs)


def _start(
    model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any], steps: int
) -> tuple[Prompt, Tensor]:
    """Runs the prompt, which leaves no trace, so that the ordinary loop can still take over."""
    inputs = {name: value for name, value in inputs.items() if not name.endswith("tokenizer")}
    try:
        with loop.own_mode():
            reading = Reading(model)
            prompt = Prompt(reading, input_ids, config, inputs, steps)
            if model in _told:  # it may well fail again, and the prompt would then run twice
                _check_once(reading)
            logits = prompt.prefill()
            _check_once(reading)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        # Either the model was rebuilt by hand, or the input is bad and the ordinary way says so.
        raise UnsupportedError(f"its fused layers raised {error!r}") from error
    return prompt, logits


def _check_once(reading: Reading) -> None:
    for index in range(len(reading.windows)):
        reading.layer(index)
    code = (*reading.setting, *reading.functions)
    checked = _checked.setdefault(reading.model, set())
    if code not in checked:
        check(reading)
        checked.add(code)
