"""Read each query's blocks back out of the lists that teams share."""

from collections.abc import Iterator

import torch

from nsa_kernels.lists import Rule, Selection
from nsa_kernels.output import Output
from nsa_kernels.softmax import Logits
from nsa_kernels.worklist import PROMPT_TEAM, Item, WorkList

from .._cache import PagedKVCache
from .._config import SparseConfig
from .._kernel_trained import TrainedPlan
from .cases import Case


def chosen_blocks(
    plan: TrainedPlan, q: torch.Tensor, cache: PagedKVCache, logits: Logits
) -> torch.Tensor:
    """[tokens, kv_heads, n], with -1 in the places that a query does not use."""
    made = []
    for runs in plan.runs:
        log_masses = plan.attend_to_means(runs, Output(None), q, cache, logits)
        made.append((runs, plan.select(runs, log_masses, q, cache, logits)))
    shape = len(q), cache.kv_heads, max(selection.capacity for _, selection in made)
    found = q.new_full(shape, -1, dtype=torch.int32)
    for runs, selection in made:
        _unpack(found, selection, runs.stages[plan.roles[1]].work, q.shape[1] // cache.kv_heads)
    return found


def _unpack(found: torch.Tensor, selection: Selection, work: WorkList, group: int) -> None:
    items = work.items[: int(work.counts[0])]
    item = Item(*items[Item(*items.T).list_index >= 0].T)
    first, queries = item.first_row // group, item.rows // group
    last_position = item.seq_len - item.query_len + first + queries - 1
    blocks = last_position // selection.rule.block.value + 1
    lengths = blocks[:, None] - selection.dropped[item.list_index]
    listed = torch.arange(selection.capacity, device=found.device) < lengths[..., None]
    for nth in range(selection.team.value):
        kept = listed
        if selection.members is not None:
            kept = listed & (selection.members[item.list_index] >> nth & 1).bool()
        token, real = item.query_start + first + nth, nth < queries
        chosen = selection.blocks[item.list_index].masked_fill_(~kept, -1)
        found[token[real], :, : selection.capacity] = chosen[real]


def teams_of(case: Case, device: torch.device) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """For a dense checkpoint: the request, tokens and positions of each run that makes one choice.

    With selection in prefill, every request is taken to be a prompt.
    """
    assert isinstance(case.sparse, SparseConfig)
    start, size = 0, PROMPT_TEAM.value if case.sparse.prefill else 1
    for request, (queries, context) in enumerate(case.lengths):
        for query in torch.arange(queries, device=device).split(size):
            yield request, start + query, context - queries + query
        start += queries


def prompt_blocks(case: Case, rule: Rule, lists: torch.Tensor) -> torch.Tensor:
    """From the lists of the teams that select, [tokens, kv_heads, n]. The others keep all."""
    every = torch.arange((rule.selects_from + PROMPT_TEAM.value) // rule.block + 1).to(lists)
    found = every.repeat(sum(queries for queries, _ in case.lengths), case.kv_heads, 1)
    teams = [
        team for team in teams_of(case, torch.device("cpu")) if team[2][0] + 1 >= rule.selects_from
    ]
    for (_, tokens, _), blocks in zip(teams, lists, strict=False):
        found[tokens] = torch.nn.functional.pad(blocks, (0, len(every) - rule.kept), value=-1)
    return found
