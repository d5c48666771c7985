"""What the kernels of sparse decode share: the workspace, the bins of scores, and exact logits.

    anchors.py       lists the forced tokens, and finds each head's anchor from them
    token_scores.py  estimates every candidate's logits from the sketches, and bins its score
    token_topk.py    finds the cut-off bin from the histograms, and lists the tokens above it
    tail_samples.py  samples the tokens that were dropped, in the same launch

A head's *anchor* is the log-sum-exp of its exact logits for the forced tokens. A token's *score*
is the most by which its logit exceeds the anchor, over the heads of the GQA group. So a head that
looks only at the start or nearby has no say, and one pass over the sketches is enough.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context, Rows, cache_pointers, load_columns, pages_of
from nsa_kernels.common.block_indices import TopK, candidates_end, topk_at
from nsa_kernels.common.score_mod import ScoreMod, modified
from nsa_kernels.common.softmax import load_queries
from nsa_kernels.common.work_list import Item

# Scores are in base 2. Under the anchor a bin is half a unit wide, which is less than the sketch's
# noise. Few tokens are over it, so wider bins there extend the range: from -22.5 to 32.
BINS = tl.constexpr(64)  # bin 0 is for tokens that are no candidates
ANCHOR_BIN = tl.constexpr(47)
BINS_PER_UNIT = tl.constexpr(2.0)
BINS_PER_UNIT_ABOVE = tl.constexpr(0.5)


class TokenScores(NamedTuple):
    """The workspace of one round of scoring."""

    anchors: tl.tensor  # [lists, heads] float32
    bins: tl.tensor  # [lists, kv_heads, width] int8, by position
    histograms: tl.tensor  # [items, kv_heads, queries, BINS] int32: of each KV split's bins
    width: int
    queries: tl.constexpr  # of one job, which share a read of the sketches
    tile_blocks: tl.constexpr  # the blocks of one tile of the scan


class Query(NamedTuple):
    """One query of a scoring job, for one KV head."""

    present: tl.tensor  # whether the job has such a query, and it belongs to this round
    list_id: tl.tensor  # counted within the round
    token: tl.tensor  # in q
    position: tl.tensor
    kv_head: tl.tensor
    table: tl.tensor  # points to its request's pages
    end: tl.tensor  # the first local token. Its candidates lie between the sink and here
    forced: tl.tensor  # how many tokens are kept whatever they score
    listed: tl.tensor  # how many are kept in all


class Heads(NamedTuple):
    """A query's GQA group, as the rows of a tile. Padding repeats the last head."""

    tile: tl.tensor  # [rows, dim]
    qk_scale: tl.tensor
    head: tl.tensor  # [rows]


@triton.jit
def query_of(
    item: Item, nth: tl.tensor, kv_head: tl.tensor, context: Context, rule: TopK, lists: tl.tuple
) -> Query:
    """The job's `nth` query, which may be a vector. This round has the lists [first, end)."""
    first_list, end_list = lists
    list_index, query = item.list_index + nth, item.first_row // context.group + nth
    present = (nth * context.group < item.rows) & (list_index >= first_list)
    present &= list_index < end_list
    list_id = (list_index - first_list).to(tl.int64) * context.k.heads + kv_head
    position = item.seq_len - item.query_len + query
    end = candidates_end(position, rule) * rule.block
    forced = position + 1 - end + rule.sink_blocks * rule.block
    listed = topk_at(position, rule) * rule.block - rule.tail_samples
    token, table = item.query_start + query, pages_of(context, item.request)
    return Query(present, list_id, token, position, kv_head, table, end, forced, listed)


@triton.jit
def histogram_pointers(
    scores: TokenScores, context: Context, partial: tl.tensor, kv_head: tl.tensor, nth: tl.tensor
) -> tl.tensor:
    """Point to the histogram of a job's `nth` query, over the KV split whose slot is `partial`."""
    return scores.histograms + ((partial * context.k.heads + kv_head) * scores.queries + nth) * BINS


@triton.jit
def bin_of(score: tl.tensor) -> tl.tensor:
    """The bin of a candidate's score, from 1 up. That of NaN is 1."""
    place = tl.minimum(score * BINS_PER_UNIT, score * BINS_PER_UNIT_ABOVE) + ANCHOR_BIN
    return tl.minimum(tl.where(place > 1, place, 1.0), BINS - 1).to(tl.int32)


@triton.jit
def least_score_in(bin: tl.tensor) -> tl.tensor:
    """The inverse of `bin_of`, at the bin's lower edge."""
    above = (bin - ANCHOR_BIN).to(tl.float32)
    return tl.maximum(above * (1 / BINS_PER_UNIT), above * (1 / BINS_PER_UNIT_ABOVE))


@triton.jit
def load_heads(q: Rows, context: Context, score_mod: ScoreMod, query: Query) -> Heads:
    ROWS: tl.constexpr = max(triton.next_power_of_2(context.group), 16)
    head = query.kv_head * context.group + tl.minimum(tl.arange(0, ROWS), context.group - 1)
    tile, qk_scale = load_queries(q, query.token, head, context.k, score_mod.scale)
    return Heads(tile, qk_scale, head)


@triton.jit
def locate(query: Query, context: Context, position: tl.tensor) -> tuple:
    """The page that holds each position, and the token within it."""
    return tl.load(query.table + position // context.k.page_size), position % context.k.page_size


@triton.jit
def exact_logits(
    heads: Heads, query: Query, context: Context, score_mod: ScoreMod, position: tl.tensor
) -> tl.tensor:
    """The base-2 logits [rows, n] for the keys at `position` [n]."""
    page, token = locate(query, context, position)
    k = load_columns(
        cache_pointers(context.k, page[:, None], token, query.kv_head), None, context.k
    )
    logits = tl.dot(heads.tile, k.to(heads.tile.dtype), input_precision="ieee") * heads.qk_scale
    return modified(logits, score_mod, heads.head[:, None], query.position - position[None, :])


def gather_keys(context: Context, query_bytes: int, tile_bytes: int) -> int:
    """How many keys or values, widened to the queries' dtype, fill a tile of that size."""
    width = max(context.k.padded_dim.value, context.v.padded_dim.value, 128) * query_bytes
    return max(tile_bytes // width, 16)
