"""The *tail*: one more term of a query's softmax, which stands for the tokens that it dropped.

Selection sums over samples of those tokens, in `PARTS` parts that run side by side. For each list,
KV head, part and query head, the workspace holds `padded_dim + TAIL_SCALARS` float32 numbers:

    the samples' values, each times its weight    [padded_dim], not yet dequantised
    the sum of those weights
    the samples' mass, over 2 ** cap
    the number of samples
    cap + log2(dropped tokens), which is the same in every part
"""

import triton
import triton.language as tl

from .addressing import Context
from .softmax import MIN_LOGIT, Softmax

PARTS = tl.constexpr(4)
TAIL_SCALARS = tl.constexpr(4)


@triton.jit
def tail_pointers(
    tail: tl.tensor, context: Context, list_id: tl.tensor, part: tl.tensor, group_head: tl.tensor
) -> tuple:
    """Pointers to the values [rows, padded_dim] and to the first scalar [rows] of some heads."""
    DIM: tl.constexpr = context.v.padded_dim
    rows = tail + ((list_id * PARTS + part) * context.group + group_head) * (DIM + TAIL_SCALARS)
    return rows[:, None] + tl.arange(0, DIM)[None, :], rows + DIM


@triton.jit
def tail_softmax(
    tail: tl.tensor, context: Context, list_id: tl.tensor, group_head: tl.tensor
) -> Softmax:
    """The state of a softmax that has seen only the tail. With no sample, it has seen nothing."""
    values, weight, mass, samples = 0.0, 0.0, 0.0, 0.0
    for part in tl.static_range(PARTS):
        values_at, scalars_at = tail_pointers(tail, context, list_id, part, group_head)
        values += tl.load(values_at)
        weight += tl.load(scalars_at)
        mass += tl.load(scalars_at + 1)
        samples += tl.load(scalars_at + 2)
    present = (weight > 0) & (mass > 0)
    lse = tl.load(scalars_at + 3) + tl.log2(tl.where(present, mass, 1.0) / tl.maximum(samples, 1.0))
    mean = values * (1 / tl.where(present, weight, float("inf")))[:, None]
    return Softmax(tl.where(present, lse, MIN_LOGIT), tl.where(present, 1.0, 0.0), mean)
