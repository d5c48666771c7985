"""The first kernel of sparse decode: the guard, the forced tokens, and each head's anchor."""

import torch
import triton
import triton.language as tl

from nsa_kernels.cache.sketch import Sketches
from nsa_kernels.common.addressing import Context, Rows, rows
from nsa_kernels.common.block_indices import BlockIndices
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.score_mod import ScoreMod, per_head
from nsa_kernels.common.softmax import MIN_LOGIT
from nsa_kernels.common.work_list import WorkList, load_item

from .guard import is_blind
from .tokens import Query, TokenScores, exact_logits, gather_keys, load_heads, locate, query_of

_TILE_BYTES = 32 << 10


@triton.jit
def _weigh_forced(
    scores: TokenScores,
    indices: BlockIndices,
    q: Rows,
    context: Context,
    score_mod: ScoreMod,
    query: Query,
    KEYS: tl.constexpr,
) -> None:
    """Begin the query's list with its forced tokens, and store their log-sum-exp in each head."""
    SINK: tl.constexpr = indices.rule.sink_blocks * indices.rule.block
    heads, list_start = load_heads(q, context, score_mod, query), query.list_id * indices.capacity
    row_max = tl.full(heads.head.shape, MIN_LOGIT, tl.float32)
    row_sum = tl.zeros(heads.head.shape, tl.float32)
    if score_mod.sinks is not None:
        sink = per_head(score_mod.sinks, heads.head)
        row_max = tl.maximum(row_max, sink)
        row_sum = tl.exp2(sink - row_max)
    for first in range(0, query.forced, KEYS):
        nth = first + tl.arange(0, KEYS)
        valid = nth < query.forced
        position = tl.minimum(tl.where(nth < SINK, nth, query.end + nth - SINK), query.position)
        logits = exact_logits(heads, query, context, score_mod, position)
        logits = tl.where(valid[None, :], logits, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        row_sum *= tl.exp2(row_max - new_max)
        row_sum += tl.sum(tl.exp2(logits - new_max[:, None]), 1)
        row_max = new_max

        page, token = locate(query, context, position)
        tl.store(indices.cache_blocks + list_start + nth, page * context.k.page_size + token, valid)
        if indices.blocks is not None:
            tl.store(indices.blocks + list_start + nth, position, valid)
    row = (query.list_id - query.kv_head) * context.group + heads.head
    tl.store(scores.anchors + row, row_max + tl.log2(row_sum))


@triton.jit(do_not_specialize=["first_list", "end_list"])
def anchor_kernel(
    scores: TokenScores,
    indices: BlockIndices,
    q: Rows,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    work: WorkList,
    first_list: int,
    end_list: int,
    KEYS: tl.constexpr,
) -> None:
    """Two programs serve each query and KV head: one finds the anchors, and one runs the guard."""
    job, kv_head = tl.program_id(0) // context.k.heads, tl.program_id(0) % context.k.heads
    item, rule = load_item(work.merge_items, job), indices.rule
    query = query_of(item, tl.program_id(1), kv_head, context, rule, (first_list, end_list))
    if (job >= tl.load(work.counts + 1)) | ~query.present:
        return

    if tl.program_id(2) == 0:
        _weigh_forced(scores, indices, q, context, score_mod, query, KEYS)
    else:
        candidates = rule.sink_blocks, query.end // rule.block
        blind = is_blind(q, sketches, context, score_mod, item, query.token, kv_head, candidates)
        dropped = tl.where(blind, 0, query.position + 1 - query.listed)
        tl.store(indices.dropped + query.list_id, dropped)


def find_anchors(
    scores: TokenScores,
    indices: BlockIndices,
    q: torch.Tensor,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    work: WorkList,
    lists: range,
    config: KernelConfig,
) -> None:
    grid = len(work.merge_items) * context.k.heads.value, scores.queries.value, 2
    arguments = scores, indices, rows(q), sketches, context, score_mod, work
    keys = gather_keys(context, q.itemsize, _TILE_BYTES)
    launch(anchor_kernel, grid, config, *arguments, lists.start, lists.stop, keys)
