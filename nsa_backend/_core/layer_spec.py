"""What a plan needs to know of an attention layer."""

from typing import NamedTuple, Self

import torch

from nsa_kernels.common.block_indices import TopK

from .cache_view import CacheView
from .summary import BLOCK_SIZE, Dims


class LayerSpec(NamedTuple):
    """One GPU's part of a layer: its sizes and its mask. Equal layers can share a plan."""

    heads: int
    kv_heads: int
    dims: Dims
    query_bytes: int = 2  # of one element
    cache_bytes: int = 2
    page_size: int = BLOCK_SIZE
    window: int | None = None  # the keys that a query sees, its own included
    spans_in_window: bool = False  # whether the window also cuts the start of an image span

    @classmethod
    def of(
        cls,
        q: torch.Tensor,
        cache: CacheView,
        window: int | None = None,
        spans_in_window: bool = False,
    ) -> Self:
        """The layer that has these queries [tokens, heads, head_dim] and this cache."""
        heads, dims = (q.shape[1], cache.kv_heads), (cache.head_dim, cache.v_head_dim)
        element_bytes = q.itemsize, cache.dtype.itemsize
        return cls(*heads, dims, *element_bytes, cache.page_size, window, spans_in_window)

    @property
    def group(self) -> int:
        """The query heads for each KV head."""
        return self.heads // self.kv_heads


class MeanScoring(NamedTuple):
    """How a layer that was trained sparse selects, by the means of its blocks."""

    rule: TopK
    quarters: bool  # whether it scores a block's quarters, as InfLLM-V2 does, or is NSA
    branch_window: int  # the keys of NSA's sliding-window branch, or 0 for no such branch


class Limits(NamedTuple):
    """The largest step that an engine can schedule."""

    tokens: int
    decode_tokens: int  # queries of requests that are past their prompt
    max_len: int  # of one request's context
