"""Score blocks by their mean keys, as NSA and InfLLM-V2 do, with top-k fused in."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.attention.output import row_number
from nsa_kernels.common.addressing import Context, Rows, cache_pointers, load_tile, pages_of, rows
from nsa_kernels.common.block_indices import BlockIndices, candidates_end
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import constant, launch
from nsa_kernels.common.softmax import load_queries
from nsa_kernels.common.work_list import Item, WorkList, item_rows, kv_split_range, load_item

from .topk import select_topk

_STEPS = {1: 1024, 2: 256, 4: 128}  # blocks per step of top-k, by the size of the query block


class Scoring(NamedTuple):
    """The inputs of a block's score: exp(logit - lse), summed over the GQA group."""

    q: Rows
    lse: tl.tensor  # [tokens, heads]: the log-sum-exp of attention over the means
    scale: float
    padded_group: tl.constexpr  # the GQA group, padded to a power of two


class Scores(NamedTuple):
    """The workspace for block scores, [slots, query_block, blocks] float32.

    Each program has a slot, which it reuses for job after job. The slots of split jobs follow.
    """

    base: tl.tensor
    blocks: int
    programs: int


@triton.jit
def _score_rows(
    scores: Scores, item: Item, kv_head: tl.tensor, context: Context, QUERY_BLOCK: tl.constexpr
) -> tl.tensor:
    """[QUERY_BLOCK] pointers to each query's scores."""
    shared = scores.programs + (item.partial - item.kv_split) * context.k.heads + kv_head
    slot = tl.where(item.kv_splits == 1, tl.program_id(0), shared).to(tl.int64)
    return scores.base + (slot * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)) * scores.blocks


@triton.jit
def _qk(
    q: tl.tensor,
    context: Context,
    table: tl.tensor,
    kv_head: tl.tensor,
    block: tl.tensor,
    part: int,
) -> tl.tensor:
    """[blocks, columns]: q [dim, columns] times one of each block's means."""
    page = tl.load(table + block // context.k.page_size)[:, None]
    pointers = cache_pointers(context.k, page, block % context.k.page_size, kv_head)
    means = load_tile(pointers + part * context.k.dim, None, context.k)
    return tl.dot(means.to(q.dtype), q, input_precision="ieee")


@triton.jit
def _group_sums(logits: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    weights = tl.exp2(logits)
    return tl.sum(tl.reshape(weights, [logits.shape[0], logits.shape[1] // GROUP, GROUP]), 2)


@triton.jit
def _score_kv_split(
    out: tl.tensor,
    scoring: Scoring,
    context: Context,
    indices: BlockIndices,
    item: Item,
    kv_head: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """Score the item's KV split of the candidate blocks of the query block's last query."""
    column = tl.arange(0, indices.query_block * scoring.padded_group)
    in_group = column % scoring.padded_group
    row = column // scoring.padded_group * context.group + in_group
    token, head, position = item_rows(item, row, kv_head, context.group)
    q, qk_scale = load_queries(scoring.q, token, head, context.k, scoring.scale)
    lse = scoring.lse + row_number(context, token, head)
    row_lse = tl.load(lse, in_group < context.group, other=float("inf"))[None, :]

    table, end = pages_of(context, item.request), candidates_end(tl.max(position), indices.rule)
    first_tile, end_tile = kv_split_range(item, 0, tl.cdiv(end, KEYS))
    if context.means_per_key == 1:
        for tile in range(first_tile, end_tile):
            # Backwards, as the means that the compressed branch read last are still in L2.
            block = (first_tile + end_tile - 1 - tile) * KEYS + tl.arange(0, KEYS)
            products = _qk(q.T, context, table, kv_head, tl.minimum(block, end - 1), 0)
            score = _group_sums(products * qk_scale - row_lse, scoring.padded_group)
            tl.store(out[None, :] + block[:, None], score, block[:, None] < end)
    else:
        # InfLLM-V2 max-pools over windows of two quarters. Five windows touch a block, so a tile
        # has six steps: from the last quarter of the block before, to the first of the block after.
        before = tl.zeros([KEYS, indices.query_block * scoring.padded_group], tl.float32)
        best = tl.zeros([KEYS, indices.query_block], tl.float32)
        for step in range(6 * first_tile, 6 * end_tile):
            block, phase = step // 6 * KEYS + tl.arange(0, KEYS), step % 6
            source = tl.maximum(tl.minimum(block, end - 1) + (phase + 3) // 4 - 1, 0)
            products = _qk(q.T, context, table, kv_head, source, 1 + (phase + 3) % 4)
            logits = (before + products) * (qk_scale / 2) - row_lse
            score = _group_sums(logits, scoring.padded_group)
            is_window = (phase > 1) | ((phase == 1) & (block[:, None] > 0))
            before, best = products, tl.where(is_window, tl.maximum(best, score), 0.0)
            if phase == 5:
                tl.store(out[None, :] + block[:, None], best, block[:, None] < end)


@triton.jit
def score_kernel(
    indices: BlockIndices,
    scores: Scores,
    scoring: Scoring,
    context: Context,
    work: WorkList,
    sparse_count: tl.tensor,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
    LDS_KEY: tl.constexpr,  # unread, but part of Triton's cache key: see `call_triton`
) -> None:
    """A persistent kernel: each program scores item after item, which bounds the workspace.

    A job is a query block. Unless it is split, its scores lie in the program's own slot and top-k
    follows at once. The KV splits of a split job write different blocks of a slot that they share.
    """
    task = tl.program_id(0)
    while task < tl.load(work.counts) * context.k.heads:
        item, kv_head = load_item(work.items, task // context.k.heads), task % context.k.heads
        if item.list_index >= 0:
            out = _score_rows(scores, item, kv_head, context, indices.query_block)
            _score_kv_split(out, scoring, context, indices, item, kv_head, KEYS)
            if item.kv_splits == 1:
                tl.debug_barrier()
                select_topk(indices, out, context, item, kv_head, sparse_count, STEP)
                tl.debug_barrier()
        task += tl.num_programs(0)


@triton.jit
def choose_kernel(
    indices: BlockIndices,
    scores: Scores,
    context: Context,
    work: WorkList,
    sparse_count: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """One program takes the top-k of one split job and KV head, after `score_kernel`."""
    item, kv_head = load_item(work.merge_items, tl.program_id(0)), tl.program_id(1)
    if tl.program_id(0) < tl.load(work.counts + 1):
        out = _score_rows(scores, item, kv_head, context, indices.query_block)
        select_topk(indices, out, context, item, kv_head, sparse_count, STEP)


def score(
    indices: BlockIndices,
    scores: Scores,
    q: torch.Tensor,
    lse: torch.Tensor,
    scale: float,
    context: Context,
    work: WorkList,
    sparse_count: torch.Tensor | None,
    configs: tuple[KernelConfig, KernelConfig],
) -> None:
    """Fill `indices`. `configs` are for scoring, and for the top-k of split jobs."""
    padded_group = constant(triton.next_power_of_2(context.group.value))
    scoring, rest = Scoring(rows(q), lse, scale, padded_group), (context, work, sparse_count)
    config, step = configs[0], _STEPS.get(indices.query_block.value, 64)
    arguments = indices, scores, scoring, *rest, config.keys, step, config.lds
    launch(score_kernel, (scores.programs,), config, *arguments)
    if len(work.merge_items):
        grid = len(work.merge_items), context.k.heads.value
        launch(choose_kernel, grid, configs[1], indices, scores, *rest, step)
