"""Stands in for the compiled kernels of SGLang's Qwen3.5: gated DeltaNet, and gates and norms.

A state is [value heads, value dim, key dim], and a window is [channels, earlier tokens].
"""

from itertools import pairwise

import torch
from torch.nn import functional

CHUNK = 64  # the radix cache takes its states from the starts of chunks of this many tokens


def _convolve(x, weight, bias, activation):
    """`x` is [channels, tokens], and begins with a window."""
    assert activation in ("silu", "swish")
    return functional.silu(functional.conv1d(x, weight[:, None], bias, groups=len(x)))


def causal_conv1d_fn_cpu(
    x, weight, bias, *, activation, conv_states, has_initial_state, cache_indices, **lengths
):
    out, runs = torch.zeros_like(x), pairwise(lengths["query_start_loc"].tolist())
    for (start, end), slot, resumes in zip(runs, cache_indices, has_initial_state, strict=True):
        window = conv_states[slot] if resumes else torch.zeros_like(conv_states[slot])
        seen = torch.cat([window, x[:, start:end]], 1)
        out[:, start:end] = _convolve(seen, weight, bias, activation)
        conv_states[slot] = seen[:, end - start :]
    return out


def causal_conv1d_update_cpu(x, windows, weight, bias, activation, *, conv_state_indices, **verify):
    """A verify step leaves `windows` as they are, and keeps the one after each of its tokens."""
    out = torch.empty_like(x)
    for row, slot in enumerate(conv_state_indices):
        seen = torch.cat([windows[slot], x[row].reshape(len(weight), -1)], 1)
        out[row] = _convolve(seen, weight, bias, activation).view_as(x[row])
        after = seen[:, 1:].unfold(1, windows.shape[-1], 1).transpose(0, 1)
        if verify:
            assert verify["retrieve_parent_token"] is None, "the drafts are a tree"
            verify["intermediate_conv_window"][verify["intermediate_state_indices"][row]] = after
        else:
            windows[slot] = after[-1]
    return out


def _gates(A_log, a, b, dt_bias):
    return (-A_log.exp() * functional.softplus(a + dt_bias))[None], b.sigmoid()[None]


def _recur(state, q, k, v, g, beta):
    """One request's outputs, and its states before its first token and after each."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    states = [state]
    for key, value, log_decay, rate in zip(k, v, g, beta, strict=True):
        state = state * log_decay.exp()[:, None, None]
        error = value - torch.einsum("hvk,hk->hv", state, key)
        state = state + torch.einsum("h,hv,hk->hvk", rate, error, key)
        states.append(state)
    states = torch.stack(states)
    return torch.einsum("thvk,thk->thv", states[1:], q) * q.shape[-1] ** -0.5, states


def _recur_each(pool, slots, starts, *inputs):
    runs = zip(slots, pairwise(starts.tolist()), strict=True)
    results = [_recur(pool[slot], *(x[0, a:b] for x in inputs)) for slot, (a, b) in runs]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs)[None], states


def chunk_gated_delta_rule_cpu(
    q, k, v, g, beta, initial_state, cu_seqlens, initial_state_indices, **options
):
    assert options == {"head_first": False, "use_qk_l2norm_in_kernel": True}
    out, states = _recur_each(initial_state, initial_state_indices, cu_seqlens, q, k, v, g, beta)
    initial_state[initial_state_indices] = torch.stack([each[-1] for each in states])
    return out, None, torch.cat([each[:-1:CHUNK] for each in states])[None]


def _update(A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, **more):
    pool, slots = initial_state_source, initial_state_indices
    out, states = _recur_each(
        pool, slots, more["cu_seqlens"], q, k, v, *_gates(A_log, a, b, dt_bias)
    )
    if more.get("disable_state_update"):  # a verify step
        rows = more["intermediate_state_indices"][: len(states)]
        more["intermediate_states_buffer"][rows] = torch.stack([each[1:] for each in states])
    else:
        pool[slots] = torch.stack([each[-1] for each in states])
    return out


def _split_projections(qkvz, ba, key_heads, value_heads, key_dim, value_dim):
    qkv, z = qkvz.tensor_split([2 * key_heads * key_dim + value_heads * value_dim], -1)
    return qkv, z.unflatten(-1, (value_heads, value_dim)), *ba.chunk(2, -1)


def _norms(q, k, q_weight, k_weight, eps, head_dim):
    return [
        functional.rms_norm(x.reshape(-1, head_dim), [head_dim], 1 + weight, eps)
        for x, weight in ((q, q_weight), (k, k_weight))
    ]


def _norms_and_gate(q_and_gate, k, q_weight, k_weight, eps, head_dim, heads):
    q, gate = q_and_gate.unflatten(-1, (heads, 2, head_dim)).unbind(-2)
    return *_norms(q, k, q_weight, k_weight, eps, head_dim), gate.contiguous()


OPERATORS = {
    "fused_gdn_gating_cpu": _gates,
    "fused_sigmoid_gating_delta_rule_update_cpu": _update,
    "fused_qkvzba_split_reshape_cat_contiguous_cpu": _split_projections,
    "fused_qk_gemma_rmsnorm_cpu": _norms,
    "fused_qk_gemma_rmsnorm_with_gate_cpu": _norms_and_gate,
    "fused_sigmoid_mul_cpu": lambda x, gate: x.mul_(gate.sigmoid().view_as(x)),
}
