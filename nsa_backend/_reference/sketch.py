"""Sketches of blocks in PyTorch. `nsa_kernels.cache.sketch` describes the format."""

import torch

from nsa_kernels.cache.sketch import CODE_ROWS, sketch_bytes
from nsa_kernels.common.draw_rule import ROUNDING_ERROR

_ROWS: int = CODE_ROWS.value
_HALF_MAX = torch.finfo(torch.float16).max


def _run(dim: int) -> int:
    """The channels that one rotation mixes: the largest power of two that divides `dim`."""
    return dim & -dim


def _hadamard(x: torch.Tensor) -> torch.Tensor:
    run = _run(x.shape[-1])
    y = x.reshape(-1, run)
    for _ in range(run.bit_length() - 1):
        even, odd = y[:, 0::2], y[:, 1::2]
        y = torch.cat([even + odd, even - odd], dim=1)
    return y.view(x.shape)


def _to_half(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-_HALF_MAX, _HALF_MAX).half()


def _shifts(device: torch.device) -> torch.Tensor:
    return 2 * torch.arange(4, device=device)[:, None, None]


def sketch(keys: torch.Tensor) -> torch.Tensor:
    """Blocks of stored keys [..., 64, dim] in float32, to their sketches [..., bytes] in int8."""
    mean = keys.mean(-2, keepdim=True)
    rotated = _hadamard(keys - mean)
    step = rotated.square().mean((-2, -1), keepdim=True).sqrt()
    level = (rotated >= -step).int() + (rotated >= 0) + (rotated >= step)
    codes = (level.unflatten(-2, (4, _ROWS)) << _shifts(keys.device)).sum(-3) ^ 0x80
    parts = codes.to(torch.uint8), _to_half(mean), step / _run(keys.shape[-1])
    return torch.cat([part.flatten(-2).view(torch.int8) for part in parts], dim=-1)


def _parts(sketches: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
    codes, mean, step = sketches[..., : sketch_bytes(dim)].split([_ROWS * dim, 2 * dim, 4], -1)
    return codes, mean.view(torch.float16).float(), step.view(torch.float32)


def products(q: torch.Tensor, sketches: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Estimate q . k for every token of some blocks: its mean's part, and its deviation's.

    Takes q [n, heads, dim] and sketches [blocks, kv_heads, bytes]. The first part is
    [kv_heads, group, n, blocks], and the second has the 64 tokens as one more axis.
    """
    queries, _, dim = q.shape
    q = q.float().transpose(0, 1).reshape(sketches.shape[1], -1, dim)
    codes, mean, step = _parts(sketches, dim)
    codes = (codes.view(torch.uint8) ^ 0x80).unflatten(-1, (1, _ROWS, dim))
    level = (codes >> _shifts(q.device).byte() & 3).flatten(2, 3).float() - 1.5

    rotated = _hadamard(q)
    unit = rotated.abs().amax(-1, keepdim=True).clamp(min=1e-30) * (1 / 127)
    spread = torch.einsum("hgd,bhtd->hgbt", (rotated / unit + 0.5).floor(), level)
    centre = torch.einsum("hgd,bhd->hgb", _to_half(q).float(), mean)
    deviation = spread * (unit * step.permute(1, 2, 0))[..., None]
    return centre.unflatten(1, (-1, queries)), deviation.unflatten(1, (-1, queries))


def noise(q: torch.Tensor, sketches: torch.Tensor) -> torch.Tensor:
    """The error [kv_heads, group, n, blocks] to expect of `products`."""
    queries, _, dim = q.shape
    step = _parts(sketches, dim)[2].permute(1, 2, 0)[:, None] * _run(dim) ** 0.5
    return ROUNDING_ERROR.value * step * q.float().norm(dim=2).T.reshape(len(step), -1, queries, 1)
