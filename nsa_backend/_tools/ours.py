"""Our kernels, set up to run a problem."""

import torch

from nsa_kernels.gpus import gpu_of

from .. import _dispatch
from .._cache import PagedKVCache
from .._config import SparseConfig, TrainedConfig
from .._kernel_path import KernelPlan
from .._kernel_trained import ChosenPlan, TrainedPlan
from .._layouts import convert_cache
from .._step import GENERATING_LEN, Step
from .cases import Problem
from .chosen import chosen_blocks, prompt_blocks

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
        if case.packed:
            self.cache = convert_cache(self.cache, "packed")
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
        problem, cache = self.problem, self.cache
        q, logits = problem.q, problem.logits
        if problem.chosen is not None:
            plan = ChosenPlan(self.step, q, cache, problem.chosen, problem.case.block)
            plan.run(out, q, cache, logits)
            return
        if self.step.sparse is not None:
            _dispatch.summarise(cache, self._new_slots)
        _dispatch.make_plan(self.step, q, cache).run(out, q, cache, logits, None, problem.gates)

    def selected_blocks(self) -> torch.Tensor | None:
        """[tokens, kv_heads, n], perhaps padded with -1, in a case where every query has a list."""
        q, logits, config = self.problem.q, self.problem.logits, self.step.sparse
        if isinstance(config, TrainedConfig):
            plan = TrainedPlan(self.step, q, self.cache, config)
            return chosen_blocks(plan, q, self.cache, logits)
        if isinstance(config, SparseConfig):
            dense = KernelPlan(self.step, q, self.cache)
            if (rule := config._prompt_rule) is None:
                return dense.select(q, self.cache, logits).blocks
            lists = dense.select_for_prompts(q, self.cache, logits).blocks
            return prompt_blocks(self.problem.case, rule, lists)
        return self.problem.chosen
