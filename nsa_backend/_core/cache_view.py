"""A KV cache as plans and kernels see it. `PagedKVCache` checks its arguments, and makes one."""

from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from nsa_kernels.common.addressing import Paged, paged

from .summary import SummaryFormat


class CacheView:
    """Every layout in one form.

    Attributes:
        keys: [pages, token runs, token pack, kv_heads, dim runs, dim pack]. Only the x-packed
            layouts have packs of over one.
        values: Likewise.
        k_scale: One float32 element, or None for 1. So is `v_scale`.
        summary: The format of the summaries, if the cache has any.
    """

    def __init__(
        self,
        keys: torch.Tensor,
        values: torch.Tensor,
        scales: tuple[torch.Tensor | None, torch.Tensor | None],
        summary: SummaryFormat | None,
        summaries: torch.Tensor | None,
    ) -> None:
        self.keys, self.values, (self.k_scale, self.v_scale) = keys, values, scales
        _, self.page_size, self.kv_heads, self.head_dim = sizes_of(keys)
        self.v_head_dim, self.dtype, self.device = sizes_of(values)[3], keys.dtype, keys.device
        self.dims = self.head_dim, self.v_head_dim
        self.paged: tuple[Paged, Paged] = paged(keys, self.k_scale), paged(values, self.v_scale)
        self.summary, self._summaries = summary, summaries

    @cached_property
    def summary_rows(self) -> torch.Tensor:
        """The summaries in their own dtype: [pages, blocks of a page, kv_heads, elements]."""
        assert self.summary is not None and self._summaries is not None
        size = self.summary.row_bytes(self.dims, self.dtype)
        return self._summaries[..., :size].view(self.summary.dtype(self.dtype))

    @cached_property
    def summary_view(self) -> Any:
        """The summaries as the method's kernels take them."""
        assert self.summary is not None
        return self.summary.kernel_view(self.summary_rows, self.dims, (self.k_scale, self.v_scale))

    @property
    def block(self) -> int:
        """The tokens that one summary stands for."""
        assert self.summary is not None
        return self.summary.block

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        """The very tensors that the kernels are given, each once."""
        leaves = tree_leaves((self.paged, self.summary and self.summary_view))
        return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())

    @cached_property
    def layout(self) -> tuple[Any, ...]:
        """All that a launch can depend on, but for the tensors' addresses."""
        return self.k_scale is None, self.v_scale is None, *map(layout_of, self.tensors)


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A tensor's shape, strides, dtype and alignment."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() & 15


def plain_runs(view: torch.Tensor) -> torch.Tensor:
    """View [pages, page_size, kv_heads, dim] as a packed cache whose packs are of one."""
    return view.unsqueeze(2).unsqueeze(5)


def sizes_of(runs: torch.Tensor) -> tuple[int, int, int, int]:
    """The pages, page size, KV heads and head size of keys or values."""
    pages, token_runs, token_pack, heads, dim_runs, dim_pack = runs.shape
    return pages, token_runs * token_pack, heads, dim_runs * dim_pack
