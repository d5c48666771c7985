"""The public functions for multi-head latent attention (MLA), and for DSA over it."""

from typing import Any

import torch

from nsa_backend._core.arguments import as_positive, require_count, require_flag
from nsa_backend._core.batch import GENERATING_LEN, BatchMetadata
from nsa_backend._core.dtypes import FLOAT_DTYPES
from nsa_backend._core.latent_cache import IndexCache, LatentCache
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._core.method import Method
from nsa_backend._methods.dsa import Dsa, DsaConfig
from nsa_backend._methods.mla import ABSORBED, store_latents
from nsa_backend._methods.paths import check_runnable
from nsa_backend._reference.request import lse_of_no_keys
from nsa_kernels.common.score_mod import ScoreMod

from . import checks
from .checks import check_tensor
from .paged import on_device, writing


def _require(cache: object, kind: type) -> None:
    if not isinstance(cache, kind):
        raise TypeError(f"cache must be a {kind.__name__}, not {type(cache).__name__}")


def _checked_batch(
    cache: LatentCache | IndexCache, tokens: int, max_query_len: int | None, *tensors: torch.Tensor
) -> BatchMetadata:
    """With `max_query_len`, lengths and pages that are on a GPU are not read."""
    block_table, query_start, seq_lens = tensors
    batch = BatchMetadata(block_table, query_start, seq_lens, 0)
    checks.check_batch_tensors(batch, cache)
    if max_query_len is not None:
        require_count("max_query_len", max_query_len, 0)
    if max_query_len is None or cache.device.type == "cpu":
        longest = checks.check_batch_values(batch, cache, tokens, None)
        if max_query_len is not None and longest > max_query_len:
            raise ValueError(f"a request has more queries than max_query_len={max_query_len}")
        max_query_len = max_query_len or longest
    longest = max_query_len if len(seq_lens) and tokens else 0
    return batch._replace(max_query_len=longest, max_decode_len=min(longest, GENERATING_LEN))


def _check_indices(indices: torch.Tensor, batch: BatchMetadata) -> None:
    """Refuse lists that are not as `dsa_topk` makes them, but for their order. This syncs."""
    starts = batch.query_start.tolist()
    for request, length in enumerate(batch.seq_lens.tolist()):
        lists = indices[starts[request] : starts[request + 1] if length else 0].long()
        seen = torch.arange(length - len(lists) + 1, length + 1, device=indices.device)[:, None]
        due = torch.arange(indices.shape[1], device=indices.device) < seen
        ordered = lists.sort().values
        repeats = (ordered.diff() == 0) & (ordered[:, 1:] >= 0)
        if repeats.any() or not torch.where(due, (lists >= 0) & (lists < seen), lists == -1).all():
            raise ValueError(
                f"token_indices is wrong for request {request}: a row must list as many different "
                "positions up to its query's own as fit, and then -1"
            )


@torch.compiler.disable
def write_latents(
    cache: LatentCache, latents: torch.Tensor, rotary: torch.Tensor, slots: torch.Tensor
) -> None:
    """Store `latents` [tokens, rank] and `rotary` [tokens, rope_dim], as `write_kv` stores keys."""
    _require(cache, LatentCache)
    dtypes, device = checks.token_dtypes(cache), cache.device
    check_tensor("latents", latents, ["tokens", cache.rank], dtypes, device)
    shape = len(latents), cache.width - cache.rank
    check_tensor("rotary", rotary, shape, [latents.dtype], device)
    check_runnable(latents.dtype, cache.dtype, device)
    checks.check_slots(slots, cache, len(latents))
    if len(slots):
        with on_device(device), writing(cache._view.keys):
            store_latents(cache, latents, rotary, slots)


@torch.compiler.disable
def mla_attention(
    q: torch.Tensor,
    cache: LatentCache,
    block_table: torch.Tensor,
    query_start: torch.Tensor,
    seq_lens: torch.Tensor,
    max_query_len: int | None = None,
    *,
    scale: float,
    token_indices: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Causal MLA in its absorbed form, over a cache that already holds the new tokens.

    The arguments that it shares with `paged_attention` mean the same.

    Args:
        q: [tokens, heads, rank + rope_dim]: each head's query times its key projection, and then
            its rotary part.
        scale: The factor on q . k, which depends on the head size before that projection.
        token_indices: [tokens, topk] int32, as from `dsa_topk`. Each query then attends only to
            the positions in its row.

    Returns:
        The weighted latents [tokens, heads, rank], to which the value projection is still to be
        applied. With `return_lse`, a pair of that and the natural log-sum-exp.
    """
    _require(cache, LatentCache)
    device, inputs = cache.device, {}
    check_tensor("q", q, ["tokens", "heads", cache.width], checks.token_dtypes(cache), device)
    check_runnable(q.dtype, cache.dtype, device)
    checks.check_heads(q.shape[1], 1)
    require_flag("return_lse", return_lse)
    score_mod = ScoreMod(as_positive("scale", scale), None, None, None)
    batch = _checked_batch(cache, len(q), max_query_len, block_table, query_start, seq_lens)
    method: Method = ABSORBED
    if token_indices is not None:
        shape = len(q), "topk"
        check_tensor("token_indices", token_indices, shape, [torch.int32], device, dense_rows=True)
        cache._check_single_tokens()
        method, inputs = Dsa(DsaConfig(token_indices.shape[1])), {"token_indices": token_indices}
        if max_query_len is None or device.type == "cpu":
            _check_indices(token_indices, batch)

    out, lse = q.new_empty(*q.shape[:2], cache.rank), None
    if batch.max_query_len:
        with on_device(device):
            layer = LayerSpec.of(q, cache._view)
            plan = method.plan(batch._replace(with_lse=return_lse), layer, len(q))
            lse = plan.run(out, q, cache._view, score_mod, **inputs)
    else:
        out, lse = out.zero_(), lse_of_no_keys(q, score_mod)
    return (out, lse) if return_lse else out


@torch.compiler.disable
def write_index_keys(cache: IndexCache, keys: torch.Tensor, slots: torch.Tensor) -> None:
    """Round the indexer's `keys` [tokens, dim] to fp8, and store them as `write_kv` does."""
    _require(cache, IndexCache)
    check_tensor("keys", keys, ["tokens", cache.dim], FLOAT_DTYPES, cache.device, dense_rows=True)
    check_runnable(keys.dtype, cache.dtype, cache.device)
    checks.check_slots(slots, cache, len(keys))
    if len(slots):
        with on_device(cache.device), writing(cache._keys):
            Dsa.store_index_keys(cache, keys, slots)


@torch.compiler.disable
def dsa_topk(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    block_table: torch.Tensor,
    query_start: torch.Tensor,
    seq_lens: torch.Tensor,
    max_query_len: int | None = None,
    *,
    topk: int = 2048,
) -> torch.Tensor:
    """Run DSA's indexer, over a cache that already holds the new tokens' keys.

    A key's score is the sum over the heads of weight * relu(q . k). Of equal scores, the earlier
    key wins. The arguments that this shares with `paged_attention` mean the same.

    Args:
        q: [tokens, heads, dim] in `cache.dtype`.
        weights: [tokens, heads] float32, times the scales by which q was rounded to fp8.

    Returns:
        [tokens, topk] int32: each query's best positions in rising order, and then -1.
    """
    _require(cache, IndexCache)
    device = cache.device
    check_tensor("q", q, ["tokens", "heads", cache.dim], [cache.dtype], device)
    checks.check_heads(q.shape[1], 1)
    check_tensor("weights", weights, q.shape[:2], [torch.float32], device)
    batch = _checked_batch(cache, len(q), max_query_len, block_table, query_start, seq_lens)
    indices = seq_lens.new_empty(len(q), DsaConfig(topk).topk)
    if not batch.max_query_len:
        return indices.fill_(-1)
    with on_device(device):
        Dsa.select(indices, q, weights, cache, batch)
    return indices
