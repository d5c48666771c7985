"""Top-k for sparse prefill: add up each block's partial scores, and keep the best blocks."""

import torch
import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context
from nsa_kernels.common.block_indices import BlockIndices, candidates_end, list_id_of, topk_at
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.schedule import END_QUERIES
from nsa_kernels.common.work_list import WorkList, item_rows, load_item

from .guard import count_queries
from .prefill_scores import Estimates
from .topk import load_scores, select_topk

_STEP = 2048


@triton.jit
def _sum_rows(
    scores: tl.tensor, rows: tl.tensor, valid: tl.tensor, end: tl.tensor, STEP: tl.constexpr
) -> None:
    for first in range(0, end, STEP):
        block = first + tl.arange(0, STEP)
        score = tl.sum(tl.where(valid[:, None], load_scores(rows, block, end), 0.0), 0)
        tl.debug_barrier()  # `scores` is one of the rows
        tl.store(scores + block, score, block < end)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["first_query_block"])
def topk_kernel(
    indices: BlockIndices,
    estimates: Estimates,
    context: Context,
    work: WorkList,
    first_query_block: int,
    counters: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    EVERY_COUNTER: tl.constexpr,
) -> None:
    """One program writes the block indices of one query block, for one KV head.

    It overwrites only its own first row of estimates. Whatever they hold, the list is full.
    """
    query_block, kv_head = first_query_block + tl.program_id(0), tl.program_id(1)
    item = load_item(work.merge_items, query_block)
    if query_block >= tl.load(work.counts + 1):
        return
    list_id = list_id_of(item, kv_head, context)
    _, _, position = item_rows(item, 0, kv_head, context.group)
    if counters is not None:
        if kv_head == 0:  # the other heads' programs turn no verdict of the guard into another
            is_last = item.first_row + item.rows == item.query_len * context.group
            queries, end_queries = item.rows // context.group, tl.where(is_last, END_QUERIES, 0)
            blocks = tl.cdiv(position + queries, context.block) - topk_at(position, indices.rule)
            counts = queries, end_queries, blocks * context.block
            count_queries(counters, indices, context, list_id, counts, EVERY_COUNTER)
    if tl.load(indices.dropped + list_id) == 0:
        return
    end = candidates_end(position, indices.rule)

    first_row = (tl.program_id(0) * context.k.heads + kv_head) * estimates.rows
    scores = estimates.base + first_row * estimates.blocks
    row = tl.arange(0, ROWS)
    rows = scores + tl.minimum(row, estimates.rows - 1) * estimates.blocks
    WIDTH: tl.constexpr = STEP // ROWS * min(ROWS, 4)
    if estimates.rows > 1:
        _sum_rows(scores, rows, row < estimates.rows, end, WIDTH)
    select_topk(indices, scores + tl.arange(0, 1), context, item, kv_head, None, STEP)


def topk(
    indices: BlockIndices,
    estimates: Estimates,
    context: Context,
    work: WorkList,
    query_blocks: range,
    counters: torch.Tensor | None,
    config: KernelConfig,
) -> None:
    padded_rows = triton.next_power_of_2(estimates.rows.value)
    arguments = indices, estimates, context, work, query_blocks.start, counters
    grid = len(query_blocks), context.k.heads.value
    every_counter = counters is not None and counters.numel() > 1
    launch(topk_kernel, grid, config, *arguments, padded_rows, _STEP, every_counter)
