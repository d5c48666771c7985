"""The int64 counters that a sparse layer of a dense checkpoint keeps, and how kernels add to them.

Counting takes no launch of its own: each kernel adds what it knows anyway. A *head* is one KV head
of one query, and a query is sparse if any of its heads is.
"""

import triton
import triton.language as tl

MASS_EDGES = (0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7)
"""The upper edges of the histogram of dropped mass. One more bucket takes the rest."""

MASS_UNIT = tl.constexpr(1 << 20)  # `dropped_mass` is a sum in parts of this
MASS_BUCKETS = tuple(f"mass_up_to_{edge}" for edge in (*MASS_EDGES, 1))

TALLY = (
    "prompt_queries",
    "short_queries",
    "spared_queries",
    "sharing_queries",
    "decode_keys",
    "prefill_keys",
)
"""What follows from a step's lengths: the queries that cannot select, and the keys that all see."""

COUNTERS = (
    *("sparse_queries", "kept_exact_queries", "sparse_heads", "guarded_heads"),
    *("decode_skipped_keys", "prefill_skipped_keys"),  # summed over the KV heads
    *TALLY,
    "dropped_mass",
    *MASS_BUCKETS,
)

DECODE_SKIPPED = tl.constexpr(COUNTERS.index("decode_skipped_keys"))
PREFILL_SKIPPED = tl.constexpr(COUNTERS.index("prefill_skipped_keys"))
_TALLY_AT, _TALLY_SIZE = tl.constexpr(COUNTERS.index(TALLY[0])), tl.constexpr(len(TALLY))
_HEADS_AT = tl.constexpr(COUNTERS.index("sparse_heads"))
_MASS_AT = tl.constexpr(COUNTERS.index("dropped_mass"))
_EDGES, _EDGE_COUNT = tl.constexpr(MASS_EDGES), tl.constexpr(len(MASS_EDGES))


@triton.jit
def add_tally(counters: tl.tensor, tally: tl.tensor) -> None:
    """Add the step's `TALLY`, which the scheduler made once for all the layers."""
    for nth in tl.static_range(_TALLY_SIZE):
        tl.atomic_add(counters + _TALLY_AT + nth, tl.load(tally + nth), sem="relaxed")


@triton.jit
def count_drawing_query(
    counters: tl.tensor, KV_HEADS: tl.constexpr, EVERY_COUNTER: tl.constexpr
) -> None:
    """Count one query of sparse decode. `counters` holds `COUNTERS`, or only the first of them."""
    tl.atomic_add(counters, 1, sem="relaxed")
    if EVERY_COUNTER:
        tl.atomic_add(counters + _HEADS_AT, KV_HEADS, sem="relaxed")


@triton.jit
def count_dropped_mass(counters: tl.tensor, share: tl.tensor, selected: tl.tensor) -> None:
    """Add the share of its softmax that each `selected` row gave to tokens that it did not read."""
    share = tl.where(selected & (share > 0), tl.minimum(share, 1.0), 0.0)
    bucket = tl.zeros(share.shape, tl.int32)
    for nth in tl.static_range(_EDGE_COUNT):
        bucket += share > _EDGES[nth]
    # One sum counts all the buckets, a byte for each. On AMD, an atomic for each row is long code.
    tl.static_assert(share.shape[0] < 256 and _EDGE_COUNT < 8)
    counts = tl.sum(selected.to(tl.int64) << 8 * bucket)
    for nth in tl.static_range(_EDGE_COUNT + 1):
        count = counts >> 8 * nth & 0xFF
        tl.atomic_add(counters + _MASS_AT + 1 + nth, count, count > 0, sem="relaxed")
    total = tl.sum((share * MASS_UNIT + 0.5).to(tl.int32))
    tl.atomic_add(counters + _MASS_AT, total.to(tl.int64), total > 0, sem="relaxed")
