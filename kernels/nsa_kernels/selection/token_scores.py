"""Score tokens for sparse decode: estimate their logits from the 2-bit sketches, and bin them.

A byte of a sketch's codes holds one channel of four tokens, its four *planes*. A plane is masked in
place and never unpacked, and each takes one int8 product with the queries.

A tile's columns are *slots* times the heads of a GQA group. A slot stands for one query of the job.
Where that leaves columns over, each query has several slots, which take one plane each: the query
is zero in the others' products, so these add up in one accumulator.
"""

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_hip

from nsa_kernels.cache.sketch import BLOCK, CODE_ROWS, Sketches
from nsa_kernels.common.addressing import Context, Rows, pages_of, rows
from nsa_kernels.common.block_indices import TopK, candidates_end
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.score_mod import ScoreMod, modified
from nsa_kernels.common.work_list import Item, WorkList, item_rows, kv_split_range, load_item

from .sketch_scores import (
    SampledQueries,
    blocks_in,
    load_sampled_queries,
    load_sketches,
    load_steps,
)
from .tokens import BINS, TokenScores, bin_of, histogram_pointers, query_of

_PLANES = tl.constexpr(4)
_MIN_COLUMNS = 16
_HISTOGRAM_STEP = tl.constexpr(2048)


@triton.jit
def blocks_of_split(item: Item, context: Context, rule: TopK, BLOCKS: tl.constexpr) -> tuple:
    """The first block of the item's tiles and their end, and the end of its job's candidates."""
    end = candidates_end(item_rows(item, item.rows - 1, 0, context.group)[2], rule)
    first_tile, end_tile = kv_split_range(item, 0, tl.cdiv(end - rule.sink_blocks, BLOCKS))
    return first_tile * BLOCKS + rule.sink_blocks, end_tile * BLOCKS + rule.sink_blocks, end


@triton.constexpr_function
def _plane_mask(plane: int) -> int:
    return -0x40 if plane == 3 else 0x03 << 2 * plane


@triton.jit
def _products(
    codes: tl.tensor,
    sampled: SampledQueries,
    plane: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """q . codes [code rows, columns], where a column takes the bits of plane FIRST + `plane`."""
    products = tl.zeros([codes.shape[0], plane.shape[0]], tl.int32)
    for nth in tl.static_range(COUNT):
        queries = sampled.codes if COUNT == 1 else tl.where(plane[:, None] == nth, sampled.codes, 0)
        masked = codes & _plane_mask(FIRST + nth)
        products = tl.dot(masked, queries.T, products, out_dtype=tl.int32)
    return products


@triton.jit
def _store_histograms(
    scores: TokenScores,
    context: Context,
    rule: TopK,
    item: Item,
    kv_head: tl.tensor,
    lists: tl.tuple,
) -> None:
    """Count each query's bins in the item's KV split. This program has just stored them."""
    begin, end, _ = blocks_of_split(item, context, rule, scores.tile_blocks)
    for nth in range(item.rows // context.group):
        query = query_of(item, nth, kv_head, context, rule, lists)
        bins, counts = scores.bins + query.list_id * scores.width, tl.zeros([BINS], tl.int32)
        for first in range(begin * BLOCK, tl.where(query.present, end * BLOCK, 0), _HISTOGRAM_STEP):
            position = tl.multiple_of(first, BLOCK) + tl.arange(0, _HISTOGRAM_STEP)
            found = tl.load(bins + position, position < end * BLOCK, other=0)
            counts += tl.histogram(found.to(tl.int32), BINS)
        histogram = histogram_pointers(scores, context, item.partial, kv_head, nth)
        tl.store(histogram + tl.arange(0, BINS), counts)


@triton.jit(do_not_specialize=["first_list", "end_list"])
def scan_kernel(
    scores: TokenScores,
    q: Rows,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    rule: TopK,
    work: WorkList,
    first_list: int,
    end_list: int,
    SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    LDS_KEY: tl.constexpr,  # unread, but part of Triton's cache key: see `call_triton`
) -> None:
    """One program scores one KV split of a job's queries, for one KV head.

    It reads only complete blocks of its own request. A token's bin depends neither on how the
    batch was split, nor on the job's other queries.
    """
    index, kv_head = tl.program_id(0) // context.k.heads, tl.program_id(0) % context.k.heads
    item, lists = load_item(work.items, index), (first_list, end_list)
    in_round = (item.list_index + scores.queries > first_list) & (item.list_index < end_list)
    if (index >= tl.load(work.counts)) | ~in_round:
        return

    # Columns are [OUTER, SLOTS, INNER], in the order that leaves a slot's heads in few threads.
    BLOCKS: tl.constexpr = scores.tile_blocks
    PLANES_AT_ONCE: tl.constexpr = SLOTS // scores.queries
    INNER: tl.constexpr = HEADS if is_hip() else min(HEADS, max(8 // SLOTS, 2))
    OUTER: tl.constexpr = HEADS // INNER
    column, slot = tl.arange(0, SLOTS * HEADS), tl.arange(0, SLOTS)
    group_head = tl.minimum(column // (SLOTS * INNER) * INNER + column % INNER, context.group - 1)
    nth, plane = column // INNER % SLOTS // PLANES_AT_ONCE, column // INNER % PLANES_AT_ONCE
    row = nth * context.group + group_head
    sampled = load_sampled_queries(q, context, score_mod, item, row, kv_head)
    of_column = query_of(item, nth, kv_head, context, rule, lists)
    anchor_at = scores.anchors + of_column.list_id * context.group + group_head
    anchor = tl.load(anchor_at, of_column.present, other=0.0)
    of_slot = query_of(item, slot // PLANES_AT_ONCE, kv_head, context, rule, lists)
    bins_at = scores.bins + of_slot.list_id * scores.width + slot % PLANES_AT_ONCE * CODE_ROWS

    begin, stop, end = blocks_of_split(item, context, rule, BLOCKS)
    table, code_row = pages_of(context, item.request), tl.arange(0, CODE_ROWS)[None, :, None]
    offset = tl.arange(0, BLOCKS)
    step = load_steps(sketches, context, table, kv_head, blocks_in((begin, end, end - 1), offset))
    for first in range(begin, stop, BLOCKS):
        span = first, end, end - 1
        # Triton loads ahead only what goes into a product.
        next_step = load_steps(sketches, context, table, kv_head, blocks_in(span, offset + BLOCKS))
        codes, centre = load_sketches(sampled, sketches, context, table, kv_head, span, BLOCKS)
        centre *= sampled.qk_scale
        if score_mod.softcap is None:
            centre -= anchor[None, :]
        start = ((first + offset) * BLOCK)[:, None, None]
        for FIRST in tl.static_range(0, _PLANES, PLANES_AT_ONCE):
            # A product counts levels from 0, times 4 ** plane. The last plane's count from -2.
            unit = sampled.scale * sampled.qk_scale
            factor = unit / (1 << 2 * (FIRST + plane)).to(tl.float32)
            shift = tl.where(FIRST + plane == 3, 0.5, -1.5) * unit * sampled.code_sum
            products = _products(codes, sampled, plane, FIRST, PLANES_AT_ONCE).to(tl.float32)
            spread = products * factor[None, :] + shift[None, :]
            spread = tl.reshape(spread, [BLOCKS, CODE_ROWS, SLOTS * HEADS])
            position = start + code_row + ((FIRST + plane) * CODE_ROWS)[None, None, :]
            distance = sampled.position[None, None, :] - position
            above = spread * step[:, None, None] + centre[:, None, :]
            above = modified(above, score_mod, sampled.head[None, None, :], distance)
            if score_mod.softcap is not None:
                above -= anchor[None, None, :]
            above = tl.reshape(above, [BLOCKS, CODE_ROWS, OUTER, SLOTS, INNER])
            bins = bin_of(tl.max(tl.max(above, 4), 2))
            bins = tl.where(start < of_slot.end[None, None, :], bins, 0)
            offsets = start + FIRST * CODE_ROWS + code_row
            tl.store(
                bins_at[None, None, :] + offsets, bins.to(tl.int8), of_slot.present[None, None, :]
            )
        step = next_step

    tl.debug_barrier()
    _store_histograms(scores, context, rule, item, kv_head, lists)


def queries_per_job(group: int, generating_len: int, config: KernelConfig) -> int:
    """How many of a request's queries share one read of the sketches."""
    fit = max(config.rows, _MIN_COLUMNS) // triton.next_power_of_2(group)
    return max(1, min(fit, triton.next_power_of_2(generating_len)))


def score_tokens(
    scores: TokenScores,
    q: torch.Tensor,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    rule: TopK,
    work: WorkList,
    lists: range,
    config: KernelConfig,
) -> None:
    queries, heads = scores.queries.value, triton.next_power_of_2(context.group.value)
    # Each plane that shares an accumulator takes a copy of the queries, and wide ones are large.
    most_planes = min(_PLANES.value, max(1, 512 // context.k.padded_dim.value))
    slots = queries * min(most_planes, max(1, _MIN_COLUMNS // (queries * heads)))
    grid = (len(work.items) * context.k.heads.value,)
    arguments = scores, rows(q), sketches, context, score_mod, rule, work, lists.start, lists.stop
    constants = slots, max(heads, _MIN_COLUMNS // slots), config.lds
    launch(scan_kernel, grid, config, *arguments, *constants)
