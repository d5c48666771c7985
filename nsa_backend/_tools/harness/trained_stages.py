"""Read back and check the stages of NSA and InfLLM-V2: the means, and the top-k blocks."""

from typing import Any

import torch

from nsa_backend._core.cache_view import CacheView
from nsa_backend._reference.topk import as_mask, kept_blocks
from nsa_backend._reference.trained import compress
from nsa_kernels.attention.output import Output
from nsa_kernels.cache.means import QUARTERS
from nsa_kernels.common.block_indices import BlockIndices
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.common.work_list import Item, WorkList

from .cases import relative_error
from .ours import Ours


def selected_blocks(ours: Ours) -> torch.Tensor:
    return chosen_blocks(ours.plan(), ours.problem.q, ours.view, ours.problem.score_mod)


def chosen_blocks(
    plan: Any, q: torch.Tensor, cache: CacheView, score_mod: ScoreMod
) -> torch.Tensor:
    """Each query's blocks [tokens, kv_heads, n] under a `TrainedPlan`, padded with -1."""
    call, made = plan.call(q, q, cache, score_mod)._replace(out=Output(None)), []
    for stage in plan.stages:
        made.append((stage.select(call, stage.attend_to_means(call)), stage.score.work))
    shape = len(q), cache.kv_heads, max(indices.capacity for indices, _ in made)
    found = q.new_full(shape, -1, dtype=torch.int32)
    for indices, work in made:
        _unpack(found, indices, work, q.shape[1] // cache.kv_heads)
    return found


def _unpack(found: torch.Tensor, indices: BlockIndices, work: WorkList, group: int) -> None:
    """Copy each query's own blocks out of the union that its query block shares."""
    items = work.items[: int(work.counts[0])]
    item = Item(*items[Item(*items.T).list_index >= 0].T)
    first, queries = item.first_row // group, item.rows // group
    last_position = item.seq_len - item.query_len + first + queries - 1
    blocks = last_position // indices.rule.block.value + 1
    lengths = blocks[:, None] - indices.dropped[item.list_index]
    listed = torch.arange(indices.capacity, device=found.device) < lengths[..., None]
    for nth in range(indices.query_block.value):
        kept = listed
        if indices.members is not None:
            kept = listed & (indices.members[item.list_index] >> nth & 1).bool()
        token, real = item.query_start + first + nth, nth < queries
        chosen = indices.blocks[item.list_index].masked_fill_(~kept, -1)
        found[token[real], :, : indices.capacity] = chosen[real]


def summary_error(ours: Ours) -> float:
    problem, block = ours.problem, ours.problem.case.block
    k, v = (x.flatten(0, 1).unflatten(0, (-1, block)).float() for x in (problem.k, problem.v))
    quarters = k.unflatten(1, (QUARTERS.value, -1)).mean(2).transpose(1, 2).flatten(2)
    expected = torch.cat([k.mean(1), quarters if ours.method.quarters else v.mean(1)], -1)
    return relative_error(ours.summaries(), expected).item()


def selection_error(ours: Ours, blocks: torch.Tensor, samples: int) -> float:
    """How far the best block that was dropped leads the worst kept, over the scores' range."""
    problem, rule, errors = ours.problem, ours.method.scoring.rule, []
    for request, token, position in problem.samples(samples):
        complete = torch.arange((int(position[-1]) + 1) // rule.block, device=token.device)
        means = ours.summaries()[problem.slots(request, complete * rule.block) // rule.block]
        scale, scoring = problem.score_mod.scale, ours.method.scoring
        ranked = compress(problem.q[token], position, means, ours.view, scale, scoring)[1]
        kept = as_mask(blocks[token], ranked.shape[2]).transpose(0, 1)
        right, free = kept_blocks(ranked, rule.topk), ranked.isfinite()
        if not torch.equal(kept.sum(2), right.sum(2)) or (kept != right)[~free].any():
            return torch.inf
        best_dropped = ranked.masked_fill(kept | ~free, 0).amax(2)
        worst_kept = ranked.masked_fill(~kept, torch.inf).amin(2)
        spread = ranked.masked_fill(~free, 0).amax(2) - ranked.masked_fill(~free, torch.inf).amin(2)
        errors.append(((best_dropped - worst_kept).clamp(min=0) / spread.clamp(min=1e-30)).max())
    return torch.stack(errors).max().item()
