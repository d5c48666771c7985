"""The Triton kernels that vLLM has for DSA on ROCm, as a baseline for decode."""

from types import ModuleType

import torch

from nsa_backend._tools.harness.baselines import Baseline, Run
from nsa_backend._tools.harness.cases import Problem


class _TritonDsa:
    """The indexer's scores, vLLM's compiled top-k, the tokens' slots, and attention over them.

    Attention is vLLM's single-pass kernel, as its split-KV one cannot take 576 channels.
    """

    def __init__(self, problem: Problem, topk: int, ops: ModuleType) -> None:
        self._problem, self._ops, requests = problem, ops, len(problem.seq_lens)
        pages, page_size = problem.k.shape[:2]
        keys = problem.index_keys.to(problem.index_q.dtype).view(pages, -1)
        scales = torch.ones(pages, page_size, device=keys.device)
        pool = torch.cat([keys.view(torch.uint8), scales.view(torch.uint8)], dim=1)
        self._index_cache = pool.view(pages, page_size, 1, -1)
        self._indices = problem.seq_lens.new_empty(requests, topk)
        self._list_starts = problem.query_start * topk

    def __call__(self, out: torch.Tensor) -> None:
        from vllm.v1.attention.backends.mla import sparse_utils

        problem, indices, (requests, topk) = self._problem, self._indices, self._indices.shape
        case, table, lengths = problem.case, problem.block_table, problem.seq_lens
        indexer = problem.index_q[:, None], self._index_cache, problem.index_weights
        scores = self._ops.rocm_fp8_paged_mqa_logits_triton(
            *indexer, lengths, table, case.max_seq_len
        )
        torch.ops._C.top_k_per_row_decode(
            scores, 1, lengths[:, None], indices, requests, *scores.stride(), topk
        )
        slots = sparse_utils.triton_convert_req_index_to_global_index(
            problem.query_start[:-1], table, indices, case.page_size, NUM_TOPK_TOKENS=topk
        )
        width, rank = case.dims
        self._ops.rocm_sparse_attn_prefill(
            problem.q,
            problem.k.flatten(0, 1),
            indices=None,
            topk_length=None,
            scale=problem.score_mod.scale,
            head_dim=width,
            nope_head_dim=rank,
            rope_head_dim=width - rank,
            attn_sink=None,
            output=out,
            ragged_indices=slots.flatten(),
            ragged_indptr=self._list_starts,
        )

    def selected_blocks(self) -> torch.Tensor:
        return self._indices[:, None]


def triton_dsa() -> Baseline:
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse as ops
    from vllm.v1.worker import workspace

    def prepare(problem: Problem) -> Run | None:
        case = problem.case
        if case.method.name != "dsa" or case.max_query_len > 1 or case.page_size % 64:
            return None
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(problem.q.device)
        return _TritonDsa(problem, case.sparse.topk, ops)

    prepare.has_mla = True  # type: ignore[attr-defined]
    return prepare
