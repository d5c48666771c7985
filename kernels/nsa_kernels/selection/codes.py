"""The two int8 sides of an estimated product: a sketch's planes, and a quantised query."""

import triton
import triton.language as tl

from nsa_kernels.cache.sketch import hadamard
from nsa_kernels.common.addressing import Paged
from nsa_kernels.common.launch import goes_to_ptxas


@triton.constexpr_function
def _and_on_four_bytes(mask: int) -> str:
    return f"and.b32 $0, $1, {mask * 0x01010101:#x};"


@triton.jit
def planes_of(codes: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr = 1) -> tl.tensor:
    """Keep those planes of each byte, in place. For NVIDIA, Triton would take each word apart."""
    MASK: tl.constexpr = (4**COUNT - 1) * 4**FIRST
    if MASK == 0xFF:
        return codes
    elif goes_to_ptxas():
        return tl.inline_asm_elementwise(
            _and_on_four_bytes(MASK), "=r,r", [codes], tl.int8, True, 4
        )
    else:
        return codes & (MASK + 128) % 256 - 128


@triton.jit
def quantise(q: tl.tensor, keys: Paged) -> tuple:
    """Rotate the queries [rows, dim] and quantise them to int8. Also return each row's scale."""
    rotated = hadamard(q, keys.dim)
    scale = tl.maximum(tl.max(tl.abs(rotated), 1), 1e-30) * (1 / 127)
    return tl.floor(tl.div_rn(rotated, scale[:, None]) + 0.5).to(tl.int8), scale
