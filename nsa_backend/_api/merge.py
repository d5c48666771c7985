"""Attention over two sets of keys, from the results over each."""

import torch

from nsa_backend._core.arguments import require_tensor
from nsa_backend._core.dtypes import FLOAT_DTYPES

from .checks import check_tensor


def merge_attention(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge the results of the same queries over two disjoint sets of keys.

    Give a layer's `sinks` to only one of the two calls, since its log-sum-exp counts them.

    Args:
        out_a: [..., heads, v_head_dim], like `out_b`.
        lse_a: [..., heads] float32, like `lse_b`: the natural log-sum-exp. Where it is -inf, that
            side saw no key, and its output is not read.

    Returns:
        The output and the log-sum-exp over all the keys.
    """
    require_tensor("out_a", out_a)
    if out_a.ndim < 2:
        raise ValueError(f"out_a must be [..., heads, v_head_dim], not {list(out_a.shape)}")
    shape, device = out_a.shape, out_a.device
    check_tensor("out_a", out_a, shape, FLOAT_DTYPES, device)
    check_tensor("out_b", out_b, shape, [out_a.dtype], device, beside="out_a")
    for name, lse in ("lse_a", lse_a), ("lse_b", lse_b):
        check_tensor(name, lse, shape[:-1], [torch.float32], device, beside="out_a")

    def weighted(out: torch.Tensor, own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        share = torch.sigmoid(own - other)[..., None]
        return torch.where(own[..., None] == -torch.inf, 0, out * share)

    merged = weighted(out_a, lse_a, lse_b) + weighted(out_b, lse_b, lse_a)
    return merged.to(out_a.dtype), torch.logaddexp(lse_a, lse_b)
