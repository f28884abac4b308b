"""`mxmm quantize`."""

import argparse
import dataclasses
import gc
import shutil
import tempfile
from pathlib import Path
from typing import Any

from mxmm._checkpoints.dialects import find_config
from mxmm._command.arguments import checked_device
from mxmm._command.models.destination import check_is_empty, filling
from mxmm._command.models.inspect import figures_of, show
from mxmm._command.models.kinds import DENSE_UNLESS_ASKED, kind_of
from mxmm._command.models.sources import checked
from mxmm._convert.dense_experts import is_dense_experts
from mxmm._convert.survey import survey
from mxmm._tensor.settings import Settings
from mxmm.integrations.transformers.folders.companions import companions
from mxmm.integrations.transformers.folders.streaming import load_into, save_in_shards
from mxmm.integrations.transformers.load import try_loading
from mxmm.integrations.transformers.source import Source
from mxmm.nn._dense import linear_base

__all__ = ["main", "show"]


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
    check_is_empty(args.destination)
    source = checked(Source, args.source, args.revision)
    settings = _planned(source, settings, args)
    files, left_out = companions(source)
    with filling(args.destination) as staging:
        with tempfile.TemporaryDirectory(dir=staging) as scratch:
            model, mapped = load_into(
                Path(scratch), source, settings, device, trust_remote_code=args.trust_remote_code
            )
            save_in_shards(model, staging, args.shard_mb * 10**6, mapped)
            del model
            gc.collect()  # NFS removes no folder whose files are still mapped
        for name, file in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, staging / name)
    result = Source(str(args.destination), {})
    return figures_of(result, args.trust_remote_code) | {"left_out": left_out}


def _planned(source: Source, settings: Settings, args: argparse.Namespace) -> Settings:
    """`settings`, skipping the layers that stay dense unless they are asked for."""
    refusal = f"{source.name} is quantised already; start from the dense model"
    if find_config(source.config) or source.beside_weights():
        raise ValueError(refusal)
    model, origin = try_loading(source, args.trust_remote_code)
    if origin.weights:
        raise ValueError(refusal)
    kinds = {
        name: "output" if module is model.get_output_embeddings() else kind_of(name)
        for name, module in model.named_modules(remove_duplicate=False)
        if linear_base(module) or is_dense_experts(module)
    }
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
