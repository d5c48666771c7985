"""Top-k of block scores by radix select, with no sort. Methods that keep blocks end here."""

import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context
from nsa_kernels.common.block_indices import (
    BlockIndices,
    append_blocks,
    candidates_end,
    list_id_of,
)
from nsa_kernels.common.work_list import Item, item_rows


@triton.jit
def load_scores(rows: tl.tensor, block: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Load [rows, blocks] scores. Those of the blocks from `end` on may hold anything.

    Rows are padded to a multiple of 16, and a mask on that boundary keeps the loads wide.
    """
    return tl.load(rows[:, None] + block[None, :], block[None, :] < tl.cdiv(end, 16) * 16)


@triton.jit
def _radix_keys(scores: tl.tensor, block: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Map scores >= 0 (or NaN) to 30-bit integers in their order, or -1 outside [begin, end)."""
    candidate = (block[None, :] >= begin) & (block[None, :] < end[:, None])
    bits = load_scores(scores, block, tl.max(end)).to(tl.int32, bitcast=True)
    return tl.where(candidate, (bits & 0x7FFFFFFF) >> 1, -1)


@triton.jit
def _threshold(
    scores: tl.tensor, k: tl.tensor, begin: tl.tensor, end: tl.tensor, STEP: tl.constexpr
) -> tuple:
    """Find each row's top-k threshold bit by bit, and how many blocks that tie with it to keep."""
    offsets, last_end = tl.arange(0, STEP), tl.max(end)
    first_radix = _radix_keys(scores, offsets, begin, end)
    threshold, above, bit = k * 0, k * 0, 1 << 29
    while bit > 0:
        trial = threshold + bit
        at_least = (first_radix >= trial[:, None]).to(tl.int32)
        for first in range(STEP, last_end, STEP):
            at_least += _radix_keys(scores, first + offsets, begin, end) >= trial[:, None]
        count = tl.sum(at_least, 1)
        threshold = tl.where(count > k, trial, threshold)
        above = tl.where(count > k, above, count)
        if tl.max(k - above) == 0:  # nothing ties, so any threshold below the top k will do
            threshold, bit = threshold + bit - 1, bit * 0
        bit >>= 1
    return threshold, k - above


@triton.jit
def query_block_of(
    item: Item, kv_head: tl.tensor, context: Context, QUERY_BLOCK: tl.constexpr
) -> tuple:
    """The token and position of each query of the item. Padding repeats the last query."""
    first_rows = tl.arange(0, QUERY_BLOCK) * context.group
    token, _, position = item_rows(item, first_rows, kv_head, context.group)
    return token, position


@triton.jit
def select_topk(
    indices: BlockIndices,
    scores: tl.tensor,
    context: Context,
    item: Item,
    kv_head: tl.tensor,
    sparse_count: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Write a query block's indices: the forced blocks, and the candidates that score highest.

    `scores` points to one row of scores for each query, and the list is the union of their top-k.
    On a tie the lower block wins. Each row keeps its full count, whatever the scores hold.
    """
    rule = indices.rule
    ROWS: tl.constexpr = scores.shape[0]
    position = query_block_of(item, kv_head, context, ROWS)[1]
    is_query = tl.arange(0, ROWS) * context.group < item.rows  # and not padding
    end, visible = candidates_end(position, rule), position // rule.block + 1
    k = tl.where(end > 0, end - visible + (rule.topk - rule.sink_blocks), 0)
    threshold, ties = _threshold(scores, k, rule.sink_blocks, end, STEP)

    list_id, blocks = list_id_of(item, kv_head, context), tl.max(visible)
    list_end = list_id * indices.capacity
    for first in range(0, blocks, STEP):
        block = first + tl.arange(0, STEP)
        radix = _radix_keys(scores, block, rule.sink_blocks, end)
        selected = (radix < 0) | (radix > threshold[:, None])  # forced, or in the top k
        selected &= block[None, :] < visible[:, None]
        if tl.max(ties) > 0:
            tied = (radix == threshold[:, None]).to(tl.int32)
            selected |= (tied != 0) & (tl.cumsum(tied, 1) <= ties[:, None])
            ties -= tl.sum(tied, 1)
        if indices.members is not None:
            selected &= is_query[:, None]
        list_end = append_blocks(indices, context, item, list_end, block, selected, False)

    tl.store(indices.dropped + list_id, blocks - (list_end - list_id * indices.capacity))
    if sparse_count is not None:
        if kv_head == 0:
            selecting = tl.sum((is_query & (end > 0)).to(tl.int64))
            tl.atomic_add(sparse_count, selecting, sem="relaxed")
