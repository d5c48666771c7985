"""Read back what the kernels drew, and check it against the rule in PyTorch."""

from functools import cache, partial
from statistics import fmean

import torch

from nsa_backend._core.summary import BLOCK_SIZE
from nsa_backend._reference import draws as reference
from nsa_backend._reference.request import Request
from nsa_backend._triton.stage import Call
from nsa_backend._triton.stages.sparse_decode import SparseDecode
from nsa_kernels.common.block_indices import RARITY_SHIFT, BlockIndices
from nsa_kernels.common.draw_rule import MOST_BLOCK_RARITY, MOST_RARITY, TEAM, DrawRule
from nsa_kernels.common.work_list import Item
from nsa_kernels.selection.draw import WORD_TOKENS, Lists

Draws = dict[int, torch.Tensor]
"""For each token of q that drew, how many times each key counts: [kv_heads, teams, context]."""


def read_draws(stage: SparseDecode, call: Call) -> Draws:
    """Run sparse decode in a single round, and read its marks. The kernels are a server's."""
    launch, group, kv_heads = stage.drawing, call.context.group.value, call.cache.kv_heads
    items = [Item(*each) for each in launch.work.items[: int(launch.work.counts[0])].tolist()]
    if not items:
        return {}
    tile, heads = launch.config.keys, min(group, TEAM.value)
    capacity = max(item.seq_len // item.kv_splits // tile + 2 for item in items) * tile
    drawn = call.q.new_empty(len(items) * kv_heads, capacity, dtype=torch.int32)
    words = drawn.new_zeros(len(drawn), stage.job_queries, capacity // WORD_TOKENS.value)
    stage.prepare(call, Lists(words, drawn, capacity))()

    draws: Draws = {}
    shifts = 4 * torch.arange(WORD_TOKENS.value).to(words)
    for item, own in zip(items, words.unflatten(0, (-1, kv_heads)), strict=True):
        marks = (own[..., None] >> shifts & 15).view(*own.shape[:2], -1, BLOCK_SIZE)
        for nth, row in enumerate(range(item.first_row, item.first_row + item.rows, heads)):
            if (token := item.query_start + row // group) not in draws:
                size = kv_heads, -(-group // heads), -(-item.seq_len // BLOCK_SIZE) * BLOCK_SIZE
                draws[token] = words.new_zeros(size)
            blocks = draws[token][:, row % group // heads].unflatten(1, (-1, BLOCK_SIZE))
            of_split = blocks[:, item.kv_split :: item.kv_splits]
            of_split += (1 << marks[:, nth, : of_split.shape[1]]) >> 1
    to_length = {
        item.query_start + nth: item.seq_len - item.query_len + nth + 1
        for item in items
        for nth in range(item.query_len)
    }
    return {token: times[..., : to_length[token]] for token, times in draws.items()}


def read_block_draws(indices: BlockIndices, nth: int, context: int) -> torch.Tensor:
    """How many times each block counts for the `nth` query block, as [kv_heads, blocks]."""
    blocks = -(-context // BLOCK_SIZE)
    times = indices.blocks.new_zeros(indices.blocks.shape[1], blocks)
    for head, dropped in enumerate(indices.dropped[nth].tolist()):
        listed = nth, head, slice(blocks - dropped)
        times[head, indices.blocks[listed]] = 1 << (
            indices.cache_blocks[listed] >> RARITY_SHIFT.value
        )
    return times


def share_read(draws: Draws) -> float:
    """The mean share of its keys that a query drew. It is 1 if none drew, since all are exact."""
    share_of = cache(lambda times: (times > 0).float().mean().item())  # a query block shares one
    return fmean([*map(share_of, draws.values())] or [1.0])


def draw_error(
    request: Request, q: torch.Tensor, position: torch.Tensor, rule: DrawRule, found: torch.Tensor
) -> float:
    """How far the base-2 log of a chance lies from one that explains a query block's draw."""
    k = request.read_run(0, int(position[-1]) + 1)[0]
    if request.is_decode:
        chances = reference.token_chances(request, q, position, k, rule)[:, :: TEAM.value, 0]
    else:
        chances = reference.block_chances(request, q, position, k, rule)
        found = found[:, 0, ::BLOCK_SIZE]
    most = MOST_RARITY if request.is_decode else MOST_BLOCK_RARITY
    counted = partial(reference.times_counted, position=int(position[0]), most_rarity=most.value)
    edge = chances.round()
    other_side = counted(torch.where(chances > edge, edge - 0.5, edge + 0.5))
    error = torch.where(found == other_side, (chances - edge).abs(), torch.inf)
    return torch.where(found == counted(chances), 0, error).max().item()
