"""KL divergence, perplexity and agreement, against float64."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from mxmm._convert.compare import compare, predict, windows_of

VOCABULARY = 50


class Bigrams(torch.nn.Embedding):
    """Predicts from the last token alone, so windows change nothing."""

    def forward(self, tokens, use_cache):
        return SimpleNamespace(logits=super().forward(tokens))


@pytest.mark.parametrize(("count", "length"), [(641, 512), (641, 100), (513, 512), (514, 512)])
def test_figures_are_those_of_float64(count, length):
    torch.manual_seed(0)
    dense, packed = Bigrams(VOCABULARY, VOCABULARY), Bigrams(VOCABULARY, VOCABULARY)
    packed.weight.data = dense.weight.data + 0.3 * packed.weight.data
    tokens = torch.randint(VOCABULARY, (count,))
    windows = windows_of(tokens, length)
    assert max(map(len, windows)) == length + 1
    reference = list(predict(dense, windows))
    found = compare(predict(packed, windows), reference, windows)
    assert found == compare(predict(packed, windows), reference, windows)  # it is left as it was

    p, q = (each.weight.data[tokens[:-1]].double().log_softmax(1) for each in (dense, packed))
    kl = F.kl_div(q, p, log_target=True, reduction="none").sum(1)
    right, own = (F.nll_loss(each, tokens[1:], reduction="none") for each in (p, q))

    def error(values):
        means = values.unfold(0, 64, 64).mean(1)
        return means.std() / math.sqrt(len(means))

    expected = {
        "tokens": count - 1,
        "kl": kl.mean(),
        "kl_error": error(kl),
        "perplexity": own.mean().exp(),
        "reference_perplexity": right.mean().exp(),
        "perplexity_error": own.mean().exp() * error(own - right),
        "agreement": (p.argmax(1) == q.argmax(1)).double().mean(),
    }
    assert vars(found) == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-4)


def test_a_token_that_both_rule_out_costs_nothing_and_nan_shows():
    windows = [torch.tensor([0, 1])]
    right, own = torch.tensor([[0, 0, -math.inf]]), torch.tensor([[0, math.log(3), -math.inf]])
    found = compare([own], [right], windows)
    assert found.kl == pytest.approx(math.log(4 / 3) / 2)
    assert found.kl_error is None
    assert math.isnan(compare([own * math.nan], [right], windows).kl)
    assert math.isnan(compare([own], [right * math.nan], windows).kl)


def test_refuses_other_vocabularies_and_no_text():
    with pytest.raises(ValueError, match=r"\[1, 3\], and the reference's \[1, 4\]"):
        compare([torch.zeros(1, 3)], [torch.zeros(1, 4)], [torch.tensor([0, 1])])
    with pytest.raises(ValueError, match="at least 2 tokens"):
        compare([], [], windows_of(torch.tensor([7])))
