"""The third kernel of sparse prefill: toss each block's coin, and list the blocks that win."""

import torch
import triton
import triton.language as tl

from nsa_kernels.cache.sketch import BLOCK
from nsa_kernels.common.addressing import Context
from nsa_kernels.common.block_indices import BlockIndices, append_blocks, list_id_of
from nsa_kernels.common.counters import KEPT_EXACT, PREFILL_SKIPPED, count_drawing_queries
from nsa_kernels.common.draw_rule import (
    BLOCK_BUDGET_FACTOR,
    MOST_BLOCK_RARITY,
    SAMPLED_QUERIES,
    DrawRule,
    budget_at,
    coins,
    first_local_block,
    rarity_of,
    wins,
)
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.work_list import Item, WorkList, item_rows, load_item
from nsa_kernels.scheduling.routing import END_QUERIES

from .prefill_scan import Weights

_STEP = tl.constexpr(1024)  # the blocks of one iteration


@triton.jit
def _count(
    counters: tl.tensor,
    context: Context,
    item: Item,
    kv_head: tl.tensor,
    dropped: tl.tensor,
    EVERY_COUNTER: tl.constexpr,
) -> None:
    queries = (item.rows // context.group).to(tl.int64)
    if kv_head == 0:
        count_drawing_queries(counters, queries, context.k.heads, EVERY_COUNTER)
    if EVERY_COUNTER:
        tl.atomic_add(counters + PREFILL_SKIPPED, queries * dropped * BLOCK, sem="relaxed")
        if (kv_head == 0) & (item.first_row + item.rows == item.query_len * context.group):
            tl.atomic_add(counters + KEPT_EXACT, END_QUERIES, sem="relaxed")


@triton.jit(do_not_specialize=["first_query_block"])
def prompt_draw_kernel(
    indices: BlockIndices,
    weights: Weights,
    context: Context,
    rule: DrawRule,
    work: WorkList,
    first_query_block: int,
    counters: tl.tensor,
    EVERY_COUNTER: tl.constexpr,
) -> None:
    """One program writes one query block's list for one KV head. It has room for every block."""
    query_block, kv_head = first_query_block + tl.program_id(0), tl.program_id(1)
    item = load_item(work.merge_items, query_block)
    if query_block >= tl.load(work.counts + 1):
        return
    position = item_rows(item, 0, kv_head, context.group)[2]
    blocks = item_rows(item, item.rows - 1, kv_head, context.group)[2] // BLOCK + 1
    end, samples = first_local_block(position, rule, BLOCK), SAMPLED_QUERIES * context.group
    to_chance = budget_at(position, rule) * (BLOCK_BUDGET_FACTOR / BLOCK / samples)
    first_part = (tl.program_id(0) * context.k.heads + kv_head) * weights.parts

    list_id = list_id_of(item, kv_head, context)
    list_end = list_id * indices.capacity
    for first in range(0, blocks, _STEP):
        block, weight = first + tl.arange(0, _STEP), tl.zeros([_STEP], tl.float32)
        is_candidate = (block >= rule.sink_blocks) & (block < end)
        for part in range(first_part, first_part + weights.parts):
            weight += tl.load(weights.base + part * weights.blocks + block, is_candidate, other=1.0)
        rarity = tl.where(
            is_candidate, rarity_of(tl.log2(weight * to_chance), MOST_BLOCK_RARITY), 0
        )
        drawn = wins(coins(block, position), rarity) & (block < blocks)
        list_end = append_blocks(
            indices, context, item, list_end, block, drawn[None, :], False, rarity
        )

    dropped = blocks - (list_end - list_id * indices.capacity)
    tl.store(indices.dropped + list_id, dropped)
    if counters is not None:
        _count(counters, context, item, kv_head, dropped, EVERY_COUNTER)


def draw_blocks(
    indices: BlockIndices,
    weights: Weights,
    context: Context,
    rule: DrawRule,
    work: WorkList,
    query_blocks: range,
    counters: torch.Tensor | None,
    config: KernelConfig,
) -> None:
    arguments = indices, weights, context, rule, work, query_blocks.start, counters
    grid = len(query_blocks), context.k.heads.value
    every_counter = counters is not None and counters.numel() > 1
    launch(prompt_draw_kernel, grid, config, *arguments, every_counter)
