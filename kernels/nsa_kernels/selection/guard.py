"""Sparse prefill's guard against a blind sketch, and the count of what it kept exact.

Outlying channels raise a sketch's noise to where a key that matters can no longer be told from the
rest, so that a top-k would be a guess.
"""

import triton
import triton.language as tl

from nsa_kernels.cache.sketch import Sketches
from nsa_kernels.common.addressing import Context, Rows, load_tile, pages_of, row_pointers, scaled
from nsa_kernels.common.block_indices import BlockIndices
from nsa_kernels.common.counters import PREFILL_SKIPPED
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.common.work_list import Item

from .sketch_scores import ROUNDING_ERROR, load_steps

MAX_NOISE = tl.constexpr(3.0)  # in natural logits
STEP_SAMPLES = tl.constexpr(64)  # the evenly spaced candidate blocks whose steps are averaged


@triton.jit
def is_blind(
    q: Rows,
    sketches: Sketches,
    context: Context,
    score_mod: ScoreMod,
    item: Item,
    token: tl.tensor,
    kv_head: tl.tensor,
    candidates: tl.tuple,
) -> tl.tensor:
    """Whether any head of the query `token` sees too much noise in the `candidates` blocks."""
    DIM: tl.constexpr = context.k.dim
    begin, end = candidates
    block = (2 * tl.arange(0, STEP_SAMPLES) + 1) * (end - begin) // (2 * STEP_SAMPLES) + begin
    steps = load_steps(sketches, context, pages_of(context, item.request), kv_head, block)
    step = tl.sum(steps) * ((DIM & -DIM) ** 0.5 / STEP_SAMPLES)  # as stored, it is over sqrt(run)

    group_head = tl.minimum(tl.arange(0, triton.next_power_of_2(context.group)), context.group - 1)
    pointers = row_pointers(q, token, kv_head * context.group + group_head, context.k.padded_dim)
    queries = load_tile(pointers, None, context.k).to(tl.float32)
    norm = tl.sqrt(tl.max(tl.sum(queries * queries, 1)))
    return scaled(norm * step * ROUNDING_ERROR * score_mod.scale, context.k) > MAX_NOISE


@triton.jit
def count_queries(
    counters: tl.tensor,
    indices: BlockIndices,
    context: Context,
    first_list_id: tl.tensor,
    counts: tl.tuple,
    EVERY_COUNTER: tl.constexpr,
) -> None:
    """Count the queries that share a list, once the guard has judged all of its KV heads.

    `counters` holds `COUNTERS`, or only the first of them. `counts` is how many those queries are,
    how many more are exact on purpose, and the keys that each skips in a KV head that selects.
    """
    queries, also_exact, skipped = counts
    kv_head = tl.arange(0, triton.next_power_of_2(context.k.heads))
    dropped = tl.load(indices.dropped + first_list_id + kv_head, kv_head < context.k.heads, other=0)
    heads = tl.sum((dropped > 0).to(tl.int64))
    sparse = tl.minimum(heads, 1) * queries
    tl.atomic_add(counters, sparse, sem="relaxed")
    if EVERY_COUNTER:
        tl.atomic_add(counters + 1, queries - sparse + also_exact, sem="relaxed")
        tl.atomic_add(counters + 2, heads * queries, sem="relaxed")
        tl.atomic_add(counters + 3, (-heads + context.k.heads) * queries, sem="relaxed")
        tl.atomic_add(counters + PREFILL_SKIPPED, heads * queries * skipped, sem="relaxed")
