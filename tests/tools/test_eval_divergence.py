"""KL from the likeliest tokens of two predictions."""

import math

import pytest
import torch

from nsa_backend._tools.evaluation.divergence import Prediction, divergence


def top(logprobs, count):
    best = logprobs.topk(count)
    return Prediction.of(dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)))


def test_kl_from_the_likeliest_tokens_is_a_close_bound():
    torch.manual_seed(0)
    logits = -1.5 * torch.arange(1, 20001).log()[torch.randperm(20000)]
    p, q = logits.log_softmax(0), (logits + 0.1 * torch.randn(20000)).log_softmax(0)
    whole = float(
        torch.nn.functional.kl_div(q.double(), p.double(), log_target=True, reduction="sum")
    )
    assert divergence(top(p, 20000), top(q, 20000)).kl == pytest.approx(whole, rel=1e-3)
    kl, coverage = divergence(top(p, 2048), top(q, 2048))
    assert 0.95 * whole < kl < whole
    assert 0.98 < coverage < 0.995


def test_kl_sees_a_likely_token_that_sparse_does_not_list():
    exact = Prediction.of({0: math.log(0.9), 1: math.log(0.1)})
    sparse = Prediction.of({1: math.log(0.999)})
    expected = 0.9 * math.log(0.9 / 0.001) + 0.1 * math.log(0.1 / 0.999)
    assert divergence(exact, sparse) == pytest.approx((expected, 0.1), rel=1e-4)


@pytest.mark.parametrize("logprob", [-9999.0, math.nan])  # vLLM sends -9999 for NaN
def test_broken_output_is_no_prediction(logprob):
    with pytest.raises(ValueError, match="broken"):
        Prediction.of({0: logprob, 1: logprob})
