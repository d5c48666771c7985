"""Rounding to fp8 on the CPU, which Triton's interpreter gets wrong."""

from typing import Any

import torch


def round_groups_to_fp8(
    _: Any, x: torch.Tensor, group_size: int, *, column_major_scales: bool, use_ue8m0: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` in fp8, and each group's scale, which with `use_ue8m0` is a power of two."""
    groups, fp8 = x.float().unflatten(-1, (-1, group_size)), torch.float8_e4m3fn
    scales = groups.abs().amax(-1).clamp(min=1e-10) / torch.finfo(fp8).max
    scales = scales.log2().ceil().exp2() if use_ue8m0 else scales
    return (groups / scales[..., None]).flatten(-2).to(fp8), scales
