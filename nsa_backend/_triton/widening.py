"""Exact attention for long runs of queries, on a 16-bit copy of their fp8 contexts.

    place, when planning;  then  widen -> widened -> merge

Those are the names of kernel variants. The prefill loop would widen each key once for every tile
of rows, and the copy widens it once for all.
"""

import torch
import triton

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec
from nsa_kernels.cache.widen import PAGE, place, widen
from nsa_kernels.common.addressing import Context, paged

from .launcher import Launcher

_MOST_BYTES = 512 << 20  # of the copy: 128k tokens of 8 KV heads of 128
_MIN_QUERIES, _MIN_ROWS = 512, 2048  # of a run, so that its attention takes ten times the copying


def min_queries(group: int) -> int:
    """The shortest run of queries whose context is worth copying."""
    return max(_MIN_QUERIES, triton.cdiv(_MIN_ROWS, group))


def _suits(layer: LayerSpec) -> bool:
    """A window is left out, since it reads only the end of a context."""
    return (layer.cache_bytes, layer.query_bytes) == (1, 2) and layer.window is None


def can_widen(batch: BatchMetadata, layer: LayerSpec) -> bool:
    if batch.block_table is None or batch.batch_invariant:
        return False
    return _suits(layer) and batch.max_query_len >= min_queries(layer.group)


def _page_bytes(layer: LayerSpec) -> int:
    return PAGE.value * layer.kv_heads * sum(layer.dims) * layer.query_bytes


def _capacity(layer: LayerSpec, tokens: int, requests: int, max_len: int) -> int:
    """The pages of the copy, for a step of that many tokens and requests."""
    runs = min(requests, tokens // min_queries(layer.group))
    return max(1, min(runs * triton.cdiv(max_len, PAGE.value), _MOST_BYTES // _page_bytes(layer)))


def copy_bytes(layer: LayerSpec, tokens: int, max_len: int) -> int:
    """A bound on the copy, for steps of up to that many tokens."""
    return _capacity(layer, tokens, tokens, max_len) * _page_bytes(layer) if _suits(layer) else 0


class Widening:
    """The places of a step's long runs in the copy, and the making of that copy for each layer.

    Attributes:
        config: Of the attention to the copy.
    """

    def __init__(
        self, launcher: Launcher, batch: BatchMetadata, layer: LayerSpec, tokens: int
    ) -> None:
        assert batch.block_table is not None
        self._launcher, self._batch, self._layer = launcher, batch, layer
        self.config = launcher.config("widened")
        max_len = batch.block_table.shape[1] * layer.page_size
        self._capacity = _capacity(layer, tokens, len(batch.seq_lens), max_len)
        max_pages = min(max(1, triton.cdiv(max_len, PAGE.value)), self._capacity)
        limits = min_queries(layer.group), max_pages, self._capacity
        self.placement = place(batch.query_start, batch.seq_lens, *limits, launcher.config("place"))

    def copy_of(self, context: Context, dtype: torch.dtype) -> Context:
        """Copy the contexts that have a place. The others' rows of its block table are not set."""
        layer, table = self._layer, self.placement.block_table
        shape = self._capacity, layer.kv_heads, PAGE.value, sum(layer.dims)
        pool = table.new_empty(shape, dtype=dtype).transpose(1, 2)[:, :, None, :, :, None]
        k, v = pool.split(list(layer.dims), dim=4)
        copy = context._replace(
            k=paged(k, context.k.scale),
            v=paged(v, context.v.scale),
            block_table=table,
            table_stride=table.stride(0),
        )
        widen(copy, context, self.placement, self._batch.seq_lens, self._launcher.config("widen"))
        return copy
