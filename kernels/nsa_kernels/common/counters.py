"""The int64 counters that a sparse layer of a dense checkpoint keeps, and how kernels add to them.

Counting takes no launch of its own: each kernel adds what it knows anyway. A *head* is one KV head
of one query.
"""

import triton
import triton.language as tl

MASS_EDGES = (0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7)
"""The upper edges of the histogram of dropped mass. One more bucket takes the rest."""

MASS_UNIT = tl.constexpr(1 << 20)  # a histogram's sum is in parts of this

HISTOGRAMS = {
    name: (name, *(f"{name}_up_to_{edge}" for edge in (*MASS_EDGES, 1)))
    for name in ("dropped_mass", "prefill_dropped_mass")
}
"""The counters of decode's histogram and of prefill's: the sum, and then each bucket."""

TALLY = (
    "prompt_queries",
    "short_queries",
    "force_exact_queries",
    "sharing_queries",
    "decode_keys",
    "prefill_keys",
)
"""What follows from a step's lengths: the queries that cannot select, and the keys that all see."""

COUNTERS = (
    *("sparse_queries", "kept_exact_queries", "sparse_heads"),
    *("decode_skipped_keys", "prefill_skipped_keys"),  # summed over the KV heads
    *TALLY,
    *HISTOGRAMS["dropped_mass"],
    *HISTOGRAMS["prefill_dropped_mass"],
)

KEPT_EXACT = tl.constexpr(COUNTERS.index("kept_exact_queries"))
DECODE_SKIPPED = tl.constexpr(COUNTERS.index("decode_skipped_keys"))
PREFILL_SKIPPED = tl.constexpr(COUNTERS.index("prefill_skipped_keys"))
DECODE_MASS, PREFILL_MASS = (tl.constexpr(COUNTERS.index(name)) for name in HISTOGRAMS)
_TALLY_AT, _TALLY_SIZE = tl.constexpr(COUNTERS.index(TALLY[0])), tl.constexpr(len(TALLY))
_HEADS_AT = tl.constexpr(COUNTERS.index("sparse_heads"))
_EDGES, _EDGE_COUNT = tl.constexpr(MASS_EDGES), tl.constexpr(len(MASS_EDGES))


@triton.jit
def add_tally(counters: tl.tensor, tally: tl.tensor) -> None:
    """Add the step's `TALLY`, which the scheduler made once for all the layers."""
    for nth in tl.static_range(_TALLY_SIZE):
        tl.atomic_add(counters + _TALLY_AT + nth, tl.load(tally + nth), sem="relaxed")


@triton.jit
def count_drawing_queries(
    counters: tl.tensor, queries: tl.tensor, KV_HEADS: tl.constexpr, EVERY_COUNTER: tl.constexpr
) -> None:
    """Count queries that draw. `counters` holds `COUNTERS`, or only the first of them."""
    tl.atomic_add(counters, queries, sem="relaxed")
    if EVERY_COUNTER:
        tl.atomic_add(counters + _HEADS_AT, queries * KV_HEADS, sem="relaxed")


@triton.jit
def count_dropped_mass(histogram: tl.tensor, share: tl.tensor, selected: tl.tensor) -> None:
    """Add the share of its softmax that each `selected` row gave to tokens that it did not read."""
    share = tl.where(selected & (share > 0), tl.minimum(share, 1.0), 0.0)
    bucket = tl.zeros(share.shape, tl.int32)
    for nth in tl.static_range(_EDGE_COUNT):
        bucket += share > _EDGES[nth]
    # One sum counts several buckets, in some bits each. On AMD, an atomic a row is long code.
    BITS: tl.constexpr = 8 if share.shape[0] < 256 else 16
    AT_ONCE: tl.constexpr = 64 // BITS
    tl.static_assert(_EDGE_COUNT == 7)
    for first in tl.static_range(0, _EDGE_COUNT + 1, AT_ONCE):
        counted = selected & (bucket >= first) & (bucket < first + AT_ONCE)
        counts = tl.sum(counted.to(tl.int64) << BITS * (bucket & (AT_ONCE - 1)))
        for nth in tl.static_range(AT_ONCE):
            count = counts >> BITS * nth & (2**BITS - 1)
            tl.atomic_add(histogram + 1 + first + nth, count, count > 0, sem="relaxed")
    total = tl.sum((share * MASS_UNIT + 0.5).to(tl.int32))
    tl.atomic_add(histogram, total.to(tl.int64), total > 0, sem="relaxed")
