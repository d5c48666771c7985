"""The attention mask: causal, sliding window and bidirectional spans, as one range of keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context
from nsa_kernels.common.work_list import Item


class Mask(NamedTuple):
    window: tl.constexpr  # sliding window, counting the query; two-sided unless causal; or 0
    causal: tl.constexpr
    causal_requests: tl.tensor  # [requests] bool, in the place of `causal`; or None
    spans: tl.tensor  # [tokens, 2]: first and last key that a token also sees, or -1, -1; or None
    spans_in_window: tl.constexpr  # whether the window also cuts the start of a span


@triton.jit
def visible_keys(
    mask: Mask, context: Context, item: Item, token: tl.tensor, position: tl.tensor
) -> tuple:
    """Each row's first and last visible key. A span holds its own query, so it leaves no gap."""
    first, last_noncausal = position * 0, position * 0 + item.seq_len - 1
    if mask.window > 0:
        first = tl.maximum(position - mask.window + 1, 0)
        last_noncausal = position + tl.minimum(last_noncausal - position, mask.window - 1)
    if mask.causal_requests is not None:
        last = tl.where(tl.load(mask.causal_requests + item.request) != 0, position, last_noncausal)
    else:
        last = position if mask.causal else last_noncausal
    if mask.spans is not None:
        span = mask.spans + 2 * token
        span_first, span_last = tl.load(span), tl.load(span + 1)
        last = tl.maximum(last, tl.minimum(span_last, item.seq_len - 1))
        if not mask.spans_in_window:
            first = tl.where(span_first >= 0, tl.minimum(first, span_first), first)
    if context.means_per_key:  # only complete blocks have means
        last = (last + 1) // context.block - context.means_per_key
    return first, last
