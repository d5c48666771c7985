"""Sparse decode in PyTorch. `nsa_kernels.selection.tokens` describes the rule."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from nsa_kernels.common.block_indices import TopK
from nsa_kernels.common.score_mod import LOG2_E
from nsa_kernels.selection.tail_samples import CAP, JITTER
from nsa_kernels.selection.tokens import ANCHOR_BIN, BINS, BINS_PER_UNIT, BINS_PER_UNIT_ABOVE

from .request import Attended, Request, weighted
from .topk import candidates

_SLOPES: tuple[float, float] = BINS_PER_UNIT.value, BINS_PER_UNIT_ABOVE.value


class Choice(NamedTuple):
    """The positions that one query reads, in each KV head."""

    kept: torch.Tensor  # [kv_heads, n]
    samples: torch.Tensor  # [samples]
    dropped: torch.Tensor  # [kv_heads, samples] bool: whether a sample stands for the tail
    cap: torch.Tensor  # [kv_heads, group, 1, 1]: the most that a sample's logit counts for


def token_scores(
    request: Request, q: torch.Tensor, position: int, rule: TopK
) -> tuple[torch.Tensor, torch.Tensor]:
    """The base-2 scores [kv_heads, candidates] for q [1, heads, dim], and its natural anchors."""
    key, competing = torch.arange(position + 1, device=q.device), candidate_tokens(position, rule)
    forced = torch.cat([key[: competing.start], key[competing.stop :]])
    logits, _ = request.gather(q, position, forced.expand(request.cache.kv_heads, -1))
    anchor = request.with_sinks(logits).logsumexp(-1, keepdim=True)
    products = request.estimated_products(q, key[competing][:: rule.block] // rule.block)
    above = request.to_logits(products.flatten(-2), position - key[competing]) - anchor
    return above.amax((1, 2)) * LOG2_E.value, anchor


def candidate_tokens(position: int, rule: TopK) -> slice:
    blocks = candidates(position, rule)
    return slice(blocks.start * rule.block, blocks.stop * rule.block)


def bin_of(score: torch.Tensor) -> torch.Tensor:
    place = torch.minimum(score * _SLOPES[0], score * _SLOPES[1]) + ANCHOR_BIN.value
    return place.nan_to_num(1).clamp(1, BINS.value - 1).long()


def least_score_in(bin: torch.Tensor) -> torch.Tensor:
    above = (bin - ANCHOR_BIN.value).float()
    return torch.maximum(above / _SLOPES[0], above / _SLOPES[1])


def choose_tokens(request: Request, q: torch.Tensor, position: int, rule: TopK) -> Choice:
    scores, anchor = token_scores(request, q, position, rule)
    return choose_by_bins(bin_of(scores), anchor, position, rule)


def choose_by_bins(bins: torch.Tensor, anchor: torch.Tensor, position: int, rule: TopK) -> Choice:
    """Choose from the bins [kv_heads, candidates]. Within a bin, the later token wins."""
    key, competing = (
        torch.arange(position + 1, device=bins.device),
        candidate_tokens(position, rule),
    )
    ranks = pad(bins.long(), (competing.start, len(key) - competing.stop), value=BINS.value)
    count = rule.topk_at(position + 1) * rule.block - rule.tail_samples
    kept = (ranks * len(key) + key).topk(count).indices
    cut_off = ranks.gather(1, kept[:, -1:]).clamp(max=BINS.value - 1)
    cap = anchor + (least_score_in(cut_off)[:, :, None, None] + CAP.value) / LOG2_E.value

    nth = torch.arange(rule.tail_samples, device=bins.device)
    place = (nth * 256 + nth * JITTER.value % 256) * bins.shape[1]
    samples = competing.start + place // (256 * max(len(nth), 1))
    return Choice(kept, samples, ranks[:, samples] <= cut_off, cap)


def attend_with_tail(
    request: Request, q: torch.Tensor, position: int, choice: Choice
) -> tuple[Attended, torch.Tensor]:
    """Attention [1, heads, dim] over the kept tokens, and over one term for all the others.

    The second result is that term's share [kv_heads, group] of the softmax.
    """
    logits, v = request.gather(q, position, choice.kept)
    sample_logits, sample_v = request.gather(q, position, choice.samples.expand(len(v), -1))
    dropped, tiny = choice.dropped[:, None, None], torch.finfo(torch.float32).tiny
    roots = torch.where(dropped, ((sample_logits - choice.cap).clamp(max=0) / 2).exp(), 0)
    samples = dropped.sum(-1, keepdim=True, dtype=torch.float32).clamp(min=1)
    stands_for = (position + 1 - choice.kept.shape[1]) / samples
    tail = choice.cap + (roots.square().sum(-1, keepdim=True) * stands_for).log()

    logits = request.with_sinks(torch.cat([tail, logits], -1))
    weights = logits.softmax(-1)
    sample_weights = weights[..., :1] * roots / roots.sum(-1, keepdim=True).clamp(min=tiny)
    result = weighted(weights[..., 1 : 1 + v.shape[1]], v) + weighted(sample_weights, sample_v)
    return Attended(result, request.lse(logits)), weights[:, :, 0, 0]
