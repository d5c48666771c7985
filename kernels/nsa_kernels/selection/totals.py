"""The first kernel of sparse decode: each head's total, and its query as the sketches need it.

Sparse prefill finds its totals with `log_sum` too.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.cache.sketch import BLOCK
from nsa_kernels.common.addressing import (
    Context,
    Rows,
    cache_pointers,
    load_columns,
    load_tile,
    pages_of,
    row_pointers,
    rows,
)
from nsa_kernels.common.counters import add_tally, count_drawing_queries
from nsa_kernels.common.draw_rule import (
    HALF_SAMPLES,
    SAMPLE_JITTER,
    TEAM,
    DrawRule,
    first_local_block,
)
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.score_mod import ScoreMod, modified, per_head
from nsa_kernels.common.softmax import MIN_LOGIT, load_queries
from nsa_kernels.common.work_list import Item, WorkList, item_rows, load_item
from nsa_kernels.scheduling.schedule import tally_of

from .codes import quantise

# A head's facts. The first five are log-sum-exps, which as many programs find side by side: of the
# two halves of the samples, each scaled up to all the candidates, and of the forced tokens.
_HALVES, SUMS = tl.constexpr(2), tl.constexpr(5)
SCALE, CODE_SUM, NORM = map(tl.constexpr, range(5, 8))
FACTS = tl.constexpr(8)
TILE_BYTES = 32 << 10


class Prepared(NamedTuple):
    """The workspace that holds what the draw needs of each row of each job and KV head."""

    codes: tl.tensor  # [jobs, kv_heads, rows, padded_dim] int8: the query, rotated
    facts: tl.tensor  # [jobs, kv_heads, rows, FACTS] float32
    rows: tl.constexpr


class Queries(NamedTuple):
    """Some rows of q that have the same candidates."""

    table: tl.tensor  # their request's pages
    kv_head: tl.tensor
    token: tl.tensor  # in q: one for all, or [rows]
    head: tl.tensor  # [rows]
    position: tl.tensor  # one for all, or [rows, 1]
    first: tl.tensor  # the position that sets the candidates
    last: tl.tensor  # no row is later


@triton.jit
def prepared_row(
    prepared: Prepared, context: Context, item: Item, kv_head: tl.tensor, row: tl.tensor
) -> tl.tensor:
    """The place of a job's rows. Those past its last one repeat it."""
    job = item.list_index.to(tl.int64) * context.k.heads + kv_head
    return job * prepared.rows + tl.minimum(row, item.rows - 1)


@triton.jit
def load_total(facts: tl.tensor) -> tl.tensor:
    """The base-2 log of each head's total, from pointers to its facts."""
    total = tl.minimum(tl.load(facts), tl.load(facts + 1))
    for part in tl.static_range(_HALVES, SUMS):
        forced = tl.load(facts + part)
        total = tl.maximum(total, forced) + tl.log2(1 + tl.exp2(-tl.abs(total - forced)))
    return total


@triton.jit
def _keys_of(part: tl.tensor, nth: tl.tensor, queries: Queries, rule: DrawRule) -> tuple:
    """The position of a part's `nth` key, which rows see it, and how many keys it stands for."""
    SINK: tl.constexpr = rule.sink_blocks * BLOCK
    candidates = first_local_block(queries.first, rule, BLOCK) * BLOCK - SINK
    sample = nth * _HALVES + part
    place = (sample * 256 + sample * SAMPLE_JITTER % 256).to(tl.int64) * candidates
    sampled = (place // (256 * _HALVES * HALF_SAMPLES)).to(tl.int32) + SINK
    forced = nth * (SUMS - _HALVES) + part - _HALVES
    forced += tl.where(forced < SINK, 0, candidates)
    is_sample = part < _HALVES
    key = tl.minimum(tl.where(is_sample, sampled, forced), queries.last)
    seen = tl.where(is_sample, nth[None, :] < HALF_SAMPLES, forced[None, :] <= queries.position)
    return key, seen, tl.where(is_sample, candidates / HALF_SAMPLES, 1.0)


@triton.jit
def log_sum(
    q: Rows,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    queries: Queries,
    part: tl.tensor,
    KEYS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """One of the log-sum-exps, for each row. The rows lie within `SPAN` positions."""
    table, kv_head, token, head, position, _, _ = queries
    tile, qk_scale = load_queries(q, token, head, context.k, score_mod.scale)
    row_max, row_sum = tl.full(head.shape, MIN_LOGIT, tl.float32), tl.zeros(head.shape, tl.float32)
    if score_mod.sinks is not None:
        sink = tl.where(part == _HALVES, per_head(score_mod.sinks, head), -float("inf"))
        row_max = tl.maximum(row_max, sink)
        row_sum = tl.exp2(sink - row_max)
    MOST_FORCED: tl.constexpr = (rule.sink_blocks + 1) * BLOCK + rule.local + SPAN - 1
    count = tl.where(part < _HALVES, HALF_SAMPLES, tl.cdiv(MOST_FORCED, SUMS - _HALVES))
    for first in range(0, count, KEYS):
        key, seen, times = _keys_of(part, first + tl.arange(0, KEYS), queries, rule)
        page = tl.load(table + key // context.k.page_size)
        pointers = cache_pointers(context.k, page[:, None], key % context.k.page_size, kv_head)
        k = load_columns(pointers, None, context.k).to(tile.dtype)
        logits = tl.dot(tile, k, input_precision="ieee") * qk_scale
        logits = modified(logits, score_mod, head[:, None], position - key[None, :])
        logits = tl.where(seen, logits + tl.log2(times), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        row_sum *= tl.exp2(row_max - new_max)
        row_sum += tl.sum(tl.exp2(logits - new_max[:, None]), 1)
        row_max = new_max
    return row_max + tl.log2(tl.maximum(row_sum, 1.0))


@triton.jit
def total_kernel(
    prepared: Prepared,
    q: Rows,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    work: WorkList,
    counters: tl.tensor,
    KEYS: tl.constexpr,
    EVERY_COUNTER: tl.constexpr,
) -> None:
    """For one query and KV head, a program finds one log-sum-exp, or else quantises the query."""
    HEADS: tl.constexpr = min(context.group, TEAM)
    job, kv_head = tl.program_id(0) // context.k.heads, tl.program_id(0) % context.k.heads
    first_row, part = tl.program_id(1) * HEADS, tl.program_id(2)
    item = load_item(work.merge_items, job)
    if EVERY_COUNTER:
        if (tl.program_id(0) == 0) & (first_row == 0) & (part == SUMS):
            add_tally(counters, tally_of(work))
    if (job >= tl.load(work.counts + 1)) | (first_row >= item.rows):
        return

    token, _, position = item_rows(item, first_row, kv_head, context.group)
    if part < SUMS:
        row = first_row + tl.minimum(tl.arange(0, TEAM), HEADS - 1)
        head = item_rows(item, row, kv_head, context.group)[1]
        table = pages_of(context, item.request)
        queries = Queries(table, kv_head, token, head, position, position, position)
        facts = prepared.facts + prepared_row(prepared, context, item, kv_head, row) * FACTS
        tl.store(facts + part, log_sum(q, context, score_mod, rule, queries, part, KEYS, 1))
    else:
        _store_quantised(prepared, q, context, item, kv_head, first_row, HEADS)
        if counters is not None:
            if (kv_head == 0) & ((item.first_row + first_row) % context.group == 0):
                count_drawing_queries(counters, 1, context.k.heads, EVERY_COUNTER)


@triton.jit
def _store_quantised(
    prepared: Prepared,
    q: Rows,
    context: Context,
    item: Item,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    DIM: tl.constexpr = context.k.padded_dim
    row = first_row + tl.minimum(tl.arange(0, triton.next_power_of_2(HEADS)), HEADS - 1)
    token, head, _ = item_rows(item, row, kv_head, context.group)
    queries = load_tile(row_pointers(q, token, head, DIM), None, context.k).to(tl.float32)
    codes, scale = quantise(queries, context.k)
    place = prepared_row(prepared, context, item, kv_head, row)
    tl.store(prepared.codes + place[:, None] * DIM + tl.arange(0, DIM), codes)
    facts = prepared.facts + place * FACTS
    tl.store(facts + SCALE, scale)
    tl.store(facts + CODE_SUM, tl.sum(codes.to(tl.float32), 1))
    tl.store(facts + NORM, tl.sqrt(tl.sum(queries * queries, 1)))


def gather_keys(context: Context, query_bytes: int, tile_bytes: int) -> int:
    """How many keys or values, in the queries' dtype, fill a tile of that size."""
    width = max(context.k.padded_dim.value, context.v.padded_dim.value, 128) * query_bytes
    return max(tile_bytes // width, 16)


def find_totals(
    prepared: Prepared,
    q: torch.Tensor,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    work: WorkList,
    counters: torch.Tensor | None,
    config: KernelConfig,
) -> None:
    queries = prepared.rows.value // min(context.group.value, TEAM.value)
    grid = len(work.merge_items) * context.k.heads.value, queries, SUMS.value + 1
    arguments = prepared, rows(q), context, score_mod, rule, work, counters
    every_counter = counters is not None and counters.numel() > 1
    keys = gather_keys(context, q.itemsize, TILE_BYTES)
    launch(total_kernel, grid, config, *arguments, keys, every_counter)
