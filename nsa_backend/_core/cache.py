"""`PagedKVCache`, the public class that checks a cache's tensors. Nothing here copies a cache."""

import copy
from functools import cached_property
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any, Self

import torch

from .arguments import as_device, as_integer, as_positive, can_read, require_count, require_tensor
from .cache_view import CacheView, plain_runs, sizes_of
from .dtypes import FLOAT_DTYPES, FP8_DTYPES, HEAD_DIMS
from .flat import Flat, flatten, unflatten
from .method import Method, method_of
from .overlap import extent, meet, overlap, overlaps_itself
from .summary import Dims, SummaryFormat

if TYPE_CHECKING:
    from nsa_backend import NSAConfig, SparseConfig

Scale = float | torch.Tensor

_FIXED = frozenset(
    {"k", "v", "sparse", "summaries", "dtype", "device"}
    | {"pages", "page_size", "kv_heads", "head_dim", "v_head_dim"}
)


class PagedKVCache:
    """Keys and values in pages, read and written where they lie.

    The tensors' contents may change, but the attributes cannot be replaced.

    Args:
        k: A view [pages, page_size, kv_heads, head_dim], with any strides.
        v: Likewise. Its head size may differ.
        k_scale: A stored key times this is the key. A one-element tensor is read at each call.
            It must be positive already: checking it here makes one host sync, outside capture.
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
        sparse: "SparseConfig | NSAConfig | None" = None,
        summaries: torch.Tensor | None = None,
    ) -> None:
        require_tensor("k", k)
        require_tensor("v", v)
        if k.ndim != 4 or v.ndim != 4:
            raise ValueError(
                f"k and v must be [pages, page_size, kv_heads, head_dim], not {list(k.shape)} and "
                f"{list(v.shape)}; for x-packed caches use PagedKVCache.from_packed"
            )
        self.k, self.v = k, v
        self._bind(plain_runs(k), plain_runs(v), k_scale, v_scale, sparse, summaries)

    def __setattr__(self, name: str, value: object) -> None:
        """Refuse a change that the views for the kernels would not follow. `k *= 2` is none."""
        if name in _FIXED and self.__dict__.get(name, value) is not value:
            raise AttributeError(f"a cache's {name} cannot be replaced: make a new PagedKVCache")
        if name in ("k_scale", "v_scale"):
            raise AttributeError(
                f"a cache's {name} cannot be set: make the cache with a one-element tensor as "
                f"{name}, and change that in place"
            )
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in _FIXED:
            raise AttributeError(f"a cache's {name} cannot be deleted")
        super().__delattr__(name)

    def __getstate__(self) -> dict[str, object]:
        """Leave what is derived out of a copy, whose tensors may lie elsewhere."""
        return {
            name: value
            for name, value in vars(self).items()
            if name != "_flat" and not isinstance(vars(PagedKVCache).get(name), cached_property)
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._flatten()

    def _flatten(self) -> None:
        """This cannot wait for the first use, since `torch.compile` cannot trace it."""
        summaries = [] if self.summaries is None else [self.summaries]
        self._flat = flatten([self.k, self.v, self._keys, self._values, *summaries])

    @classmethod
    def _from_flat(
        cls, flat: Flat, k_scale: torch.Tensor | None, v_scale: torch.Tensor | None, sparse: Any
    ) -> Self:
        """A cache again, inside a custom op. Its scales were checked before, with a host sync."""
        cache = cls.__new__(cls)
        cache.k, cache.v, keys, values, *summaries = unflatten(flat)
        cache._bind(keys, values, 1.0, 1.0, sparse, summaries[0] if summaries else None)
        cache._k_scale, cache._v_scale = k_scale, v_scale
        return cache

    @classmethod
    def from_packed(
        cls,
        k: torch.Tensor,
        v: torch.Tensor,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
        *,
        sparse: "SparseConfig | NSAConfig | None" = None,
        summaries: torch.Tensor | None = None,
    ) -> Self:
        """A cache in an x-packed ROCm layout.

        `k` is [pages, kv_heads, head_dim / x, page_size, x]. `v` is either
        [pages, kv_heads, page_size / x, head_dim, x] or [pages, kv_heads, head_dim, page_size].
        """
        require_tensor("k", k)
        require_tensor("v", v)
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
            values = plain_runs(v.permute(0, 3, 1, 2))
        cache._bind(keys, values, k_scale, v_scale, sparse, summaries)
        return cache

    @classmethod
    def allocate(
        cls,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype | None = torch.bfloat16,
        device: torch.device | str | None = None,
        sparse: "SparseConfig | NSAConfig | None" = None,
        *,
        v_head_dim: int | None = None,
        k_scale: Scale = 1.0,
        v_scale: Scale = 1.0,
    ) -> Self:
        """A new cache of zeros. With `sparse`, each page holds its own summaries.

        A `dtype` or `device` of None is PyTorch's default.
        """
        for name, size in ("pages", pages), ("page_size", page_size), ("kv_heads", kv_heads):
            require_count(name, size, 1)
        head_dim = _as_head_dim("head_dim", head_dim)
        dims = head_dim, head_dim if v_head_dim is None else _as_head_dim("v_head_dim", v_head_dim)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        check_dtype(dtype)
        device = None if device is None else as_device("device", device)
        width = sum(dims)
        if (summary := method_of(sparse).summary) is not None:
            summary.check_shape(page_size, dims)
            width += summary.elements_per_token(dims, dtype)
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
        sparse: Any = None,
    ) -> Self:
        """A cache over [pages, kv_heads, page_size, width], where a token's row is its K then V.

        A wider pool has room for summaries. Each head of a page is then one contiguous run: the
        rows with no gaps, then the summary of each block. Only `sparse` makes use of them.
        """
        page_size, width, summaries = pool.shape[2], head_dim + v_head_dim, None
        if pool.shape[3] > width:
            runs = pool.view(*pool.shape[:2], -1)
            pool = runs[..., : page_size * width].unflatten(2, (page_size, width))
            if (summary := method_of(sparse).summary) is not None:
                summary.check_shape(page_size, (head_dim, v_head_dim))
                tails = runs[..., page_size * width :].view(torch.int8)
                summaries = tails.unflatten(2, (page_size // summary.block, -1)).transpose(1, 2)
        k, v = pool.transpose(1, 2).split([head_dim, v_head_dim], dim=-1)
        sparse = None if summaries is None and method_of(sparse).summary is None else sparse
        return cls(k, v, k_scale, v_scale, sparse=sparse, summaries=summaries)

    def _with_summaries(self, sparse: Any) -> Self:
        """A cache over the same keys and values, with empty summaries beside them if needed."""
        if (summary := method_of(sparse).summary) is None:
            return self
        summary.check_shape(self.page_size, self._dims)
        row = summary.aligned_row_bytes(self._dims, self.dtype)
        shape = self.pages, self.page_size // summary.block, self.kv_heads, row
        cache = copy.copy(self)
        vars(cache).update(sparse=sparse, summaries=self.k.new_zeros(shape, dtype=torch.int8))
        cache._flatten()
        return cache

    def _bind(
        self,
        keys: torch.Tensor,
        values: torch.Tensor,
        k_scale: Scale,
        v_scale: Scale,
        sparse: Any,
        summaries: torch.Tensor | None,
    ) -> None:
        """Take views [pages, token runs, token pack, kv_heads, dim runs, dim pack]."""
        *geometry, self.head_dim = sizes_of(keys)
        *v_geometry, self.v_head_dim = sizes_of(values)
        if geometry != v_geometry:
            raise ValueError(f"k has [pages, page_size, kv_heads] {geometry}, but v {v_geometry}")
        if (keys.dtype, keys.device) != (values.dtype, values.device):
            raise ValueError(
                f"k is {keys.dtype} on {keys.device}, but v is {values.dtype} on {values.device}"
            )
        self.pages, self.page_size, self.kv_heads = geometry
        self.dtype, self.device = keys.dtype, keys.device
        check_dtype(self.dtype)
        _check_runs("k", keys)
        _check_runs("v", values)
        self._keys, self._values = keys, values
        self._k_scale = scale_tensor("k_scale", k_scale, self.device)
        self._v_scale = scale_tensor("v_scale", v_scale, self.device)
        self.sparse, self.summaries = sparse, summaries
        if (sparse is None) != (summaries is None):
            raise ValueError("sparse and summaries come together; PagedKVCache.allocate makes both")
        if summaries is not None:
            assert self._method.summary is not None
            self._check_summaries(self._method.summary, summaries)
        self._flatten()

    def _check_summaries(self, summary: SummaryFormat, view: torch.Tensor) -> None:
        require_tensor("summaries", view)
        summary.check_shape(self.page_size, self._dims)
        shape = (self.pages, self.page_size // summary.block, self.kv_heads)
        size = summary.row_bytes(self._dims, self.dtype)
        if view.ndim != 4 or view.shape[:3] != shape or view.shape[3] < size:
            raise ValueError(f"summaries must be {[*shape, size]} or wider, not {list(view.shape)}")
        if (view.dtype, view.device) != (torch.int8, self.device):
            raise ValueError(f"summaries must be torch.int8 on {self.device}")
        if view.stride(3) != 1 or any(n % 16 for n in (view.data_ptr(), *view.stride()[:3])):
            raise ValueError("each row of summaries must be contiguous and aligned to 16 bytes")

    @property
    def _dims(self) -> Dims:
        return self.head_dim, self.v_head_dim

    @cached_property
    def _parts(self) -> dict[str, torch.Tensor]:
        """The tensors that a write changes."""
        parts = {"k": self.k, "v": self.v}
        return parts if self.summaries is None else parts | {"summaries": self.summaries}

    @cached_property
    def _scales(self) -> dict[str, torch.Tensor]:
        scales = {"k_scale": self._k_scale, "v_scale": self._v_scale}
        return {name: scale for name, scale in scales.items() if scale is not None}

    @cached_property
    def _extents(self) -> list[tuple[str, torch.Tensor, tuple[int, int]]]:
        """Each tensor of the cache, with its name and its range of addresses."""
        return [(name, part, extent(part)) for name, part in (self._parts | self._scales).items()]

    def _overlapped_by(self, tensor: torch.Tensor) -> str | None:
        """The name of one of the cache's tensors that shares memory with `tensor`, if any does."""
        addresses = extent(tensor)
        for name, part, its_addresses in self._extents:
            if meet(addresses, its_addresses) and overlap(tensor, part):
                return name
        return None

    @cached_property
    def _aliasing(self) -> dict[tuple[str, str], str]:
        """The pairs of parts that share memory, in words. That is fine until one is written."""
        found = {}
        for (name, part), (other, second) in combinations_with_replacement(self._parts.items(), 2):
            if name == other and overlaps_itself(part):
                found[name, other] = f"elements of its {name} share memory, as after expand"
            elif name != other and overlap(part, second):
                found[name, other] = f"its {name} and {other} share memory"
        return found

    @cached_property
    def _method(self) -> Method:
        """The method that writes this cache's summaries."""
        return method_of(self.sparse)

    @cached_property
    def _view(self) -> CacheView:
        """The cache as plans and kernels take it."""
        scales = self._k_scale, self._v_scale
        return CacheView(self._keys, self._values, scales, self._method.summary, self.summaries)


def check_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, such as torch.bfloat16, not {dtype!r}")
    if dtype not in FLOAT_DTYPES + FP8_DTYPES:
        supported = ", ".join(map(str, FLOAT_DTYPES + FP8_DTYPES))
        raise ValueError(f"a cache of dtype {dtype} is not supported; use one of {supported}")


def _as_head_dim(name: str, value: int) -> int:
    if (dim := as_integer(name, value)) not in HEAD_DIMS:
        raise ValueError(f"{name} is {dim}; sizes from 32 to 512 are supported")
    return dim


def _check_runs(name: str, runs: torch.Tensor) -> None:
    if runs.numel() == 0:
        raise ValueError(f"{name} is empty")
    if (dim := sizes_of(runs)[3]) not in HEAD_DIMS:
        raise ValueError(f"{name} has heads of {dim}; sizes from 32 to 512 are supported")
    if sum((runs.shape[axis] - 1) * runs.stride(axis) for axis in (1, 2, 4, 5)) >= 2**31:
        raise ValueError(f"one head of one page of {name} spans 2**31 elements or more")


def scale_tensor(name: str, scale: Scale, device: torch.device) -> torch.Tensor | None:
    if isinstance(scale, torch.Tensor):
        if (scale.numel(), scale.dtype, scale.device) != (1, torch.float32, device):
            raise ValueError(f"{name} must be a number, or one torch.float32 element on {device}")
        require_tensor(name, scale)
        if can_read(scale):
            as_positive(name, scale)
        return scale.detach().view(1)
    scale = as_positive(name, scale)
    return None if scale == 1 else torch.full((1,), scale, dtype=torch.float32, device=device)
