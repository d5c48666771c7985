"""From scores to chosen blocks, in PyTorch."""

from collections.abc import Callable

import torch
from torch.nn.functional import pad

from nsa_kernels.common.block_indices import TopK
from nsa_kernels.selection.prefill_scores import ANCHORS, SAMPLED_QUERIES

Estimate = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From some queries and some blocks, to logits [kv_heads, group, queries, blocks]."""


def candidates(position: int, rule: TopK) -> range:
    """The blocks that compete for the query at `position`. Those around them are always kept."""
    return range(rule.sink_blocks, (position + 1 - rule.local) // rule.block)


def prefill_scores(estimate: Estimate, position: torch.Tensor, rule: TopK) -> torch.Tensor:
    """All blocks' scores [kv_heads, blocks], for a query block of prompt tokens."""
    first, competing = int(position[0]), candidates(int(position[0]), rule)
    blocks = torch.arange(competing.start, competing.stop, device=position.device)
    parts = torch.arange(1, SAMPLED_QUERIES.value + 1, device=position.device)
    sampled = (parts * len(position) - 1) // SAMPLED_QUERIES.value
    near = first // rule.block
    anchors = blocks.new_tensor([0, *range(near + 1 - ANCHORS.value, near)])
    anchored = estimate(sampled, anchors).logsumexp(-1, keepdim=True)
    weights = (estimate(sampled, blocks) - anchored).sigmoid()
    after = int(position[-1]) // rule.block + 1 - competing.stop
    return pad(weights.sum((1, 2)).nan_to_num(), (competing.start, after), value=torch.inf)


def best_blocks(scores: torch.Tensor, count: int) -> torch.Tensor:
    """[..., count] in ascending order. On a tie the lower block wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].sort().values


def ranks(scores: torch.Tensor, position: torch.Tensor, rule: TopK) -> torch.Tensor:
    """Scores [kv_heads, queries, blocks], with inf for a forced block and -inf for a future one."""
    block, context = torch.arange(scores.shape[2], device=scores.device), position[:, None] + 1
    forced = (block < rule.sink_blocks) | (block >= (context - rule.local) // rule.block)
    ranked = scores.nan_to_num().masked_fill(forced | (context < rule.selects_from), torch.inf)
    return ranked.masked_fill(block * rule.block >= context, -torch.inf)


def kept_blocks(ranked: torch.Tensor, count: int) -> torch.Tensor:
    """From `ranks`, whether each query keeps each block."""
    best = torch.zeros_like(ranked, dtype=torch.bool).scatter_(2, best_blocks(ranked, count), True)
    return (best & ranked.isfinite()) | ranked.isposinf()


def as_mask(blocks: torch.Tensor, count: int) -> torch.Tensor:
    """From block numbers [..., n] to whether each of `count` blocks is among them."""
    places = torch.where((blocks >= 0) & (blocks < count), blocks.long(), count)
    mask = blocks.new_zeros((*blocks.shape[:-1], count + 1), dtype=torch.bool)
    return mask.scatter_(-1, places, True)[..., :count]
