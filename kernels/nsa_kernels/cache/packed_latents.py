"""Latents in the packed format that vLLM calls fp8_ds_mla, and how they are written and read.

A token's row has its latent in fp8, then a float32 scale for each group of 128 channels, and then
the rotary part of its key in bfloat16.
"""

import torch
import triton
import triton.language as tl

from nsa_kernels.common.addressing import Paged
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch

from .index_keys import scales_for

RANK, GROUPS, ROPE_DIM = tl.constexpr(512), tl.constexpr(4), tl.constexpr(64)
ROPE_AT = tl.constexpr(RANK.value + 4 * GROUPS.value)
ROW_BYTES = ROPE_AT.value + 2 * ROPE_DIM.value
_GROUP = tl.constexpr(RANK.value // GROUPS.value)


@triton.jit
def _pointers(cache: Paged, page: tl.tensor, token: tl.tensor) -> tuple:
    """Pointers to the latents, the scales and the rotary parts of `token` [n] in `page`."""
    row = cache.base + (page.to(tl.int64) * cache.page_stride + token[:, None] * cache.token_stride)
    scales = (row + RANK).to(tl.pointer_type(tl.float32)) + tl.arange(0, GROUPS)[None, :]
    rotary = (row + ROPE_AT).to(tl.pointer_type(tl.bfloat16)) + tl.arange(0, ROPE_DIM)[None, :]
    return row + tl.arange(0, RANK)[None, :], scales, rotary


@triton.jit
def _load(pointers: tl.tensor, valid: tl.tensor) -> tl.tensor:
    if valid is None:
        return tl.load(pointers)
    else:
        return tl.load(pointers, valid[:, None], other=0.0)


@triton.jit
def load_packed(cache: Paged, page: tl.tensor, token: tl.tensor, valid: tl.tensor) -> tuple:
    """The latents in float32 and the rotary parts of n rows, with 0 where not `valid`."""
    latents_at, scales_at, rotary_at = _pointers(cache, page, token)
    ROWS: tl.constexpr = token.shape[0]
    groups = _load(latents_at, valid).to(tl.float32).reshape(ROWS, GROUPS, _GROUP)
    latents = (groups * _load(scales_at, valid)[:, :, None]).reshape(ROWS, RANK)
    return latents, _load(rotary_at, valid)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def packed_write_kernel(
    cache: Paged,
    latents: tl.tensor,
    latent_stride: int,
    rotary: tl.tensor,
    rotary_stride: int,
    slots: tl.tensor,
    LIMIT: tl.constexpr,
) -> None:
    """One program writes one token, unless its slot is negative."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    if slot >= 0:
        within = tl.full([1], 0, tl.int32) + (slot % cache.page_size).to(tl.int32)
        latents_at, scales_at, rotary_at = _pointers(cache, slot // cache.page_size, within)
        new = tl.load(latents + token * latent_stride + tl.arange(0, RANK))
        groups = new.to(tl.float32).reshape(GROUPS, _GROUP)
        scales, inverses = scales_for(groups, LIMIT)
        rounded = (groups * inverses[:, None]).to(cache.base.dtype.element_ty)
        tl.store(latents_at, rounded.reshape(1, RANK))
        tl.store(scales_at, scales[None, :])
        new = tl.load(rotary + token * rotary_stride + tl.arange(0, ROPE_DIM))
        tl.store(rotary_at, new.to(tl.float32).to(tl.bfloat16)[None, :])


def write_packed(
    cache: Paged,
    latents: torch.Tensor,
    rotary: torch.Tensor,
    slots: torch.Tensor,
    config: KernelConfig,
) -> None:
    parts = latents, latents.stride(0), rotary, rotary.stride(0)
    limit = torch.finfo(cache.base.dtype).max
    launch(packed_write_kernel, (len(slots),), config, cache, *parts, slots, limit)
