"""Block indices: the lists of KV blocks that selection writes and sparse attention reads.

A *query block* is a run of neighbouring queries that share one ascending list for each KV head:
one draw for all of them, or the union of their own top-k. A list ends with the blocks that hold
those queries. So with the listed blocks laid end to end, a query moves back by the dropped blocks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .addressing import Context, pages_of
from .work_list import Item

MAX_QUERY_BLOCK = 32  # the bits of an entry of `members`

RARITY_SHIFT = tl.constexpr(28)
"""A drawn block counts 2 ** rarity times. That is kept in its entry of `cache_blocks` from this bit
on, since a load of its own would make the attention loop a sixth longer.
"""


class TopK(NamedTuple):
    """Which blocks a query keeps. NSA and InfLLM-V2 differ only in their scores."""

    block: int  # tokens per block
    topk: int  # the blocks that a query keeps, the forced ones included
    sink_blocks: int  # this many first blocks are *forced*: kept whatever they score
    local: int  # and so are those that hold this many last tokens
    selects_from: int  # a query with a shorter context keeps every block


class BlockIndices(NamedTuple):
    """The selected blocks. The first three fields are int32 [query blocks, kv_heads, capacity]."""

    blocks: tl.tensor  # by their number in the request
    cache_blocks: tl.tensor  # by their number in the cache: the first slot over the block size
    members: tl.tensor  # bit i is set if query i keeps the block; or None if all the queries do
    # [query blocks, kv_heads]: the blocks left out. With 0, a single query's top-k needs no list.
    dropped: tl.tensor
    capacity: tl.tensor
    rule: Any  # a `TopK` of constants, or None if the blocks are drawn
    query_block: tl.constexpr  # queries per list


EVERY_BLOCK = BlockIndices(None, None, None, None, None, None, tl.constexpr(1))  # dense


@triton.jit
def candidates_end(position: tl.tensor, rule: TopK) -> tl.tensor:
    """The end of the *candidates*: the complete blocks between the sink and the local ones."""
    end = (position + 1 - rule.local) // rule.block
    return tl.where(position + 1 >= rule.selects_from, end, 0)


@triton.jit
def list_id_of(item: Item, kv_head: tl.tensor, context: Context) -> tl.tensor:
    """The item's list, counted over [query blocks, kv_heads]."""
    return item.list_index.to(tl.int64) * context.k.heads + kv_head


@triton.jit
def append_blocks(
    indices: BlockIndices,
    context: Context,
    item: Item,
    end: tl.tensor,
    block: tl.tensor,
    selected: tl.tensor,
    always: tl.tensor,
    rarity: tl.tensor = 0,
) -> tl.tensor:
    """Append at `end` the blocks [n] that are `selected` [rows, n] or `always`. Return the end."""
    BLOCK_KEYS: tl.constexpr = 1 if context.means_per_key else context.block
    PAGE_BLOCKS: tl.constexpr = context.k.page_size // BLOCK_KEYS
    members = tl.sum(selected.to(tl.int32) << tl.arange(0, selected.shape[0])[:, None], 0)
    listed = (members != 0) | always
    page = tl.load(pages_of(context, item.request) + block // PAGE_BLOCKS, listed)
    place = tl.cumsum(listed.to(tl.int32)) - 1
    tl.store(indices.blocks + end + place, block, listed)
    entry = page * PAGE_BLOCKS + block % PAGE_BLOCKS + rarity * 2**RARITY_SHIFT
    tl.store(indices.cache_blocks + end + place, entry, listed)
    if indices.members is not None:
        tl.store(indices.members + end + place, members, listed)
    return end + tl.sum(listed.to(tl.int32))
