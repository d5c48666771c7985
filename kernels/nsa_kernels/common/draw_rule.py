"""The rule of sparse decode: draw each token by its estimated weight, and correct for that chance.

1. The *forced* tokens, the first and the latest, are always read. The rest are *candidates*.
2. A head's *total* estimates its softmax's denominator, from the forced tokens and even samples.
3. A candidate's *weight* is its estimate from the sketch over that total, in the head of the GQA
   group where that is largest. The estimate is raised by a *margin* for the sketch's noise.
4. Its chance is its weight times the budget, rounded up to 2 ** -rarity. It is drawn if its *coin*,
   a number from 0 to 1 that depends only on its own and the query's position, is under that.
5. A drawn token enters the softmax with its exact logit, and counts 2 ** rarity times.

This is importance sampling with Horvitz-Thompson weights, so both sums of the softmax are unbiased
however wrong the estimates are. A bad estimate only adds variance.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .schedule import SHARE_UNIT

TEAM = tl.constexpr(16)  # in a larger GQA group, each run of this many heads draws for itself
MOST_RARITY = tl.constexpr(14)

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
def coins(token: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The coins of the tokens at those positions, for the query at `position`."""
    return token.to(tl.uint32) * COIN_STEP + (position // EPOCH).to(tl.uint32) * EPOCH_STEP
