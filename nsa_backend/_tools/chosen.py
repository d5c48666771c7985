"""Read each query's blocks back out of the lists that teams share."""

import torch

from nsa_kernels.lists import Selection
from nsa_kernels.output import Output
from nsa_kernels.softmax import Logits
from nsa_kernels.worklist import Item, WorkList

from .._cache import PagedKVCache
from .._kernel_trained import TrainedPlan


def chosen_blocks(
    plan: TrainedPlan, q: torch.Tensor, cache: PagedKVCache, logits: Logits
) -> torch.Tensor:
    """[tokens, kv_heads, n], with -1 in the places that a query does not use."""
    made = [(runs, plan.select(runs, Output(None), q, cache, logits)) for runs in plan.runs]
    shape = len(q), cache.kv_heads, max(selection.capacity for _, selection in made)
    found = q.new_full(shape, -1, dtype=torch.int32)
    for runs, selection in made:
        _unpack(found, selection, runs.stages[plan.roles[1]].work, q.shape[1] // cache.kv_heads)
    return found


def _unpack(found: torch.Tensor, selection: Selection, work: WorkList, group: int) -> None:
    items = work.items[: int(work.counts[0])]
    item = Item(*items[Item(*items.T).selection >= 0].T)
    first, queries = item.first_row // group, item.rows // group
    last_position = item.seq_len - item.query_len + first + queries - 1
    blocks = last_position // selection.rule.block.value + 1
    lengths = blocks[:, None] - selection.dropped[item.selection]
    listed = torch.arange(selection.capacity, device=found.device) < lengths[..., None]
    for nth in range(selection.team.value):
        kept = listed
        if selection.members is not None:
            kept = listed & (selection.members[item.selection] >> nth & 1).bool()
        token, real = item.query_start + first + nth, nth < queries
        chosen = selection.blocks[item.selection].masked_fill_(~kept, -1)
        found[token[real], :, : selection.capacity] = chosen[real]
