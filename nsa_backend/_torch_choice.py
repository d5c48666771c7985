"""From scores to chosen blocks, in PyTorch."""

import torch

from nsa_kernels.lists import Rule


def candidates(position: int, rule: Rule) -> range:
    """The blocks that compete for the query at `position`. Those around them are always kept."""
    return range(rule.sink_blocks, (position + 1 - rule.local) // rule.block)


def block_scores(logits: torch.Tensor, position: int, rule: Rule) -> torch.Tensor:
    """From the candidates' logits [kv_heads, group, blocks], all blocks' scores. Forced is inf."""
    competing = candidates(position, rule)
    scores = logits.new_full((logits.shape[0], position // rule.block + 1), torch.inf)
    scores[:, competing.start : competing.stop] = logits.softmax(-1).sum(1).nan_to_num()
    return scores


def best_blocks(scores: torch.Tensor, count: int) -> torch.Tensor:
    """[..., count] in ascending order. On a tie the lower block wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].sort().values


def kept_blocks(scores: torch.Tensor, position: torch.Tensor, rule: Rule) -> torch.Tensor:
    """From scores [kv_heads, queries, blocks], whether each query keeps each block."""
    block, context = torch.arange(scores.shape[2]), position[:, None] + 1
    past = block * rule.block < context
    forced = (block < rule.sink_blocks) | (block >= (context - rule.local) // rule.block)
    ranks = scores.nan_to_num().masked_fill(forced, torch.inf).masked_fill(~past, -torch.inf)
    best = torch.zeros_like(scores, dtype=torch.bool)
    best.scatter_(2, best_blocks(ranks, rule.count), True)
    return past & (best | (context < rule.selects_from))
