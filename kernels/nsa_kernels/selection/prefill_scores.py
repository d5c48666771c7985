"""Score blocks for sparse prefill, where a query block of prompt tokens shares one top-k.

A few evenly spaced *sampled queries*, the last among them, score for the query block. Each weighs a
block against its *anchors*: the first block, and the last few before the query block. The score is
exp(logit) / (exp(logit) + the anchors' sum of exp), summed over the sampled queries and GQA group.
So a head that looks only at the start or nearby has no say, and one pass over the blocks is enough.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.cache.sketch import BLOCK, CODE_ROWS, Sketches
from nsa_kernels.common.addressing import Context, Rows, pages_of, rows
from nsa_kernels.common.block_indices import BlockIndices, candidates_end, list_id_of
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.score_mod import ScoreMod, modified
from nsa_kernels.common.softmax import MIN_LOGIT
from nsa_kernels.common.work_list import WorkList, item_rows, kv_split_range, load_item

from .guard import is_blind
from .sketch_scores import (
    SampledQueries,
    blocks_in,
    load_sampled_queries,
    load_sketches,
    load_steps,
    planes_of,
)

SAMPLED_QUERIES = tl.constexpr(16)
ANCHORS = tl.constexpr(5)


class Estimates(NamedTuple):
    """The workspace for block scores, [query blocks, kv_heads, rows, blocks] float32.

    A row holds a partial sum of a query block's scores. Query blocks that do not fit are scored in
    further *rounds*.
    """

    base: tl.tensor
    blocks: int
    rows: tl.constexpr


@triton.jit
def _max_products(codes: tl.tensor, q: tl.tensor, q_sum: tl.tensor) -> tl.tensor:
    """64 times the largest q . level of the four tokens in each row of codes.

    Each 2-bit level is masked in place and never unpacked. The product is shifted instead.
    """
    best = tl.dot(planes_of(codes, 0), q) << 6
    best = tl.maximum(best, tl.dot(planes_of(codes, 1), q) << 4)
    best = tl.maximum(best, tl.dot(planes_of(codes, 2), q) << 2)
    return tl.maximum(best, tl.dot(planes_of(codes, 3), q) + 128 * q_sum[None, :])


@triton.jit
def _estimate(
    sampled: SampledQueries,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    table: tl.tensor,
    kv_head: tl.tensor,
    span: tl.tuple,
    BLOCKS: tl.constexpr,
) -> tuple:
    """Return the next `BLOCKS` blocks, and each one's largest estimated logit [BLOCKS, rows]."""
    codes, centre = load_sketches(sampled, sketches, context, table, kv_head, span, BLOCKS)
    block = blocks_in(span, tl.arange(0, BLOCKS))
    step = load_steps(sketches, context, table, kv_head, block)
    best = _max_products(codes, sampled.codes.T, sampled.code_sum)
    best = tl.max(tl.reshape(best, [BLOCKS, CODE_ROWS, best.shape[1]]), 1)
    spread = (best - 96 * sampled.code_sum[None, :]).to(tl.float32) * (sampled.scale / 64)[None, :]
    logit = (centre + step[:, None] * spread) * sampled.qk_scale
    distance = sampled.position[None, :] - (block * BLOCK + BLOCK - 1)[:, None]
    return block, modified(logit, score_mod, sampled.head[None, :], distance)


@triton.jit(do_not_specialize=["first_query_block", "end_query_block"])
def prompt_scan_kernel(
    estimates: Estimates,
    q: Rows,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    indices: BlockIndices,
    work: WorkList,
    first_query_block: int,
    end_query_block: int,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    LDS_KEY: tl.constexpr,  # unread, but part of Triton's cache key: see `call_triton`
) -> None:
    """One program scores one KV split of a query block for one KV head, from `ROWS` sampled rows.

    It reads only blocks that were complete before the query block's first query. The guard
    judges a query block by its last query, and leaves its verdict in `indices.dropped`.
    """
    index, kv_head = tl.program_id(0) // context.k.heads, tl.program_id(0) % context.k.heads
    item = load_item(work.items, index)
    in_round = (item.list_index >= first_query_block) & (item.list_index < end_query_block)
    if (index >= tl.load(work.counts)) | ~in_round:
        return

    table, position = pages_of(context, item.request), item_rows(item, 0, kv_head, context.group)[2]
    end = candidates_end(position, indices.rule)
    last_query = item_rows(item, item.rows - 1, kv_head, context.group)[0]
    candidates = indices.rule.sink_blocks, end
    blind = is_blind(q, sketches, context, score_mod, item, last_query, kv_head, candidates)
    if (item.kv_split == 0) & (tl.program_id(1) == 0):
        tl.store(indices.dropped + list_id_of(item, kv_head, context), tl.where(blind, 0, 1))
    if blind:
        return

    tile_row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    sample = tile_row // context.group
    query = tl.cdiv((sample + 1) * (item.rows // context.group), SAMPLED_QUERIES) - 1
    sampled_row = query * context.group + tile_row % context.group
    sampled = load_sampled_queries(q, context, score_mod, item, sampled_row, kv_head)

    # The anchors' log-sum-exp. Block 0 is read in the place of `own_block`.
    own_block = position // BLOCK
    row_max, row_sum = tl.full([ROWS], MIN_LOGIT, tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(own_block + 1 - ANCHORS, own_block + 1, BLOCKS):
        anchors = first, own_block, 0
        logit = _estimate(sampled, sketches, context, score_mod, table, kv_head, anchors, BLOCKS)[1]
        logit = tl.where(first + tl.arange(0, BLOCKS)[:, None] <= own_block, logit, MIN_LOGIT)
        new_max = tl.maximum(row_max, tl.max(logit, 0))
        row_sum *= tl.exp2(row_max - new_max)
        row_sum += tl.sum(tl.exp2(logit - new_max[None, :]), 0)
        row_max = new_max
    valid = tile_row < SAMPLED_QUERIES * context.group
    anchor_lse = tl.where(valid, row_max + tl.log2(row_sum), float("inf"))

    row = ((item.list_index - first_query_block) * context.k.heads + kv_head) * tl.num_programs(1)
    out = estimates.base + (row + tl.program_id(1)) * estimates.blocks
    first_tile, end_tile = kv_split_range(item, 0, tl.cdiv(end, BLOCKS))
    for tile in range(first_tile, end_tile):
        span = tile * BLOCKS, end, end - 1
        block, logit = _estimate(
            sampled, sketches, context, score_mod, table, kv_head, span, BLOCKS
        )
        tl.store(out + block, tl.sum(1 / (1 + tl.exp2(anchor_lse[None, :] - logit)), 1))


def parts_of(group: int, config: KernelConfig) -> int:
    """How many programs share the sampled queries' rows. Each stores a partial sum of scores."""
    return triton.cdiv(SAMPLED_QUERIES.value * group, config.rows)


def score_for_prefill(
    estimates: Estimates,
    q: torch.Tensor,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    indices: BlockIndices,
    work: WorkList,
    query_blocks: range,
    config: KernelConfig,
) -> None:
    grid = len(work.items) * context.k.heads.value, parts_of(context.group.value, config)
    arguments = estimates, rows(q), sketches, context, score_mod, indices, work
    constants = config.rows, config.keys // BLOCK.value, config.lds
    bounds = query_blocks.start, query_blocks.stop
    launch(prompt_scan_kernel, grid, config, *arguments, *bounds, *constants)
