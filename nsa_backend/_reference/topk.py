"""From scores to chosen blocks, in PyTorch."""

import torch

from nsa_kernels.common.block_indices import TopK


def ranks(scores: torch.Tensor, position: torch.Tensor, rule: TopK) -> torch.Tensor:
    """Scores [kv_heads, queries, blocks], with inf for a forced block and -inf for a future one."""
    block, context = torch.arange(scores.shape[2], device=scores.device), position[:, None] + 1
    forced = (block < rule.sink_blocks) | (block >= (context - rule.local) // rule.block)
    ranked = scores.nan_to_num().masked_fill(forced | (context < rule.selects_from), torch.inf)
    return ranked.masked_fill(block * rule.block >= context, -torch.inf)


def kept_blocks(ranked: torch.Tensor, count: int) -> torch.Tensor:
    """From `ranks`, whether each query keeps each block. On a tie the lower block wins."""
    order = ranked.argsort(dim=-1, descending=True, stable=True)
    best = torch.zeros_like(ranked, dtype=torch.bool).scatter_(2, order[..., :count], True)
    return (best & ranked.isfinite()) | ranked.isposinf()


def as_mask(blocks: torch.Tensor, count: int) -> torch.Tensor:
    """From block numbers [..., n] to whether each of `count` blocks is among them."""
    places = torch.where((blocks >= 0) & (blocks < count), blocks.long(), count)
    mask = blocks.new_zeros((*blocks.shape[:-1], count + 1), dtype=torch.bool)
    return mask.scatter_(-1, places, True)[..., :count]
