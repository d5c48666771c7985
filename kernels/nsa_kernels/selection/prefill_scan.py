"""The second kernel of sparse prefill: estimate each block's weight from the sketches."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.cache.sketch import BLOCK, CODE_ROWS, HALF_MAX, Sketches, sketch_pointers
from nsa_kernels.common.addressing import (
    Context,
    Rows,
    load_tile,
    pages_of,
    row_pointers,
    rows,
    scaled,
)
from nsa_kernels.common.draw_rule import (
    GAIN,
    ROUNDING_ERROR,
    SAMPLED_QUERIES,
    DrawRule,
    first_local_block,
)
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.score_mod import LOG2_E, ScoreMod, modified
from nsa_kernels.common.work_list import Item, WorkList, item_rows, kv_split_range, load_item

from .codes import planes_of, quantise
from .prefill_totals import sampled_row, sums_of
from .totals import load_total

_LOG2_BLOCK = tl.constexpr(BLOCK.value.bit_length() - 1)


class Weights(NamedTuple):
    """The workspace for the blocks' weights, [query blocks, kv_heads, parts, blocks] float32.

    A part is the sum over some of the sampled rows. Query blocks that do not fit are taken in
    further passes.
    """

    base: tl.tensor
    blocks: int
    parts: tl.constexpr


class _Samples(NamedTuple):
    """The sampled rows of q. Logits are in base 2."""

    codes: tl.tensor  # [dim, rows] int8, rotated
    half: tl.tensor  # [dim, rows] float16
    qk_scale: tl.tensor
    code_sum: tl.tensor  # [rows]
    unit: tl.tensor  # [rows] the logit of one unit of `_max_products`, if the block's step is 1
    margin: tl.tensor  # [rows] likewise for a step of 1
    head: tl.tensor  # [rows]
    position: tl.tensor  # [rows]


@triton.jit
def _load_samples(
    q: Rows, context: Context, score_mod: ScoreMod, item: Item, row: tl.tensor, kv_head: tl.tensor
) -> _Samples:
    token, head, position = item_rows(item, row, kv_head, context.group)
    pointers = row_pointers(q, token, head, context.k.padded_dim)
    queries = load_tile(pointers, None, context.k).to(tl.float32)
    codes, scale = quantise(queries, context.k)
    half = tl.minimum(tl.maximum(queries, -HALF_MAX), HALF_MAX).to(tl.float16)
    qk_scale = scaled(score_mod.scale * LOG2_E, context.k)
    RUN: tl.constexpr = context.k.dim & -context.k.dim  # a step is stored over its square root
    variance = tl.sum(queries * queries, 1) * (ROUNDING_ERROR**2 * RUN)
    return _Samples(
        codes.T,
        half.T,
        qk_scale,
        tl.sum(codes.to(tl.int32), 1),
        scale * (qk_scale * (GAIN / 64)),
        variance * (qk_scale * qk_scale / LOG2_E),
        head,
        position,
    )


@triton.jit
def _pointers(
    sketches: Sketches, context: Context, table: tl.tensor, kv_head: tl.tensor, block: tl.tensor
) -> tuple:
    PAGE_BLOCKS: tl.constexpr = context.k.page_size // BLOCK
    page = tl.load(table + block // PAGE_BLOCKS)
    return sketch_pointers(sketches, page, block % PAGE_BLOCKS, kv_head, context.k.dim)


@triton.jit
def _max_products(codes: tl.tensor, samples: _Samples) -> tl.tensor:
    """For each row of codes, 64 times the largest q . level of its four tokens.

    Each 2-bit level is masked in place and never unpacked. The product is shifted instead.
    """
    q, q_sum = samples.codes, samples.code_sum[None, :]
    best = tl.dot(planes_of(codes, 0), q) << 6
    best = tl.maximum(best, tl.dot(planes_of(codes, 1), q) << 4)
    best = tl.maximum(best, tl.dot(planes_of(codes, 2), q) << 2)
    return tl.maximum(best, tl.dot(planes_of(codes, 3), q) + 128 * q_sum)


@triton.jit
def _estimate(
    samples: _Samples,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    table: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    BLOCKS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tl.tensor:
    """The logit [BLOCKS, rows] of each block from `first`. Those from `end` on repeat the last.

    Each step takes `HEIGHT` rows of codes from each block. With one, no maximum crosses threads.
    """
    channel, row = tl.arange(0, context.k.padded_dim)[None, :], tl.arange(0, BLOCKS * HEIGHT)
    block = tl.minimum(first + row // HEIGHT, end - 1)
    codes_at = _pointers(sketches, context, table, kv_head, block)[0]
    codes_at = (codes_at + row % HEIGHT * context.k.dim)[:, None] + channel
    best = tl.full([BLOCKS * HEIGHT, samples.unit.shape[0]], -(2**30), tl.int32)
    for code_row in range(0, CODE_ROWS, HEIGHT):
        codes = load_tile(codes_at + code_row * context.k.dim, None, context.k)
        best = tl.maximum(best, _max_products(codes, samples))
    if HEIGHT > 1:
        best = tl.max(tl.reshape(best, [BLOCKS, HEIGHT, best.shape[1]]), 1)
    products = (best - 96 * samples.code_sum[None, :]).to(tl.float32)

    block = tl.minimum(first + tl.arange(0, BLOCKS), end - 1)
    _, mean_at, step_at = _pointers(sketches, context, table, kv_head, block)
    centre = tl.dot(load_tile(mean_at[:, None] + channel, None, context.k), samples.half)
    step = tl.load(step_at)[:, None]
    peak = products * samples.unit[None, :] * step
    logit = centre * samples.qk_scale + tl.maximum(peak, _LOG2_BLOCK)
    logit += step * step * samples.margin[None, :]
    distance = samples.position[None, :] - (block * BLOCK + BLOCK - 1)[:, None]
    return modified(logit, score_mod, samples.head[None, :], distance)


@triton.jit(do_not_specialize=["first_query_block", "end_query_block"])
def prompt_scan_kernel(
    weights: Weights,
    sums: tl.tensor,
    q: Rows,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    work: WorkList,
    first_query_block: int,
    end_query_block: int,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LDS_KEY: tl.constexpr,  # unread, but part of Triton's cache key: see `call_triton`
) -> None:
    """One program weighs one KV split of a query block for one KV head, by `ROWS` samples.

    It reads only blocks that were complete before the query block's first query.
    """
    index, kv_head = tl.program_id(0) // context.k.heads, tl.program_id(0) % context.k.heads
    item = load_item(work.items, index)
    in_pass = (item.list_index >= first_query_block) & (item.list_index < end_query_block)
    if (index >= tl.load(work.counts)) | ~in_pass:
        return

    sample = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row = sampled_row(item, sample, context.group)
    samples = _load_samples(q, context, score_mod, item, row, kv_head)
    total = load_total(sums_of(sums, context, item, kv_head, sample))
    total = tl.where(sample < SAMPLED_QUERIES * context.group, total, float("inf"))

    table = pages_of(context, item.request)
    end = first_local_block(item_rows(item, 0, kv_head, context.group)[2], rule, BLOCK)
    part = ((item.list_index - first_query_block) * context.k.heads + kv_head) * weights.parts
    out = weights.base + (part + tl.program_id(1)) * weights.blocks + tl.arange(0, BLOCKS)
    first_tile, end_tile = kv_split_range(item, 0, tl.cdiv(end, BLOCKS))
    for tile in range(first_tile, end_tile):
        first = tile * BLOCKS
        logit = _estimate(
            samples, sketches, context, score_mod, table, kv_head, first, end, BLOCKS, HEIGHT
        )
        tl.store(out + first, tl.sum(1 / (1 + tl.exp2(total[None, :] - logit)), 1))


def parts_of(group: int, config: KernelConfig) -> int:
    """How many programs share the sampled rows."""
    return triton.cdiv(SAMPLED_QUERIES.value * group, config.rows)


def height_of(config: KernelConfig) -> int:
    """The rows of codes that a step takes from each block, so that each warp has 16 rows."""
    return min(max(16 * config.warps * BLOCK.value // config.keys, 1), CODE_ROWS.value)


def weigh_blocks(
    weights: Weights,
    sums: torch.Tensor,
    q: torch.Tensor,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    work: WorkList,
    query_blocks: range,
    config: KernelConfig,
) -> None:
    grid = len(work.items) * context.k.heads.value, weights.parts.value
    arguments = weights, sums, rows(q), sketches, context, score_mod, rule, work
    constants = config.rows, config.keys // BLOCK.value, height_of(config), config.lds
    bounds = query_blocks.start, query_blocks.stop
    launch(prompt_scan_kernel, grid, config, *arguments, *bounds, *constants)
