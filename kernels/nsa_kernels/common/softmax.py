"""FlashAttention's online softmax, which prefill, decode and selection share.

Logits and log-sum-exps are in base 2: log2(e) is folded into `qk_scale`, so exp2 replaces exp.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_hip_cdna3

from .addressing import Paged, Rows, load_tile, row_pointers, scaled
from .score_mod import LOG2_E

# Stands for minus infinity in a running maximum, so that a row with no key yet makes no NaN.
MIN_LOGIT = tl.constexpr(-1e30)
# Under a fixed shift, a row's weights must add up to a sum between these, and so must its |acc|.
_LEAST, _MOST = tl.constexpr(2.0**-96), tl.constexpr(2.0**108)
_HEADROOM = tl.constexpr(48)  # added to a fixed shift, since a logit can only be over the estimate


class Softmax(NamedTuple):
    row_max: tl.tensor  # [rows] the largest logit so far, or a fixed shift in its place
    row_sum: tl.tensor  # [rows] the sum of the weights, 2 ** (logit - row_max)
    acc: tl.tensor  # [rows, dim] the sum of the values times their weights


@triton.jit
def load_queries(
    q: Rows,
    token: tl.tensor,
    head: tl.tensor,
    keys: Paged,
    scale: float,
    NARROW: tl.constexpr = True,
) -> tuple:
    """Load a tile of q in the matmul's dtype. Also return the scale from q . k to a logit.

    With `NARROW`, bfloat16 queries meet a cache of another dtype in float16.
    """
    tile = load_tile(row_pointers(q, token, head, keys.padded_dim), None, keys)
    qk_scale = scaled(scale * LOG2_E, keys)
    if NARROW and tile.dtype == tl.bfloat16 and keys.base.dtype.element_ty != tl.bfloat16:
        # fp8 converts to float16 far more cheaply than to bfloat16. Scale q to fit float16.
        shrink = tl.maximum(tl.max(tl.abs(tile.to(tl.float32))) / 32768, 1.0)
        tile, qk_scale = (tile * (1 / shrink)).to(tl.float16), qk_scale * shrink
    return tile, qk_scale


@triton.jit
def rounded_by_hand(weights: tl.tensor) -> tl.tensor:
    """Round to the nearest bfloat16, ties up. A NaN may be lost here, but `row_sum` keeps it.

    gfx942 has no instruction for this, and the compiler's own rounding takes five.
    """
    nudged = (weights.to(tl.int32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
    return nudged.to(tl.bfloat16, fp_downcast_rounding="rtz")


@triton.jit
def softmax_init(ROWS: tl.constexpr, DIM: tl.constexpr) -> Softmax:
    zeros = tl.zeros([ROWS], tl.float32)
    return Softmax(zeros + MIN_LOGIT, zeros, tl.zeros([ROWS, DIM], tl.float32))


@triton.jit
def _accumulate_pv(acc: tl.tensor, weights: tl.tensor, v: tl.tensor) -> tl.tensor:
    if v.dtype == tl.bfloat16 and is_hip_cdna3():
        narrow = rounded_by_hand(weights)
    else:
        narrow = weights.to(v.dtype)
    return tl.dot(narrow, v, acc, input_precision="ieee")


@triton.jit
def softmax_update(
    state: Softmax,
    scores: tl.tensor,
    qk_scale: tl.tensor,
    v: tl.tensor,
    row_mask: tl.tensor = None,
    bias: tl.tensor = None,
) -> Softmax:
    """The online-softmax update for one tile of keys, whose logits are `scores * qk_scale`.

    `qk_scale` must be positive. Rows outside `row_mask` skip the tile, and `bias` is added to all
    its logits, both with no work per key. No exponent is positive, so the bare hardware exp2 needs
    no range guard.
    """
    largest = tl.max(scores, 1) * qk_scale
    row_max = tl.maximum(state.row_max, largest if bias is None else largest + bias)
    offset = row_max if bias is None else row_max - bias
    if row_mask is not None:
        row_max = tl.where(row_mask, row_max, state.row_max)
        offset = tl.where(row_mask, offset, float("inf"))
    weights = tl.exp2(scores * qk_scale - offset[:, None])
    rescale = tl.exp2(state.row_max - row_max)
    acc = _accumulate_pv(state.acc * rescale[:, None], weights, v)
    return Softmax(row_max, state.row_sum * rescale + tl.sum(weights, 1), acc)


@triton.jit
def with_fixed_shift(state: Softmax, largest: tl.tensor, DTYPE: tl.constexpr) -> Softmax:
    """Start updates with weights in `DTYPE`, given the largest of some of each row's logits.

    Softmax is invariant to a shift of its logits. The running maximum only keeps the weights in
    range, and an estimate mostly does so too. float16 has no range to spare for headroom.
    """
    shift = largest if tl.float16 == DTYPE else largest + _HEADROOM
    return Softmax(shift, state.row_sum, state.acc)


@triton.jit
def softmax_update_fixed(
    state: Softmax, scores: tl.tensor, qk_scale: tl.tensor, v: tl.tensor, bias: tl.tensor
) -> Softmax:
    """`softmax_update` with no running maximum or rescaling. `range_check` must follow."""
    offset = state.row_max if bias is None else state.row_max - bias
    weights = tl.exp2(scores * qk_scale - offset[:, None])
    acc = _accumulate_pv(state.acc, weights, v)
    return Softmax(state.row_max, state.row_sum + tl.sum(weights, 1), acc)


@triton.jit
def range_check(state: Softmax, DTYPE: tl.constexpr, CHECK_ACC: tl.constexpr) -> tuple:
    """Return whether the fixed shift kept all in range, and the state, which is reset if not.

    In range, nothing has overflowed, a later rescaling loses nothing that counts, and a term that
    has underflowed in float32 is under 2**-30 of its sum. A float16 weight underflows only if it
    is under 2**-24 of one of its row's weights.
    """
    in_range = (state.row_sum > _LEAST) & (state.row_sum < _MOST)
    if CHECK_ACC:
        size = tl.sum(tl.abs(state.acc), 1)  # a sum keeps a NaN
        in_range &= size < _MOST
        if tl.float16 != DTYPE:
            in_range &= size > _LEAST
    ok = tl.min(in_range.to(tl.int32)) > 0
    row_max, row_sum = tl.where(ok, state.row_max, MIN_LOGIT), tl.where(ok, state.row_sum, 0.0)
    return ok, Softmax(row_max, row_sum, tl.where(ok, state.acc, 0.0))


@triton.jit
def with_sink(state: Softmax, sink: tl.tensor) -> Softmax:
    """Add an attention sink: one more logit in each row, whose value vector is zero."""
    row_max = tl.maximum(state.row_max, sink)
    rescale = tl.exp2(state.row_max - row_max)
    row_sum = state.row_sum * rescale + tl.exp2(sink - row_max)
    return Softmax(row_max, row_sum, state.acc * rescale[:, None])


@triton.jit
def softmax_finalize(state: Softmax) -> tuple:
    """Return the output and its log-sum-exp: zeros and `MIN_LOGIT` for a row that saw no key."""
    row_sum = tl.where(state.row_sum == 0, 1.0, state.row_sum)
    return state.acc * (1 / row_sum)[:, None], state.row_max + tl.log2(row_sum)
