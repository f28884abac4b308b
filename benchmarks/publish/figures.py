"""The tables of the docs, by the names that their markers use. Means are geometric."""

# ruff: noqa: RUF001  (the docs use the multiplication sign)

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean

from benchmarks.cases import CASES, ODD_TOKENS, Case
from benchmarks.rows import Row, grouped, is_our_fault, read, speeds, where
from benchmarks.suites import cliffs, serving, sweep
from benchmarks.table import markdown

RESULTS = Path(__file__).resolve().parents[1] / "results"
Cell = Callable[[list[Row]], str]
Lines = Mapping[str, list[Row]]  # the label of each line of a table, and its rows

_TOKENS = (1, 16, 32, 64, 128, 256, 1024, 4096)
_RIVALS = {"cublas": "cuBLAS", "humming": "Humming", "read": "only reading"}
_MODELS = {"llama-8b": "Llama-3.1-8B", "qwen3-30b-a3b": "Qwen3-30B-A3B"}


def results(name: str) -> list[Row]:
    rows = read(RESULTS / f"{name}.csv")
    if any(map(is_our_fault, rows)):
        raise SystemExit(f"{name}.csv records a fault of mxmm's, which a mean would hide")
    return rows


def _mean(rival: str, rows: list[Row], ours: str = "mxmm") -> str:
    found = speeds(rows, rival, ours)
    return f"{geometric_mean(found):.2f}" if found else ""


def _mean_and_worst(rows: list[Row]) -> str:
    return f"{_mean('rival', rows)} ({min(speeds(rows, 'rival')):.2f})"


def _value(column: str, places: int, rows: list[Row]) -> str:
    """That of the one row, if there is any. A whole number gets no decimals."""
    (value,) = [row[column] for row in rows if column in row] or [""]
    return f"{value:.{places}f}" if isinstance(value, float) else str(value)


def _by_tokens(
    heading: str, lines: Lines, cell: Cell, tokens: Sequence[int] = (), worst: str = ""
) -> list[Row]:
    """A column for each M, and one for the least speed at any M over the rival `worst`."""
    lines = {label: rows for label, rows in lines.items() if speeds(rows, worst) or not worst}
    tokens = tokens or sorted({row["m"] for rows in lines.values() for row in rows})
    return [
        {heading: label}
        | {f"{'M = ' * (m == tokens[0])}{m}": cell(where(rows, m=m)) for m in tokens}
        | ({"worst cell": f"{min(speeds(rows, worst)):.2f}"} if worst else {})
        for label, rows in lines.items()
    ]


def _label(case: Case) -> str:
    if case.x_format != "bf16":
        return f"`{case.x_format}` × `{case.w_format}`{', by row' * (case.global_scale == 'row')}"
    label = f"`{case.w_format}`" + f', `activations="{case.activations}"`' * bool(case.activations)
    return label + ", `fast_accum`" * case.fast_accum


def _cases(wanted: Callable[[Case], bool]) -> Lines:
    rows = results("linear_h100")
    return {_label(case): where(rows, format=name) for name, case in CASES.items() if wanted(case)}


def _linear(rival: str, tokens: Sequence[int], backward: bool = False, fp8_x: bool = False) -> str:
    lines = _cases(lambda case: (case.backward, case.x_format != "bf16") == (backward, fp8_x))
    heading = "operands" if fp8_x else "weights"
    return markdown(_by_tokens(heading, lines, partial(_mean, rival), tokens, rival))


def _headline() -> str:
    rows, lines = results("linear_h100"), []
    for name in ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8", "fp8", "fp8_block"):
        cells = {f"{m} row{'s' * (m > 1)}": (name, m) for m in (1, 16, 64, 256, 4096)}
        cells["4096 with FP8 activations"] = (f"{name}_a8", 4096)
        cells["backward, 4096 rows"] = (f"{name}_backward", 4096)
        means = {key: _mean("cublas", where(rows, format=f, m=m)) for key, (f, m) in cells.items()}
        lines.append({"weights": f"`{name}`"} | means)
    return markdown(lines)


def _each_rival(name: str, tokens: Sequence[int] = ()) -> str:
    formats, table = grouped(results(name), "format"), []
    for rival, title in _RIVALS.items():
        lines = {f"`{format}` over {title}": rows for (format,), rows in formats.items()}
        table += _by_tokens("speed", lines, partial(_mean, rival), tokens, rival)
    return markdown(table)


def _fp8_errors() -> str:
    rows = results("linear_h100")

    def largest(name: str, who: str = "mxmm") -> str:
        return f"{max(row.get(f'{who}_error', 0) for row in where(rows, format=name)):.2%}"

    table = [
        {"weights": _label(CASES[name]), "mxmm": largest(name)}
        | {"with `fast_accum`": largest(f"{name}_fast"), "Humming": largest(beside, "humming")}
        for name, beside in (("mxfp4_a8", "mxfp4_a8_fast"), ("fp8_a8", "fp8_a8"))
    ]
    return markdown(table)


def _reading() -> str:
    lines = _cases(lambda case: not case.backward)
    table = _by_tokens("weights", lines, partial(_mean, "read"), (1, 4, 8, 16), "read")
    for line, m in itertools.product(table, (1, 16)):
        rows = where(lines[line["weights"]], m=m)
        line[f"{m}, PDL off"] = _mean("read_no_overlap", rows, "mxmm_no_overlap")
    return markdown(table)


def _microseconds() -> str:
    calls = {"mxmm": "`nvfp4`", "humming": "Humming, `nvfp4`", "cublas": "cuBLAS bf16"}
    lines = [(1, ("read", "only reading NVFP4's bytes"))]
    lines += itertools.product((1, 64, 256, 4096), calls.items())
    rows, table = where(results("linear_h100"), format="nvfp4"), []
    for m, (name, label) in lines:
        times = {f"{row['n']}×{row['k']}": row.get(f"{name}_us") for row in where(rows, m=m)}
        cells = {shape: f"{us:.{int(us < 1000)}f}" for shape, us in times.items() if us}
        table.append({"call": label, "M": m} | cells)
    return markdown(table)


def _sweep() -> str:
    (table,) = sweep.summary(results("sweep")).values()
    return markdown(table)


def _ratios(rows: list[Row]) -> str:
    """The mean and the worst."""
    ratios = (_value("ratio", 2, where(rows, shape=shape)) for shape in ("mean", "worst"))
    return "{} ({})".format(*ratios)


def _plans() -> str:
    lines = {
        f"`{format}`": rows for (format,), rows in grouped(results("plans_h100"), "format").items()
    }
    notes = [
        f"\n\n{label} at M = {row['m']} {row['fault']}."
        for label, rows in lines.items()
        for row in where(rows, shape="mean")
        if "fault" in row
    ]
    return markdown(_by_tokens("weights", lines, _ratios)) + "".join(notes)


def _section(name: str, label: str = "`{}` × `{}`", **wanted: str) -> Lines:
    """`label` is formatted with x, w and the variant."""
    groups = grouped(where(results("pairs"), section=name, **wanted), "x", "w", "variant")
    return {
        label.format(x, w, v.replace("_", " ")).rstrip(", "): rows
        for (x, w, v), rows in groups.items()
    }


def _packed_x() -> str:
    table = []
    for label, rows in _section("activations").items():
        extra = [row["mxmm_us"] - row["rival_us"] for row in where(rows, m=1)]
        line = {
            "operands": label,
            "M = 1, extra µs (most)": f"{mean(extra):.1f} ({max(extra):.1f})",
        }
        table.append(line | {"M = 4096, speed": _mean_and_worst(where(rows, m=4096))})
    return markdown(table)


def _variants(heading: str, name: str, label: str, **wanted: str) -> str:
    return markdown(_by_tokens(heading, _section(name, label, **wanted), _mean_and_worst))


def _gemv() -> str:
    return markdown([{key: _mean("rival", rows) for key, rows in _section("gemv", "{2}").items()}])


def _pairs() -> str:
    def span(rows: list[Row]) -> str:
        means = sorted(
            (_mean("rival", pair) for pair in grouped(rows, "x", "w").values()), key=float
        )
        return " to ".join(dict.fromkeys(means[:1] + means[-1:]))

    timed = [row for row in where(results("pairs"), section="pairs") if "rival_us" in row]

    def kind(row: Row) -> str:
        if row["x"] in ("fp8_block", "fp8_group") and not row["w"].startswith("fp8"):
            return "fp32 block scales on the left only"
        return "bf16 weights" if row["w"] == "bf16" else "packed weights"

    kinds = ("packed weights", "bf16 weights", "fp32 block scales on the left only")
    lines = {name: [row for row in timed if kind(row) == name] for name in kinds}
    return markdown(_by_tokens("pairs", lines, span, worst="rival"))


def _cliffs() -> str:
    rows = results("cliffs")
    lines = {f"`{op}`": group for (op,), group in sorted(grouped(rows, "op").items())}
    return markdown([{"op": op} | cliffs.spread(of) for op, of in (lines | {"all": rows}).items()])


def _worst_calls() -> str:
    def options(row: Row) -> str:
        notes = [f"`activations={row['activations']!r}`"] if "activations" in row else []
        notes += ["bias"] * ("bias" in row) + [row["layout"]] * (row["layout"] != "plain")
        return ", ".join(notes)

    return markdown(
        [
            {"speed": row["speed"], "op": f"`{row['op']}`", "x": f"`{row['x']}`"}
            | {"w": f"`{row['w']}`", "M×N×K": "{m}×{n}×{k}".format(**row), "with": options(row)}
            | {"µs": f"{row['mxmm_us']:.0f}"}
            for row in cliffs.worst(results("cliffs"))
        ]
    )


def _layer(name: str) -> str:
    def cell(column: str, rows: list[Row]) -> str:
        (row,) = rows
        return f"{row[column] / row['bare_us']:.2f} ({row[column]:.0f})"

    lines = {
        f"`{format}`" + f', `activations="{activations}"`' * bool(activations): rows
        for (format, activations), rows in grouped(results(name), "format", "activations").items()
    }
    by_torch = {f"{label}, torch between": rows for label, rows in lines.items()}
    table = _by_tokens("weights", lines, partial(cell, "mxmm_us"))
    return markdown(table + _by_tokens("weights", by_torch, partial(cell, "torch_us")))


def _moe(name: str) -> str:
    table = []
    for (model, tokens), rows in sorted(grouped(results(name), "model", "tokens").items()):
        layer, gate_up, down = (where(rows, part=part) for part in ("layer", "gate_up", "down"))
        line = {"layer": _MODELS.get(model, model), "tokens": tokens}
        line |= {"µs": _value("mxmm_us", 0, layer), "over bf16": _mean("bf16", layer)}
        line['µs with `"auto"`'] = _value("mxmm_us", 0, where(rows, part="auto"))
        line["over compiled bf16"] = _mean("compiled", layer)
        line["over only reading"] = _mean("read", layer) if tokens <= 64 else ""
        line["gate/up over Humming"] = _mean("humming", gate_up)
        table.append(line | {"down over Humming": _mean("humming", down)})
    timed = [column for column in table[0] if any(line[column] for line in table)]
    return markdown([{column: line[column] for column in timed} for line in table])


def _columns(lines: Iterable[tuple[Row, Row]], columns: Mapping[str, tuple[str, int]]) -> str:
    """Each line is labels and a row. `columns` gives a heading its column and decimal places."""
    return markdown(
        [
            labels | {heading: _value(*column, [row]) for heading, column in columns.items()}
            for labels, row in lines
        ]
    )


_GENERATION_CASES = {
    "greedy": "",
    "sampling": "sampling",
    "auto": '`activations="auto"`',
    "batch-16": "batch 16",
    "ordinary": "without `optimize`",
    "packed-output": "packed output layer",
}


def _generation(name: str) -> str:
    lines = [
        (
            {
                "shape": _MODELS.get(row["model"], row["model"]),
                "format": f"`{row['format']}`",
                "case": _GENERATION_CASES[row["case"]],
            },
            row,
        )
        for row in results(name)
    ]
    columns = {"tokens/s": ("tokens_per_s", 0), "first token, ms": ("first_token_ms", 1)}
    columns |= {"first call's extra wait, s": ("first_call_extra_s", 1)}
    return _columns(lines, columns | {"peak memory, GB": ("peak_gb", 1)})


def _lora() -> str:
    lines = [({"experts": f"`{row['format']}`"}, row) for row in results("lora")]
    columns = {"step, ms": ("step_ms", 0), "peak memory, GB": ("peak_gb", 1)}
    return _columns(lines, columns | {"held by the allocator, GB": ("reserved_gb", 1)})


def _diffusion() -> str:
    names = {"bf16": "bf16", "diffusers": "diffusers' NVFP4", "mxmm": "mxmm"}
    names["mxmm-auto"] = 'mxmm, `activations="auto"`'
    names["mxmm-fast-accum"] = "the same with `fast_accum`"
    rows = results("diffusion")
    lines = [({"mode": row["mode"], "layers": names[row["contestant"]]}, row) for row in rows]
    columns = {"step, ms": ("step_ms", 0), "speed": ("speed", 2), "peak memory, GB": ("peak_gb", 1)}
    return _columns(lines, columns | {"error": ("error", 3)})


def _serving() -> str:
    rows = results("serving")
    lines = []
    for gain in serving.gains(rows):
        load = where(rows, model=gain["model"], batch=gain["batch"])
        (theirs,), (ours,) = (where(load, engine=name) for name in (serving.RIVAL, gain["engine"]))
        line = {"shape": _MODELS[gain["model"]], "batch": gain["batch"], "prompt": gain["prompt"]}
        line["activations"] = "`auto`" if gain["engine"] == serving.AUTO else "bf16"
        line["tokens/s"] = f"{ours['tokens_per_s']:.0f} ({theirs['tokens_per_s']:.0f})"
        line["speed"] = f"{gain['decode']:.2f}"
        line["first token, ms"] = f"{ours['first_token_ms']:.1f} ({theirs['first_token_ms']:.1f})"
        lines.append(line | {"its speed": f"{gain['first_token']:.2f}"})
    return markdown(lines)


def _generation_headline() -> str:
    columns = {
        "Llama-3.1-8B's shape, NVFP4": ("llama-8b", "nvfp4"),
        "the same in bf16": ("llama-8b", "bf16"),
        "gpt-oss-20b's shape, MXFP4": ("gpt-oss-20b", "mxfp4"),
    }
    table = []
    for card, name in (("H100", "generation"), ("H200", "generation_h200")):
        rows = grouped(where(results(name), case="greedy"), "model", "format")
        cells = {title: _value("tokens_per_s", 0, rows[key]) for title, key in columns.items()}
        table.append({"tokens a second": card} | cells)
    return markdown(table)


def _invariance(name: str, places: int, *shapes: str) -> str:
    """Of `linear`'s rows, those of `shapes`."""
    lines = {
        f"`{call}`, `{format}`, {shape}": rows
        for (call, format, shape), rows in grouped(results(name), "call", "format", "shape").items()
        if (shape in shapes if call == "linear" else not shape.endswith("down"))
    }
    return markdown(_by_tokens("call", lines, partial(_value, "ratio", places)))


def _host() -> str:
    lines = [({"call": row["call"], "`x`": f"`{row['x']}`"}, row) for row in results("host")]
    return _columns(lines, {"mxmm, µs": ("mxmm_us", 1), "torch, µs": ("torch_us", 1)})


def _quantize() -> str:
    columns = {"finding the global scale": ("amax", "of_copy")}
    columns |= {name: (name, "of_copy") for name in ("quantise", "dequantise")}
    columns["`mse`, GB/s of input"] = ("mse", "dense_gb_s")
    passes = grouped(results("quantize"), "format", "pass")

    def cells(format: str) -> Row:
        return {k: _value(c, 2, passes.get((format, name), [])) for k, (name, c) in columns.items()}

    alike = itertools.groupby(dict.fromkeys(format for format, _ in passes), cells)
    return markdown([{"format": f"`{'`, `'.join(formats)}`"} | line for line, formats in alike])


def _accuracy() -> str:
    methods = ("amax", "floor", "rceil", "even", "mse", "calibrated")
    lines = []
    for (format,), rows in grouped(results("accuracy"), "format").items():
        cells = {row["method"]: f"{row['kl']:.4f} ({row['perplexity']:.2f})" for row in rows}
        headings = {each if each == "calibrated" else f"`{each}`": each for each in methods}
        lines.append({"format": f"`{format}`"} | {k: cells.get(m, "") for k, m in headings.items()})
    return markdown(lines)


_TEXTS = {"evaluation.txt": "WikiText", "sample.txt": "prose", "fnmatch.py": "code"}
_METHODS = {
    "amax": "`amax`",
    "mse": "`mse`",
    "calibrated": "calibrated",
    "llm-compressor-gptq": "llm-compressor: GPTQ",
    "llm-compressor-gptq-imatrix": "GPTQ with imatrix",
    "modelopt-local-hessian": "ModelOpt: local Hessian",
    "modelopt-gptq": "GPTQ",
}


def _calibrators() -> str:
    return markdown(
        [
            {"model": model.rpartition("/")[2], "text": _TEXTS[text]}
            | {heading: _value("kl", 4, where(rows, method=m)) for m, heading in _METHODS.items()}
            for (model, text), rows in grouped(results("calibrators"), "model", "text").items()
        ]
    )


def _streaming() -> str:
    lines = [({"shape": row["model"]}, row) for row in results("streaming")]
    columns = {"layers": "layers", "`--shard-mb`": "shard_mb", "dense, MB": "dense_mb"}
    columns |= {"packed, MB": "packed_mb", "after imports, MB": "start_mb", "peak, MB": "peak_mb"}
    return _columns(lines, {heading: (column, 0) for heading, column in columns.items()})


def _cpu() -> str:
    return markdown(
        [
            {"M": m, "N×K": f"{n}×{k}", "`F.linear`, ms": f"{rows[0]['bf16_us'] / 1e3:.1f}"}
            | {f"`{row['format']}`": f"{row['speed']:.1f}" for row in rows}
            for (m, n, k), rows in grouped(results("cpu"), "m", "n", "k").items()
        ]
    )


FIGURES: dict[str, Callable[[], str]] = {
    "headline": _headline,
    "generation_headline": _generation_headline,
    "cublas": partial(_linear, "cublas", _TOKENS),
    "backward": partial(_linear, "cublas", (), backward=True),
    "fp8": partial(_linear, "cublas", (1, 16, 64, 256, 4096), fp8_x=True),
    "humming": partial(_linear, "humming", _TOKENS),
    "fp8_errors": _fp8_errors,
    "other_models": partial(_each_rival, "linear_other_models", ODD_TOKENS),
    "middle": partial(_each_rival, "linear_middle"),
    "sweep": _sweep,
    "reading": _reading,
    "microseconds": _microseconds,
    "plans": _plans,
    "packed_x": _packed_x,
    "packed_output": partial(_variants, "output", "output", "{2}", x="nvfp4"),
    "gemv": _gemv,
    "pairs": _pairs,
    "scaled_mm": partial(_variants, "operands", "scaled_mm", "`{}` × `{}`, {}"),
    "blocked": partial(_variants, "operands", "blocked", "`{}` × `{}`"),
    "cliffs": _cliffs,
    "worst_calls": _worst_calls,
    "layer": partial(_layer, "layer"),
    "moe": partial(_moe, "moe"),
    "generation": partial(_generation, "generation"),
    "six_shapes_h200": partial(_each_rival, "linear_h200", (1, 16, 64)),
    "other_models_h200": partial(_each_rival, "linear_other_models_h200"),
    "layer_h200": partial(_layer, "layer_h200"),
    "moe_h200": partial(_moe, "moe_h200"),
    "generation_h200": partial(_generation, "generation_h200"),
    "serving": _serving,
    "lora": _lora,
    "diffusion": _diffusion,
    "invariance": partial(_invariance, "invariance", 2, "mean", "worst"),
    "invariance_cpu": partial(_invariance, "invariance_cpu", 1, "2048x4096"),
    "host": _host,
    "quantize": _quantize,
    "accuracy": _accuracy,
    "calibrators": _calibrators,
    "streaming": _streaming,
    "cpu": _cpu,
}
