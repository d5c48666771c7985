"""Sparse decode in PyTorch. `nsa_kernels.common.draw_rule` describes the rule."""

import math

import torch
from torch.nn.functional import pad

from nsa_backend._core.summary import BLOCK_SIZE
from nsa_kernels.common import draw_rule
from nsa_kernels.common.draw_rule import DrawRule

from .request import Attended, Request, weighted


def candidate_tokens(position: int, rule: DrawRule) -> slice:
    end = (position + 1 - rule.local) // BLOCK_SIZE
    return slice(rule.sink_blocks * BLOCK_SIZE, end * BLOCK_SIZE)


def _log_totals(request: Request, logits: torch.Tensor, candidates: slice) -> torch.Tensor:
    """Each head's estimate of its log-sum-exp, from a few of its exact logits."""
    count, half = candidates.stop - candidates.start, draw_rule.HALF_SAMPLES.value
    nth = torch.arange(2 * half, device=logits.device)
    places = (nth * 256 + nth * draw_rule.SAMPLE_JITTER.value % 256) * count // (256 * len(nth))
    halves = logits[..., candidates.start + places].unflatten(-1, (half, 2)).logsumexp(-2)
    sampled = halves.amin(-1, keepdim=True) + math.log(count / half)
    terms = logits[..., : candidates.start], sampled, logits[..., candidates.stop :]
    return request.with_sinks(torch.cat(terms, -1)).logsumexp(-1, keepdim=True)


def log_chances(
    request: Request, q: torch.Tensor, position: int, logits: torch.Tensor, rule: DrawRule
) -> torch.Tensor:
    """For q [1, heads, dim], the base-2 log of each token's chance before it is rounded.

    It is shaped like the exact `logits`, and is 0 for a forced token.
    """
    candidates = candidate_tokens(position, rule)
    key = torch.arange(candidates.start, candidates.stop, device=q.device)
    raised = request.raised_products(q, key[::BLOCK_SIZE] // BLOCK_SIZE).flatten(-2)
    weights = request.to_logits(raised, position - key) - _log_totals(request, logits, candidates)
    teams = weights.split(draw_rule.TEAM.value, dim=1)
    largest = torch.cat([team.amax(1, keepdim=True).expand_as(team) for team in teams], dim=1)
    chances = (largest + math.log(rule.budget_at(position + 1))) / math.log(2)
    return pad(chances, (candidates.start, position + 1 - candidates.stop))


def times_counted(chances: torch.Tensor, position: int) -> torch.Tensor:
    """From `log_chances`, how many times each token counts: 0 unless it is drawn."""
    rarity = (-chances).nan_to_num(0).clamp(0, draw_rule.MOST_RARITY.value).long()
    epoch = position // draw_rule.EPOCH.value * draw_rule.EPOCH_STEP.value
    coins = torch.arange(position + 1, device=chances.device) * draw_rule.COIN_STEP.value + epoch
    return torch.where(coins % 2**32 >> 32 - rarity == 0, 1 << rarity, 0)


def attend_to_draws(
    request: Request, q: torch.Tensor, position: int, rule: DrawRule
) -> tuple[Attended, torch.Tensor, torch.Tensor]:
    """Attention for q [1, heads, dim], with `times_counted` and each head's dropped mass."""
    k, v = request.read_run(0, position + 1)
    logits = request.logits(q, k, torch.arange(position, -1, -1, device=q.device))
    times = times_counted(log_chances(request, q, position, logits, rule), position)
    logits = request.with_sinks(torch.where(times > 0, logits + times.float().log(), -torch.inf))
    weights = logits.softmax(-1)[..., : position + 1]
    dropped = (weights - weights / times.clamp(min=1)).sum(-1)
    return Attended(weighted(weights, v), request.lse(logits)), times, dropped
