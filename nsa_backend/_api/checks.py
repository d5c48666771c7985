"""Checks that the public functions make before any launch."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch

from nsa_backend._core.arguments import (
    as_positive,
    can_read,
    require_count,
    require_flag,
    require_tensor,
)
from nsa_backend._core.batch import MAX_CONTEXT, BatchMetadata
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.dtypes import FLOAT_DTYPES, FP8_DTYPES
from nsa_backend._core.latent_cache import IndexCache, LatentCache
from nsa_backend._core.method import Method
from nsa_backend._core.overlap import extent, meet, overlap, overlaps_itself

AnyCache = PagedKVCache | LatentCache | IndexCache


@lru_cache(maxsize=1024)
def _fits(sizes: tuple[int, ...], shape: tuple[int | str, ...]) -> bool:
    return len(sizes) == len(shape) and all(
        isinstance(want, str) or want == size for want, size in zip(shape, sizes, strict=True)
    )


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    *,
    dense_rows: bool = False,
    beside: str = "the cache",
) -> None:
    """Check a tensor argument. A word in `shape` stands for any size; `beside` is on `device`."""
    require_tensor(name, tensor)
    if not _fits(tensor.shape, tuple(shape)):
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but {beside} is on {device}")
    if dense_rows and tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        raise ValueError(f"the last axis of {name} must be contiguous")


def _require_cache(name: str, cache: object) -> None:
    if not isinstance(cache, PagedKVCache):
        raise TypeError(f"{name} must be a PagedKVCache, not {type(cache).__name__}")


def check_kinds(
    cache: object, tensors: Mapping[str, object], optional: Mapping[str, object]
) -> None:
    """Check, while a call is traced, what a custom op would convert or refuse in its own words."""
    _require_cache("cache", cache)
    for name, tensor in {**tensors, **optional}.items():
        if name in tensors or tensor is not None:
            require_tensor(name, tensor)


def check_plain_options(
    max_query_len: int | None, window: int | None, causal: bool, return_lse: bool
) -> None:
    """A custom op takes None for False and True for 1, so a traced call checks these first."""
    if max_query_len is not None:
        require_count("max_query_len", max_query_len, 0)
    if window is not None:
        require_count("window", window, 1)
    require_flag("causal", causal)
    require_flag("return_lse", return_lse)


def check_cache(name: str, cache: PagedKVCache) -> None:
    """Check a cache argument. On the CPU that covers scales that have changed in place."""
    _require_cache(name, cache)
    for which, scale in cache._scales.items():
        if scale.is_cpu:
            as_positive(which, scale)


def check_writable(name: str, cache: PagedKVCache, parts: Sequence[str], tied: bool) -> None:
    """Refuse a write to `parts` that would undo itself. If `tied`, V's numbers are among K's."""
    for pair, cause in cache._aliasing.items():
        if any(part in parts for part in pair) and not (tied and pair == ("k", "v")):
            raise ValueError(f"{name} cannot be written, since {cause}")


def check_output(
    name: str, output: torch.Tensor, cache: PagedKVCache, inputs: Mapping[str, torch.Tensor | None]
) -> None:
    """Refuse an output whose elements share memory with each other, the cache or `inputs`."""
    if overlaps_itself(output):
        raise ValueError(
            f"elements of {name} share memory, as after expand: its strides are {output.stride()}"
        )
    if output.requires_grad and output.is_leaf and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, so it cannot be written in place")
    if part := cache._overlapped_by(output):
        raise ValueError(f"{name} shares memory with the cache's {part}")
    addresses = extent(output)
    for other, given in inputs.items():
        if given is not None and meet(addresses, extent(given)) and overlap(output, given):
            raise ValueError(f"{name} shares memory with {other}")


def check_heads(heads: int, kv_heads: int) -> None:
    if heads == 0 or heads % kv_heads:
        raise ValueError(f"q's {heads} heads are not a multiple of the cache's {kv_heads}")


def check_summaries_serve(cache: PagedKVCache, method: Method) -> None:
    """Refuse a cache that lacks the summaries that the method reads."""
    if method.summary is None or method.summary == cache._method.summary:
        return
    if cache.sparse is None:
        kind = type(method.config).__name__
        raise ValueError(f"selection needs summaries: allocate the cache with sparse={kind}()")
    raise ValueError(
        f"the cache's summaries are for {cache.sparse}, and cannot serve {method.config}"
    )


def token_dtypes(cache: AnyCache) -> Sequence[torch.dtype]:
    """The dtypes that q, and new keys and values, may have."""
    return FLOAT_DTYPES if cache.dtype in FP8_DTYPES else (cache.dtype,)


def check_slots(slots: torch.Tensor, cache: AnyCache, tokens: int | str) -> None:
    check_tensor(
        "slots", slots, [tokens], (torch.int32, torch.int64), cache.device, dense_rows=True
    )
    capacity = cache.pages * cache.page_size
    if slots.device.type == "cpu" and (slots >= capacity).any():
        raise ValueError(f"slot {int(slots.max())} is outside the cache's {capacity} slots")


def check_batch_tensors(batch: BatchMetadata, cache: AnyCache) -> None:
    table, device = batch.block_table, cache.device
    if table is None:
        raise TypeError("block_table must be a tensor, not None")
    check_tensor(
        "block_table", table, ["requests", "max_pages"], [torch.int32], device, dense_rows=True
    )
    requests = table.shape[0]
    vectors = [
        ("query_start", batch.query_start, requests + 1, torch.int32),
        ("seq_lens", batch.seq_lens, requests, torch.int32),
    ]
    if batch.is_decode is not None:
        vectors.append(("generating", batch.is_decode, requests, torch.bool))
    for name, tensor, size, dtype in vectors:
        check_tensor(name, tensor, [size], [dtype], device, dense_rows=True)
    if (reach := table.shape[1] * cache.page_size) > MAX_CONTEXT:
        raise ValueError(f"block_table addresses {reach} tokens; the limit is {MAX_CONTEXT}")


def check_batch_values(
    batch: BatchMetadata, cache: AnyCache, tokens: int, window: int | None
) -> int:
    """Check the lengths and the pages in use, and give the longest query. This syncs with a GPU."""
    assert batch.block_table is not None
    if not can_read(batch.seq_lens):
        raise ValueError("give max_query_len, since graph capture cannot read the lengths back")
    starts, seq_lens = batch.query_start.cpu().long(), batch.seq_lens.cpu().long()
    table = batch.block_table.cpu()
    query_lens = starts.diff()
    if starts[0] != 0 or starts[-1] > tokens or (query_lens < 0).any():
        raise ValueError(f"query_start must rise from 0 to at most the {tokens} tokens of q")
    have_positions = batch.causal is True or window is not None
    if (seq_lens < 0).any() or (
        have_positions and ((seq_lens != 0) & (seq_lens < query_lens)).any()
    ):
        raise ValueError("seq_lens must count each request's new tokens too, or be 0 for padding")
    if (seq_lens > (reach := table.shape[1] * cache.page_size)).any():
        raise ValueError(f"seq_lens has {int(seq_lens.max())}, but block_table addresses {reach}")
    page_start = torch.arange(table.shape[1], device=table.device) * cache.page_size
    read = (page_start < seq_lens[:, None]) & (query_lens[:, None] > 0)
    if window is not None:
        read &= page_start + cache.page_size > (seq_lens - query_lens + 1 - window)[:, None]
    if len(outside := table[read & ((table < 0) | (table >= cache.pages))]):
        raise ValueError(f"block_table names page {int(outside[0])}; the cache has {cache.pages}")
    return max(query_lens.tolist(), default=0)
