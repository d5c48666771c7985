"""The FlashAttention loop over a paged cache, for prefill, decode and block-sparse attention.

Options that are off compile away. `work_list.py` defines the rows, items and KV splits it runs.
"""

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_hip

from nsa_kernels.common.addressing import (
    Context,
    Rows,
    pages_of,
    rows,
    scaled,
)
from nsa_kernels.common.block_indices import BlockIndices, list_id_of
from nsa_kernels.common.counters import count_dropped_mass
from nsa_kernels.common.gpus import gpu_of
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import constant, goes_to_ptxas, launch
from nsa_kernels.common.score_mod import ScoreMod, per_head
from nsa_kernels.common.softmax import (
    Softmax,
    load_queries,
    range_check,
    softmax_finalize,
    softmax_init,
    with_fixed_shift,
    with_sink,
)
from nsa_kernels.common.work_list import Item, WorkList, item_rows, kv_split_range, load_item
from nsa_kernels.scheduling.prefixes import load_sharer

from .mask import Mask, visible_keys
from .merge import Partials, store_partial
from .output import Output, store_output
from .tile import FIXED_SHIFT, MASKED, UNMASKED, KVRange, Queries, attend_tile, largest_at_ends

_FEW_TILES = tl.constexpr(8)  # on Hopper, under this many do not pay for finding a shift


@triton.jit
def _where_pointer(condition: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """`tl.where` for pointers. The AMD backend of Triton 3.6 can only choose between integers."""
    return tl.where(condition, first.to(tl.int64), second.to(tl.int64)).to(first.dtype)


@triton.constexpr_function
def _unmasked_kind(rows: int, plain: bool) -> int:
    """Choose whether unmasked tiles have a fixed shift.

    Not with few rows, which wait on memory. ALiBi and unions (not `plain`) often leave a row a tiny
    `row_sum`, so that the tiles would run twice.
    """
    return (FIXED_SHIFT if rows >= 64 and plain else UNMASKED).value


@triton.jit
def _rows_of(
    item: Item, row: tl.tensor, kv_head: tl.tensor, context: Context, sharers: tl.tensor
) -> tuple:
    """`item_rows`, for an item that may be a shared prefix's."""
    token, head, position = item_rows(item, row, kv_head, context.group)
    if sharers is not None:
        token, position = load_sharer(sharers, token)
    return token, head, position


@triton.jit
def _uniform(bound: tl.tensor) -> tl.tensor:
    """Show ptxas that a loop's bound is the same in every lane, which frees many registers."""
    if goes_to_ptxas():
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        bound = tl.inline_asm_elementwise(shuffle, "=r,r", [bound], tl.int32, is_pure=True, pack=1)
    return bound


@triton.jit
def _settled(state: Softmax, WAIT: tl.constexpr) -> Softmax:
    """Wait for a tile's PV. Left in flight, it can make ptxas serialise the loop's matmuls."""
    acc = state.acc
    if WAIT and goes_to_ptxas():
        acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=True, pack=1)
    return Softmax(state.row_max, state.row_sum, acc)


@triton.jit
def _item_and_head(context: Context, indices: BlockIndices) -> tuple:
    """Map the program id to a work item and a KV head.

    With the head changing fastest, programs that share K/V meet on one die of an AMD GPU. Where one
    L2 serves all programs, query blocks gather from one head at a time, so that it stays in L2.
    """
    program, items = tl.program_id(0), tl.num_programs(0) // context.k.heads
    index, kv_head = program // context.k.heads, program % context.k.heads
    if indices.query_block > 1 and not is_hip():
        index, kv_head = program % items, program // items
    return index, kv_head


@triton.jit
def attend_kernel(
    out: Output,
    partials: Partials,
    q: Rows,
    context: Context,
    mask: Mask,
    score_mod: ScoreMod,
    indices: BlockIndices,
    work: WorkList,
    sharers: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PEEL: tl.constexpr,
    LDS_KEY: tl.constexpr,  # unread, but part of Triton's cache key: see `call_triton`
) -> None:
    """One program runs one item for one KV head: softmax(q k) v over the item's KV split.

    It reads only keys that one of its rows sees, so the rest of the cache may hold anything.

    With `Prefixes.sharers`, the items are those of shared prefixes. Their rows then come from
    several requests, and their results are always partial.
    """
    index, kv_head = _item_and_head(context, indices)
    item = load_item(work.items, index)
    if index >= tl.load(work.counts):
        return

    row = tl.arange(0, ROWS)
    token, head, position = _rows_of(item, row, kv_head, context, sharers)
    first, last = visible_keys(mask, context, item, token, position)
    table = item.query_start if context.block_table is None else pages_of(context, item.request)
    selected, blocks, members, bit = None, None, None, None
    if indices.cache_blocks is not None:
        selected, list_id = item.list_index >= 0, list_id_of(item, kv_head, context)
        dropped = tl.load(indices.dropped + list_id, selected, other=0)
        if indices.members is None and indices.rule is not None:
            selected = dropped > 0
        blocks = indices.blocks + list_id * indices.capacity
        table = _where_pointer(selected, indices.cache_blocks + list_id * indices.capacity, table)
        last = tl.where(selected, position - dropped * context.block, last)
        if indices.members is not None:
            members = indices.members + list_id * indices.capacity
            bit = 1 << (token - item.query_start) % indices.query_block
    drawn = selected if indices.rule is None else None
    kv = KVRange(table, selected, blocks, members, drawn, kv_head, tl.min(first), tl.max(last) + 1)
    # The tiles that every row sees. On AMD, reducing later would take LDS beside that of q.
    seen_from, seen_to = tl.cdiv(tl.max(first), KEYS), (tl.min(last) + 1) // KEYS
    # Rows are narrowed together, so an overflow in one sharer would reach other requests.
    NARROW: tl.constexpr = sharers is None and not context.dequantizes_once and not context.packed
    q_tile, qk_scale = load_queries(q, token, head, context.k, score_mod.scale, NARROW)
    window_start = first if mask.window > 0 else None
    rest, rest_scale = None, None
    if context.rest is not None:
        later = Rows(
            q.base + context.k.dim * q.dim_stride, q.token_stride, q.head_stride, q.dim_stride
        )
        rest, own_scale = load_queries(later, token, head, context.rest, score_mod.scale, NARROW)
        if rest.dtype != q.base.dtype.element_ty:  # each part was narrowed by itself
            rest_scale = own_scale / qk_scale
    queries = Queries(q_tile, qk_scale, head, position, window_start, last, bit, rest, rest_scale)

    state, unread = softmax_init(ROWS, context.v.padded_dim), tl.zeros([ROWS], tl.float32)

    # Tiles [inner, outer) need no mask, and PEEL gives them a loop of their own.
    first_key = kv.begin
    if indices.cache_blocks is None:  # only exact attention shares prefixes
        first_key = tl.maximum(first_key, item.first_key)
    begin, end = kv_split_range(item, first_key // KEYS, tl.cdiv(kv.end, KEYS))
    begin, end = _uniform(begin), _uniform(end)
    inner, outer = begin, begin
    PLAIN: tl.constexpr = score_mod.alibi_slopes is None and indices.members is None
    KIND: tl.constexpr = _unmasked_kind(ROWS, PLAIN)
    FIXED: tl.constexpr = PEEL and KIND == FIXED_SHIFT
    WAIT: tl.constexpr = FIXED and context.k.padded_dim <= 128  # a wider head's program runs alone
    if PEEL:
        inner = tl.minimum(tl.maximum(seen_from, begin), end)
        outer = tl.minimum(tl.maximum(seen_to, inner), end)
        if FIXED and goes_to_ptxas():
            outer = tl.where(outer - inner >= _FEW_TILES, outer, inner)
        inner, outer = _uniform(inner), _uniform(outer)
        if not FIXED or inner < outer:
            if FIXED:
                largest = largest_at_ends(queries, kv, context, score_mod, seen_from, seen_to, KEYS)
                state = with_fixed_shift(state, largest, q_tile.dtype)
            for tile in range(inner, outer):
                start = tile * KEYS
                state, unread = attend_tile(
                    state, unread, queries, kv, context, score_mod, start, KEYS, KIND
                )
                state = _settled(state, WAIT)
            if FIXED:
                in_range, state = range_check(state, q_tile.dtype, out.rows is not None)
                outer = tl.where(in_range, outer, inner)  # or else the masked loop reruns them
                unread = tl.where(in_range, unread, 0.0)
        outer = _uniform(outer)
    # After a branch, ptxas serialises the matmuls of a loop that may be empty.
    if not (FIXED and goes_to_ptxas()) or begin < end - (outer - inner):
        for edge in range(begin, end - (outer - inner)):
            start = (edge + tl.where(edge >= inner, outer - inner, 0)) * KEYS
            state, unread = attend_tile(
                state, unread, queries, kv, context, score_mod, start, KEYS, MASKED
            )
            state = _settled(state, WAIT)

    # Reload the item, so that the rows' addresses take no registers during the loops.
    tl.debug_barrier()
    item = load_item(work.items, index)
    token, head, position = item_rows(item, row, kv_head, context.group)
    unread_shift = state.row_max
    if score_mod.sinks is not None:
        sink = tl.where(item.kv_split == 0, per_head(score_mod.sinks, head), -float("inf"))
        state = with_sink(state, sink)
    result, row_lse = softmax_finalize(state)
    result, valid = scaled(result, context.v), row < item.rows
    dropped_mass = unread * tl.exp2(unread_shift - row_lse)
    if sharers is None and item.kv_splits == 1:
        store_output(out, context, token, head, result, row_lse, valid)
        if out.counters is not None:
            drew = valid & (item.list_index >= 0)
            count_dropped_mass(out.counters + out.histogram, dropped_mass, drew)
    else:
        slot = item.partial * context.k.heads + kv_head
        store_partial(partials, slot, result, row_lse, valid, dropped_mass)


def _is_fp8_on_amd(q: torch.Tensor, context: Context) -> bool:
    return context.k.base.itemsize == 1 and q.itemsize == 2 and gpu_of(q.device).is_amd


def attend(
    out: Output,
    q: torch.Tensor,
    context: Context,
    mask: Mask,
    score_mod: ScoreMod,
    indices: BlockIndices,
    work: WorkList,
    partials: Partials,
    config: KernelConfig,
    sharers: torch.Tensor | None = None,
) -> None:
    """Launch attention over a work list. Split jobs leave their results in `partials`."""
    costly = config.rows >= 64 or context.packed.value  # to convert in every wave
    if config.stages == 1 and costly and _is_fp8_on_amd(q, context):
        context = context._replace(dequantizes_once=constant(True))
    grid = (work.items.shape[0] * context.k.heads.value,)
    arguments = out, partials, rows(q), context, mask, score_mod, indices, work, sharers
    constants = config.rows, config.keys, config.peel, config.lds
    launch(attend_kernel, grid, config, *arguments, *constants)
