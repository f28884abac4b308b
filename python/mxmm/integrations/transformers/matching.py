"""Pairs a checkpoint's tensors with a model's layers, and refuses what would change the result."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import dot_natural_key

from mxmm._checkpoints.scheme import STATE_DICT_CODES
from mxmm._checkpoints.tensors import Tensors, is_dense
from mxmm._checkpoints.weights import CALIBRATION, INPUT_SCALES, read_weight, redundant
from mxmm._convert.dense_linear import bypasses, groups_of, obstacle
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.rows import join_rows
from mxmm.integrations.transformers.names import Name, Names, spellings
from mxmm.integrations.transformers.source import Checkpoint
from mxmm.nn._dense import dense_weight, linear_base

# Buffers that older releases of transformers saved, and that models now compute.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
# Heads for speculative decoding have a name of their own, or go on counting the decoder's layers.
_SPECULATIVE = re.compile(r"(^|\.)mtp(_layers)?\.")
_HEAD_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
_CAST_CHUNK = 2**20


@dataclass
class Match:
    """Where a checkpoint's tensors go."""

    packed: dict[str, QTensor] = field(default_factory=dict)  # by the model's name for the layer
    input_scales: dict[str, Tensor] = field(default_factory=dict)  # of some of those layers
    dense: dict[str, Tensor] = field(default_factory=dict)  # by the key to give transformers
    keys: set[str] = field(default_factory=set)  # those of `dense`, as the files have them
    foreign: list[str] = field(default_factory=list)  # keys of parts that the model lacks


class Spare:
    """Tells which tensors a model can do without, by their keys in the files and in the model."""

    def __init__(self, model: PreTrainedModel, state: dict[str, Tensor]) -> None:
        self.unwanted = [*_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]
        self.parts = {key.partition(".")[0] for key in (*state, *model.base_model.state_dict())}
        self.prefix = f"{model.base_model_prefix}."
        self.heads = _speculative_layers(model)

    def is_unwanted(self, key: str, final: str) -> bool:
        return bool(CALIBRATION.search(key)) or any(
            re.search(pattern, name) for pattern in self.unwanted for name in (key, final)
        )

    def is_foreign(self, final: str) -> bool:
        """Whether it belongs to a part that the model lacks."""
        if f".{final}".startswith(self.heads) or _SPECULATIVE.search(final):
            return True
        return final.removeprefix(self.prefix).partition(".")[0] not in self.parts


def _speculative_layers(model: PreTrainedModel) -> tuple[str, ...]:
    """How keys begin, after a dot, in the layers that the config puts behind the decoder's last."""
    config = model.config.get_text_config()
    counts = (getattr(config, key, None) for key in _HEAD_COUNTS)
    count = max((each for each in counts if isinstance(each, int)), default=0)
    return tuple(
        f".{spelling}.{len(layers) + index}."
        for name, layers in model.named_modules()
        if name.rpartition(".")[2] == "layers" and isinstance(layers, torch.nn.ModuleList)
        if len(layers) == getattr(config, "num_hidden_layers", None)
        for spelling in spellings(model, name)
        for index in range(min(count, 1024))
    )


def match(model: PreTrainedModel, checkpoint: Checkpoint, names: Names) -> Match:
    """Reads the packed weights of `model`, which is still dense and on the meta device."""
    tensors, rules, origin = checkpoint.tensors, checkpoint.rules, checkpoint.origin
    state, result, unused = model.state_dict(), Match(), []
    spare = Spare(model, state)
    suffixes = {suffix for scheme in rules.schemes for suffix in scheme.suffixes} - {"weight"}

    # Such a model widens some tensors, which must not pass through a narrower range first.
    keeps_fp32 = model._keep_in_fp32_modules or model._keep_in_fp32_modules_strict

    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key in sorted(tensors.values, key=dot_natural_key):  # some renamings depend on the order
        layer, _, suffix = key.rpartition(".")
        layers[layer][suffix] = tensors.values[key]

    usage = Counter(suffix for held in layers.values() for suffix in held)

    pieces: dict[str, dict[int, tuple[str, QTensor]]] = defaultdict(dict)

    def locate(key: str) -> Name:
        return names.in_model(key, model.base_model_prefix, state)

    for layer, rest in layers.items():
        weight_name = locate(f"{layer}.weight")
        # A module may well have a parameter of its own named like a scale.
        telling = [
            suffix
            for suffix, tensor in rest.items()
            if (suffix in suffixes and locate(f"{layer}.{suffix}").final not in state)
            or (suffix == "weight" and not is_dense(tensor))
        ]
        if telling and weight_name.final in state:
            key = f"{layer}.{telling[0]}"
            name = weight_name.final.rpartition(".")[0]
            place, count = names.place_in_rows(f"{layer}.weight") or (0, 1)
            if weight_name.converted and count == 1:
                tensors.refuse(key, "is packed, but transformers has to cut or permute this weight")
            part = f"{name}.{place}" if count > 1 else name
            if part in origin.weights:
                tensors.refuse(key, f"is a second tensor for {name}")
            weight = _packed(model, name, part, count, checkpoint, key, usage)
            if count > 1:
                origin.joined[name] = count
                pieces[name][place] = key, weight
            else:
                result.packed[name] = weight
                if INPUT_SCALES in rest:
                    key = origin.keys[f"{name}.{INPUT_SCALES}"] = f"{layer}.{INPUT_SCALES}"
                    _check_input_scales(model, name, tensors, key)
                    result.input_scales[name] = rest.pop(INPUT_SCALES)
            scheme, repeats = origin.weights[part].scheme, redundant(rest, weight)
            unused += [f"{layer}.{suffix}" for suffix in repeats]
            for suffix in [*scheme.suffixes, *repeats]:
                del rest[suffix]
            if "weight" in rest:
                tensors.refuse(f"{layer}.weight", f"is a second weight beside {scheme.codes}")
        for suffix, tensor in rest.items():
            key = f"{layer}.{suffix}" if layer else suffix
            renamed, final, converted = locate(key)
            if final in state:
                check_dense(tensors, key, state[final], converted)
                slot = renamed if converted else final
                if slot in result.dense:
                    tensors.refuse(key, f"is a second tensor for {final}")
                result.keys.add(key)
                if not converted:
                    origin.keys[final] = key
                dtype = state[final].dtype
                value = tensor if keeps_fp32 or tensors.is_trial else _cast_in_place(tensor, dtype)
                # transformers casts no tensor of a quantised checkpoint that it converts.
                result.dense[slot] = value.to(dtype) if converted else value
            elif spare.is_unwanted(key, final):
                unused.append(key)
            elif spare.is_foreign(final):
                result.foreign.append(key)
            else:
                tensors.refuse(
                    key,
                    f"has no place in {type(model).__name__} with mxmm's layers, and leaving it "
                    "out could change the result",
                )
    for name, held in pieces.items():
        result.packed[name] = _joined(tensors, name, held, origin.joined[name])
    origin.unused |= tensors.set_aside([*unused, *result.foreign])
    return result


def _check_input_scales(model: PreTrainedModel, name: str, tensors: Tensors, key: str) -> None:
    parent, _, child = name.rpartition(".")
    layer = model.get_submodule(name)
    if groups_of(layer) or bypasses(model.get_submodule(parent), child):
        tensors.refuse(key, f"scales the input of {name}, which the model runs as no plain layer")
    check_dense(tensors, key, dense_weight(layer)[0], False)
    if not tensors.values[key].isfinite().all():
        tensors.refuse(key, "holds Inf or NaN; was the model calibrated?")


def _joined(
    tensors: Tensors, name: str, pieces: dict[int, tuple[str, QTensor]], count: int
) -> QTensor:
    """The weight of the layer `name`, from the key and weight at each place in its rows."""
    keys, weights = zip(*map(pieces.get, sorted(pieces)), strict=True)
    if len(weights) < count:
        tensors.refuse(keys[0], f"is packed, but the rest of {name} is dense or missing")
    try:
        return join_rows(weights)
    except ValueError as error:
        tensors.refuse(keys[-1], f"has to be joined to {keys[0]} as {name}: {error}")


def _cast_in_place(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Between bf16 and fp16 only. The file's pages would stay in memory beside a copy."""
    if {tensor.dtype, dtype} != {torch.bfloat16, torch.float16}:
        return tensor
    for chunk in tensor.view(-1).split(_CAST_CHUNK):
        chunk.view(dtype).copy_(chunk.to(dtype))
    return tensor.view(dtype)


def check_dense(tensors: Tensors, key: str, expected: Tensor, converted: bool) -> None:
    """transformers checks no shape in a quantised checkpoint, and would cast bare codes."""
    tensor = tensors.values[key]
    if expected.is_floating_point() and not is_dense(tensor):
        tensors.refuse(key, f"is {tensor.dtype}; only a linear layer's weight can be quantised")
    if not converted and tensor.shape != expected.shape:
        tensors.refuse(
            key, f"has shape {list(tensor.shape)}; the model needs {list(expected.shape)}"
        )


def _packed(
    model: PreTrainedModel,
    name: str,
    part: str,
    count: int,
    checkpoint: Checkpoint,
    key: str,
    usage: Counter[str],
) -> QTensor:
    """The weight that `key` belongs to: `part`, one of `count` that make up the layer `name`."""
    tensors, module, layer = checkpoint.tensors, model.get_submodule(name), key.rpartition(".")[0]
    if linear_base(module) is None:
        tensors.refuse(key, f"quantises a {type(module).__name__}; mxmm packs only linear layers")
    if reason := obstacle(module):
        tensors.refuse(key, f"quantises a layer that mxmm cannot replace: {reason}")
    names = [*spellings(model, name), layer]
    schemes = checkpoint.rules.candidates(names, [base.__name__ for base in type(module).__mro__])
    if linear_base(module) is not torch.nn.Linear and schemes:
        schemes = [scheme for scheme in schemes if scheme.codes == STATE_DICT_CODES]
        if not schemes:
            tensors.refuse(
                key, "quantises a Conv1D, and this dialect does not say along which axis"
            )
    rows, columns = dense_weight(module).shape
    scheme, weight = read_weight(tensors, key, (rows // count, columns), schemes, usage)
    checkpoint.origin.remember(part, tensors, layer, scheme)
    return checkpoint.notes.exact(weight, names)
