"""Top-k of tokens by their bins, in parallel and with no sort.

Each program finds the cut-off bin from the histograms of all the KV splits, and its own place in
the list from those of the earlier ones. So none waits for another, and the list is the same however
the batch was split. Of the tokens in the cut-off bin, the last ones are kept.
"""

import torch
import triton
import triton.language as tl

from nsa_kernels.cache.sketch import BLOCK
from nsa_kernels.common.addressing import Context, Rows, rows
from nsa_kernels.common.block_indices import BlockIndices
from nsa_kernels.common.counters import DECODE_SKIPPED, add_tally
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.schedule import tally_of
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.common.tail import PARTS
from nsa_kernels.common.work_list import Item, WorkList, load_item

from .guard import count_queries
from .tail_samples import sample_tail
from .token_scores import blocks_of_split
from .tokens import BINS, Query, TokenScores, gather_keys, histogram_pointers, locate, query_of

_SPLITS_AT_ONCE = tl.constexpr(32)
_EVERY_BYTE = tl.constexpr(0x01010101)
_BYTES_TO_BITS = tl.constexpr(0x01020408)
_RUN = tl.constexpr(32)  # the tokens whose bits fill an integer
_RUNS_PER_WARP = 64
_TAIL_TILE_BYTES = 16 << 10


@triton.jit
def _cut_off(
    scores: TokenScores, context: Context, item: Item, query: Query, nth: tl.tensor
) -> tuple:
    """Find the lowest bin that the query keeps tokens of, and where the item stands.

    Also returns how many tokens the earlier KV splits have above that bin, and how many in it, less
    all those in it that are dropped.
    """
    bin = tl.arange(0, BINS)
    total, earlier = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    for first in range(0, item.kv_splits, _SPLITS_AT_ONCE):
        kv_split = first + tl.arange(0, _SPLITS_AT_ONCE)[:, None]
        partial = item.partial - item.kv_split + kv_split
        histograms = histogram_pointers(scores, context, partial, query.kv_head, nth)
        counts = tl.load(histograms + bin[None, :], kv_split < item.kv_splits, other=0)
        total += tl.sum(counts, 0)
        earlier += tl.sum(tl.where(kv_split < item.kv_split, counts, 0), 0)
    surplus = tl.cumsum(total, reverse=True) - (query.listed - query.forced)
    cut_off = tl.max(tl.where(surplus >= 0, bin, 0))
    above = tl.sum(tl.where(bin > cut_off, earlier, 0))
    return cut_off, above, tl.sum(tl.where(bin == cut_off, earlier - surplus, 0))


@triton.jit
def _at_least(words: tl.tensor, bin: tl.tensor) -> tuple:
    """Find the bins of each run that are `bin` or more: a bit for each, and their count.

    `words` points to the runs' bins, four to a word. One sum compares all four, and a product then
    gathers the results in the top byte.
    """
    bits, counts = 0, 0
    for word in tl.static_range(_RUN // 4):
        reached = (tl.load(words + word) + (-bin + 128) * _EVERY_BYTE) >> 7 & _EVERY_BYTE
        bits, counts = (reached * _BYTES_TO_BITS >> 24 << 4 * word) + bits, reached + counts
    return bits, counts * _EVERY_BYTE >> 24


@triton.jit
def _list_tokens(
    scores: TokenScores,
    indices: BlockIndices,
    context: Context,
    item: Item,
    query: Query,
    standing: tl.tuple,
    RUNS: tl.constexpr,
) -> None:
    """Append the kept tokens of the item's KV split to the query's list, in order."""
    cut_off, all_above, all_tied = standing
    begin, end, _ = blocks_of_split(item, context, indices.rule, scores.tile_blocks)
    end = tl.minimum(end * BLOCK, query.end)
    bins = scores.bins + query.list_id * scores.width
    list_start = query.list_id * indices.capacity + query.forced
    for first in range(begin * BLOCK, end, RUNS * _RUN):
        start = first + tl.arange(0, RUNS) * _RUN
        readable = tl.minimum(start, end - _RUN)
        page, token = locate(query, context, readable)
        slot = page * context.k.page_size + token
        words = (bins + readable).to(tl.pointer_type(tl.int32))
        least = tl.where(start < end, cut_off, BINS)
        above_bits, above = _at_least(words, least + 1)
        bits, count = _at_least(words, least)

        counts = above + (count - above << 16)  # one prefix sum serves both
        earlier, total = tl.cumsum(counts) - counts, tl.sum(counts)
        tied = all_tied + (earlier >> 16)  # negative among the tied tokens that are dropped
        place = all_above + (earlier & 0xFFFF) + tl.maximum(tied, 0)
        for _ in range(tl.max(count)):  # each run's lowest bit in turn
            bit = bits & -bits
            offset = (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
            ties = bit & above_bits == 0
            kept = (bit != 0) & ~(ties & (tied < 0))
            tl.store(indices.cache_blocks + list_start + place, slot + offset, kept)
            if indices.blocks is not None:
                tl.store(indices.blocks + list_start + place, start + offset, kept)
            bits, place, tied = bits - bit, place + kept, tied + ties
        all_above, all_tied = all_above + (total & 0xFFFF), all_tied + (total >> 16)


@triton.jit(do_not_specialize=["first_list", "end_list", "max_jobs"])
def compact_kernel(
    indices: BlockIndices,
    scores: TokenScores,
    q: Rows,
    context: Context,
    score_mod: ScoreMod,
    work: WorkList,
    counters: tl.tensor,
    first_list: int,
    end_list: int,
    max_jobs: int,
    RUNS: tl.constexpr,
    KEYS: tl.constexpr,
    EVERY_COUNTER: tl.constexpr,
) -> None:
    """The first programs each sample one part of a tail. The others each list one KV split.

    A program serves one query and KV head. Whatever the bins hold, the list is full.
    """
    if EVERY_COUNTER:
        if tl.program_id(0) + tl.program_id(1) + first_list == 0:
            add_tally(counters, tally_of(work))
    index, kv_head = tl.program_id(0) // context.k.heads, tl.program_id(0) % context.k.heads
    samples, part, nth = index < max_jobs * PARTS, index % PARTS, tl.program_id(1)
    if samples:
        item = load_item(work.merge_items, index // PARTS)
        in_use = index // PARTS < tl.load(work.counts + 1)
    else:
        item = load_item(work.items, index - max_jobs * PARTS)
        in_use = index - max_jobs * PARTS < tl.load(work.counts)
    query = query_of(item, nth, kv_head, context, indices.rule, (first_list, end_list))
    if ~(in_use & query.present):
        return

    if counters is not None:
        if samples & (part == 0) & (kv_head == 0):
            skipped = query.position + 1 - query.listed - indices.rule.tail_samples
            counts = 1, 0, skipped
            count_queries(
                counters, indices, context, query.list_id, counts, DECODE_SKIPPED, EVERY_COUNTER
            )
    selects = tl.load(indices.dropped + query.list_id) > 0
    standing = _cut_off(scores, context, item, query, nth)
    if selects & samples:
        sample_tail(scores, indices, q, context, score_mod, query, standing[0], part, KEYS)
    elif selects:
        _list_tokens(scores, indices, context, item, query, standing, RUNS)


def list_best_tokens(
    indices: BlockIndices,
    scores: TokenScores,
    q: torch.Tensor,
    context: Context,
    score_mod: ScoreMod,
    work: WorkList,
    lists: range,
    counters: torch.Tensor | None,
    config: KernelConfig,
) -> None:
    jobs = len(work.merge_items)
    grid = (PARTS.value * jobs + len(work.items)) * context.k.heads.value, scores.queries.value
    arguments = indices, scores, rows(q), context, score_mod, work, counters
    keys = gather_keys(context, q.itemsize, _TAIL_TILE_BYTES)
    constants = _RUNS_PER_WARP * config.warps, keys, counters is not None and counters.numel() > 1
    launch(compact_kernel, grid, config, *arguments, lists.start, lists.stop, jobs, *constants)
