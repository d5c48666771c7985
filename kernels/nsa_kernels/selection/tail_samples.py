"""Estimate a query's tail from exact samples of the tokens that it dropped.

The samples are spread evenly over the candidates, and those that score over the cut-off are left
out. Their mean mass, times the dropped tokens, is the tail's mass. Their mean value, weighted by
the square root of their mass, is its value: equal weights would ignore what the head looks for, and
the masses themselves would rest on too few samples.
"""

import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context, Rows, cache_pointers, load_tile
from nsa_kernels.common.block_indices import BlockIndices
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.common.tail import PARTS, tail_pointers

from .tokens import Query, TokenScores, exact_logits, least_score_in, load_heads, locate

# A sample's logit counts up to this far over the cut-off, in base 2. Past it lies a key that the
# sketch misjudged, which must not be counted for all the tokens that the sample stands for.
CAP = tl.constexpr(3.0)
JITTER = tl.constexpr(159)  # of 256: the golden ratio, so that no period of the text is favoured


@triton.jit
def sample_tail(
    scores: TokenScores,
    indices: BlockIndices,
    q: Rows,
    context: Context,
    score_mod: ScoreMod,
    query: Query,
    cut_off: tl.tensor,
    part: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """Store one part of the query's tail, as `common/tail.py` describes."""
    SAMPLES: tl.constexpr = indices.rule.tail_samples
    SINK: tl.constexpr = indices.rule.sink_blocks * indices.rule.block
    heads = load_heads(q, context, score_mod, query)
    group_head = heads.head - query.kv_head * context.group
    anchor = tl.load(scores.anchors + query.list_id * context.group + group_head)
    cap = anchor + least_score_in(cut_off) + CAP

    ROWS: tl.constexpr = group_head.shape[0]
    values = tl.zeros([ROWS, context.v.padded_dim], tl.float32)
    weight, mass, samples = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32), 0
    for first in range(0, SAMPLES, PARTS * KEYS):
        nth = first + part * KEYS + tl.arange(0, KEYS)
        place = (nth * 256 + nth * JITTER % 256).to(tl.int64) * (query.end - SINK)
        position = tl.where(nth < SAMPLES, place // (256 * max(SAMPLES, 1)), 0).to(tl.int32) + SINK
        page, token = locate(query, context, position)
        v = load_tile(
            cache_pointers(context.v, page[:, None], token, query.kv_head), None, context.v
        )
        logits = exact_logits(heads, query, context, score_mod, position)

        bins = tl.load(scores.bins + query.list_id * scores.width + position)
        dropped = (nth < SAMPLES) & (bins <= cut_off)
        roots = tl.where(dropped[None, :], tl.exp2(tl.minimum(logits - cap[:, None], 0.0) / 2), 0.0)
        weights = roots.to(heads.tile.dtype)
        values = tl.dot(weights, v.to(weights.dtype), values, input_precision="ieee")
        weight += tl.sum(weights.to(tl.float32), 1)
        mass += tl.sum(roots * roots, 1)
        samples += tl.sum(dropped.to(tl.int32))

    valid = tl.arange(0, ROWS) < context.group
    values_at, scalars_at = tail_pointers(indices.tail, context, query.list_id, part, group_head)
    tl.store(values_at, values, valid[:, None])
    tl.store(scalars_at, weight, valid)
    tl.store(scalars_at + 1, mass, valid)
    tl.store(scalars_at + 2, samples, valid)
    dropped_tokens = (query.position + 1 - query.listed).to(tl.float32)
    tl.store(scalars_at + 3, cap + tl.log2(dropped_tokens), valid)
