"""Reading, writing and summarising a cache in PyTorch."""

from collections.abc import Iterator

import torch

from nsa_backend._core.cache_view import CacheView
from nsa_kernels.cache.means import QUARTERS

from .sketch import sketch

_ELEMENTS_AT_ONCE = 1 << 20


def _index(runs: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
    pack = runs.shape[2]
    page_size = runs.shape[1] * pack
    return slots // page_size, slots % page_size // pack, slots % pack


def read_slots(runs: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """What is stored in `slots` [...], as [..., kv_heads, dim]."""
    return runs[_index(runs, slots)].flatten(-2)


def scaled(x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    return x.float() if scale is None else x.float() * scale


def read_pages(cache: CacheView, pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and the values [kv_heads, tokens, dim] of whole pages."""
    k, v = (
        runs.index_select(0, pages).flatten(4).flatten(0, 2) for runs in (cache.keys, cache.values)
    )
    return scaled(k, cache.k_scale).transpose(0, 1), scaled(v, cache.v_scale).transpose(0, 1)


@torch.no_grad()  # as in the kernels, the cache takes the numbers and not their history
def write(cache: CacheView, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    step = max(1, _ELEMENTS_AT_ONCE // (cache.kv_heads * cache.head_dim))
    for start in range(0, len(slots), step):
        part = slice(start, min(start + step, len(slots)))
        _write_part(cache, k[part], v[part], slots[part])


def _write_part(cache: CacheView, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    live = slots >= 0
    for runs, scale, new in (cache.keys, cache.k_scale, k), (cache.values, cache.v_scale, v):
        new = new[live] if scale is None else new[live].float() / scale
        if cache.dtype.itemsize == 1:
            limit = torch.finfo(cache.dtype).max
            new = new.float().clamp(-limit, limit)
        runs[_index(runs, slots[live])] = new.to(cache.dtype).unflatten(-1, runs.shape[-2:])


def _completed(cache: CacheView, slots: torch.Tensor) -> Iterator[tuple[torch.Tensor, tuple]]:
    """The slots [blocks, size] of the blocks that end in `slots`, and where their summaries go.

    They come a few at a time, since summarising takes several times their size in float32.
    """
    size = cache.block
    every_end = slots[(slots >= 0) & (slots % size == size - 1)]
    step = max(1, _ELEMENTS_AT_ONCE // (size * cache.kv_heads * cache.head_dim))
    for ends in every_end.split(step) if len(every_end) else ():
        blocks = ends[:, None] + torch.arange(1 - size, 1, device=cache.device)
        yield blocks, (ends // cache.page_size, ends % cache.page_size // size)


def write_sketches(cache: CacheView, slots: torch.Tensor) -> None:
    for blocks, places in _completed(cache, slots):
        keys = read_slots(cache.keys, blocks).float().transpose(1, 2)
        cache.summary_rows[places] = sketch(keys)


def write_means(cache: CacheView, slots: torch.Tensor, quarters: bool) -> None:
    for blocks, places in _completed(cache, slots):
        keys = read_slots(cache.keys, blocks).float().transpose(1, 2)  # [blocks, heads, size, dim]
        if quarters:
            rest = keys.unflatten(2, (QUARTERS.value, -1)).mean(3).flatten(2)
        else:
            rest = read_slots(cache.values, blocks).float().mean(1)
        means = torch.cat([keys.mean(2), rest], dim=-1)
        cache.summary_rows[places] = means.to(cache.summary_rows.dtype)
