"""The rule of sparse attention: draw keys by their estimated weights, and correct for that chance.

In decode, a query draws single tokens:

1. The *forced* tokens, the first and the latest, are always read. The rest are *candidates*.
2. A head's *total* estimates its softmax's denominator, from the forced tokens and even samples.
3. A candidate's *weight* is its estimate from the sketch over that total, in the head of the GQA
   group where that is largest. The estimate is raised by a *margin* for the sketch's noise.
4. Its chance is its weight times the budget, rounded up to 2 ** -rarity. It is drawn if its *coin*,
   a number from 0 to 1 that depends only on its own and the query's position, is under that.
5. A drawn token enters the softmax with its exact logit, and counts 2 ** rarity times.

This is importance sampling with Horvitz-Thompson weights, so both sums of the softmax are unbiased
however wrong the estimates are. A bad estimate only adds variance.

In prefill, a *query block* of neighbouring queries draws whole blocks of keys, so that attention
runs in the dense loop. Only steps 3 and 4 differ:

3. A block's estimate is that of its best token, or 64 times that of its mean key if this is more.
   Its weight is estimate / (estimate + total), as a mean over some *sampled* rows of the queries.
4. Its chance is its weight times twice the budget in blocks, rounded up likewise.
"""

from typing import NamedTuple

import triton
import triton.language as tl

SHARE_UNIT = tl.constexpr(4096)  # a share of the context is counted in parts of this
TEAM = tl.constexpr(16)  # in a larger GQA group, each run of this many heads draws for itself
MOST_RARITY = tl.constexpr(14)

QUERY_BLOCK = tl.constexpr(128)
SAMPLED_QUERIES = tl.constexpr(16)  # for each head. The heads of a GQA group sample different ones
BLOCK_BUDGET_FACTOR = tl.constexpr(2)  # since about half of a model's weight is on forced tokens
MOST_BLOCK_RARITY = tl.constexpr(6)

# The samples are two halves, and the lesser counts. So one that hits a needle inflates no total.
HALF_SAMPLES = tl.constexpr(128)
SAMPLE_JITTER = tl.constexpr(159)  # of 256: the golden ratio, so that no period is favoured

# Coins are in parts of 2 ** 32. Stepping by the golden ratio spreads the draws evenly, which errs
# far less than independent coins. The queries of an *epoch* have the same coins, so those of a
# verify step draw nearly the same tokens.
COIN_STEP = tl.constexpr(0x9E3779B9)
EPOCH_STEP = tl.constexpr(0x6A09E667)
EPOCH = tl.constexpr(32)  # positions

# Rounding to the sketch's levels shrinks a key's deviation from its block's mean, by an eighth on
# average and by more for a key that stands out. GAIN undoes that. What is left is *noise*, and the
# margin is its variance, which gives the least error if the noise is normal.
GAIN = tl.constexpr(1.2)
ROUNDING_ERROR = tl.constexpr(0.35)  # the noise in a logit is this times |q| * step * scale


class DrawRule(NamedTuple):
    """The settings of the draw, in tokens."""

    budget: int
    share: int  # if this many in `SHARE_UNIT` of the context are over `budget`, that is the budget
    sink_blocks: int  # this many first blocks are forced
    local: int  # and so are those that hold this many last tokens
    selects_from: int  # a query with a shorter context is exact

    def budget_at(self, context: int) -> float:
        return max(self.budget, context * self.share / SHARE_UNIT.value)


@triton.jit
def budget_at(position: tl.tensor, rule: DrawRule) -> tl.tensor:
    """`DrawRule.budget_at`, for the query at `position`."""
    return tl.maximum((position + 1).to(tl.float32) * (rule.share / SHARE_UNIT), rule.budget)


@triton.jit
def first_local_block(position: tl.tensor, rule: DrawRule, BLOCK: tl.constexpr) -> tl.tensor:
    """The block at which the candidates end, for the query at `position`."""
    return (position + 1 - rule.local) // BLOCK


@triton.jit
def coins(nth: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The coins of the context's `nth` tokens or blocks, for the query at `position`."""
    return nth.to(tl.uint32) * COIN_STEP + (position // EPOCH).to(tl.uint32) * EPOCH_STEP


@triton.jit
def rarity_of(log_chance: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """From the base-2 log of a chance. A chance of NaN is certain."""
    return tl.minimum(tl.where(log_chance < 0, -log_chance, 0.0), MOST).to(tl.uint32)


@triton.jit
def wins(coin: tl.tensor, rarity: tl.tensor) -> tl.tensor:
    """Whether the coin is under the chance 2 ** -rarity."""
    return coin >> 1 >> (31 - rarity) == 0
