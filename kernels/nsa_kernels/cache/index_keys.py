"""The keys of DeepSeek's indexer: their format in a page, and the kernel to write them.

A key is stored in fp8 with a scale of its own, the least power of two that brings it into range. A
page holds its keys with no gaps, and then their scales in float32.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch

LEAST_MAGNITUDE = tl.constexpr(1e-4)  # a smaller key has the scale of this one
_TOKENS = tl.constexpr(16)  # of one program


class IndexKeys(NamedTuple):
    base: tl.tensor  # fp8
    page_stride: int
    page_size: tl.constexpr
    dim: tl.constexpr


@triton.jit
def index_key_pointers(keys: IndexKeys, page: tl.tensor, token: tl.tensor) -> tuple:
    """Pointers to the keys [n, dim] and the scales [n] of `token` [n] in `page`."""
    start = keys.base + page.to(tl.int64) * keys.page_stride
    scales = (start + keys.page_size * keys.dim).to(tl.pointer_type(tl.float32))
    return (start + token * keys.dim)[:, None] + tl.arange(0, keys.dim)[None, :], scales + token


@triton.jit
def scales_for(tile: tl.tensor, LIMIT: tl.constexpr) -> tuple:
    """The least power of two that brings each row within `LIMIT`, and its inverse."""
    least = tl.div_rn(tl.maximum(tl.max(tl.abs(tile), 1), LEAST_MAGNITUDE), LIMIT)
    exponent = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000  # rounded up
    inverse = 0x7F000000 - exponent
    return exponent.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def index_write_kernel(
    keys: IndexKeys,
    new: tl.tensor,
    token_stride: int,
    slots: tl.tensor,
    tokens: int,
    LIMIT: tl.constexpr,
) -> None:
    """A token with a negative slot is padding, and is neither read nor written."""
    token = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)
    slot = tl.load(slots + token, token < tokens, other=-1)
    valid = slot >= 0
    at = new + token.to(tl.int64)[:, None] * token_stride + tl.arange(0, keys.dim)[None, :]
    tile = tl.load(at, valid[:, None], other=0.0).to(tl.float32)

    scale, inverse = scales_for(tile, LIMIT)
    within = (slot % keys.page_size).to(tl.int32)
    keys_at, scales_at = index_key_pointers(keys, slot // keys.page_size, within)
    tl.store(keys_at, (tile * inverse[:, None]).to(keys.base.dtype.element_ty), valid[:, None])
    tl.store(scales_at, scale, valid)


def write_index_keys(
    keys: IndexKeys, new: torch.Tensor, slots: torch.Tensor, config: KernelConfig
) -> None:
    arguments = keys, new, new.stride(0), slots, len(slots), torch.finfo(keys.base.dtype).max
    launch(index_write_kernel, (triton.cdiv(len(slots), _TOKENS.value),), config, *arguments)
