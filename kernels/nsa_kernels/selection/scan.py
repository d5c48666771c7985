"""The scan of sparse decode: estimate each token's weight from the sketches, and toss its coin.

A byte of a sketch's codes holds one channel of four tokens, its four *planes*. A plane is masked in
place and never unpacked, and each takes one int8 product with the queries.

A tile has a row for each block, or for each half of its rows of codes. The loop goes down those, so
a block's page, mean and step are read once. The tile's columns are *slots* times the heads that
draw together. A slot is one plane for one query, and the query is zero in the other planes'
products, so these add up in one accumulator. Planes that do not fit take further *passes*.

The result is a *mark* of four bits for each query and token: 0, or if drawn, its rarity + 1. A
*word* holds the marks of a run of tokens, with the first in its lowest bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from nsa_kernels.cache.sketch import BLOCK, CODE_ROWS, HALF_MAX, Sketches, sketch_pointers
from nsa_kernels.common.addressing import (
    Context,
    Rows,
    load_columns,
    load_tile,
    pages_of,
    row_pointers,
    scaled,
)
from nsa_kernels.common.draw_rule import (
    COIN_STEP,
    GAIN,
    MOST_RARITY,
    ROUNDING_ERROR,
    TEAM,
    DrawRule,
    budget_at,
    coins,
    rarity_of,
    wins,
)
from nsa_kernels.common.score_mod import LOG2_E, ScoreMod, modified
from nsa_kernels.common.work_list import Item, item_rows

from .codes import planes_of
from .totals import CODE_SUM, FACTS, NORM, SCALE, Prepared, load_total, prepared_row

PLANES = tl.constexpr(4)


class Tile(NamedTuple):
    """How the scan's rows and columns are made up."""

    blocks: tl.constexpr
    rows_per_block: tl.constexpr  # 1 or 2
    burst: tl.constexpr  # the rows of codes that a step of the loop loads
    planes: tl.constexpr  # of one pass
    queries: tl.constexpr
    heads: tl.constexpr  # padded


class Scorers(NamedTuple):
    """The job's queries, by column. Logits are in base 2."""

    codes: tl.tensor  # [dim, columns] int8, rotated
    half: tl.tensor  # [dim, columns] float16
    qk_scale: tl.tensor
    unit: tl.tensor  # [columns] the logit of one unit of a product, if the block's step is 1
    code_sum: tl.tensor  # [columns]
    noise: tl.tensor  # [columns] likewise for a step of 1
    bar: tl.tensor  # [columns] the logit from which a token is certain to be drawn
    plane: tl.tensor  # [columns] within the pass
    head: tl.tensor  # [columns]
    position: tl.tensor  # [columns]


@triton.constexpr_function
def _inner_heads(slots: int, heads: int) -> int:
    """Columns are [outer heads, slots, inner heads], which leaves a slot's heads in few threads."""
    return heads if is_hip() else min(heads, max(8 // slots, 2))


@triton.jit
def load_scorers(
    prepared: Prepared,
    q: Rows,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    item: Item,
    kv_head: tl.tensor,
    tile: Tile,
) -> Scorers:
    DIM: tl.constexpr = context.k.padded_dim
    HEADS: tl.constexpr = min(context.group, TEAM)
    SLOTS: tl.constexpr = tile.planes * tile.queries
    INNER: tl.constexpr = _inner_heads(SLOTS, tile.heads)
    column = tl.arange(0, SLOTS * tile.heads)
    slot, member = column // INNER % SLOTS, column // (SLOTS * INNER) * INNER + column % INNER
    row = slot % tile.queries * HEADS + tl.minimum(member, HEADS - 1)
    token, head, position = item_rows(item, row, kv_head, context.group)
    place = prepared_row(prepared, context, item, kv_head, row)

    codes = tl.load(prepared.codes + place[None, :] * DIM + tl.arange(0, DIM)[:, None])
    queries = load_columns(row_pointers(q, token, head, DIM), None, context.k).to(tl.float32)
    half = tl.minimum(tl.maximum(queries, -HALF_MAX), HALF_MAX).to(tl.float16)
    facts, qk_scale = prepared.facts + place * FACTS, scaled(score_mod.scale * LOG2_E, context.k)
    RUN: tl.constexpr = context.k.dim & -context.k.dim  # a step is stored over its square root
    return Scorers(
        codes,
        half,
        qk_scale,
        tl.load(facts + SCALE) * (qk_scale * GAIN),
        tl.load(facts + CODE_SUM),
        tl.load(facts + NORM) * (qk_scale * (ROUNDING_ERROR * RUN**0.5)),
        load_total(facts) - tl.log2(budget_at(position, rule)),
        slot // tile.queries,
        head,
        position,
    )


@triton.jit
def _products(
    codes: tl.tensor, scorers: Scorers, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """q . codes [rows, columns], where a column takes the bits of its plane of the pass.

    A plane is the planes up to it, less those before it. So the last of four needs no mask.
    """
    products = tl.zeros([codes.shape[0], scorers.plane.shape[0]], tl.int32)
    for nth in tl.static_range(COUNT):
        queries = scorers.codes
        if COUNT > 1:
            plane = scorers.plane[None, :]
            queries = tl.where(plane == nth, queries, tl.where(plane == nth + 1, -queries, 0))
        products = tl.dot(planes_of(codes, FIRST, nth + 1), queries, products, out_dtype=tl.int32)
    return products


@triton.jit
def _tossed(word: tl.tensor, log_chance: tl.tensor, coin: tl.tensor) -> tl.tensor:
    """Shift one more token's mark into the top of each word."""
    rarity = rarity_of(log_chance, MOST_RARITY)
    mark = tl.where(wins(coin, rarity), rarity + 1, 0).to(word.dtype)
    return word >> 4 | mark << (word.dtype.primitive_bitwidth - 4)


@triton.jit
def _toss_row(
    words: tl.tuple,
    codes: tl.tensor,
    token: tl.tensor,
    coin: tl.tensor,
    centre: tl.tensor,
    unit: tl.tensor,
    scorers: Scorers,
    score_mod: ScoreMod,
    tile: Tile,
) -> tuple:
    """Add a row of codes to each pass's words. `token` and `coin` are those of its first plane."""
    SLOTS: tl.constexpr = tile.planes * tile.queries
    INNER: tl.constexpr = _inner_heads(SLOTS, tile.heads)
    tossed = ()  # type: tuple
    for FIRST in tl.static_range(0, PLANES, tile.planes):
        # A product counts levels from 0, times 4 ** plane. The last plane's count from -2.
        plane = (FIRST + scorers.plane)[None, :]
        zero = centre + unit * (tl.where(plane == 3, 0.5, -1.5) * scorers.code_sum[None, :])
        if score_mod.softcap is None and score_mod.alibi_slopes is None:
            zero -= scorers.bar[None, :]  # once, outside the loop
        products = _products(codes, scorers, FIRST, tile.planes).to(tl.float32)
        above = products * (unit * tl.exp2(plane * -2.0)) + zero
        if score_mod.softcap is not None or score_mod.alibi_slopes is not None:
            distance = scorers.position[None, :] - (token + plane * CODE_ROWS)
            above = modified(above, score_mod, scorers.head[None, :], distance)
            above -= scorers.bar[None, :]
        above = tl.reshape(above, [codes.shape[0], tile.heads // INNER, SLOTS, INNER])
        own_coin = coin + tl.full([], FIRST * CODE_ROWS, tl.uint32) * COIN_STEP
        tossed += (_tossed(words[FIRST // tile.planes], tl.max(tl.max(above, 3), 1), own_coin),)
    return tossed


@triton.jit
def _with_forced(
    word: tl.tensor, first: tl.tensor, position: tl.tensor, rule: DrawRule
) -> tl.tensor:
    """Make the forced tokens certain, and drop those after `position`. `first` is a word's token.

    So what the scan made of a block with no sketch yet does not matter.
    """
    TOKENS: tl.constexpr = word.dtype.primitive_bitwidth // 4
    is_forced = first < rule.sink_blocks * BLOCK
    is_forced |= first >= (position + 1 - rule.local) & -BLOCK
    unseen = tl.minimum(tl.maximum(first + (TOKENS - 1) - position, 0), TOKENS - 1)
    certain = tl.full([], 16**TOKENS // 15, word.dtype) >> (4 * unseen).to(word.dtype)
    return tl.where(first <= position, tl.where(is_forced, certain, word), 0)


@triton.jit
def scan_tile(
    marks: tl.tensor,
    scorers: Scorers,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    item: Item,
    kv_head: tl.tensor,
    first_block: tl.tensor,
    tile: Tile,
) -> None:
    """Draw from the KV split's next blocks. `marks` [slots] points to each query's for them."""
    ROWS: tl.constexpr = tile.blocks * tile.rows_per_block
    RUN: tl.constexpr = CODE_ROWS // tile.rows_per_block  # the tokens of a word
    WORD: tl.constexpr = tl.uint64 if RUN == 16 else tl.uint32
    SLOTS: tl.constexpr = tile.planes * tile.queries
    PAGE_BLOCKS: tl.constexpr = context.k.page_size // BLOCK
    row, slot = tl.arange(0, ROWS), tl.arange(0, SLOTS)
    nth_block, first_row = row // tile.rows_per_block, row % tile.rows_per_block * RUN
    block = first_block + nth_block * item.kv_splits
    read = tl.minimum(block, (item.seq_len - 1) // BLOCK).to(tl.uint32)
    page = tl.load(pages_of(context, item.request) + read // PAGE_BLOCKS)
    codes_at, mean_at, step_at = sketch_pointers(
        sketches, page, read % PAGE_BLOCKS, kv_head, context.k.dim
    )
    channel = tl.arange(0, context.k.padded_dim)[None, :]
    codes_at = (codes_at + first_row * context.k.dim)[:, None] + channel

    step = tl.load(step_at)[:, None]
    noise = step * scorers.noise[None, :]
    centre = tl.dot(load_tile(mean_at[:, None] + channel, None, context.k), scorers.half)
    centre = centre * scorers.qk_scale + noise * noise * (1 / LOG2_E)
    unit, start = step * scorers.unit[None, :], (block * BLOCK + first_row)[:, None]
    in_block = (slot // tile.queries * CODE_ROWS)[None, :]
    position = item_rows(item, slot % tile.queries * context.group, kv_head, context.group)[2]
    position = tl.where(slot % tile.queries * context.group < item.rows, position, -1)
    coin = coins(start + in_block, position[None, :])

    words = (tl.zeros([ROWS, SLOTS], WORD),) * (PLANES // tile.planes)
    for first in range(0, RUN, tile.burst):
        for later in tl.static_range(tile.burst):
            codes = load_tile(codes_at + (first + later) * context.k.dim, None, context.k)
            token = start + first + later
            words = _toss_row(
                words,
                codes,
                token,
                coin + tl.cast(first + later, tl.uint32) * COIN_STEP,
                centre,
                unit,
                scorers,
                score_mod,
                tile,
            )

    for FIRST in tl.static_range(0, PLANES, tile.planes):
        token = in_block + FIRST * CODE_ROWS
        word = _with_forced(words[FIRST // tile.planes], start + token, position[None, :], rule)
        place = ((nth_block * BLOCK + first_row)[:, None] + token) // RUN
        tl.store(marks.to(tl.pointer_type(WORD))[None, :] + place, word)
