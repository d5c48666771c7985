"""Benchmark peers that come with vLLM, each called as its own backend calls it."""

from typing import Any

import torch

from nsa_backend._tools.cases import Problem
from nsa_backend._tools.peers import Peer, Run


def _common_arguments(problem: Problem) -> dict[str, Any]:
    return {
        "q": problem.q,
        "k": problem.k,
        "v": problem.v,
        "cu_seqlens_q": problem.query_start,
        "max_seqlen_q": problem.case.max_query_len,
        "seqused_k": problem.seq_lens,
        "max_seqlen_k": problem.case.max_seq_len,
        "block_table": problem.block_table,
        "softmax_scale": problem.case.head_dim**-0.5,
        "causal": True,
        "window_size": (problem.case.window - 1, 0) if problem.case.window else (-1, -1),
        "softcap": 0.0,
        "q_descale": None,
        "k_descale": None,
        "v_descale": None,
    }


def flash_attention_3() -> Peer:
    if torch.version.hip:
        raise ImportError("it is for NVIDIA Hopper GPUs")
    from vllm.config import AttentionConfig
    from vllm.vllm_flash_attn import flash_attn_interface as flash

    if not flash.is_fa_version_supported(3):
        raise ImportError(flash.fa_version_unsupported_reason(3))

    def prepare(problem: Problem) -> Run:
        in_graph = problem.case.max_query_len <= 8
        splits = AttentionConfig().flash_attn_max_num_splits_for_cuda_graph if in_graph else 0
        arguments = _common_arguments(problem) | {"fa_version": 3, "num_splits": splits}
        return lambda out: flash.flash_attn_varlen_func(out=out, **arguments)

    return prepare


def triton_attention() -> Peer:
    from vllm.v1.attention.backends import triton_attn as backend

    def prepare(problem: Problem) -> Run:
        case, segments = problem.case, backend.NUM_PAR_SOFTMAX_SEGMENTS
        threshold = backend.MIN_LAUNCH_GRID_SIZE_2D // case.kv_heads
        rows = threshold * min(case.max_query_len, backend.MAX_3D_QUERY_LEN)

        def scratch(*dim: int) -> torch.Tensor:
            return problem.q.new_empty((rows, case.heads, segments, *dim), dtype=torch.float32)

        arguments = _common_arguments(problem) | {
            "seq_threshold_3D": threshold,
            "num_par_softmax_segments": segments,
            "softmax_segm_output": scratch(case.head_dim),
            "softmax_segm_max": scratch(),
            "softmax_segm_expsum": scratch(),
        }
        return lambda out: backend.unified_attention(out=out, **arguments)

    return prepare


def aiter_attention() -> Peer:
    from aiter.ops.triton.unified_attention import unified_attention

    def prepare(problem: Problem) -> Run:
        arguments = _common_arguments(problem)
        return lambda out: unified_attention(out=out, **arguments)

    return prepare
