"""The attention epilogue: store the output and its log-sum-exp, with NSA's gates."""

from typing import NamedTuple

import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context, Rows, load_tile, row_pointers, store_tile
from nsa_kernels.common.counters import DECODE_MASS
from nsa_kernels.common.softmax import MIN_LOGIT


class Output(NamedTuple):
    """Where attention's results go. A part that is not wanted is None."""

    rows: Rows | None
    lse: tl.tensor = None  # [tokens, heads] float32: the log-sum-exp, in base 2
    gates: Rows | None = None  # [tokens, heads, 1]: a factor on each row
    adds: tl.constexpr = tl.constexpr(False)  # whether to accumulate into `rows`
    counters: tl.tensor = None  # a layer's `COUNTERS`, for what a draw left unread
    histogram: tl.constexpr = DECODE_MASS  # where among those the dropped mass goes


@triton.jit
def row_number(context: Context, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return token.to(tl.int64) * (context.k.heads * context.group) + head


@triton.jit
def store_output(
    out: Output,
    context: Context,
    token: tl.tensor,
    head: tl.tensor,
    result: tl.tensor,
    row_lse: tl.tensor,
    valid: tl.tensor,
) -> None:
    """Store the `valid` rows. The gate of a row that saw no key is not read: it may be padding."""
    if out.lse is not None:
        tl.store(out.lse + row_number(context, token, head), row_lse, valid)
    if out.gates is not None:
        gates = row_pointers(out.gates, token, head, 1)
        result *= tl.load(gates, row_lse[:, None] > MIN_LOGIT, other=0.0).to(tl.float32)
    if out.rows is not None:
        pointers = row_pointers(out.rows, token, head, context.v.padded_dim)
        if out.adds:
            result += load_tile(pointers, None, context.v).to(tl.float32)
        store_tile(pointers, result, valid, context.v)
