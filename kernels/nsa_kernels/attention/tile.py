"""One step of the attention loop: find a tile of keys, and add it to the online softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from nsa_kernels.cache.packed_latents import load_packed
from nsa_kernels.common.addressing import (
    Context,
    cache_pointers,
    dequantized,
    load_columns,
    load_tile,
)
from nsa_kernels.common.block_indices import RARITY_SHIFT
from nsa_kernels.common.launch import goes_to_ptxas
from nsa_kernels.common.score_mod import ScoreMod, alibi, soft_capped
from nsa_kernels.common.softmax import Softmax, softmax_update, softmax_update_fixed

# The kinds of K/V tile. The last two need no mask, and the last has no running maximum either.
MASKED, UNMASKED, FIXED_SHIFT = map(tl.constexpr, range(3))


class Queries(NamedTuple):
    tile: tl.tensor  # [rows, dim]
    qk_scale: tl.tensor  # from q . k to a base-2 logit
    head: tl.tensor  # [rows]
    position: tl.tensor  # [rows]
    first: tl.tensor  # [rows] the first visible key, or None for key 0
    last: tl.tensor  # [rows] the last visible key
    bit: tl.tensor  # [rows] the query's bit in `BlockIndices.members`, or None
    rest: tl.tensor  # [rows, dim] the channels of `Context.rest`, or None
    rest_scale: tl.tensor  # their `qk_scale` over that of the others, or None if that is 1


class KVRange(NamedTuple):
    """The keys that one program walks: a request's, or its selected blocks laid end to end."""

    # Points to pages; or if `selected`, to blocks by their number in the cache. For keys with no
    # block table, it is the first page.
    table: tl.tensor
    selected: tl.tensor  # whether the item has block indices; None in a dense launch
    blocks: tl.tensor  # if `selected`, the same blocks by their number in the request
    members: tl.tensor  # for each block, a bit mask of the queries that keep it; or None for all
    drawn: tl.tensor  # `selected` again if the blocks are drawn, and so have rarities; or None
    kv_head: tl.tensor
    begin: tl.tensor  # no key outside [begin, end) may be read
    end: tl.tensor


@triton.jit
def _locate(kv: KVRange, key: tl.tensor, valid: tl.tensor, context: Context) -> tuple:
    """The page that holds `key`, the token within it, and its block's rarity."""
    PAGE: tl.constexpr = context.k.page_size
    BLOCK: tl.constexpr = context.block
    index, token = key // PAGE, key % PAGE
    if kv.selected is not None and PAGE != BLOCK:
        index = tl.where(kv.selected, key // BLOCK, index)
    if not kv.table.dtype.is_ptr():
        page = kv.table + index
    elif valid is None:
        page = tl.load(kv.table + index)
    else:
        page = tl.load(kv.table + index, valid, other=0)
    rarity = 0
    if kv.drawn is not None:
        rarity, page = page >> RARITY_SHIFT, page & (2**RARITY_SHIFT - 1)
    if kv.selected is not None and PAGE != BLOCK:
        token = tl.where(kv.selected, page % (PAGE // BLOCK) * BLOCK + key % BLOCK, token)
        page = tl.where(kv.selected, page // (PAGE // BLOCK), page)
    return page, token, rarity


@triton.jit
def _unchained(scores: tl.tensor) -> tl.tensor:
    """Hide from Triton that these scores feed a later product, by way of a branch.

    Hopper's tile of 64 rows of latents takes two warp groups. Triton divides a product that feeds
    another only by its rows, so each group would compute all the scores. This way each takes half.
    """
    if goes_to_ptxas() and scores.shape[0] == 64:
        if tl.program_id(0) >= 0:
            scores = tl.inline_asm_elementwise("", "=f,0", [scores], tl.float32, False, pack=1)
    return scores


@triton.jit
def _qk(
    queries: Queries,
    context: Context,
    page: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    valid: tl.tensor,
) -> tuple:
    """q . k, and the keys [keys, dim] too if they are the values."""
    q, scores = queries.tile, None
    if context.packed:
        latents, rotary = load_packed(context.k, page, token, valid)
        latents = dequantized(latents, q, context.dequantizes_once)
        scores = tl.dot(queries.rest, rotary.to(q.dtype).T, input_precision="ieee")
    elif context.rest is not None:
        k = load_columns(cache_pointers(context.rest, page, token, head), valid, context.rest)
        k = dequantized(k, q, context.dequantizes_once)
        scores = tl.dot(queries.rest, k, input_precision="ieee")
        if queries.rest_scale is not None:
            scores *= queries.rest_scale
    pointers = cache_pointers(context.k, page, token, head)
    if context.latent:
        if not context.packed:
            latents = load_tile(pointers, valid, context.k)
            latents = dequantized(latents, q, context.dequantizes_once)
        if scores is not None:
            scores = _unchained(scores)
        return _unchained(tl.dot(q, latents.T, scores, input_precision="ieee")), latents
    else:
        k = dequantized(load_columns(pointers, valid, context.k), q, context.dequantizes_once)
        return tl.dot(q, k, scores, input_precision="ieee"), 0


@triton.jit
def _scores(
    queries: Queries,
    kv: KVRange,
    context: Context,
    score_mod: ScoreMod,
    key: tl.tensor,
    page: tl.tensor,
    token: tl.tensor,
    valid: tl.tensor,
) -> tuple:
    """The scores of some keys, the factor that makes logits of them, and any latents."""
    scores, latents = _qk(queries, context, page, token, kv.kv_head, valid)
    qk_scale = queries.qk_scale
    if context.means_per_key == 2:
        pages, tokens, _ = _locate(kv, key + 1, valid, context)
        scores += _qk(queries, context, pages[:, None], tokens, kv.kv_head, valid)[0]
        qk_scale /= 2
    if score_mod.softcap is not None:
        scores, qk_scale = soft_capped(scores * qk_scale, score_mod.softcap), 1.0
    return scores, qk_scale, latents


@triton.jit
def attend_tile(
    state: Softmax,
    unread: tl.tensor,
    queries: Queries,
    kv: KVRange,
    context: Context,
    score_mod: ScoreMod,
    start: tl.tensor,
    KEYS: tl.constexpr,
    KIND: tl.constexpr,
) -> tuple:
    """Update the online softmax with the `KEYS` keys from `start`: QK, modifiers, mask, then PV.

    `unread` is the part of `row_sum` that drawn blocks add for the blocks that they stand for.
    """
    PAGE: tl.constexpr = context.k.page_size
    BLOCK: tl.constexpr = context.block
    key = start + tl.arange(0, KEYS)
    valid = (key >= kv.begin) & (key < kv.end) if KIND == MASKED else None
    if PAGE % KEYS == 0 and (kv.selected is None or KEYS <= BLOCK):
        page, token, rarity = _locate(kv, start, None, context)
        token = tl.multiple_of(token, KEYS) + tl.arange(0, KEYS)
    else:
        page, token, rarity = _locate(kv, key, valid, context)
        page = page[:, None]
    scores, qk_scale, v = _scores(queries, kv, context, score_mod, key, page, token, valid)

    row_mask = None
    if score_mod.alibi_slopes is not None:
        position = key
        if kv.selected is not None:  # only drawn blocks come with ALiBi
            tl.static_assert(kv.drawn is not None)
            block = tl.load(kv.blocks + start // BLOCK, kv.selected, other=start // BLOCK)
            position += (block - start // BLOCK) * BLOCK
        distance = queries.position[:, None] - position[None, :]
        scores = scores * qk_scale - alibi(score_mod, queries.head[:, None], distance)
        qk_scale = 1.0
    if KIND == MASKED:
        visible = key[None, :] <= queries.last[:, None]
        if queries.first is not None:
            visible &= key[None, :] >= queries.first[:, None]
        scores = tl.where(visible, scores, -float("inf"))
    if kv.members is not None and KEYS <= BLOCK:
        row_mask = tl.load(kv.members + start // BLOCK) & queries.bit != 0
    elif kv.members is not None:
        members = tl.load(kv.members + key // BLOCK, key < kv.end, other=0)
        scores = tl.where(members[None, :] & queries.bit[:, None] != 0, scores, -float("inf"))

    if not context.latent:
        v = load_tile(cache_pointers(context.v, page, token, kv.kv_head), valid, context.v)
        v = dequantized(v, queries.tile, context.dequantizes_once)
    tl.static_assert(KEYS <= BLOCK or kv.drawn is None)
    bias = None if kv.drawn is None else rarity.to(tl.float32)
    if KIND == FIXED_SHIFT:
        updated = softmax_update_fixed(state, scores, qk_scale, v, bias)
    else:
        updated = softmax_update(state, scores, qk_scale, v, row_mask, bias)
    if kv.drawn is not None:
        rescale = 1.0 if KIND == FIXED_SHIFT else tl.exp2(state.row_max - updated.row_max)
        added = updated.row_sum - state.row_sum * rescale
        unread = unread * rescale + added * (1 - tl.exp2(-rarity.to(tl.float32)))
    return updated, unread


@triton.jit
def largest_at_ends(
    queries: Queries,
    kv: KVRange,
    context: Context,
    score_mod: ScoreMod,
    begin: tl.tensor,
    end: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Each row's largest logit among the first and the last keys of the tiles [begin, end).

    A row's largest of all is mostly near this, since heads favour a sink or the latest tokens.
    """
    nth = tl.arange(0, KEYS)
    key = tl.where(nth < KEYS // 2, begin, end - 1) * KEYS + nth
    page, token, _ = _locate(kv, key, None, context)
    scores, qk_scale, _ = _scores(queries, kv, context, score_mod, key, page[:, None], token, None)
    return tl.max(scores, 1) * qk_scale
