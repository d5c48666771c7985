"""Our kernels, set up to run a problem."""

import torch

from nsa_kernels.gpus import gpu_of
from nsa_kernels.sketch import sketch_bytes

from .. import _dispatch
from .._cache import PagedKVCache
from .._config import BLOCK_SIZE
from .._kernel_path import KernelPlan
from .._step import GENERATING_LEN, Step
from .cases import Problem

_FAR_BYTES = 2 << 30


class Ours:
    """A whole call: planning and, when sparse, the summaries of the blocks that the step ends.

    It writes its own copy of the cache, in the layout that the backend asks vLLM for.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, case, device = problem, problem.case, problem.q.device
        dtype = gpu_of(device).fp8_dtypes[0] if case.fp8 else case.dtype
        page_bytes = (problem.k[0].numel() + problem.v[0].numel()) * dtype.itemsize
        self.first_page = _FAR_BYTES // page_bytes + 1 if case.far else 0
        pages = self.first_page + len(problem.k)
        scale = torch.ones(1, device=device) if case.fp8 else 1.0  # a tensor, as in vLLM
        self.cache = PagedKVCache.allocate(
            *(pages, case.page_size, case.kv_heads, case.head_dim, dtype, device, case.sparse),
            v_head_dim=case.v_head_dim,
            k_scale=scale,
            v_scale=scale,
        )
        first_slot = self.first_page * case.page_size
        slots = torch.arange(first_slot, pages * case.page_size, device=device)
        _dispatch.store(self.cache, problem.k.flatten(0, 1), problem.v.flatten(0, 1), slots)

        self._new_slots = first_slot + torch.cat(
            [
                problem.slots(request, torch.arange(context - queries, context, device=device))
                for request, (queries, context) in enumerate(case.lengths)
            ]
        )
        self.step = Step(
            *(problem.block_table + self.first_page, problem.query_start, problem.seq_lens),
            *(case.max_query_len, case.window, case.sparse),
            generating_len=min(case.max_query_len, GENERATING_LEN),
            batch_invariant=case.invariant,
        )

    def __call__(self, out: torch.Tensor) -> None:
        q, logits = self.problem.q, self.problem.logits
        if self.step.sparse is not None:
            _dispatch.summarise(self.cache, self._new_slots)
        _dispatch.make_plan(self.step, q, self.cache).run(out, q, self.cache, logits)

    def selected_blocks(self) -> torch.Tensor | None:
        """[tokens, kv_heads, count], in a case where every query selects."""
        if self.step.sparse is None:
            return None
        q, logits = self.problem.q, self.problem.logits
        return KernelPlan(self.step, q, self.cache).select(q, self.cache, logits).blocks

    def bytes_read(self) -> int:
        """The least that a call must read from the cache."""
        case, cache = self.problem.case, self.cache
        token_bytes = (cache.head_dim + cache.v_head_dim) * cache.dtype.itemsize
        tokens = sum(context for _, context in case.lengths)
        if case.sparse is None:
            return case.kv_heads * tokens * token_bytes
        selected = len(case.lengths) * case.sparse.budget * token_bytes
        return case.kv_heads * (selected + tokens // BLOCK_SIZE * sketch_bytes(case.head_dim))
