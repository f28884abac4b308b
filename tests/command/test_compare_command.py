"""`mxmm compare`, against plain transformers in float64 on independently decoded weights."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from support.checkpoints import DOWN, SIZES, llama, packed_layers, quantized, transformers
from support.command import START, error_of, figures, mxmm_command, saved, words
from support.moe_checkpoints import EXPERTS, qwen
from support.reference import decode

TOKENS = torch.randint(4, 64, (201,), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A folder with `dense`, `packed` and text.txt, and both models in float64.

    One layer is in 4 bits, and the others are in 8.
    """
    torch.manual_seed(0)
    folder, dense = tmp_path_factory.mktemp("pair"), llama(torch.float32, initializer_range=0.1)
    saved(dense, folder / "dense")
    packed = quantized(copy.deepcopy(dense), "mxfp8", skip=["lm_head", "down_proj"])
    quantized(packed, "mxfp4").save_pretrained(folder / "packed")
    twin = copy.deepcopy(dense).double()
    for name, layer in packed_layers(packed).items():
        twin.get_submodule(name).weight.data = decode(layer.weight).double()
    (folder / "text.txt").write_text(words(TOKENS))
    return folder, dense.double(), twin


def arguments(folder, text="text.txt"):
    return "compare", folder / "dense", folder / "packed", "--text", folder / text


@torch.no_grad()
def check(report, dense, twin, windows):
    p, q = (
        torch.cat([model(window[None, :-1]).logits[0] for window in windows]).log_softmax(1)
        for model in (dense, twin)
    )
    targets = torch.cat([window[1:] for window in windows])
    assert report["tokens"] == len(targets)
    expected = {
        "kl": F.kl_div(q, p, log_target=True, reduction="batchmean"),
        "perplexity": F.nll_loss(q, targets).exp(),
        "dense_perplexity": F.nll_loss(p, targets).exp(),
        "agreement": (p.argmax(1) == q.argmax(1)).double().mean(),
    }
    for key, value in expected.items():
        assert report[key] == pytest.approx(value.item(), rel=1e-3), key


def test_figures(pair, device):
    folder, dense, twin = pair
    report = figures(*arguments(folder), "--window", 128, "--device", device)
    inputs = {name: [] for name in (layer["name"] for layer in report["layers"])}
    hooks = [
        dense.get_submodule(name).register_forward_pre_hook(lambda _, x, to=to: to.append(x[0][0]))
        for name, to in inputs.items()
    ]
    check(report, dense, twin, [TOKENS[:129], TOKENS[128:]])
    for hook in hooks:
        hook.remove()
    assert len(inputs) == 7
    errors = [layer["error"] for layer in report["layers"]]
    assert (errors, report["layers"][0]["name"]) == (sorted(errors, reverse=True), DOWN)
    for (name, x), error in zip(inputs.items(), errors, strict=True):
        right, own = (model.get_submodule(name)(torch.cat(x)) for model in (dense, twin))
        assert error == pytest.approx(((own - right).norm() / right.norm()).item(), rel=1e-3)


def test_conversations_start_tokens_and_limits(pair, tmp_path):
    folder, dense, twin = pair
    short = copy.deepcopy(dense).float()
    short.config.max_position_embeddings = 8
    saved(short, tmp_path / "dense", start=True)
    (tmp_path / "packed").symlink_to(folder / "packed")
    chat = [{"role": "user", "content": "w7 w8"}, {"role": "assistant", "content": "w9"}]
    records = [{"messages": chat}, {"text": ""}, {"text": words(TOKENS)}]
    (tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, records)))
    report = figures(*arguments(tmp_path, "text.jsonl"), "--tokens", 16)
    parts = [[2, 7, 8, 3, 9], TOKENS[:8].tolist(), TOKENS[8:11].tolist()]
    check(report, dense, twin, [torch.tensor([START, *part]) for part in parts])


def test_prints_and_plots(pair, tmp_path):
    pytest.importorskip("matplotlib")
    report = figures(*arguments(pair[0]), "--device", "auto")
    result = mxmm_command(*arguments(pair[0]), "--layers", 2, "--plot", tmp_path / "plot.svg")
    assert (result.status, result.err) == (0, "")
    assert f"{report['kl']:.4f} +/- {report['kl_error']:.4f}" in result.out
    assert f"{report['perplexity']:.2f} against {report['dense_perplexity']:.2f}" in result.out
    assert result.out.splitlines()[-2].split() == [DOWN, f"{report['layers'][0]['error']:.1%}"]
    assert "mlp.down_proj" in (tmp_path / "plot.svg").read_text()
    assert "must end in .png" in error_of(*arguments(pair[0]), "--plot", tmp_path / "plot")
    assert "no folder" in error_of(*arguments(pair[0]), "--plot", tmp_path / "a/plot.png")


@pytest.mark.slow
def test_experts_are_one_layer(device, tmp_path):
    model = qwen()
    saved(model, tmp_path / "dense")
    quantized(model, "nvfp4", skip=["lm_head", "self_attn"]).save_pretrained(tmp_path / "packed")
    (tmp_path / "text.txt").write_text(words(TOKENS))
    (layer,) = figures(*arguments(tmp_path), "--device", device)["layers"]
    assert layer["name"] == EXPERTS
    assert 0.1 < layer["error"] < 0.25  # three products, each off by a tenth


@pytest.mark.slow
def test_a_model_is_its_own_equal(pair):
    command, dense, _, *text = arguments(pair[0])
    report = figures(command, dense, dense, *text, "--dtype", "bf16")
    assert (report["kl"], report["agreement"], report["layers"]) == (0, 1, [])


def test_what_cannot_be_compared(pair, tmp_path):
    command, dense, packed, *text = arguments(pair[0])
    assert "DENSE comes first" in error_of(command, packed, dense, *text)
    assert "has no tokenizer" in error_of(command, packed, packed, *text)
    other = saved(llama(vocab_size=96), tmp_path / "other")
    assert "not the same model" in error_of(command, other, packed, *text)
    bert = saved(transformers.BertModel(transformers.BertConfig(**SIZES)), tmp_path / "bert")
    assert "needs a causal language model" in error_of(command, bert, bert, *text)
    (tmp_path / "short.txt").write_text("w5")
    assert "at least 2 tokens" in error_of(command, dense, packed, "--text", tmp_path / "short.txt")

    broken = copy.deepcopy(pair[1]).float()
    broken.model.norm.weight.data[0] = torch.nan
    result = mxmm_command(command, dense, saved(broken, tmp_path / "broken"), *text)
    warning, error = result.err.splitlines()
    assert result.status == 1
    assert "also differ in model.norm.weight" in warning
    assert "broken predicts Inf or NaN" in error
