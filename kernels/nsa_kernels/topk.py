"""Choose each query's blocks from their estimated logits, with no sort."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .addressing import Context, pages_of
from .sketch import BLOCK
from .softmax import FLOOR
from .tiles import Tile, launch
from .worklist import WorkList, item_rows, load_item

_STEP = 2048


class Selection(NamedTuple):
    """The chosen blocks, [queries, kv_heads, count] int32, in ascending order of position."""

    blocks: tl.tensor  # by their number in the request
    cache_blocks: tl.tensor  # by their number in the cache: the first slot over the block size
    count: tl.constexpr
    sink_blocks: tl.constexpr  # the first blocks, always kept
    local: tl.constexpr  # the blocks that hold this many last tokens are always kept


class Estimates(NamedTuple):
    """Scratch: the largest estimated logit of each block, [queries, heads, blocks] float32.

    A batch with more queries than it holds is scored in several rounds.
    """

    base: tl.tensor
    blocks: int


@triton.jit
def candidates_end(position: tl.tensor, selection: Selection) -> tl.tensor:
    """Blocks from the sink up to this one compete. All of them are complete."""
    return (position + 1 - selection.local) // BLOCK


@triton.jit
def _load_logits(
    rows: tl.tensor, block: tl.tensor, begin: tl.constexpr, end: tl.tensor
) -> tl.tensor:
    competes = (block >= begin) & (block < end)
    return tl.load(rows[:, None] + block[None, :], competes[None, :], other=-float("inf"))


@triton.jit
def _score(
    scores: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    begin: tl.constexpr,
    end: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Store the sum over the `live` rows of each one's softmax over the blocks [begin, end)."""
    peak = tl.full(rows.shape, FLOOR, tl.float32)
    mass = tl.zeros(rows.shape, tl.float32)
    for first in range(0, end, STEP):
        logits = _load_logits(rows, first + tl.arange(0, STEP), begin, end)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        mass = mass * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[:, None]), 1)
        peak = new_peak
    share = tl.where(live, 1 / mass, 0.0)
    for first in range(0, end, STEP):
        block = first + tl.arange(0, STEP)
        logits = _load_logits(rows, block, begin, end)
        score = tl.sum(tl.exp2(logits - peak[:, None]) * share[:, None], 0)
        tl.debug_barrier()  # `scores` may be one of the rows
        tl.store(scores + block, score, block < end)
    tl.debug_barrier()


@triton.jit
def _ranks(scores: tl.tensor, block: tl.tensor, begin: tl.constexpr, end: tl.tensor) -> tl.tensor:
    """30-bit integers in the order of the scores, and -1 outside [begin, end). Even NaN has one."""
    competes = (block >= begin) & (block < end)
    bits = tl.load(scores + block, competes).to(tl.int32, bitcast=True)
    return tl.where(competes, (bits & 0x7FFFFFFF) >> 1, -1)


@triton.jit
def _tally(ranks: tl.tensor, base: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Three counters of 20 bits in one integer: of ranks that reach base + 1, 2 and 3 units."""
    tally = (ranks >= base + unit).to(tl.int64)
    tally += (ranks >= base + 2 * unit).to(tl.int64) << 20
    return tally + ((ranks >= base + 3 * unit).to(tl.int64) << 40)


@triton.jit
def _cutoff(
    scores: tl.tensor, wanted: tl.tensor, begin: tl.constexpr, end: tl.tensor, STEP: tl.constexpr
) -> tuple:
    """A rank, found two bits at a time, and how many blocks of just that rank are `wanted` too."""
    lane = tl.arange(0, STEP)
    first_ranks = _ranks(scores, lane, begin, end)
    cutoff, above, unit = 0, 0, 1 << 28
    while unit > 0:
        tallies = _tally(first_ranks, cutoff, unit)
        for first in range(STEP, end, STEP):
            tallies += _tally(_ranks(scores, first + lane, begin, end), cutoff, unit)
        tally, digit = tl.sum(tallies), 0
        for counter in tl.static_range(2, -1, -1):
            count = (tally >> 20 * counter).to(tl.int32) & 0xFFFFF
            digit += (count > wanted).to(tl.int32)
            above = tl.where(count > wanted, above, count)
        cutoff += digit * unit
        if above == wanted:  # nothing ties, so any rank below those will do
            cutoff, unit = cutoff + unit - 1, unit * 0
        unit >>= 2
    return cutoff, wanted - above


@triton.jit(do_not_specialize=["first_query"])
def topk_kernel(
    selection: Selection,
    estimates: Estimates,
    context: Context,
    work: WorkList,
    first_query: int,
    sparse_count: tl.tensor,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program lists the blocks of one query and KV head: the forced ones and the best others.

    On a tie the lower block wins. The list is always full, whatever the scores hold.
    """
    query, kv_head, kv_heads = first_query + tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    item = load_item(work.finishers, query)
    if query >= tl.load(work.counts + 1):
        return
    _, _, position = item_rows(item, 0, kv_head, context.group)
    BEGIN: tl.constexpr = selection.sink_blocks
    end, blocks = candidates_end(position, selection), position // BLOCK + 1

    first_row = (tl.program_id(0) * kv_heads + kv_head) * context.group
    scores = estimates.base + first_row * estimates.blocks
    member = tl.arange(0, LANES)
    rows = scores + tl.minimum(member, context.group - 1) * estimates.blocks
    _score(scores, rows, member < context.group, BEGIN, end, STEP // LANES * min(LANES, 4))
    forced = blocks - end + BEGIN
    cutoff, ties = _cutoff(scores, -forced + selection.count, BEGIN, end, STEP)

    PAGE_BLOCKS: tl.constexpr = context.k.page_size // BLOCK
    table = pages_of(context, item.request)
    listed = (query * kv_heads + kv_head) * selection.count
    for first in range(0, blocks, STEP):
        block = first + tl.arange(0, STEP)
        page = tl.load(table + block // PAGE_BLOCKS, block < blocks)
        rank = _ranks(scores, block, BEGIN, end)
        certain, tied = ((rank < 0) | (rank > cutoff)) & (block < blocks), rank == cutoff
        counters = (tied.to(tl.int32) << 16) + certain.to(tl.int32)  # both in one scan
        running, total = tl.cumsum(counters), tl.sum(counters)
        kept = certain | (tied & (running >> 16 <= ties))
        at = listed + (running & 0xFFFF) + tl.minimum(running >> 16, ties) - 1
        tl.store(selection.blocks + at, block, kept)
        tl.store(selection.cache_blocks + at, page * PAGE_BLOCKS + block % PAGE_BLOCKS, kept)
        ties_taken = tl.minimum(total >> 16, ties)
        listed, ties = listed + (total & 0xFFFF) + ties_taken, ties - ties_taken

    if sparse_count is not None:
        if kv_head == 0:
            tl.atomic_add(sparse_count, 1, sem="relaxed")


def topk(
    selection: Selection,
    estimates: Estimates,
    context: Context,
    work: WorkList,
    queries: range,
    sparse_count: torch.Tensor | None,
    tile: Tile,
) -> None:
    lanes = triton.next_power_of_2(context.group.value)
    arguments = selection, estimates, context, work, queries.start, sparse_count
    launch(topk_kernel, (len(queries), context.k.heads.value), tile, *arguments, lanes, _STEP)
