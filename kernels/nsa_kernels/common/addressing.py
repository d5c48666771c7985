"""Pointer arithmetic, loads and stores for the paged KV cache and for per-token tensors."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .launch import constant


class Paged(NamedTuple):
    """The keys or the values of a paged cache.

    A packed axis is cut into runs of `pack` adjacent elements, and its stride is the distance
    between runs. A plain axis has a pack of 1.
    """

    base: tl.tensor
    scale: tl.tensor  # [1] float32: the dequantisation scale, or None
    page_stride: int
    head_stride: int
    token_stride: tl.constexpr
    dim_stride: tl.constexpr
    token_pack: tl.constexpr
    dim_pack: tl.constexpr
    page_size: tl.constexpr
    heads: tl.constexpr
    dim: tl.constexpr
    padded_dim: tl.constexpr
    first_channel: tl.constexpr = tl.constexpr(0)  # of a head, if this is only a later part of it


class Context(NamedTuple):
    """The KV cache and block table that a batch attends to."""

    k: Paged
    v: Paged
    block_table: tl.tensor  # None for unpaged K and V, where each token counts as a page
    table_stride: int
    # Keep a constant last: only then does Triton 3.6 retain those of nested tuples across a branch.
    group: tl.constexpr  # query heads per KV head
    block: tl.constexpr  # tokens per block, the unit of selection
    # Nonzero if k and v hold block means (compressed attention). A key is then the average of this
    # many neighbouring means: 1 in NSA, 2 in InfLLM-V2.
    means_per_key: tl.constexpr = tl.constexpr(0)
    dequantizes_once: tl.constexpr = tl.constexpr(False)  # as in `dequantized`
    # For multi-head latent attention: the channels of a key that follow those of `k`, so that no
    # head is padded to a power of two, and whether `k` holds the values too.
    rest: Paged | None = None
    latent: tl.constexpr = tl.constexpr(False)
    packed: tl.constexpr = tl.constexpr(False)  # whether its rows are those of `packed_latents`


class Rows(NamedTuple):
    """A [tokens, heads, dim] tensor, as a pointer and strides."""

    base: tl.tensor
    token_stride: int
    head_stride: int
    dim_stride: int


def paged(view: torch.Tensor, scale: torch.Tensor | None) -> Paged:
    """Describe a [pages, token runs, token pack, heads, dim runs, dim pack] view."""
    _, token_runs, token_pack, heads, dim_runs, dim_pack = view.shape
    page_stride, token_stride, _, head_stride, dim_stride, _ = view.stride()
    dim = dim_runs * dim_pack
    constants = (token_stride, dim_stride, token_pack, dim_pack, token_runs * token_pack, heads)
    sizes = (dim, triton.next_power_of_2(dim))
    return Paged(view, scale, page_stride, head_stride, *map(constant, constants + sizes))


def rows(tensor: torch.Tensor) -> Rows:
    return Rows(tensor, *tensor.stride())


@triton.jit
def pages_of(context: Context, request: tl.tensor) -> tl.tensor:
    """A pointer to the request's row of the block table."""
    return context.block_table + request.to(tl.int64) * context.table_stride


@triton.jit
def _axis_offset(index: tl.tensor, stride: tl.constexpr, pack: tl.constexpr) -> tl.tensor:
    if pack == 1:
        return index * stride
    else:
        return index // pack * stride + index % pack


@triton.jit
def cache_pointers(cache: Paged, page: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """[n, padded_dim] pointers to `token` [n] of `page`, a scalar or [n, 1].

    Page and head offsets are 64-bit. Offsets within one head of a page fit 32 bits.
    """
    start = cache.base + head.to(tl.int64) * cache.head_stride
    start += page.to(tl.int64) * cache.page_stride
    token_offset = _axis_offset(token, cache.token_stride, cache.token_pack)
    channel = cache.first_channel + tl.arange(0, cache.padded_dim)
    dim_offset = _axis_offset(channel, cache.dim_stride, cache.dim_pack)
    return start + (token_offset[:, None] + dim_offset[None, :])


@triton.jit
def row_pointers(tensor: Rows, token: tl.tensor, head: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """[n, DIM] pointers to the rows (`token`, `head`), of which one may be a scalar."""
    start = token.to(tl.int64) * tensor.token_stride + head.to(tl.int64) * tensor.head_stride
    return tensor.base + start[:, None] + tl.arange(0, DIM)[None, :] * tensor.dim_stride


@triton.jit
def _tile_mask(valid: tl.tensor, cache: Paged) -> tl.tensor:
    in_head = tl.arange(0, cache.padded_dim)[None, :] < cache.dim
    if valid is None:
        return in_head
    elif cache.dim == cache.padded_dim:
        return valid[:, None]
    else:
        return valid[:, None] & in_head


@triton.jit
def load_tile(pointers: tl.tensor, valid: tl.tensor, cache: Paged) -> tl.tensor:
    """Load a [n, padded_dim] tile. Padding, and rows that are not `valid` (if given), are 0."""
    if valid is None and cache.dim == cache.padded_dim:
        return tl.load(pointers)
    else:
        return tl.load(pointers, _tile_mask(valid, cache), other=0.0)


@triton.jit
def load_columns(pointers: tl.tensor, valid: tl.tensor, cache: Paged) -> tl.tensor:
    """`load_tile`, transposed. Transposing after a pipelined load loses gfx942's LDS swizzle."""
    if valid is None and cache.dim == cache.padded_dim:
        return tl.load(pointers.T)
    else:
        return tl.load(pointers.T, _tile_mask(valid, cache).T, other=0.0)


@triton.jit
def dequantized(tile: tl.tensor, q: tl.tensor, ONCE: tl.constexpr) -> tl.tensor:
    """Convert a tile of K or V to the dtype of q. `ONCE` is for fp8 on AMD, with no pipelining.

    There Triton would put the narrow tile in LDS, and every wave would convert all of it. It moves
    nothing across an instruction with side effects, so an empty one keeps this step before LDS.
    Its pipeliner rejects such an instruction.
    """
    wide = tile.to(q.dtype)
    if ONCE:
        bits = wide.to(tl.int16, bitcast=True)
        bits = tl.inline_asm_elementwise("", "=v,0", [bits], tl.int16, is_pure=False, pack=2)
        wide = bits.to(q.dtype, bitcast=True)
    return wide


@triton.jit
def store_tile(pointers: tl.tensor, tile: tl.tensor, valid: tl.tensor, cache: Paged) -> None:
    """Store the `valid` rows of a [n, padded_dim] tile, without its padding."""
    tl.store(pointers, tile.to(pointers.dtype.element_ty), _tile_mask(valid, cache))


@triton.jit
def scaled(x: tl.tensor, cache: Paged) -> tl.tensor:
    """Multiply `x` by the cache's dequantisation scale, if it has one."""
    if cache.scale is not None:
        x *= tl.load(cache.scale)
    return x
