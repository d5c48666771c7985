"""Benchmark baselines that come with vLLM or need it, each called as its own users call it."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import torch

from nsa_backend import NSAConfig
from nsa_backend._tools.harness.baselines import Baseline, Run
from nsa_backend._tools.harness.cases import Problem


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
        "softmax_scale": problem.score_mod.scale,
        "causal": True,
        "window_size": (problem.case.window - 1, 0) if problem.case.window else (-1, -1),
        "softcap": 0.0,
        "q_descale": None,
        "k_descale": None,
        "v_descale": None,
    }


def _as_vllm_calls_for_mla(problem: Problem) -> dict[str, Any]:
    """Latents go in as values with queries of their own. Expanded keys are not in pages."""
    if problem.case.is_latent:
        rank = problem.v.shape[3]
        return {
            "q": problem.q[..., rank:],
            "k": problem.k[..., rank:],
            "q_v": problem.q[..., :rank],
        }
    positions = (
        torch.arange(length, device=problem.q.device) for _, length in problem.case.lengths
    )
    slots = torch.cat([problem.slots(*each) for each in enumerate(positions)])
    k, v = (cache.flatten(0, 1)[slots] for cache in (problem.k, problem.v))
    starts = torch.nn.functional.pad(problem.seq_lens.cumsum(0).int(), (1, 0))
    return {"k": k, "v": v, "cu_seqlens_k": starts, "seqused_k": None, "block_table": None}


def flash_attention_3() -> Callable[..., Run]:
    if torch.version.hip:
        raise ImportError("it is for NVIDIA Hopper GPUs")
    from vllm.config import AttentionConfig
    from vllm.vllm_flash_attn import flash_attn_interface as flash

    if not flash.is_fa_version_supported(3):
        raise ImportError(flash.fa_version_unsupported_reason(3))

    def prepare(problem: Problem, **tensors: torch.Tensor) -> Run:
        in_graph = problem.case.is_decode
        splits = AttentionConfig().flash_attn_max_num_splits_for_cuda_graph if in_graph else 0
        arguments = _common_arguments(problem) | {"fa_version": 3, "num_splits": splits} | tensors
        if problem.case.method.name in ("mla", "dsa"):
            arguments |= _as_vllm_calls_for_mla(problem)
        return lambda out: flash.flash_attn_varlen_func(out=out, **arguments)

    prepare.has_mla = True  # type: ignore[attr-defined]
    return prepare


class _FlashInFp8:
    """FlashAttention 3 on an fp8 cache. The time leaves out its rounding of the queries."""

    tolerance = 2**-4  # it rounds the softmax's weights to fp8 too, which errs by up to this

    def __init__(self, problem: Problem, flash: Callable[..., Run]) -> None:
        q, pool = problem.q, torch.cat([problem.k, problem.v], dim=-1)
        k, v = pool.to(torch.float8_e4m3fn).chunk(2, dim=-1)
        ones = q.new_ones(len(problem.seq_lens), problem.case.kv_heads, dtype=torch.float32)
        scales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), ones)
        self._run = flash(problem, q=q.to(k.dtype), k=k, v=v, **scales)

    def __call__(self, out: torch.Tensor) -> None:
        self._run(out)


def flash_attention_3_fp8() -> Baseline:
    flash = flash_attention_3()

    def prepare(problem: Problem) -> Run | None:
        case = problem.case  # its output is always bf16, and only such a case has queries in fp8
        fits = case.fp8 and case.like_model and case.dtype == torch.bfloat16
        return _FlashInFp8(problem, flash) if fits else None

    return prepare


def triton_mla() -> Baseline:
    from vllm.v1.attention.backends.mla import triton_mla as backend

    def prepare(problem: Problem) -> Run | None:
        case, q = problem.case, problem.q
        if not (case.is_latent and case.is_decode):
            return None
        units = torch.cuda.get_device_properties(q.device).multi_processor_count
        splits, each = backend._compute_num_kv_splits(case.max_seq_len, units), case.max_query_len
        table = problem.block_table.repeat_interleave(each, 0)  # each query is a request to it
        lengths = (problem.seq_lens[:, None] - torch.arange(each, device=q.device).flip(0)).int()
        lse, one = q.new_empty(q.shape[:2], dtype=torch.float32), torch.ones((), device=q.device)
        partials = lse.new_empty(*lse.shape, splits, problem.v.shape[3] + 1)
        rest = lse, table, lengths.flatten(), partials, splits, problem.score_mod.scale
        options = {"page_size": case.page_size, "k_scale": one, "v_scale": one, "is_mla": True}
        return lambda out: backend.decode_attention_fwd(
            q, problem.k, problem.v, out, *rest, **options
        )

    prepare.has_mla = True  # type: ignore[attr-defined]
    return prepare


def triton_attention() -> Baseline:
    from vllm.v1.attention.backends import triton_attn as backend

    def prepare(problem: Problem) -> Run:
        case, segments = problem.case, backend.NUM_PAR_SOFTMAX_SEGMENTS
        threshold = backend.MIN_LAUNCH_GRID_SIZE_2D // case.kv_heads
        rows = threshold * min(case.max_query_len, backend.MAX_3D_QUERY_LEN)

        def workspace(*dim: int) -> torch.Tensor:
            return problem.q.new_empty((rows, case.heads, segments, *dim), dtype=torch.float32)

        arguments = _common_arguments(problem) | {
            "seq_threshold_3D": threshold,
            "num_par_softmax_segments": segments,
            "softmax_segm_output": workspace(case.head_dim),
            "softmax_segm_max": workspace(),
            "softmax_segm_expsum": workspace(),
        }
        return lambda out: backend.unified_attention(out=out, **arguments)

    return prepare


class _FlashLinearNSA:
    """Its compressed and selected branches, on contiguous K/V, and FlashAttention 3's window."""

    def __init__(self, problem: Problem, config: NSAConfig, flash: Baseline) -> None:
        case, requests = problem.case, len(problem.case.lengths)
        positions = torch.arange(case.max_seq_len, device=problem.q.device)
        slots = torch.stack([problem.slots(request, positions) for request in range(requests)])
        self._k, self._v = (cache.flatten(0, 1)[slots] for cache in (problem.k, problem.v))
        assert problem.gates is not None
        self._q = problem.q.unflatten(0, (requests, -1))
        self._gates, self._config = problem.gates.unflatten(0, (requests, -1)).unbind(3), config
        windowed = copy(problem)
        windowed.case = replace(case, window=config.window)
        self._window = flash(windowed)

    def __call__(self, out: torch.Tensor) -> None:
        from fla.ops.nsa.parallel import parallel_nsa

        assert self._window is not None
        sizes = {"block_counts": self._config.block_count, "block_size": self._config.block_size}
        rest = parallel_nsa(self._q, self._k, self._v, *self._gates[:2], window_size=0, **sizes)
        self._window(out)
        torch.addcmul(rest.flatten(0, 1), out, self._gates[2].flatten(0, 1)[..., None], out=out)

    def selected_blocks(self) -> torch.Tensor:
        from fla.ops.nsa import parallel as ops

        block, count = self._config.block_size, self._config.block_count
        k, v = (ops.mean_pooling(x, block) for x in (self._k, self._v))
        common = {"TK": self._k.shape[1], "block_size": block, "scale": k.shape[-1] ** -0.5}
        lse = ops.parallel_nsa_compression(q=self._q, k=k, v=v, **common)[1]
        blocks = ops.parallel_nsa_topk(q=self._q, k=k, lse=lse, block_counts=count, **common)
        return blocks.flatten(0, 1)


def flash_linear_attention() -> Baseline:
    flash = flash_attention_3()
    import fla.ops.nsa  # noqa: F401

    def prepare(problem: Problem) -> Run | None:
        is_nsa = problem.gates is not None
        return _FlashLinearNSA(problem, problem.case.sparse, flash) if is_nsa else None

    return prepare
