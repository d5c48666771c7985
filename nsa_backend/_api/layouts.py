"""Cache layouts by name: views over them, and copies between them."""

from typing import Any

import torch

from nsa_backend._core.arguments import as_integer, can_read, require_tensor
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.overlap import overlap
from nsa_backend._methods.paths import check_runnable, compiles_kernels

from .checks import check_cache, check_writable
from .paged import refresh_summaries, writing

# One tensor for all layers. The letters are its axes: layer, page (block), head, token, K then V.
_POOLS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
_SPLIT = ("NHD", "HND", "packed", "packed-transposed-v")
_ELEMENTS_PER_COPY = 1 << 24
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def _check_name(layout: str) -> None:
    if layout not in _POOLS + _SPLIT:
        raise ValueError(f"unknown layout {layout!r}; the layouts are {', '.join(_POOLS + _SPLIT)}")


def view_cache(
    layout: str, *tensors: torch.Tensor, layer: int = 0, head_dim: int | None = None, **options: Any
) -> PagedKVCache:
    """A cache over tensors in the layout that you name. A layout is never guessed from a shape.

    Args:
        layout: One of vLLM's six orders, such as "LBNHC", takes one tensor with those axes. The
            others take k and v:

            "NHD"                  [pages, page_size, kv_heads, dim]
            "HND"                  [pages, kv_heads, page_size, dim]
            "packed"               k [pages, kv_heads, dim / x, page_size, x]
                                   v [pages, kv_heads, page_size / x, dim, x]
            "packed-transposed-v"  the same k, and v [pages, kv_heads, dim, page_size]
        layer: Which layer of a tensor that holds several.
        head_dim: Where K ends in such a tensor's last axis. By default, half way.
        options: As for `PagedKVCache`.
    """
    _check_name(layout)
    for index, tensor in enumerate(tensors):
        require_tensor(f"tensors[{index}]", tensor)
    layer = as_integer("layer", layer)
    head_dim = None if head_dim is None else as_integer("head_dim", head_dim)
    axes = {"NHD": [4, 4], "HND": [4, 4], "packed": [5, 5], "packed-transposed-v": [5, 4]}
    if (found := [tensor.ndim for tensor in tensors]) != (wanted := axes.get(layout, [5])):
        raise ValueError(f"layout {layout} takes tensors with {wanted} axes, not {found}")
    if layout in _POOLS:
        pool = tensors[0].permute([layout.index(axis) for axis in "LBNHC"])
        if not 0 <= layer < len(pool):
            raise ValueError(f"layer {layer} is not among the tensor's {len(pool)}")
        end = _end_of_keys(pool.shape[-1], head_dim)
        return PagedKVCache(pool[layer, ..., :end], pool[layer, ..., end:], **options)
    k, v = tensors
    if layout == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    cache = (PagedKVCache if k.ndim == 4 else PagedKVCache.from_packed)(k, v, **options)
    if head_dim not in (None, cache.head_dim):
        raise ValueError(f"head_dim is {head_dim}, but as {layout} k has heads of {cache.head_dim}")
    return cache


def _end_of_keys(width: int, head_dim: int | None) -> int:
    if head_dim is None and width % 2:
        raise ValueError(f"K and V cannot share {width} channels equally: give head_dim")
    if head_dim is not None and not 0 < head_dim < width:
        raise ValueError(f"head_dim is {head_dim}, but K and V together have {width} channels")
    return width // 2 if head_dim is None else head_dim


def _allocate_like(source: PagedKVCache, layout: str) -> PagedKVCache:
    _check_name(layout)
    pages, tokens, heads = source.pages, source.page_size, source.kv_heads
    dims, x = (source.head_dim, source.v_head_dim), 16 // source.dtype.itemsize
    shapes: list[tuple[int, ...]]
    if layout in _POOLS:
        sizes = {"L": 1, "B": pages, "H": heads, "N": tokens, "C": sum(dims)}
        shapes = [tuple(sizes[axis] for axis in layout)]
    elif layout in ("NHD", "HND"):
        middle = (tokens, heads) if layout == "NHD" else (heads, tokens)
        shapes = [(pages, *middle, dim) for dim in dims]
    elif dims[0] % x or (layout == "packed" and tokens % x):
        raise ValueError(f"layout {layout} packs runs of {x}, which do not fit this cache's sizes")
    else:
        v_page = (tokens // x, dims[1], x) if layout == "packed" else (dims[1], tokens)
        shapes = [(pages, heads, dims[0] // x, tokens, x), (pages, heads, *v_page)]

    options: dict[str, Any] = {"head_dim": source.head_dim}
    for name, scale in ("k_scale", source._k_scale), ("v_scale", source._v_scale):
        options[name] = 1.0 if scale is None else scale
    target = view_cache(layout, *(source.k.new_empty(shape) for shape in shapes), **options)
    return target._with_summaries(source.sparse)


def _scales(cache: PagedKVCache) -> list[float]:
    if not all(map(can_read, cache._scales.values())):
        raise ValueError("the scales of source and target cannot be compared during graph capture")
    return [1.0 if scale is None else scale.item() for scale in (cache._k_scale, cache._v_scale)]


def _check_target(source: PagedKVCache, target: PagedKVCache) -> None:
    """Refuse a target that would not hold an exact copy."""
    if not isinstance(target, PagedKVCache):
        kind = type(target).__name__
        raise TypeError(f"target must be a PagedKVCache or the name of a layout, not {kind}")
    for name in "pages", "page_size", "kv_heads", "head_dim", "v_head_dim", "dtype":
        if (ours := getattr(source, name)) != (theirs := getattr(target, name)):
            raise ValueError(f"the source has {name} {ours}, but the target {theirs}")
    if target.k.is_meta:  # it has neither memory nor scales to compare
        return
    if source.k.is_meta:
        raise ValueError(f"the source is on meta, with no data for a target on {target.device}")
    if (ours := _scales(source)) != (theirs := _scales(target)):
        raise ValueError(f"the source has scales {ours}, but the target {theirs}")
    if any(overlap(old, new) for old in source._parts.values() for new in target._parts.values()):
        raise ValueError("the source and the target share memory, so a copy could overwrite itself")
    check_writable("target", target, ("k", "v", "summaries"), ("k", "v") in source._aliasing)


def convert_cache(source: PagedKVCache, target: PagedKVCache | str) -> PagedKVCache:
    """Copy every page, bit for bit, into another layout, and return the copy.

    Args:
        target: A cache with the same sizes, dtype and scales, on any device. Or the name of a
            layout, as for `view_cache`, in which one is allocated. Summaries that it has are
            computed from the copied keys.
    """
    check_cache("source", source)
    if isinstance(target, str):
        target = _allocate_like(source, target)
    else:
        _check_target(source, target)
    # A meta cache has nothing to summarise, but the tools record the launch that would do so.
    has_data = not target.k.is_meta or compiles_kernels(target.device)
    if to_summarise := has_data and target.sparse is not None:
        check_runnable(target.dtype, target.dtype, target.device)

    bits = _BITS[source.dtype.itemsize]
    for old, new in (source._keys, target._keys), (source._values, target._values):
        step = max(1, _ELEMENTS_PER_COPY // old[0].numel())
        for pages, into in zip(old.view(bits).split(step), new.view(bits).split(step), strict=True):
            with writing(target.k):
                into.copy_(pages.reshape(into.shape))
    if to_summarise:
        slots, block = target.pages * target.page_size, target._view.block
        refresh_summaries(target, torch.arange(block - 1, slots, block, device=target.device))
    return target
