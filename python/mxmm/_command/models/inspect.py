"""`mxmm inspect`."""

import argparse
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor

from mxmm._checkpoints import guards
from mxmm._checkpoints.dialects import find_config
from mxmm._checkpoints.origin import Origin
from mxmm._checkpoints.tensors import is_dense
from mxmm._command.models.kinds import KINDS, kind_of
from mxmm._command.models.sources import checked
from mxmm._command.models.table import print_facts, print_table
from mxmm._command.problem import DTYPES
from mxmm._tensor.formats import PACKED
from mxmm.integrations.transformers.folders.outline import Outline
from mxmm.integrations.transformers.load import try_loading
from mxmm.integrations.transformers.source import Source

_UNUSED = "unused"
_SHORT_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def main(args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        source = checked(Outline, args.checkpoint, args.revision, Path(scratch))
        figures = figures_of(source, args.trust_remote_code)
    if figures["problem"]:
        figures["problem"] = figures["problem"].replace(scratch, args.checkpoint)
    return figures


def figures_of(source: Source, trust_remote_code: bool) -> dict[str, Any]:
    """`problem` is the reason why the checkpoint doesn't load, or None."""
    tensors: dict[str, Tensor] = {}
    model = origin = problem = None
    refusals = {}
    try:
        tensors = source.tensors(*source.listing(), mapped=True).values
        model, origin = try_loading(source, trust_remote_code)
        refusals = guards.refusals(source.config, find_config(source.config))
    except (FileNotFoundError, ValueError) as error:
        problem = str(error)
    except (LookupError, TypeError, AttributeError) as error:  # from the model's own code
        problem = f"building its model raises {error!r}"
    return {
        "checkpoint": source.name,
        "model": model and type(model).__name__,
        "dialect": origin.method if origin and origin.weights else None,
        "loads": problem is None,
        "problem": problem,
        "refused_by": refusals,
        "bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "layers": _rows(tensors, origin),
    }


def _rows(tensors: dict[str, Tensor], origin: Origin | None) -> list[dict[str, Any]]:
    """Without an `origin`, nothing says which tensors are codes, and which scales."""
    schemes = {
        f"{stored.layer}.{suffix}": stored.scheme
        for stored in (origin.weights.values() if origin else ())
        for suffix in stored.scheme.suffixes
    }
    sums: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for key, tensor in tensors.items():
        layer, _, suffix = key.rpartition(".")
        kind = _UNUSED if origin and key in origin.unused else kind_of(layer)
        if scheme := schemes.get(key):
            format, bits = scheme.format, PACKED[scheme.format].code_bits
            values = tensor.nbytes * 8 // bits if suffix == scheme.codes else 0
        else:
            format = _SHORT_NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")
            values = tensor.numel() if origin and is_dense(tensor) and kind != _UNUSED else 0
        sums[kind, format].update(tensors=1, parameters=values, bytes=tensor.nbytes)
    order = [*KINDS, _UNUSED]
    return [
        {"kind": kind, "format": format, **each, "parameters": each["parameters"] or None}
        for (kind, format), each in sorted(sums.items(), key=lambda row: order.index(row[0][0]))
    ]


def show(figures: dict[str, Any], args: argparse.Namespace) -> None:
    facts = {"checkpoint": figures["checkpoint"]}
    if figures["loads"]:
        facts["model"] = figures["model"]
        facts["dialect"] = figures["dialect"] or "none: every weight is dense"
    facts["mxmm"] = "loads it" if figures["loads"] else f"cannot load it: {figures['problem']}"
    facts |= {reader: f"will refuse it: {why}" for reader, why in figures["refused_by"].items()}
    if figures.get("calibration_tokens"):
        facts["calibrated on"] = f"{figures['calibration_tokens']:,} tokens"
    if figures.get("left_out"):
        facts["not copied"] = ", ".join(figures["left_out"])
    print_facts(facts)
    if rows := figures["layers"]:
        total: dict[str, Any] = {"kind": "total", "format": "", "bytes": figures["bytes"]}
        total |= {key: sum(row[key] or 0 for row in rows) for key in ("tensors", "parameters")}
        heading = ["kind", "format", "tensors", "parameters", "MB", "bits"]
        print_table([heading, *map(_cells, [*rows, total])], labels=2)


def _cells(row: dict[str, Any]) -> list[str]:
    values, size = row["parameters"], row["bytes"]
    count, bits = (f"{values:,}", f"{8 * size / values:.2f}") if values else ("", "")
    return [row["kind"], row["format"], f"{row['tensors']:,}", count, f"{size / 1e6:,.1f}", bits]
