"""The caches of multi-head latent attention (MLA), and of the indexer that DSA adds to it."""

import torch

from nsa_kernels.cache import packed_latents
from nsa_kernels.cache.index_keys import IndexKeys
from nsa_kernels.common.gpus import gpu_of
from nsa_kernels.common.launch import constant

from .arguments import as_integer, require_tensor
from .cache import Scale, check_dtype, scale_tensor
from .cache_view import CacheView, plain_runs
from .overlap import overlaps_itself

RANKS = (64, 128, 256, 512)
ROPE_DIMS = (0, 64)
INDEX_DIMS = (32, 64, 128)
_SCALE_BYTES = 4


def check_latent_sizes(rank: int, rope_dim: int) -> None:
    if rank not in RANKS or rope_dim not in ROPE_DIMS:
        raise ValueError(
            f"a latent of {rank} with a rotary part of {rope_dim} is not supported: the first must "
            f"be one of {RANKS}, and the second one of {ROPE_DIMS}"
        )


def _check_pages(tensor: torch.Tensor, width: str) -> None:
    require_tensor("tensor", tensor)
    if tensor.ndim != 3 or not tensor.numel():
        raise ValueError(f"tensor must be [pages, page_size, {width}], not {list(tensor.shape)}")
    if not tensor[0].is_contiguous() or overlaps_itself(tensor):
        raise ValueError("each page of tensor must be contiguous, and apart from the others")


class LatentCache:
    """MLA's latents in pages, read and written where they lie.

    Args:
        tensor: [pages, page_size, rank + rope_dim], in 16 or 32 bits or in fp8. A token's row is
            its latent, and then the rotary part of its key.
        rank: The size of a latent.
        scale: A stored number times this is the number, as in `PagedKVCache`.
    """

    def __init__(self, tensor: torch.Tensor, rank: int = 512, scale: Scale = 1.0) -> None:
        _check_pages(tensor, "rank + rope_dim")
        check_dtype(tensor.dtype)
        self.pages, self.page_size, self.width = tensor.shape
        self.rank, self.dtype, self.device = as_integer("rank", rank), tensor.dtype, tensor.device
        check_latent_sizes(self.rank, self.width - self.rank)

        rows, scales = plain_runs(tensor[:, :, None]), (scale_tensor("scale", scale, self.device),)
        latents, rotary = rows[..., :rank, :], rows[..., rank:, :]
        self._view = CacheView(rows, latents, scales * 2, None, None)
        """As attention reads it: one KV head, whose values are the first part of its keys."""
        self._parts = CacheView(
            latents, rotary if rotary.numel() else latents, scales * 2, None, None
        )
        """As it is written: the two parts, in the place of keys and values."""

    def _check_single_tokens(self) -> None:
        """Refuse a cache that DSA cannot address by a token's number."""
        rows, rest = divmod(self._view.keys.stride(0), self.width)
        if rest or self.pages * rows >= 2**31:
            raise ValueError(
                "for DSA, pages must lie a whole number of rows apart, and span under 2**31 rows"
            )


class PackedLatentCache(LatentCache):
    """Latents in the format fp8_ds_mla, which only DSA with `packed` reads.

    Args:
        tensor: [pages, page_size, 656] in the GPU's e4m3, with the rows of `packed_latents`.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        _check_pages(tensor, str(packed_latents.ROW_BYTES))
        self.pages, self.page_size, self.width = tensor.shape
        self.rank, self.dtype, self.device = packed_latents.RANK.value, tensor.dtype, tensor.device
        if self.width != packed_latents.ROW_BYTES or self.dtype.itemsize != 1:
            raise ValueError(f"a packed row has {packed_latents.ROW_BYTES} bytes")
        rows, key_dim = plain_runs(tensor[:, :, None]), self.rank + packed_latents.ROPE_DIM.value
        keys, values = (
            rows[..., :key_dim, :],
            rows[..., : self.rank, :],
        )  # of the sizes that q meets
        self._view = CacheView(keys, values, (None, None), None, None)


class IndexCache:
    """The keys of DSA's indexer in pages, each in fp8 with a scale.

    Args:
        tensor: [pages, page_size, dim + 4] in uint8, with pages of a multiple of 16 tokens. A
            page holds its keys, and then their scales in float32.

    Attributes:
        dtype: The kind of fp8 that the keys and the indexer's queries have on this device.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        _check_pages(tensor, "dim + 4")
        self.pages, self.page_size, width = tensor.shape
        self.dim, self.device = width - _SCALE_BYTES, tensor.device
        if tensor.dtype != torch.uint8 or self.dim not in INDEX_DIMS:
            raise ValueError(
                f"tensor must be torch.uint8 with a dim in {INDEX_DIMS}, not {tensor.dtype} with "
                f"a dim of {self.dim}"
            )
        if any(size % 16 for size in (self.page_size, tensor.stride(0), tensor.storage_offset())):
            raise ValueError("pages must hold a multiple of 16 tokens, and be aligned to 16 bytes")
        self.dtype = (gpu := gpu_of(self.device)).fp8_dtypes[0]
        if self.dtype == torch.float8_e5m2:
            raise ValueError(f"DSA's indexer computes in e4m3, which {gpu.arch} lacks")

        keys, scales = tensor.flatten(1).tensor_split([self.page_size * self.dim], dim=1)
        self._keys = keys.view(self.dtype).unflatten(1, (self.page_size, self.dim))
        self._scales = scales.view(torch.float32)
        sizes = constant(self.page_size), constant(self.dim)
        self._paged = IndexKeys(self._keys, tensor.stride(0), *sizes)
