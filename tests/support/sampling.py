"""Whether sampled tokens follow a model's distribution, by transformers' own logits."""

import random

import torch

from support.models import reference_logprobs

CHI_SQUARED_LIMIT = 23.5  # for 4 degrees of freedom, a right sampler passes 9,999 times in 10,000
_BINS = 5


def distributions(model, completion, temperature, top_p, frequency_penalty, presence_penalty):
    """[new tokens, vocabulary]: what each token should have been drawn from."""
    logits = reference_logprobs(model, completion).double()
    drawn = torch.nn.functional.one_hot(torch.tensor(completion.tokens), logits.shape[1])
    counts = drawn.cumsum(0) - drawn
    logits -= frequency_penalty * counts + presence_penalty * (counts > 0)
    chances = (logits / temperature).softmax(-1)
    likelier = (chances[:, None, :] * (chances[:, None, :] > chances[:, :, None])).sum(-1)
    kept = chances * (likelier < top_p)
    return kept / kept.sum(-1, keepdim=True)


def chi_squared(model, completions, **sampling):
    """How far the tokens' quantiles are from uniform.

    A token's quantile is the chance of the likelier ones, plus a random part of its own.
    """
    draw, quantiles = random.Random(0), []
    for completion in completions:
        each = distributions(model, completion, **sampling)
        for chances, token in zip(each, completion.tokens, strict=True):
            quantiles.append(
                chances[chances > chances[token]].sum() + draw.random() * chances[token]
            )
    counts = torch.histc(torch.stack(quantiles).clamp(max=1), _BINS, min=0, max=1)
    return ((counts - counts.mean()).square() / counts.mean()).sum().item()
