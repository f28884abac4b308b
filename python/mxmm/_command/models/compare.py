"""`mxmm compare`."""

import argparse
import dataclasses
import importlib
import math
import warnings
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from mxmm._command.arguments import checked_device
from mxmm._command.models.losses import measuring
from mxmm._command.models.sources import checked, load
from mxmm._command.models.table import print_facts, print_table
from mxmm._command.models.texts import Text, longest_input, read_texts, windows_in
from mxmm._command.problem import DTYPES
from mxmm._convert.compare import compare, predict
from mxmm.integrations.adoption import holds_packed
from mxmm.integrations.transformers.folders.tokens import Tokenizer
from mxmm.integrations.transformers.load import try_loading
from mxmm.integrations.transformers.source import Source


def main(args: argparse.Namespace) -> dict[str, Any]:
    """All that can be checked is, before either model is loaded."""
    plot = args.plot and importlib.import_module(f"{__package__}.plot")
    if plot:
        plot.check_can_write(args.plot)
    device = "auto" if args.device == "auto" else checked_device(args.device)
    texts = read_texts(args.text)
    sources = checked(Source, args.dense, args.revision), checked(Source, args.packed, None)
    length = _check_models(sources, args)
    windows = _first(texts, Tokenizer(sources[0], args.trust_remote_code), length, args.tokens)
    if not windows:
        raise ValueError(f"{args.text} is too short; a comparison needs at least 2 tokens")

    options = {"device_map": device, "trust_remote_code": args.trust_remote_code}
    dense = load(sources[0], dtype=DTYPES.get(args.dtype), **options)
    packed = load(sources[1], dtype=DTYPES.get(args.dtype, dense.config.dtype), **options)
    _warn_if_rescaled(dense, packed)
    with measuring(dense, packed) as errors:
        logits = (predict(m, _for(m, windows)) for m in (packed, dense))
        found = compare(next(logits), next(logits), tqdm(windows, "Comparing", disable=None))
    for source, perplexity in zip(
        sources, (found.reference_perplexity, found.perplexity), strict=True
    ):
        if not math.isfinite(perplexity):
            raise ValueError(
                f"{source.name} predicts Inf or NaN; if it overflows, try --dtype fp32"
            )
    figures = {"dense": args.dense, "packed": args.packed, "window": length}
    figures |= dataclasses.asdict(found)
    figures["dense_perplexity"] = figures.pop("reference_perplexity")
    worst_first = sorted(errors, key=errors.__getitem__, reverse=True)
    figures["layers"] = [{"name": name, "error": errors[name]} for name in worst_first]
    if plot:
        plot.draw(figures, args.plot)
    return figures


def _check_models(sources: tuple[Source, Source], args: argparse.Namespace) -> int:
    """Returns the length of a window."""
    models = [try_loading(source, args.trust_remote_code)[0] for source in sources]
    for source, model in zip(sources, models, strict=True):
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise ValueError(
                f"{source.name} is a {type(model).__name__}; compare needs a causal language model"
            )
    if holds_packed(models[0]) and not holds_packed(models[1]):
        raise ValueError(f"{args.dense} is packed and {args.packed} is dense; DENSE comes first")
    sizes = [model.config.get_text_config().vocab_size for model in models]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"{args.dense} has {sizes[0]} tokens in its vocabulary and {args.packed} {sizes[1]}, "
            "so they are not the same model"
        )
    return min(longest_input(model, args.window) for model in models)


def _first(texts: list[Text], tokenizer: Tokenizer, length: int, most: int | None) -> list[Tensor]:
    """The windows that predict the first `most` tokens."""
    windows: list[Tensor] = []
    count = 0
    for window in (each for text in texts for each in windows_in(text, tokenizer, length)):
        windows.append(window if most is None else window[: most - count + 1])
        count += len(windows[-1]) - 1
        if count == most:
            break
    return windows


def _for(model: Any, windows: list[Tensor]) -> list[Tensor]:
    device = model.get_input_embeddings().weight.device
    return windows if device.type == "meta" else [window.to(device) for window in windows]


def _warn_if_rescaled(dense: Any, packed: Any) -> None:
    """AWQ and SmoothQuant move scales from weights into norms, so layers get other inputs."""
    originals = dict(dense.named_parameters())
    for name, own in packed.named_parameters():
        right = originals.get(name)
        if right is None or own.ndim > 1 or own.is_meta or right.is_meta:
            continue
        if own.shape != right.shape or not own.allclose(right.to(own), rtol=2**-6, atol=1e-6):
            warnings.warn(
                f"the models also differ in {name}, so a layer's error is not only its rounding",
                stacklevel=1,
            )
            return


def show(figures: dict[str, Any], args: argparse.Namespace) -> None:
    def within(key: str, style: str) -> str:
        return "" if figures[key] is None else f" +/- {figures[key]:{style}}"

    own, right = figures["perplexity"], figures["dense_perplexity"]
    print_facts(
        {
            "tokens": f"{figures['tokens']:,}, in windows of up to {figures['window']}",
            "KL divergence": f"{figures['kl']:.4f}{within('kl_error', '.4f')}",
            "perplexity": f"{own:.2f} against {right:.2f}: {own - right:+.2f}"
            + within("perplexity_error", ".2f"),
            "same top token": f"{figures['agreement']:.1%}",
        }
    )
    if layers := figures["layers"][: args.layers]:
        rows = [[layer["name"], f"{layer['error']:.1%}"] for layer in layers]
        print_table([["layers that lose most", "error"], *rows], labels=1)
