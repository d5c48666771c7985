"""The prefill of gated DeltaNet, KDA and Mamba 2 in PyTorch, one token at a time.

vLLM's chunked kernels tune themselves on a GPU, so they cannot be interpreted. Its kernels for
decode, for verifying drafts and for copying states can, and those run as they are.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from torch.nn import functional


def _per_head(grouped: torch.Tensor, heads: int) -> torch.Tensor:
    """[tokens, groups, dim] as [tokens, heads, dim]."""
    return grouped.float().repeat_interleave(heads // grouped.shape[1], 1)


def _delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    states: torch.Tensor,
    runs: Iterable[tuple[int, int]],
    normalise: bool,
) -> torch.Tensor:
    """Take each of `states` [requests, heads, value dim, key dim] through its run of tokens.

    `g` [1, tokens, heads, key dim or 1] is the logarithm of each token's decay, and `beta` is how
    much of its value it writes. The outputs are [1, tokens, heads, value dim].
    """
    queries, keys = (_per_head(x[0], v.shape[2]) for x in (q, k))
    if normalise:
        queries, keys = functional.normalize(queries, dim=-1), functional.normalize(keys, dim=-1)
    queries, out = queries * q.shape[-1] ** -0.5, torch.empty_like(v)
    for state, (first, end) in zip(states, runs, strict=True):
        for token in range(first, end):
            state *= g[0, token, :, None].exp()
            error = v[0, token] - torch.linalg.vecdot(state, keys[token, :, None])
            state += (beta[0, token, :, None] * error)[..., None] * keys[token, :, None]
            out[0, token] = torch.linalg.vecdot(state, queries[token, :, None])
    return out


def gated_delta_rule(
    _: object,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor,
    cu_seqlens: torch.Tensor,
    use_qk_l2norm_in_kernel: bool,
    **chunking: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs and the last states, with one decay for each head."""
    states, runs = initial_state.to(torch.float32, copy=True), pairwise(cu_seqlens.tolist())
    out = _delta_rule(q, k, v, g[..., None], beta, states, runs, use_qk_l2norm_in_kernel)
    return out, states.to(initial_state.dtype)


def kimi_delta_rule(
    _: object,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    raw_g: torch.Tensor,
    raw_beta: torch.Tensor,
    initial_state: torch.Tensor,
    cu_seqlens: torch.Tensor,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same for Kimi's delta attention (KDA), which has a decay for each channel of a key.

    vLLM has normalised q and k. For prefix caching, it may ask for states within the runs too.
    """
    steps = functional.softplus(raw_g.float() + options["g_bias"].view(raw_g.shape[2:]))
    inputs = q, k, v, -options["A_log"].exp()[:, None] * steps, raw_beta.float().sigmoid()
    starts = cu_seqlens.tolist()
    if (offsets := options.get("checkpoint_offsets")) is not None:
        early = initial_state.to(torch.float32, copy=True)
        ends = (cu_seqlens[:-1] + offsets).tolist()
        _delta_rule(*inputs, early, zip(starts[:-1], ends, strict=True), normalise=False)
        options["checkpoint_state"].copy_(early)
    states = initial_state.to(torch.float32, copy=True)
    out = _delta_rule(*inputs, states, pairwise(starts), normalise=False)
    return out, states.to(initial_state.dtype)


def mamba2_scan(
    _: object,
    x: torch.Tensor,
    dt: torch.Tensor,
    decay_rates: torch.Tensor,
    writes: torch.Tensor,
    reads: torch.Tensor,
    chunk_size: int,
    out: torch.Tensor,
    **options: Any,
) -> torch.Tensor:
    """Fill `out`, and return the states [requests or chunks, heads, head dim, state dim].

    `decay_rates`, `writes` and `reads` are the paper's A, B and C. The layer gates `out` itself.
    """
    heads, starts = x.shape[1], options["cu_seqlens"].tolist()
    writes, reads = _per_head(writes, heads), _per_head(reads, heads)
    steps = functional.softplus(dt.float() + options["dt_bias"])
    decays, inputs = (steps * decay_rates).exp(), steps[..., None] * x
    states = inputs.new_zeros(len(starts) - 1, *x.shape[1:], writes.shape[2])
    if options["initial_states"] is not None:
        states.copy_(options["initial_states"])
    chunk_ends, after_chunks = set(options["cu_chunk_seqlens"].tolist()), []
    for state, (first, end) in zip(states, pairwise(starts), strict=True):
        for token in range(first, end):
            state *= decays[token, :, None, None]
            state += inputs[token, ..., None] * writes[token, :, None]
            out[token] = torch.linalg.vecdot(state, reads[token, :, None])
            if token + 1 in chunk_ends:
                after_chunks.append(state.clone())
    out += options["D"][:, None] * x
    if options["return_intermediate_states"]:
        states = torch.stack(after_chunks)
    return states.to(options["state_dtype"])


def convolution_in_pytorch(_: object) -> Callable[..., torch.Tensor]:
    from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_fn_cpu

    return causal_conv1d_fn_cpu


def gather_states(
    _: object, cache: torch.Tensor, slots: torch.Tensor, has_state: torch.Tensor
) -> torch.Tensor:
    """The states with which prompts start: those in the cache, or zeros."""
    return cache[slots].where(has_state[:, None, None, None], 0)


def scatter_states(
    _: object, cache: torch.Tensor, states: torch.Tensor, slots: torch.Tensor
) -> None:
    cache[slots] = states.to(cache.dtype)


class _SaysItIsOnAGpu(torch.Tensor):
    is_cuda = True


def find_states(find: Callable[..., Any], context: Any, lengths: torch.Tensor, *rest: Any) -> Any:
    """vLLM asserts that the lengths are on a GPU, and then launches a kernel that needs none."""
    return find(context, lengths.as_subclass(_SaysItIsOnAGpu), *rest)


def plan_scatter(plan: Callable[..., Any], cache: torch.Tensor, *rest: Any) -> Any:
    """vLLM 0.35 asserts the same of the cache of states."""
    return plan(cache.as_subclass(_SaysItIsOnAGpu), *rest)


def interpretable_exp(_: object, x: Any) -> Any:
    """The interpreter replaces `tl.exp` for each launch, and misses a name bound to it earlier."""
    return tl.exp(x)


def interpretable_log(_: object, x: Any) -> Any:
    return tl.log(x)


def as_rocm(_: object) -> SimpleNamespace:
    """A platform for which vLLM chooses ROCm's kernels for KDA."""
    return SimpleNamespace(is_rocm=lambda: True)
