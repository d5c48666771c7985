"""NSA on plain tensors. Each call copies K and V into pages, and runs what a server runs."""

from typing import NamedTuple

import torch
import triton

from nsa_backend._core.arguments import require_block_size, require_tensor
from nsa_backend._core.batch import MAX_CONTEXT, BatchMetadata
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.dtypes import FLOAT_DTYPES
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._core.summary import BLOCK_SIZE
from nsa_backend._methods.given import Given, GivenConfig
from nsa_backend._methods.nsa import NSAConfig
from nsa_backend._methods.trained import check_trained_heads

from . import checks
from .checks import check_tensor
from .paged import checked_score_mod, on_device, paged_attention, write_kv


class _Paged(NamedTuple):
    q: torch.Tensor
    cache: PagedKVCache
    block_table: torch.Tensor
    query_start: torch.Tensor
    seq_lens: torch.Tensor


def _check_qkv(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    require_tensor("k", k)
    check_tensor("k", k, ["batch", "keys", "kv_heads", "head_dim"], FLOAT_DTYPES, k.device)
    batch, keys, kv_heads, dim = k.shape
    check_tensor("v", v, [batch, keys, kv_heads, "v_head_dim"], [k.dtype], k.device, beside="k")
    check_tensor("q", q, [batch, "queries", "heads", dim], [k.dtype], k.device, beside="k")
    if q.numel() == 0 or k.numel() == 0:
        raise ValueError(f"q {list(q.shape)} and k {list(k.shape)} must not be empty")
    if keys > MAX_CONTEXT:
        raise ValueError(f"k has {keys} keys; the limit is {MAX_CONTEXT}")
    if q.shape[1] > keys:
        raise ValueError(f"q's {q.shape[1]} queries must be the last positions of the {keys} keys")
    checks.check_heads(q.shape[2], kv_heads)
    check_trained_heads((dim, v.shape[3]))


def _refuse_gradients(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and nsa-rocm has no backward pass: call it under "
                "torch.no_grad()"
            )


def _into_pages(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, config: NSAConfig | None
) -> _Paged:
    batch, keys, kv_heads, dim = k.shape
    pages = triton.cdiv(keys, BLOCK_SIZE)
    sizes = batch * pages, BLOCK_SIZE, kv_heads, dim
    cache = PagedKVCache.allocate(*sizes, k.dtype, k.device, config, v_head_dim=v.shape[3])
    slots = torch.arange(cache.pages * BLOCK_SIZE, device=k.device).view(batch, -1)
    write_kv(cache, k.flatten(0, 1), v.flatten(0, 1), slots[:, :keys].flatten())
    counting = torch.arange(cache.pages + 1, dtype=torch.int32, device=k.device)
    table, starts = counting[:-1].view(batch, pages), counting[: batch + 1] * q.shape[1]
    return _Paged(q.flatten(0, 1), cache, table, starts, table.new_full([batch], keys))


def nsa_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g_cmp: torch.Tensor,
    g_slc: torch.Tensor,
    g_swa: torch.Tensor,
    config: NSAConfig,
    scale: float | None = None,
) -> torch.Tensor:
    """Native Sparse Attention: g_cmp * compressed + g_slc * selected + g_swa * window.

    Args:
        q: [batch, queries, heads, head_dim]: the last positions of the keys.
        k: [batch, keys, kv_heads, head_dim].
        v: [batch, keys, kv_heads, v_head_dim].
        g_cmp: [batch, queries, heads], like the other two gates. No sigmoid is applied.
        scale: The factor on q . k; by default head_dim ** -0.5.

    Returns:
        [batch, queries, heads, v_head_dim].
    """
    if not isinstance(config, NSAConfig):
        raise TypeError(f"config must be an NSAConfig, not {type(config).__name__}")
    _check_qkv(q, k, v)
    for name, gate in ("g_cmp", g_cmp), ("g_slc", g_slc), ("g_swa", g_swa):
        check_tensor(name, gate, q.shape[:3], FLOAT_DTYPES, q.device, beside="q")
    _refuse_gradients(q=q, k=k, v=v, g_cmp=g_cmp, g_slc=g_slc, g_swa=g_swa)
    scale = checked_score_mod(q[0], scale).scale
    with on_device(q.device):
        gates = torch.stack([g_cmp, g_slc, g_swa], dim=-1).flatten(0, 1)
    paged = _into_pages(q, k, v, config)
    out = paged_attention(*paged, q.shape[1], scale, sparse=config, gates=gates)
    return out.unflatten(0, q.shape[:2])


def selection_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    block_indices: torch.Tensor,
    block_size: int = 64,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal attention within the blocks that the caller chose. The rest is as in `nsa_forward`.

    Args:
        block_indices: [batch, queries, kv_heads, count] int32 or int64, in any order. A block that
            is named twice counts once. Negative numbers and future blocks are ignored.
        block_size: 16, 32 or 64.

    Returns:
        The output, and the natural log-sum-exp of its logits as [batch, queries, heads] float32.
        A query that sees no key gets zeros and -inf.
    """
    require_block_size(block_size)
    _check_qkv(q, k, v)
    shape = *q.shape[:2], k.shape[2], "count"
    integers = torch.int32, torch.int64
    check_tensor("block_indices", block_indices, shape, integers, q.device, beside="q")
    _refuse_gradients(q=q, k=k, v=v)
    score_mod = checked_score_mod(q[0], scale)
    paged = _into_pages(q, k, v, None)
    batch = BatchMetadata(paged.block_table, paged.query_start, paged.seq_lens, q.shape[1])
    checks.check_batch_tensors(batch, paged.cache)
    out, chosen = q.new_empty(*paged.q.shape[:2], v.shape[3]), block_indices.flatten(0, 1)
    method = Given(GivenConfig(block_size, count=chosen.shape[2]))
    with on_device(q.device):
        plan = method.plan(batch, LayerSpec.of(paged.q, paged.cache._view), len(out))
        lse = plan.run(out, paged.q, paged.cache._view, score_mod, block_indices=chosen)
    assert lse is not None
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2])
