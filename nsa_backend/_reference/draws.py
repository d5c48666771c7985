"""Sparse decode and sparse prefill in PyTorch. `nsa_kernels.common.draw_rule` has the rule."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from nsa_backend._core.summary import BLOCK_SIZE
from nsa_kernels.common import draw_rule
from nsa_kernels.common.draw_rule import DrawRule

from .request import Attended, Request, weighted


class Drawn(NamedTuple):
    """Attention over a draw."""

    attended: Attended
    times: torch.Tensor  # that each token counts, or in prefill each block
    dropped: torch.Tensor  # each row's dropped mass


def _candidate_blocks(position: int, rule: DrawRule, device: torch.device) -> torch.Tensor:
    return torch.arange(rule.sink_blocks, (position + 1 - rule.local) // BLOCK_SIZE, device=device)


def _log_totals(
    request: Request, q: torch.Tensor, position: torch.Tensor, k: torch.Tensor, blocks: torch.Tensor
) -> torch.Tensor:
    """Each row's estimate of its log-sum-exp, from a few keys. `blocks` are the candidates."""

    def logits(key: torch.Tensor) -> torch.Tensor:
        distance = position[..., None] - key
        return request.logits(q, k[:, key], distance).masked_fill_(distance < 0, -torch.inf)

    first, count = int(blocks[0]) * BLOCK_SIZE, len(blocks) * BLOCK_SIZE
    half = draw_rule.HALF_SAMPLES.value
    nth = torch.arange(2 * half, device=q.device)
    places = (nth * 256 + nth * draw_rule.SAMPLE_JITTER.value % 256) * count // (256 * len(nth))
    halves = logits(first + places).unflatten(-1, (half, 2)).logsumexp(-2)
    sampled = halves.amin(-1, keepdim=True) + math.log(count / half)
    key = torch.arange(k.shape[1], device=q.device)
    terms = logits(key[:first]), sampled, logits(key[first + count :])
    return request.with_sinks(torch.cat(terms, -1)).logsumexp(-1, keepdim=True)


def token_chances(
    request: Request, q: torch.Tensor, position: torch.Tensor, k: torch.Tensor, rule: DrawRule
) -> torch.Tensor:
    """For q [1, heads, dim], the base-2 log of each token's chance before it is rounded.

    It is shaped like the logits, and is 0 for a forced token.
    """
    blocks = _candidate_blocks(int(position), rule, q.device)
    first, end = int(blocks[0]) * BLOCK_SIZE, (int(blocks[-1]) + 1) * BLOCK_SIZE
    centres, deviations = request.estimated_logits(q, blocks)
    distance = position - torch.arange(first, end, device=q.device)
    logits = request.modified((centres[..., None] + deviations).flatten(-2), distance)
    teams = (logits - _log_totals(request, q, position, k, blocks)).split(draw_rule.TEAM.value, 1)
    largest = torch.cat([team.amax(1, keepdim=True).expand_as(team) for team in teams], dim=1)
    chances = (largest + math.log(rule.budget_at(int(position) + 1))) / math.log(2)
    return pad(chances, (first, k.shape[1] - end))


def block_chances(
    request: Request, q: torch.Tensor, position: torch.Tensor, k: torch.Tensor, rule: DrawRule
) -> torch.Tensor:
    """The same for a query block q [n, heads, dim], and its blocks: [kv_heads, blocks]."""
    (count, heads, _), group, first = q.shape, q.shape[1] // len(k), int(position[0])
    sample = torch.arange(draw_rule.SAMPLED_QUERIES.value * group, device=q.device)
    query = (((sample + 1) * count - 1) // len(sample)).view(-1, group)
    head = torch.arange(heads, device=q.device)
    q, position = q[query.repeat(1, len(k)), head], position[query.T]

    blocks = _candidate_blocks(first, rule, q.device)
    centres, deviations = request.estimated_logits(q, blocks)
    distance = position[..., None] - (blocks * BLOCK_SIZE + BLOCK_SIZE - 1)
    peaks = deviations.amax(-1).clamp(min=math.log(BLOCK_SIZE))
    logits = request.modified(centres + peaks, distance)
    weights = (logits - _log_totals(request, q, position, k, blocks)).sigmoid().mean((1, 2))
    budget = rule.budget_at(first + 1) * draw_rule.BLOCK_BUDGET_FACTOR.value / BLOCK_SIZE
    later = math.ceil(k.shape[1] / BLOCK_SIZE) - int(blocks[-1]) - 1
    return pad((weights * budget).log2(), (rule.sink_blocks, later))


def times_counted(chances: torch.Tensor, position: int, most_rarity: int) -> torch.Tensor:
    """From the logs of their chances, how many times tokens or blocks count: 0 unless drawn."""
    rarity = (-chances).nan_to_num(0).clamp(0, most_rarity).long()
    epoch = position // draw_rule.EPOCH.value * draw_rule.EPOCH_STEP.value
    nth = torch.arange(chances.shape[-1], device=chances.device)
    coins = (nth * draw_rule.COIN_STEP.value + epoch) % 2**32
    return torch.where(coins >> 32 - rarity == 0, 1 << rarity, 0)


def _attend(
    request: Request, logits: torch.Tensor, v: torch.Tensor, times: torch.Tensor
) -> tuple[Attended, torch.Tensor]:
    """Attention in which each key counts that many times, and each row's dropped mass."""
    logits = request.with_sinks(torch.where(times > 0, logits + times.float().log(), -torch.inf))
    weights = logits.softmax(-1)[..., : v.shape[1]]
    dropped = (weights * (1 - 1 / times.clamp(min=1))).sum(-1)
    return Attended(weighted(weights, v), request.lse(logits)), dropped


def draw_tokens(request: Request, q: torch.Tensor, position: torch.Tensor, rule: DrawRule) -> Drawn:
    """Sparse decode, for q [1, heads, dim]."""
    k, v = request.read_run(0, int(position) + 1)
    chances = token_chances(request, q, position, k, rule)
    times = times_counted(chances, int(position), draw_rule.MOST_RARITY.value)
    logits = request.logits(q, k, position - torch.arange(k.shape[1], device=q.device))
    attended, dropped = _attend(request, logits, v, times)
    return Drawn(attended, times, dropped)


def draw_blocks(request: Request, q: torch.Tensor, position: torch.Tensor, rule: DrawRule) -> Drawn:
    """Sparse prefill, for the query block q [n, heads, dim]."""
    k, v = request.read_run(0, int(position[-1]) + 1)
    chances = block_chances(request, q, position, k, rule)
    times = times_counted(chances, int(position[0]), draw_rule.MOST_BLOCK_RARITY.value)
    # Each head's drawn keys come first, so that only as many are multiplied as any head drew.
    of_keys = times.repeat_interleave(BLOCK_SIZE, 1)[:, : k.shape[1]]
    key = (of_keys == 0).argsort(stable=True)[:, : of_keys.count_nonzero(1).max()]
    head = torch.arange(len(k), device=q.device)[:, None]
    distance = position[:, None] - key[:, None, None]
    logits = request.logits(q, k[head, key], distance).masked_fill_(distance < 0, -torch.inf)
    attended, dropped = _attend(request, logits, v[head, key], of_keys[head, key][:, None, None])
    return Drawn(attended, times, dropped)
