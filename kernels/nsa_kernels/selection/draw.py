"""The second kernel of sparse decode: scan the sketches, list the drawn tokens, and attend to them.

A job's queries share the scan, and one list of every token that any of them drew. A KV split takes
every n-th block, so that the splits draw about as many tokens each. It goes through those in
*rounds*, so the workspace is bounded even if every token is drawn.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.attention.merge import Partials, store_partial
from nsa_kernels.attention.output import Output, store_output
from nsa_kernels.cache.sketch import BLOCK, Sketches
from nsa_kernels.common.addressing import (
    Context,
    Rows,
    cache_pointers,
    load_columns,
    load_tile,
    pages_of,
    rows,
    scaled,
)
from nsa_kernels.common.counters import DECODE_SKIPPED, count_dropped_mass
from nsa_kernels.common.draw_rule import TEAM, DrawRule
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import constant, launch
from nsa_kernels.common.score_mod import ScoreMod, modified, per_head
from nsa_kernels.common.softmax import (
    Softmax,
    load_queries,
    softmax_finalize,
    softmax_init,
    softmax_update,
    with_sink,
)
from nsa_kernels.common.work_list import Item, WorkList, item_rows, load_item

from .scan import PLANES, Tile, load_scorers, scan_tile
from .totals import Prepared, gather_keys

WORD_TOKENS = tl.constexpr(8)  # the marks in 32 bits
_MIN_COLUMNS = 16


class Lists(NamedTuple):
    """Each program's workspace for a round. Its tokens are numbered from 0, block after block."""

    marks: tl.tensor  # [programs, queries, capacity / WORD_TOKENS] int32, as `scan.py` describes
    drawn: tl.tensor  # [programs, capacity] int32: the tokens that any query drew
    capacity: int  # the tokens of a round: whole tiles


@triton.jit
def _list_drawn(own: Lists, tiles: tl.tensor, tile: Tile, STAGES: tl.constexpr) -> tuple:
    """List the tokens that have a mark. Return how many they are, and how many marks they have."""
    WORDS: tl.constexpr = tile.blocks * BLOCK // WORD_TOKENS
    end, draws = 0, tl.zeros([WORDS], tl.uint32)
    for nth_tile in tl.range(tiles, num_stages=min(STAGES, 3)):
        # With no wide loads, the words lie across the threads as the stores below need them.
        word = tl.max_contiguous(tl.arange(0, WORDS) + nth_tile * WORDS, 1)
        by_any = tl.zeros([WORDS], tl.uint32)
        for query in tl.static_range(tile.queries):
            marks = tl.load(own.marks + own.capacity // WORD_TOKENS * query + word).to(tl.uint32)
            marks |= marks >> 2
            marked = (marks | marks >> 1) & 0x11111111  # a bit for each token
            by_any, draws = by_any | marked, draws + (marked * 0x11111111 >> 28)
        count = (by_any * 0x11111111 >> 28).to(tl.int32)
        place = end + tl.cumsum(count) - count
        for nth in tl.static_range(WORD_TOKENS):
            is_drawn = by_any >> 4 * nth & 1 != 0
            tl.store(own.drawn + place, word * WORD_TOKENS + nth, is_drawn)
            place += is_drawn
        end += tl.sum(count)
    return end, tl.sum(draws).to(tl.int32)


@triton.jit
def _attend(
    state: Softmax,
    read_sum: tl.tensor,
    own: Lists,
    count: tl.tensor,
    first_block: tl.tensor,
    q: Rows,
    context: Context,
    score_mod: ScoreMod,
    item: Item,
    kv_head: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple:
    """Add the listed tokens. `read_sum` is the softmax's `row_sum` with each counted just once."""
    row, table = tl.arange(0, read_sum.shape[0]), pages_of(context, item.request)
    token, head, position = item_rows(item, row, kv_head, context.group)
    queries, qk_scale = load_queries(q, token, head, context.k, score_mod.scale)
    marks = own.marks
    if QUERIES > 1:
        query = tl.minimum(row, item.rows - 1) // context.group
        marks += (query * (own.capacity // WORD_TOKENS))[:, None]
    for first in tl.range(0, count, KEYS, num_stages=STAGES):
        nth = first + tl.arange(0, KEYS)
        drawn = tl.load(own.drawn + tl.minimum(nth, count - 1)).to(tl.uint32)
        key = (drawn // BLOCK * item.kv_splits + first_block) * BLOCK + drawn % BLOCK
        page, in_page = (
            tl.load(table + key // context.k.page_size)[:, None],
            key % context.k.page_size,
        )
        k = load_columns(cache_pointers(context.k, page, in_page, kv_head), None, context.k)
        v = load_tile(cache_pointers(context.v, page, in_page, kv_head), None, context.v)
        word = tl.load(marks + (drawn // WORD_TOKENS)[None, :])
        mark = word >> (drawn % WORD_TOKENS * 4).to(tl.int32)[None, :] & 15

        logits = tl.dot(queries, k.to(queries.dtype), input_precision="ieee") * qk_scale
        distance = position[:, None] - key.to(tl.int32)[None, :]
        logits = modified(logits, score_mod, head[:, None], distance)
        logits = tl.where((nth < count)[None, :] & (mark > 0), logits, -float("inf"))
        before = state.row_max
        state = softmax_update(state, logits + (mark - 1), 1.0, v.to(queries.dtype))
        read_sum *= tl.exp2(before - state.row_max)
        read_sum += tl.sum(tl.exp2(logits - state.row_max[:, None]), 1)
    return state, read_sum


@triton.jit
def _finish(
    out: Output,
    partials: Partials,
    state: Softmax,
    read_sum: tl.tensor,
    context: Context,
    score_mod: ScoreMod,
    item: Item,
    kv_head: tl.tensor,
) -> None:
    row = tl.arange(0, read_sum.shape[0])
    token, head, _ = item_rows(item, row, kv_head, context.group)
    unread, before = state.row_sum - read_sum, state.row_max
    if score_mod.sinks is not None:
        sink = tl.where(item.kv_split == 0, per_head(score_mod.sinks, head), -float("inf"))
        state = with_sink(state, sink)
    result, row_lse = softmax_finalize(state)
    result, valid = scaled(result, context.v), row < item.rows
    dropped = unread * tl.exp2(before - row_lse)
    if item.kv_splits == 1:
        store_output(out, context, token, head, result, row_lse, valid)
        if out.counters is not None:
            count_dropped_mass(out.counters + out.histogram, dropped, valid)
    else:
        index = item.partial * context.k.heads + kv_head
        store_partial(partials, index, result, row_lse, valid, dropped)


@triton.jit
def _count_skipped(counters: tl.tensor, context: Context, item: Item, draws: tl.tensor) -> None:
    """The first KV split adds every key that the job's queries see, and each takes off its own."""
    queries = tl.cdiv(item.rows, context.group)
    first = item_rows(item, 0, 0, context.group)[2]
    seen = queries.to(tl.int64) * (2 * first + queries + 1) // 2
    teams: tl.constexpr = (context.group + TEAM - 1) // TEAM
    skipped = tl.where(item.kv_split == 0, seen // teams, 0) - draws // teams
    tl.atomic_add(counters + DECODE_SKIPPED, skipped, sem="relaxed")


@triton.jit
def sparse_decode_kernel(
    out: Output,
    partials: Partials,
    lists: Lists,
    prepared: Prepared,
    q: Rows,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    work: WorkList,
    tile: Tile,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    LDS_KEY: tl.constexpr,  # unread, but part of Triton's cache key: see `call_triton`
) -> None:
    """A program runs one item for one KV head, and then more if the programs are too few.

    What a query draws depends neither on how the batch was split, nor on the job's other queries.
    """
    program, words = tl.program_id(0), lists.capacity // WORD_TOKENS
    own = Lists(
        lists.marks + program * tile.queries * words,
        lists.drawn + program * lists.capacity,
        lists.capacity,
    )
    # What is hoisted out of these two loops would hold registers through every stage.
    tasks = tl.load(work.counts) * context.k.heads
    for later in tl.range(0, tasks - program, tl.num_programs(0), num_stages=1, disable_licm=True):
        task = program + later
        item, kv_head = load_item(work.items, task // context.k.heads), task % context.k.heads
        end = item_rows(item, item.rows - 1, kv_head, context.group)[2] // BLOCK + 1
        state, read_sum = softmax_init(ROWS, context.v.padded_dim), tl.zeros([ROWS], tl.float32)
        stride, draws = item.kv_splits * tile.blocks, 0
        most_tiles, all_tiles = (
            own.capacity // (tile.blocks * BLOCK),
            tl.cdiv(end - item.kv_split, stride),
        )
        for first in tl.range(0, all_tiles, most_tiles, num_stages=1, disable_licm=True):
            tiles, first_block = (
                tl.minimum(all_tiles - first, most_tiles),
                item.kv_split + stride * first,
            )
            scorers = load_scorers(prepared, q, context, score_mod, rule, item, kv_head, tile)
            marks = own.marks + tl.arange(0, tile.planes * tile.queries) % tile.queries * words
            for nth in tl.range(tiles, num_stages=1):
                at, block = (
                    marks + nth * (tile.blocks * BLOCK // WORD_TOKENS),
                    first_block + nth * stride,
                )
                scan_tile(
                    at, scorers, sketches, context, score_mod, rule, item, kv_head, block, tile
                )
            tl.debug_barrier()
            count, more = _list_drawn(own, tiles, tile, STAGES)
            tl.debug_barrier()
            state, read_sum = _attend(
                state,
                read_sum,
                own,
                count,
                first_block,
                q,
                context,
                score_mod,
                item,
                kv_head,
                tile.queries,
                KEYS,
                STAGES,
            )
            tl.debug_barrier()
            draws += more

        _finish(out, partials, state, read_sum, context, score_mod, item, kv_head)
        if out.counters is not None:
            _count_skipped(out.counters, context, item, draws)


def queries_per_job(group: int, max_decode_len: int, config: KernelConfig) -> int:
    """How many of a request's queries share a scan and a list."""
    fit = config.rows // triton.next_power_of_2(group) if group <= TEAM.value else 1
    return min(max(fit, 1), triton.next_power_of_2(max_decode_len))


def _tile(context: Context, queries: int, config: KernelConfig) -> Tile:
    dim, heads = context.k.padded_dim.value, min(context.group.value, TEAM.value)
    heads, blocks = triton.next_power_of_2(heads), config.keys // BLOCK.value
    # Each plane of a pass takes a copy of the queries, and wide ones are large.
    planes = max(1, min(PLANES.value, 512 // dim, _MIN_COLUMNS // (queries * heads)))
    return Tile(
        constant(blocks),
        rows_per_block=constant(1 if blocks >= 16 * config.warps else 2),  # a warp takes 16 rows
        burst=constant(2 if dim <= 128 else 1),  # so that memory is read in runs of 256 bytes
        planes=constant(planes),
        queries=constant(queries),
        heads=constant(max(heads, _MIN_COLUMNS // (planes * queries))),
    )


def draw_and_attend(
    out: Output,
    partials: Partials,
    lists: Lists,
    prepared: Prepared,
    q: torch.Tensor,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    rule: DrawRule,
    work: WorkList,
    config: KernelConfig,
) -> None:
    """Launch one program for each list. Split jobs leave their results in `partials`."""
    programs, queries, _ = lists.marks.shape
    arguments = out, partials, lists, prepared, rows(q), sketches, context, score_mod, rule, work
    keys = gather_keys(context, q.itemsize, config.warps * (4 << 10))
    keys = min(2 * keys if keys >= 16 * config.warps else keys, 64)  # narrow heads leave room
    constants = _tile(context, queries, config), config.rows, keys, min(config.stages, 4)
    launch(sparse_decode_kernel, (programs,), config, *arguments, *constants, config.lds)
