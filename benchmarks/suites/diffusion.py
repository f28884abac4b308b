"""One denoising step of FLUX.1's shape, in NVFP4, beside bf16 and diffusers' own NVFP4 loader.

Every contestant loads the same random values through `from_single_file`, in a process of its own.
"""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mxmm
from benchmarks import flags, machine, table, timing
from benchmarks.rows import Row

COLUMNS = ["mode", "contestant", "step_ms", "speed", "weights_gb", "peak_gb", "error", "fault"]
# What each of mxmm's contestants sets in its layers. bf16 comes first, as the others' reference.
CONTESTANTS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "diffusers": {},
    "mxmm": {},
    "mxmm-auto": {"activations": "auto"},
    "mxmm-fast-accum": {"activations": "auto", "fast_accum": True},
}
MODES = ("eager", "compiled", "fused")  # each adds to the one before
# Of the norm, against bf16's output. Unrelated outputs give 1.4.
TOLERANCE, FP8_TOLERANCE = 0.1, 0.4
TEXT_TOKENS, PIXELS_A_TOKEN = 512, 16

_model: Any = None  # in a contestant's process
_inputs: dict[str, Tensor] = {}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--contestants", nargs="+", choices=CONTESTANTS, default=[*CONTESTANTS], help="and bf16")
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--pixels", type=flags.count, default=1024, help="of the image's side")
    add("--blocks", nargs=2, type=flags.count, default=[19, 38], metavar=("DOUBLE", "SINGLE"))
    add("--heads", type=flags.count, default=24, help="of 128 each")
    add("--profile", action="store_true", help="print the kernels of the last mode")


def _random_state(model: torch.nn.Module, is_packed: bool) -> dict[str, Tensor]:
    """As Black Forest Labs store it, with the blocks' linear layers in NVFP4; or its values."""
    state = {}
    for key, like in model.state_dict().items():
        if like.ndim == 1:
            state[key] = machine.normal(*like.shape) * 0.02 + key.endswith("weight")
            continue
        state[key] = machine.normal(*like.shape) / like.shape[1] ** 0.5
        if "transformer_blocks" in key:
            w: Any = mxmm.quantize(state[key], "nvfp4")
            state[key] = w.codes if is_packed else w.dequantize(torch.bfloat16)
            if is_packed:
                state[f"{key}_scale"] = w.scales.view(torch.float8_e4m3fn)
                state[f"{key}_scale_2"] = w.global_scale
                state[f"{key.removesuffix('weight')}input_scale"] = torch.ones_like(w.global_scale)
    return state


def _load(name: str, args: argparse.Namespace) -> None:
    global _model  # noqa: PLW0603
    import diffusers  # only this suite needs it

    machine.device = args.device
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    flux: Any = diffusers.FluxTransformer2DModel
    config = {"num_layers": args.blocks[0], "num_single_layers": args.blocks[1]}
    config |= {"num_attention_heads": args.heads, "guidance_embeds": True}
    with torch.device("meta"):
        shapes = flux(**config)
    options = {"dtype": torch.bfloat16, "device": args.device}
    if name != "bf16":
        options["quantization_config"] = diffusers.BFLQuantizationConfig()  # type: ignore[no-untyped-call]
    if name.startswith("mxmm"):
        mxmm.register()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        state = _random_state(shapes, name != "bf16")
        _model = flux.from_single_file(state, config=folder, **options)
    for layer in _model.modules():
        for setting, value in CONTESTANTS[name].items():
            if isinstance(layer, mxmm.nn.Linear):
                setattr(layer, setting, value)
    side = torch.arange(max(1, args.pixels // PIXELS_A_TOKEN), device=args.device)
    places = torch.cartesian_prod(side[:1], side, side).bfloat16()
    _inputs.update(
        hidden_states=machine.normal(1, len(places), shapes.config.in_channels),
        encoder_hidden_states=machine.normal(1, TEXT_TOKENS, shapes.config.joint_attention_dim),
        pooled_projections=machine.normal(1, shapes.config.pooled_projection_dim),
        timestep=places.new_full([1], 0.5),
        guidance=places.new_full([1], 3.5),
        img_ids=places,
        txt_ids=places.new_zeros(TEXT_TOKENS, 3),
    )


def _step(_: int = 0) -> Tensor:
    out: Tensor = _model(**_inputs).sample
    return out


def _enter(mode: str) -> list[float]:
    """Changes the model, and returns its output."""
    if mode == "fused":
        _model.fuse_qkv_projections()
    if mode != "eager":
        _model.compile_repeated_blocks(dynamic=False)
    out = _step().flatten().tolist()
    if machine.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return out


def _time() -> float:
    return timing.wall_clock(_step, [0])()


def _memory() -> Row:
    sizes = {
        "weights_gb": torch.cuda.memory_allocated(),
        "peak_gb": torch.cuda.max_memory_allocated(),
    }
    return {column: round(size / 1e9, 2) for column, size in sizes.items()}


def _kernels() -> list[Row]:
    return [row | {"kernel": row["kernel"][:110]} for row in timing.profile(_step)[:25]]


def _mode_rows(mode: str, workers: dict[str, ProcessPoolExecutor]) -> Iterator[Row]:
    if mode == "fused":  # diffusers' packed layers cannot be joined
        workers.pop("diffusers", None)
    entered = {name: worker.submit(_enter, mode) for name, worker in workers.items()}
    expected, rows = torch.tensor(entered["bf16"].result()), {}
    for name, output in entered.items():
        row = rows[name] = dict[str, Any](mode=mode, contestant=name)
        if failure := output.exception():
            row["fault"] = f"{name} failed: {failure!r}"
            continue
        error = float((torch.tensor(output.result()) - expected).norm() / expected.norm())
        row["error"] = round(error, 4)
        if not error <= (FP8_TOLERANCE if CONTESTANTS[name] else TOLERANCE):
            row["fault"] = f"{name} is wrong"
    right = [name for name, row in rows.items() if "fault" not in row]

    def clock(call: timing.Call, _: Sequence[int]) -> timing.Sampler:
        return partial(call, 0)  # a worker reads the clock itself

    calls = [(lambda _, name=name: workers[name].submit(_time).result(), 1) for name in right]
    times = dict(zip(right, timing.compare(calls, clock, rounds=2, launches=1), strict=True))
    for name, us in times.items():
        rows[name] |= {"step_ms": round(us / 1e3, 2), "speed": round(times["bf16"] / us, 3)}
        if machine.device == "cuda":
            rows[name] |= workers[name].submit(_memory).result()
    yield from rows.values()


def measure(args: argparse.Namespace) -> Iterator[Row]:
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, context))
            for name in CONTESTANTS
            if name in ("bf16", *args.contestants)
        }
        for loaded in [worker.submit(_load, name, args) for name, worker in workers.items()]:
            loaded.result()
        for mode in filter(args.modes.__contains__, MODES):
            yield from _mode_rows(mode, workers)
        for name, worker in workers.items() if args.profile and args.device == "cuda" else ():
            table.show(name, worker.submit(_kernels).result())
