"""From scores to chosen blocks, in PyTorch."""

import torch
from torch.nn.functional import pad

from nsa_kernels.lists import Rule


def candidates(position: int, rule: Rule) -> range:
    """The blocks that compete for the query at `position`. Those around them are always kept."""
    return range(rule.sink_blocks, (position + 1 - rule.local) // rule.block)


def with_forced(scores: torch.Tensor, position: int, rule: Rule) -> torch.Tensor:
    """From the candidates' scores [kv_heads, n], those of all up to `position`. Forced is inf."""
    after = position // rule.block + 1 - rule.sink_blocks - scores.shape[1]
    return pad(scores.nan_to_num(), (rule.sink_blocks, after), value=torch.inf)


def best_blocks(scores: torch.Tensor, count: int) -> torch.Tensor:
    """[..., count] in ascending order. On a tie the lower block wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].sort().values


def ranks(scores: torch.Tensor, position: torch.Tensor, rule: Rule) -> torch.Tensor:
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
