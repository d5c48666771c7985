"""The public functions on a paged cache."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from nsa_backend._core.arguments import as_positive, require_tensor
from nsa_backend._core.batch import GENERATING_LEN, BatchMetadata
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.dtypes import FLOAT_DTYPES
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._core.method import Method, method_of
from nsa_backend._core.overlap import overlap
from nsa_backend._methods.nsa import NSAConfig
from nsa_backend._methods.paths import check_runnable, store
from nsa_backend._methods.sketch import SparseConfig
from nsa_backend._reference.request import lse_of_no_keys
from nsa_backend._triton.replay import Replays
from nsa_kernels.common.score_mod import ScoreMod

from . import checks
from .checks import check_tensor
from .op_arguments import pack_cache, pack_config, pack_number

_OPS = torch.ops.nsa_rocm  # `ops.py` defines them
_calls = Replays()


def on_device(device: torch.device) -> AbstractContextManager:
    """Shield a call from the caller's settings.

    Triton launches on the current GPU, wherever the tensors are. Autocast would round the PyTorch
    path's logits to 16 bits.
    """
    if device.type == "cuda":
        is_current = device.index == torch.cuda.current_device()
        return nullcontext() if is_current else torch.cuda.device(device)
    return torch.autocast("cpu", enabled=False)


def writing(tensor: torch.Tensor) -> AbstractContextManager:
    """PyTorch changes a tensor that was made in inference mode only in that mode."""
    return torch.inference_mode() if tensor.is_inference() else nullcontext()


def write_kv(cache: PagedKVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    """Store new keys and values, and summarise each block whose last slot is among them.

    So write a block in order. After changing an earlier slot of a complete block, call
    `refresh_summaries` with its last slot.

    Args:
        k: [tokens, kv_heads, head_dim], with any strides. If it lies in the cache, it is copied.
        v: [tokens, kv_heads, v_head_dim], likewise.
        slots: [tokens] int32 or int64: page * page_size + offset. Slot -1 is skipped.
    """
    if torch.compiler.is_dynamo_compiling():
        checks.check_kinds(cache, dict(k=k, v=v, slots=slots), {})
        _OPS.write_kv(*pack_cache(cache), k, v, slots)
        return
    checks.check_cache("cache", cache)
    shape = "tokens", cache.kv_heads, cache.head_dim
    check_tensor("k", k, shape, checks.token_dtypes(cache), cache.device)
    check_tensor("v", v, [len(k), cache.kv_heads, cache.v_head_dim], [k.dtype], cache.device)
    checks.check_slots(slots, cache, len(k))
    check_runnable(k.dtype, cache.dtype, cache.device)
    if cache._aliasing:
        checks.check_writable("cache", cache, ("k", "v", "summaries"), tied=overlap(k, v))
    if len(slots):
        with on_device(cache.device), writing(cache.k):
            store(cache, _outside(cache, k), _outside(cache, v), slots)


def _outside(cache: PagedKVCache, new: torch.Tensor) -> torch.Tensor:
    """Copy new tokens that lie in the cache, where a write could change them before their turn."""
    return new.clone() if cache._overlapped_by(new) else new


def refresh_summaries(cache: PagedKVCache, slots: torch.Tensor) -> None:
    """Summarise each block whose last slot is in `slots`, from what the cache now holds."""
    checks.check_cache("cache", cache)
    if cache.summaries is None:
        raise ValueError("this cache has no summaries: allocate it with sparse=SparseConfig(...)")
    checks.check_slots(slots, cache, "tokens")
    check_runnable(cache.dtype, cache.dtype, cache.device)
    checks.check_writable("cache", cache, ("summaries",), tied=False)
    if len(slots):
        with on_device(cache.device), writing(cache.k):
            cache._method.summarise(cache._view, slots)


def paged_attention(
    q: torch.Tensor,
    cache: PagedKVCache,
    block_table: torch.Tensor,
    query_start: torch.Tensor,
    seq_lens: torch.Tensor,
    max_query_len: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sparse: SparseConfig | NSAConfig | None = None,
    gates: torch.Tensor | None = None,
    *,
    generating: torch.Tensor | None = None,
    sparse_count: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    causal: bool = True,
    return_lse: bool = False,
) -> Any:
    """Attention over a paged cache that already holds the new tokens.

    Args:
        q: [tokens, heads, head_dim]. Each request's queries are its last positions.
        block_table: [requests, max_pages] int32.
        query_start: [requests + 1] int32: where each request's queries start in `q`.
        seq_lens: [requests] int32, the new tokens included.
        max_query_len: A bound on one request's queries. With it, the call makes no host sync and
            can be captured in a graph, but cannot check lengths and pages that are on a GPU.
        scale: The factor on q . k; by default head_dim ** -0.5.
        window: How many keys a query sees, its own included.
        softcap: Logits become softcap * tanh(logit / softcap).
        sinks: [heads]: one more logit in each softmax, with a value of zero.
        alibi_slopes: [heads]: a logit loses its slope times the distance to the key.
        sparse: The kind of config that the cache was allocated with. With a `SparseConfig`, the
            requests that are generating select blocks. With an `NSAConfig`, every query does.
        gates: [tokens, heads, 3], with an `NSAConfig`: the factors on the compressed, selected
            and window branches.
        generating: [requests] bool. By default, requests of at most 8 queries are generating.
        sparse_count: One int64 element, to which the call adds the queries that selected.
        out: Where to put the result. If it overlaps `q` or `gates`, they are copied. It may share
            no memory with the cache, the other tensors or itself.
        causal: If False, a query sees all of its request's `seq_lens` keys, which may be fewer
            than the queries. A `window` then reaches both ways.
        return_lse: Whether to return the log-sum-exp too, which `merge_attention` takes.

    Returns:
        [tokens, heads, v_head_dim]. Rows of a request of length 0, or of no request, are zero.
        With `return_lse`, a pair of that and the natural log-sum-exp, as [tokens, heads] float32.
        It counts the sinks, and sparse decode estimates it. With no key and no sink, it is -inf.
    """
    if torch.compiler.is_dynamo_compiling():
        checks.check_kinds(cache, {"q": q}, {"out": out})
        out = q.new_empty(*q.shape[:2], cache.v_head_dim) if out is None else out
        try:
            required = dict(block_table=block_table, query_start=query_start, seq_lens=seq_lens)
            optional = dict(sinks=sinks, alibi_slopes=alibi_slopes, gates=gates)
            optional |= dict(generating=generating, sparse_count=sparse_count)
            checks.check_kinds(cache, required, optional)
            checks.check_plain_options(max_query_len, window, causal, return_lse)
            numbers = *pack_number("scale", scale), *pack_number("softcap", softcap)
            selection = pack_config(sparse)
        except (TypeError, ValueError) as error:
            _OPS.refuse(out, isinstance(error, TypeError), error.args[0])
            return (out, out[..., 0].float()) if return_lse else out
        lse = _OPS.paged_attention(
            *(q, return_lse, *pack_cache(cache), block_table, query_start, seq_lens, max_query_len),
            *(*numbers, window, sinks, alibi_slopes, selection, gates),
            *(generating, sparse_count, out, causal),
        )
        return (out, lse) if return_lse else out
    checks.check_cache("cache", cache)
    device = cache.device
    check_tensor("q", q, ["tokens", "heads", cache.head_dim], checks.token_dtypes(cache), device)
    check_runnable(q.dtype, cache.dtype, device)
    tokens, heads, _ = q.shape
    checks.check_heads(heads, cache.kv_heads)
    shape = (tokens, heads, cache.v_head_dim)
    if out is not None:
        check_tensor("out", out, shape, [q.dtype], device)
    score_mod = checked_score_mod(q, scale, softcap, alibi_slopes, sinks)

    method = method_of(sparse)
    checks.check_plain_options(max_query_len, window, causal, return_lse)
    _check_flags(causal, return_lse, method, score_mod)
    batch = BatchMetadata(
        block_table, query_start, seq_lens, 0, generating, causal=causal, with_lse=return_lse
    )
    _check_options(method, window, cache, score_mod, sparse_count)
    _check_gates(gates, method, q)
    checks.check_batch_tensors(batch, cache)
    _check_outputs(out, sparse_count, batch, cache, score_mod)
    if max_query_len is None:
        max_query_len = checks.check_batch_values(batch, cache, tokens, window)
    else:
        on_cpu = device.type == "cpu"
        if on_cpu and checks.check_batch_values(batch, cache, tokens, window) > max_query_len:
            raise ValueError(f"a request has more queries than max_query_len={max_query_len}")
    if out is None:
        out = q.new_empty(shape)
    else:
        q = _apart_from(out, q)
        gates = None if gates is None else _apart_from(out, gates)
    if max_query_len == 0 or tokens == 0 or len(seq_lens) == 0:
        out.zero_()
        return (out, lse_of_no_keys(q, score_mod)) if return_lse else out

    tensors = out, q, cache._view, score_mod, sparse_count
    arguments = *tensors, method, batch, max_query_len, window
    inputs: dict[str, Any] = {} if gates is None else {"gates": gates}
    with on_device(device):
        if return_lse:
            return out, _attend(*arguments, **inputs)
        _calls.run(_attend, arguments, method, device, **inputs)
    return out


def _attend(
    out: torch.Tensor,
    q: torch.Tensor,
    cache: CacheView,
    score_mod: ScoreMod,
    sparse_count: torch.Tensor | None,
    method: Method,
    batch: BatchMetadata,
    max_query_len: int,
    window: int | None,
    **inputs: torch.Tensor,
) -> torch.Tensor | None:
    any_length = method.selects and batch.is_decode is not None
    max_decode_len = max_query_len if any_length else min(max_query_len, GENERATING_LEN)
    batch = batch._replace(max_query_len=max_query_len, max_decode_len=max_decode_len)
    plan = method.plan(batch, LayerSpec.of(q, cache, window), len(q))
    return plan.run(out, q, cache, score_mod, sparse_count, **inputs)


def _apart_from(out: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The output is written before the inputs have been read for the last time."""
    return tensor.clone() if overlap(out, tensor) else tensor


def checked_score_mod(
    q: torch.Tensor,
    scale: float | None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> ScoreMod:
    scale = q.shape[2] ** -0.5 if scale is None else as_positive("scale", scale)
    softcap = None if softcap is None else as_positive("softcap", softcap)
    for name, per_head in ("alibi_slopes", alibi_slopes), ("sinks", sinks):
        if per_head is not None:
            check_tensor(name, per_head, [q.shape[1]], FLOAT_DTYPES, q.device, dense_rows=True)
    return ScoreMod(scale, softcap, alibi_slopes, sinks)


def _check_flags(causal: bool, return_lse: bool, method: Method, score_mod: ScoreMod) -> None:
    if not causal and method.selects:
        raise ValueError("selection is causal: pass causal=False or sparse, not both")
    if not causal and score_mod.alibi_slopes is not None:
        raise ValueError("ALiBi is causal: pass causal=False or alibi_slopes, not both")
    if return_lse and "gates" in method.inputs:
        raise ValueError("NSA sums three softmaxes, so it has no log-sum-exp for return_lse")


def _check_options(
    method: Method,
    window: int | None,
    cache: PagedKVCache,
    score_mod: ScoreMod,
    sparse_count: torch.Tensor | None,
) -> None:
    if sparse_count is not None:
        require_tensor("sparse_count", sparse_count)
        check_tensor("sparse_count", sparse_count.flatten(), [1], [torch.int64], cache.device)
    checks.check_summaries_serve(cache, method)
    method.check_layer(score_mod)
    if method.selects and window is not None:
        raise ValueError("a windowed layer is always exact: pass window or sparse, not both")


def _check_outputs(
    out: torch.Tensor | None,
    sparse_count: torch.Tensor | None,
    batch: BatchMetadata,
    cache: PagedKVCache,
    score_mod: ScoreMod,
) -> None:
    inputs = {
        "block_table": batch.block_table,
        "query_start": batch.query_start,
        "seq_lens": batch.seq_lens,
        "generating": batch.is_decode,
        "sinks": score_mod.sinks,
        "alibi_slopes": score_mod.alibi_slopes,
    }
    for name, output in ("sparse_count", sparse_count), ("out", out):
        if output is not None:
            checks.check_output(name, output, cache, inputs)
            inputs[name] = output


def _check_gates(gates: torch.Tensor | None, method: Method, q: torch.Tensor) -> None:
    if (gates is not None) != ("gates" in method.inputs):
        raise ValueError("gates and sparse=NSAConfig(...) come together")
    if gates is not None:
        check_tensor("gates", gates, [*q.shape[:2], 3], FLOAT_DTYPES, q.device)
