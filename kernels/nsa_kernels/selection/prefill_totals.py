"""The first kernel of sparse prefill: the total of each sampled row of each query block."""

import torch
import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context, Rows, pages_of, rows
from nsa_kernels.common.block_indices import list_id_of
from nsa_kernels.common.draw_rule import QUERY_BLOCK, SAMPLED_QUERIES, DrawRule
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.common.work_list import Item, WorkList, item_rows, load_item

from .totals import SUMS, TILE_BYTES, Queries, gather_keys, log_sum


@triton.jit
def sampled_row(item: Item, sample: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Which row of its query block a sample is. The samples step through the heads in turn."""
    query = tl.cdiv((sample + 1) * (item.rows // GROUP), SAMPLED_QUERIES * GROUP) - 1
    return query * GROUP + sample % GROUP


@triton.jit
def sums_of(
    sums: tl.tensor, context: Context, item: Item, kv_head: tl.tensor, sample: tl.tensor
) -> tl.tensor:
    """Point to each sample's log-sum-exps, in [query blocks, kv_heads, samples, SUMS] float32."""
    SAMPLES: tl.constexpr = SAMPLED_QUERIES * context.group
    first = sums + list_id_of(item, kv_head, context) * (SAMPLES * SUMS)
    return first + tl.minimum(sample, SAMPLES - 1) * SUMS


@triton.jit
def prompt_total_kernel(
    sums: tl.tensor,
    q: Rows,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    work: WorkList,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program finds one log-sum-exp, for `ROWS` samples of one query block and KV head."""
    query_block, kv_head = tl.program_id(0) // context.k.heads, tl.program_id(0) % context.k.heads
    item = load_item(work.merge_items, query_block)
    if query_block >= tl.load(work.counts + 1):
        return
    sample, part = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    row = sampled_row(item, sample, context.group)
    token, head, position = item_rows(item, row, kv_head, context.group)
    first = item_rows(item, 0, kv_head, context.group)[2]
    last = item_rows(item, item.rows - 1, kv_head, context.group)[2]
    table = pages_of(context, item.request)
    queries = Queries(table, kv_head, token, head, position[:, None], first, last)
    found = log_sum(q, context, score_mod, rule, queries, part, KEYS, QUERY_BLOCK)
    is_sample = sample < SAMPLED_QUERIES * context.group
    tl.store(sums_of(sums, context, item, kv_head, sample) + part, found, is_sample)


def find_prefill_totals(
    sums: torch.Tensor,
    q: torch.Tensor,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    work: WorkList,
    config: KernelConfig,
) -> None:
    query_blocks, kv_heads, samples, parts = sums.shape
    height = 32 if context.k.padded_dim.value <= 128 else 16  # taller tiles gather keys less often
    grid = query_blocks * kv_heads, triton.cdiv(samples, height), parts
    sizes = height, gather_keys(context, q.itemsize, TILE_BYTES)
    launch(prompt_total_kernel, grid, config, sums, rows(q), context, score_mod, rule, work, *sizes)
