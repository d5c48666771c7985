"""Rounding to fp8 on the CPU, which Triton's interpreter gets wrong."""

from typing import Any

import torch

from nsa_backend._serving import gpu_of


def round_groups_to_fp8(
    _: Any, x: torch.Tensor, group_size: int, *, column_major_scales: bool, use_ue8m0: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` in the fp8 of the indexer's cache, and each group's scale.

    With `use_ue8m0`, a scale is a power of two.
    """
    groups, fp8 = x.float().unflatten(-1, (-1, group_size)), gpu_of(x.device).fp8_dtypes[0]
    scales = groups.abs().amax(-1).clamp(min=1e-10) / torch.finfo(fp8).max
    scales = scales.log2().ceil().exp2() if use_ue8m0 else scales
    return (groups / scales[..., None]).flatten(-2).to(fp8), scales
