"""Read sketches, and the queries that estimate logits from them, for decode and prefill alike."""

from typing import NamedTuple

import triton
import triton.language as tl

from nsa_kernels.cache.sketch import BLOCK, CODE_ROWS, HALF_MAX, Sketches, hadamard, sketch_pointers
from nsa_kernels.common.addressing import Context, Paged, Rows, load_tile, row_pointers, scaled
from nsa_kernels.common.launch import goes_to_ptxas
from nsa_kernels.common.score_mod import LOG2_E, ScoreMod
from nsa_kernels.common.work_list import Item, item_rows

ROUNDING_ERROR = tl.constexpr(0.35)
"""Rounding a key to 2 bits errs by this much of the step in each channel, as a root mean square.

So the *noise* in an estimated logit is this times |q| * step * scale.
"""


class SampledQueries(NamedTuple):
    """The rows of q that score: int8 for a sketch's codes, and float16 for its mean."""

    codes: tl.tensor  # [rows, dim] int8, rotated
    scale: tl.tensor  # [rows] the quantisation scale of `codes`
    code_sum: tl.tensor  # [rows]
    half: tl.tensor  # [rows, dim] float16
    head: tl.tensor  # [rows]
    position: tl.tensor  # [rows]
    qk_scale: tl.tensor  # from q . k to a base-2 logit


@triton.constexpr_function
def _and_on_four_bytes(mask: int) -> str:
    return f"and.b32 $0, $1, {mask * 0x01010101:#x};"


@triton.jit
def planes_of(codes: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr = 1) -> tl.tensor:
    """Keep those planes of each byte, in place. For NVIDIA, Triton would take each word apart."""
    MASK: tl.constexpr = (4**COUNT - 1) * 4**FIRST
    if MASK == 0xFF:
        return codes
    elif goes_to_ptxas():
        return tl.inline_asm_elementwise(
            _and_on_four_bytes(MASK), "=r,r", [codes], tl.int8, True, 4
        )
    else:
        return codes & (MASK + 128) % 256 - 128


@triton.jit
def quantise(q: tl.tensor, keys: Paged) -> tuple:
    """Rotate the queries [rows, dim] and quantise them to int8. Also return each row's scale."""
    rotated = hadamard(q, keys.dim)
    scale = tl.maximum(tl.max(tl.abs(rotated), 1), 1e-30) * (1 / 127)
    return tl.floor(tl.div_rn(rotated, scale[:, None]) + 0.5).to(tl.int8), scale


@triton.jit
def load_sampled_queries(
    q: Rows, context: Context, score_mod: ScoreMod, item: Item, row: tl.tensor, kv_head: tl.tensor
) -> SampledQueries:
    token, head, position = item_rows(item, row, kv_head, context.group)
    pointers = row_pointers(q, token, head, context.k.padded_dim)
    queries = load_tile(pointers, None, context.k).to(tl.float32)
    codes, scale = quantise(queries, context.k)
    half = tl.minimum(tl.maximum(queries, -HALF_MAX), HALF_MAX).to(tl.float16)
    qk_scale = scaled(score_mod.scale * LOG2_E, context.k)
    code_sum = tl.sum(codes.to(tl.int32), 1)
    return SampledQueries(codes, scale, code_sum, half, head, position, qk_scale)


@triton.jit
def _pointers(
    sketches: Sketches, context: Context, table: tl.tensor, kv_head: tl.tensor, block: tl.tensor
) -> tuple:
    PAGE_BLOCKS: tl.constexpr = context.k.page_size // BLOCK
    page = tl.load(table + block // PAGE_BLOCKS)
    return sketch_pointers(sketches, page, block % PAGE_BLOCKS, kv_head, context.k.dim)


@triton.jit
def blocks_in(span: tl.tuple, offset: tl.tensor) -> tl.tensor:
    """A span is a first block, an end, and the block to read in the place of those past it."""
    first, end, fallback = span
    return tl.where(first + offset < end, first + offset, fallback)


@triton.jit
def load_steps(
    sketches: Sketches, context: Context, table: tl.tensor, kv_head: tl.tensor, block: tl.tensor
) -> tl.tensor:
    return tl.load(_pointers(sketches, context, table, kv_head, block)[2])


@triton.jit
def load_sketches(
    sampled: SampledQueries,
    sketches: Sketches,
    context: Context,
    table: tl.tensor,
    kv_head: tl.tensor,
    span: tl.tuple,
    BLOCKS: tl.constexpr,
) -> tuple:
    """Return the codes of the span's first `BLOCKS` blocks, and q . mean [BLOCKS, rows]."""
    channel = tl.arange(0, context.k.padded_dim)[None, :]
    code_row = tl.arange(0, BLOCKS * CODE_ROWS)
    block = blocks_in(span, code_row // CODE_ROWS)
    codes_at = _pointers(sketches, context, table, kv_head, block)[0]
    codes_at += code_row % CODE_ROWS * context.k.dim
    codes = load_tile(codes_at[:, None] + channel, None, context.k)
    mean_at = _pointers(sketches, context, table, kv_head, blocks_in(span, tl.arange(0, BLOCKS)))[1]
    return codes, tl.dot(load_tile(mean_at[:, None] + channel, None, context.k), sampled.half.T)
