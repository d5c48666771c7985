"""Attention in float64, from its definition. Shares no code with the package."""

import torch


def attention(
    q,
    k,
    v,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    keep=None,
    seen=None,
    alibi_sqrt=False,
):
    """q [n, heads, dim] are the last positions of k and v [length, kv_heads, dim].

    `keep` [n, kv_heads, length] limits each query to some keys. `seen` [n, length] takes the
    place of the causal mask and the window.
    """
    q, k, v = q.double(), k.double(), v.double()
    n, heads, dim = q.shape
    length, group = len(k), heads // k.shape[1]
    key = torch.arange(length, device=q.device)
    distance = torch.arange(length - n, length, device=q.device)[:, None] - key
    if seen is None:
        seen = (distance >= 0) & (distance < (window or length))
    if alibi_sqrt:
        distance = distance.clamp(min=0).double().sqrt()
    out = q.new_empty(n, heads, v.shape[2])
    for head in range(heads):
        logits = q[:, head] @ k[:, head // group].T * (dim**-0.5 if scale is None else scale)
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        if alibi_slopes is not None:
            logits -= alibi_slopes[head].double() * distance
        logits[~seen] = -torch.inf
        if keep is not None:
            logits[~keep[:, head // group]] = -torch.inf
        total = logits.logsumexp(1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks[head].double())
        out[:, head] = (logits - total).exp() @ v[:, head // group]
    return out


def assert_close(out, expected):
    """Each row is within a few roundings of the output's dtype, relative to its own norm."""
    tolerance = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}[out.dtype]
    assert out.shape == expected.shape
    assert out.isfinite().all()
    error = (out.double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-3)
    assert (error <= tolerance).all(), f"relative error {error.max():.2e} over {tolerance}"
