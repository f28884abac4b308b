"""`mxmm quantize`."""

import argparse
import dataclasses
import gc
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxmm._checkpoints.dialects import find_config
from mxmm._command.arguments import checked_device
from mxmm._command.models.destination import check_is_empty, filling
from mxmm._command.models.flags import CALIBRATION_TOKENS, CALIBRATION_WINDOW
from mxmm._command.models.inspect import figures_of, show
from mxmm._command.models.kinds import DENSE_UNLESS_ASKED, kinds_in
from mxmm._command.models.sample import batched, sample
from mxmm._command.models.sources import checked, load
from mxmm._command.models.texts import Text, longest_input, read_texts
from mxmm._convert.survey import survey
from mxmm._tensor.settings import Settings
from mxmm.integrations.models import quantize_model
from mxmm.integrations.transformers.folders.companions import companions
from mxmm.integrations.transformers.folders.streaming import load_into, save_in_shards
from mxmm.integrations.transformers.folders.tokens import Tokenizer
from mxmm.integrations.transformers.load import try_loading
from mxmm.integrations.transformers.source import Source

__all__ = ["main", "show"]

Calls = list[dict[str, Tensor]]


def main(args: argparse.Namespace) -> dict[str, Any]:
    """All that can be checked is, before the first weight is read."""
    settings = Settings(
        args.format,
        skip=args.skip,
        recipe=args.recipe,
        global_scale=args.global_scale,
        activations=args.activations,
    )
    device = checked_device(args.device)
    if not args.calibration and (args.tokens or args.window):
        raise ValueError("--tokens and --window are for --calibration, but there is none")
    check_is_empty(args.destination)
    texts = read_texts(args.calibration) if args.calibration else []
    source = checked(Source, args.source, args.revision)
    outline = _dense_outline(source, args.trust_remote_code)
    settings = _planned(outline, settings, args)
    calls = _calls(texts, source, outline, args) if texts else []
    files, left_out = companions(source)
    with filling(args.destination) as staging:
        with tempfile.TemporaryDirectory(dir=staging) as scratch:
            # Where the config names no dtype, transformers would take that of the first tensor.
            options = {"trust_remote_code": args.trust_remote_code, "dtype": outline.config.dtype}
            if calls:
                model, mapped = _calibrated(source, settings, calls, device, options), set[str]()
            else:
                model, mapped = load_into(Path(scratch), source, settings, device, **options)
            save_in_shards(model, staging, args.shard_mb * 10**6, mapped)
            del model
            gc.collect()  # NFS removes no folder whose files are still mapped
        for name, file in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, staging / name)
    result = Source(str(args.destination), {})
    tokens = sum(int(call["attention_mask"].sum()) for call in calls)
    more = {"left_out": left_out, "calibration_tokens": tokens}
    return figures_of(result, args.trust_remote_code) | more


def _dense_outline(source: Source, trust_remote_code: bool) -> Any:
    """The model, without its weights."""
    refusal = f"{source.name} is quantised already; start from the dense model"
    if find_config(source.config) or source.beside_weights():
        raise ValueError(refusal)
    model, origin = try_loading(source, trust_remote_code)
    if origin.weights:
        raise ValueError(refusal)
    return model


def _planned(model: Any, settings: Settings, args: argparse.Namespace) -> Settings:
    """`settings`, skipping the layers that stay dense unless they are asked for."""
    kinds = kinds_in(model)
    dense = set(DENSE_UNLESS_ASKED) - set(args.include)
    skipped = [name for name, kind in kinds.items() if kind in dense]
    settings = dataclasses.replace(settings, skip=[*settings.skip, *skipped])
    found = survey(model, settings)
    if not found.linears and not found.experts:
        reasons = [f"{name} stays dense: {reason}" for name, reason in found.refused.items()]
        asked = sorted(dense & set(kinds.values()))
        hint = f"all layers are skipped, or need --include {' '.join(asked or ['KIND'])}"
        raise ValueError(f"nothing would be packed; {reasons[0] if reasons else hint}")
    return settings


def _calls(texts: list[Text], source: Source, model: Any, args: argparse.Namespace) -> Calls:
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(
            f"{source.name} is a {type(model).__name__}, which needs other inputs than one text; "
            "calibrate it in Python, with mxmm.quantize_model"
        )
    length = longest_input(model, args.window or CALIBRATION_WINDOW)
    tokenizer = Tokenizer(source, args.trust_remote_code)
    if not (inputs := sample(texts, tokenizer, length, args.tokens or CALIBRATION_TOKENS)):
        raise ValueError(f"{args.calibration} has no text of 2 tokens or more")
    return batched(inputs, length)


def _calibrated(
    source: Source, settings: Settings, calls: Calls, device: torch.device, options: dict[str, Any]
) -> Any:
    """The dense weights stay in the host's maps of their files, and `device` gets a block."""
    return quantize_model(
        load(source, device_map="cpu", **options),
        **dataclasses.asdict(settings),
        calibration=calls,
        device=device,
        progress=sys.stderr.isatty(),
    )
