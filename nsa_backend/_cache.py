"""Views over a paged KV cache. Nothing here copies one."""

import copy
import math
from functools import cached_property
from typing import Self

import torch

from nsa_kernels.addressing import Paged, paged
from nsa_kernels.sketch import Sketches, sketches

from ._config import AnyConfig, NSAConfig, require_config, require_count
from ._summaries import (
    check_sparse_shape,
    means_dtype,
    row_bytes_beside,
    summary_bytes,
    summary_elements,
)

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
HEAD_DIMS = range(32, 513)

Scale = float | torch.Tensor


class PagedKVCache:
    """Keys and values in pages, read and written where they lie.

    Args:
        k: A view [pages, page_size, kv_heads, head_dim], with any strides.
        v: Likewise. Its head size may differ.
        k_scale: A stored key times this is the key. A one-element tensor is read at each call.
        v_scale: The same for values.
        sparse: The selection that the cache is for. It comes with `summaries`.
        summaries: An int8 view [pages, page_size // 64, kv_heads, at least 18 * head_dim + 4],
            whose rows are contiguous and aligned to 16 bytes. For NSA there is a row for each
            `block_size` tokens, which holds a key and a value of 16 bits or of the cache's dtype.
    """

    def __init__(
        self,
        k: torch.Tensor,
        v: torch.Tensor,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
        *,
        sparse: AnyConfig | None = None,
        summaries: torch.Tensor | None = None,
    ) -> None:
        if k.ndim != 4 or v.ndim != 4:
            raise ValueError(
                f"k and v must be [pages, page_size, kv_heads, head_dim], not {list(k.shape)} and "
                f"{list(v.shape)}; for x-packed caches use PagedKVCache.from_packed"
            )
        self.k, self.v = k, v
        self._bind(_plain_runs(k), _plain_runs(v), k_scale, v_scale, sparse, summaries)

    @classmethod
    def from_packed(
        cls,
        k: torch.Tensor,
        v: torch.Tensor,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
        *,
        sparse: AnyConfig | None = None,
        summaries: torch.Tensor | None = None,
    ) -> Self:
        """A cache in an x-packed ROCm layout.

        `k` is [pages, kv_heads, head_dim / x, page_size, x]. `v` is either
        [pages, kv_heads, page_size / x, head_dim, x] or [pages, kv_heads, head_dim, page_size].
        """
        if k.ndim != 5 or v.ndim not in (4, 5) or k.stride(4) != 1 or v.stride(-1) != 1:
            raise ValueError(
                "a packed k must have 5 axes and a packed v 4 or 5, the last contiguous; "
                f"got {list(k.shape)} and {list(v.shape)}"
            )
        cache = cls.__new__(cls)
        cache.k, cache.v = k, v
        keys = k.permute(0, 3, 1, 2, 4).unsqueeze(2)
        if v.ndim == 5:
            values = v.permute(0, 2, 4, 1, 3).unsqueeze(5)
        else:
            values = _plain_runs(v.permute(0, 3, 1, 2))
        cache._bind(keys, values, k_scale, v_scale, sparse, summaries)
        return cache

    @classmethod
    def allocate(
        cls,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
        sparse: AnyConfig | None = None,
        *,
        v_head_dim: int | None = None,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
    ) -> Self:
        """A new cache of zeros. With `sparse`, each page holds its own summaries."""
        for name, size in ("pages", pages), ("page_size", page_size), ("kv_heads", kv_heads):
            require_count(name, size, 1)
        if sparse is not None:
            require_config("sparse", sparse)
        dims = head_dim, head_dim if v_head_dim is None else v_head_dim
        width = sum(dims) + (summary_elements(sparse, dims, dtype) if sparse else 0)
        pool = torch.zeros(pages, kv_heads, page_size, width, dtype=dtype, device=device)
        return cls._over_pool(pool, *dims, k_scale, v_scale, sparse)

    @classmethod
    def _over_pool(
        cls,
        pool: torch.Tensor,
        head_dim: int,
        v_head_dim: int,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
        sparse: AnyConfig | None = None,
    ) -> Self:
        """A cache over [pages, kv_heads, page_size, width], where a token's row is its K then V.

        A wider pool has room for summaries. Each head of a page is then one contiguous run: the
        rows with no gaps, then the summary of each block. Only `sparse` makes use of them.
        """
        page_size, width, summaries = pool.shape[2], head_dim + v_head_dim, None
        if pool.shape[3] > width:
            runs = pool.view(*pool.shape[:2], -1)
            pool = runs[..., : page_size * width].unflatten(2, (page_size, width))
            if sparse is not None:
                check_sparse_shape(sparse, page_size, (head_dim, v_head_dim))
                tails = runs[..., page_size * width :].view(torch.int8)
                summaries = tails.unflatten(2, (page_size // sparse._rule.block, -1)).transpose(
                    1, 2
                )
        k, v = pool.transpose(1, 2).split([head_dim, v_head_dim], dim=-1)
        return cls(k, v, k_scale, v_scale, sparse=sparse, summaries=summaries)

    def _with_summaries(self, sparse: AnyConfig) -> Self:
        """A cache over the same keys and values, with empty summaries of its own beside them."""
        check_sparse_shape(sparse, self.page_size, self._dims)
        row = row_bytes_beside(sparse, self._dims, self.dtype)
        shape = self.pages, self.page_size // sparse._rule.block, self.kv_heads, row
        cache = copy.copy(self)
        cache.sparse, cache.summaries = sparse, self.k.new_zeros(shape, dtype=torch.int8)
        return cache

    def _bind(
        self,
        keys: torch.Tensor,
        values: torch.Tensor,
        k_scale: Scale,
        v_scale: Scale,
        sparse: AnyConfig | None,
        summaries: torch.Tensor | None,
    ) -> None:
        """Take views [pages, token runs, token pack, kv_heads, dim runs, dim pack]."""
        *geometry, self.head_dim = _sizes(keys)
        *v_geometry, self.v_head_dim = _sizes(values)
        if geometry != v_geometry:
            raise ValueError(f"k has [pages, page_size, kv_heads] {geometry}, but v {v_geometry}")
        if (keys.dtype, keys.device) != (values.dtype, values.device):
            raise ValueError(
                f"k is {keys.dtype} on {keys.device}, but v is {values.dtype} on {values.device}"
            )
        self.pages, self.page_size, self.kv_heads = geometry
        self.dtype, self.device = keys.dtype, keys.device
        if self.dtype not in FLOAT_DTYPES + FP8_DTYPES:
            supported = ", ".join(map(str, FLOAT_DTYPES + FP8_DTYPES))
            raise ValueError(f"a cache of {self.dtype} is not supported; use one of {supported}")
        _check_runs("k", keys)
        _check_runs("v", values)
        self._keys, self._values = keys, values
        self._k_scale = _scale_tensor("k_scale", k_scale, self.device)
        self._v_scale = _scale_tensor("v_scale", v_scale, self.device)
        self.sparse, self.summaries = sparse, summaries
        if (sparse is None) != (summaries is None):
            raise ValueError("sparse and summaries come together; PagedKVCache.allocate makes both")
        if sparse is not None and summaries is not None:
            self._check_summaries(sparse, summaries)

    def _check_summaries(self, config: AnyConfig, view: torch.Tensor) -> None:
        require_config("sparse", config)
        check_sparse_shape(config, self.page_size, self._dims)
        shape = (self.pages, self.page_size // config._rule.block, self.kv_heads)
        size = summary_bytes(config, self._dims, self.dtype)
        if view.ndim != 4 or view.shape[:3] != shape or view.shape[3] < size:
            raise ValueError(f"summaries must be {[*shape, size]} or wider, not {list(view.shape)}")
        if (view.dtype, view.device) != (torch.int8, self.device):
            raise ValueError(f"summaries must be torch.int8 on {self.device}")
        if view.stride(3) != 1 or any(n % 16 for n in (view.data_ptr(), *view.stride()[:3])):
            raise ValueError("each row of summaries must be contiguous and aligned to 16 bytes")

    @property
    def _dims(self) -> tuple[int, int]:
        return self.head_dim, self.v_head_dim

    @cached_property
    def _paged(self) -> tuple[Paged, Paged]:
        return paged(self._keys, self._k_scale), paged(self._values, self._v_scale)

    @cached_property
    def _sketches(self) -> Sketches:
        assert self.summaries is not None
        return sketches(self.summaries)

    @cached_property
    def _means(self) -> torch.Tensor:
        """A trained rule's summaries: [pages, blocks of a page, kv_heads, elements]."""
        assert self.sparse is not None and self.summaries is not None
        size = summary_bytes(self.sparse, self._dims, self.dtype)
        return self.summaries[..., :size].view(means_dtype(self.dtype))

    @cached_property
    def _compressed(self) -> tuple[Paged, Paged]:
        """The means, as a cache with a token for each block. InfLLM-V2 has no use for values."""
        keys = values = self._means[..., : self.head_dim]
        if isinstance(self.sparse, NSAConfig):
            values = self._means[..., self.head_dim :]
        return paged(_plain_runs(keys), self._k_scale), paged(_plain_runs(values), self._v_scale)


def _plain_runs(view: torch.Tensor) -> torch.Tensor:
    return view.unsqueeze(2).unsqueeze(5)


def _sizes(runs: torch.Tensor) -> tuple[int, int, int, int]:
    pages, token_runs, token_pack, heads, dim_runs, dim_pack = runs.shape
    return pages, token_runs * token_pack, heads, dim_runs * dim_pack


def _check_runs(name: str, runs: torch.Tensor) -> None:
    if runs.numel() == 0:
        raise ValueError(f"{name} is empty")
    if (dim := _sizes(runs)[3]) not in HEAD_DIMS:
        raise ValueError(f"{name} has heads of {dim}; sizes from 32 to 512 are supported")
    if sum((runs.shape[axis] - 1) * runs.stride(axis) for axis in (1, 2, 4, 5)) >= 2**31:
        raise ValueError(f"one head of one page of {name} spans 2**31 elements or more")


def _scale_tensor(name: str, scale: Scale, device: torch.device) -> torch.Tensor | None:
    if isinstance(scale, torch.Tensor):
        if (scale.numel(), scale.dtype, scale.device) != (1, torch.float32, device):
            raise ValueError(f"{name} must be a number, or one torch.float32 element on {device}")
        return scale.view(1)
    if not 0 < scale < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {scale}")
    return None if scale == 1 else torch.full((1,), scale, dtype=torch.float32, device=device)
