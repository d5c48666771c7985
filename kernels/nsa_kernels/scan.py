"""Estimate each block's largest logit from its sketch."""

import torch
import triton
import triton.language as tl

from .addressing import Context, Paged, Rows, load_tile, pages_of, row_pointers, rows, scaled
from .lists import Selection, candidates_end
from .sketch import BLOCK, CODE_ROWS, HALF_MAX, Sketches, hadamard, sketch_pointers
from .softmax import LOG2_E, Logits, alibi, soft_capped
from .tiles import Tile, launch
from .topk import Estimates
from .worklist import WorkList, chunk_range, item_rows, load_item


@triton.jit
def _quantise(q: tl.tensor, keys: Paged) -> tuple:
    """The rotated queries [rows, dim] as int8, and what a unit of each row is worth."""
    rotated = hadamard(q, keys.dim)
    unit = tl.maximum(tl.max(tl.abs(rotated), 1), 1e-30) / 127
    return tl.floor(rotated / unit[:, None] + 0.5).to(tl.int8), unit


@triton.jit
def _largest_products(codes: tl.tensor, q: tl.tensor, q_sum: tl.tensor) -> tl.tensor:
    """64 times the largest q . level of the four tokens in each row of codes.

    A pair of bits is masked where it lies, and its product is shifted in its place.
    """
    best = tl.dot(codes & 0x03, q) << 6
    best = tl.maximum(best, tl.dot(codes & 0x0C, q) << 4)
    best = tl.maximum(best, tl.dot(codes & 0x30, q) << 2)
    return tl.maximum(best, tl.dot(codes & -0x40, q) + 128 * q_sum[None, :])


@triton.jit(do_not_specialize=["first_query", "end_query"])
def scan_kernel(
    estimates: Estimates,
    q: Rows,
    store: Sketches,
    context: Context,
    logits: Logits,
    selection: Selection,
    work: WorkList,
    first_query: int,
    end_query: int,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    LDS: tl.constexpr,
) -> None:
    """One program scores a chunk of one query's blocks for one KV head, `BLOCKS` at a time.

    It reads only complete blocks of its own request. A block's estimate does not depend on how
    the batch was cut.
    """
    PAGE_BLOCKS: tl.constexpr = context.k.page_size // BLOCK
    index, kv_head = tl.program_id(0) // context.k.heads, tl.program_id(0) % context.k.heads
    item = load_item(work.items, index)
    in_round = (item.selection >= first_query) & (item.selection < end_query)
    if (index >= tl.load(work.counts)) | ~in_round:
        return

    lane = tl.arange(0, ROWS)
    token, head, _positions = item_rows(item, lane, kv_head, context.group)
    position = item_rows(item, 0, kv_head, context.group)[2]
    queries = load_tile(row_pointers(q, token, head, context.k.padded_dim), None, context.k).to(
        tl.float32
    )
    q_codes, unit = _quantise(queries, context.k)
    q_sum = tl.sum(q_codes.to(tl.int32), 1)
    q_half = tl.minimum(tl.maximum(queries, -HALF_MAX), HALF_MAX).to(tl.float16)
    factor = scaled(logits.scale * LOG2_E, context.k)

    table = pages_of(context, item.request)
    row = (item.selection - first_query) * context.k.heads * context.group + head
    out = estimates.base + row * estimates.blocks
    channel = tl.arange(0, context.k.padded_dim)[None, :]
    code_row = tl.arange(0, BLOCKS * CODE_ROWS)
    end = candidates_end(position, selection.rule)
    first_tile, end_tile = chunk_range(item, 0, tl.cdiv(end, BLOCKS))
    for tile in range(first_tile, end_tile):
        # Past the end, the last block is scored again.
        block = tl.minimum(tile * BLOCKS + code_row // CODE_ROWS, end - 1)
        page = tl.load(table + block // PAGE_BLOCKS)
        codes_at = sketch_pointers(store, page, block % PAGE_BLOCKS, kv_head, context.k.dim)[0]
        codes_at += code_row % CODE_ROWS * context.k.dim
        codes = load_tile(codes_at[:, None] + channel, None, context.k)
        best = _largest_products(codes, q_codes.T, q_sum)
        best = tl.max(tl.reshape(best, [BLOCKS, CODE_ROWS, ROWS]), 1)
        spread = (best - 96 * q_sum[None, :]).to(tl.float32) * (unit / 64)[None, :]

        block = tl.minimum(tile * BLOCKS + tl.arange(0, BLOCKS), end - 1)
        page = tl.load(table + block // PAGE_BLOCKS)
        _, mean_at, step_at = sketch_pointers(
            store, page, block % PAGE_BLOCKS, kv_head, context.k.dim
        )
        mean = load_tile(mean_at[:, None] + channel, None, context.k)
        estimate = (tl.dot(mean, q_half.T) + tl.load(step_at)[:, None] * spread) * factor

        if logits.softcap is not None:
            estimate = soft_capped(estimate, logits.softcap)
        if logits.alibi_slopes is not None:
            distance = position - (block * BLOCK + BLOCK - 1)
            estimate -= alibi(logits, head[None, :], distance[:, None])
        tl.store(out[None, :] + block[:, None], estimate, lane[None, :] < item.rows)


def scan(
    estimates: Estimates,
    q: torch.Tensor,
    store: Sketches,
    context: Context,
    logits: Logits,
    selection: Selection,
    work: WorkList,
    queries: range,
    tile: Tile,
) -> None:
    grid = (work.items.shape[0] * context.k.heads.value,)
    arguments = estimates, rows(q), store, context, logits, selection, work
    constants = tile.rows, tile.keys // BLOCK.value, tile.lds
    launch(scan_kernel, grid, tile, *arguments, queries.start, queries.stop, *constants)
