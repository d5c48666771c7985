"""What the benchmark times: ours, and the peers that other packages offer."""

from collections.abc import Callable
from importlib.metadata import entry_points

import torch

from nsa_kernels.configs import gpu_of
from nsa_kernels.sketch import sketch_bytes
from nsa_kernels.softmax import Logits

from .._api import paged_attention, refresh_summaries
from .._cache import PagedKVCache
from .._config import BLOCK_SIZE
from .._kernel_path import KernelPlan
from .._step import Step
from .cases import Problem

Run = Callable[[torch.Tensor], object]
"""Computes a problem's attention into the tensor that it is given, with no host sync."""

Peer = Callable[[Problem], Run]


def find_peers() -> tuple[dict[str, Peer], dict[str, str]]:
    """The peers that are installed, and for each of the others the reason.

    An entry point of the group `nsa_rocm.peers` returns a `Peer`, or raises `ImportError`.
    """
    found, missing = {}, {}
    for entry in entry_points(group="nsa_rocm.peers"):
        try:
            found[entry.name] = entry.load()()
        except ImportError as error:
            missing[entry.name] = str(error)
    return found, missing


class Ours:
    """A whole call: planning and, when sparse, the summaries of the blocks that the step ends.

    It runs on a copy of the cache, in the layout that the backend asks vLLM for.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, case, device = problem, problem.case, problem.q.device
        self._batch = problem.block_table, problem.query_start, problem.seq_lens
        shape = len(problem.k), problem.page_size, case.kv_heads, case.head_dim
        dtype = gpu_of(device).fp8_dtypes[0] if case.fp8 else problem.k.dtype
        self._cache = PagedKVCache.allocate(*shape, dtype, device, case.sparse)
        self._cache.k.copy_(problem.k)
        self._cache.v.copy_(problem.v)
        if case.sparse is None:
            return
        slots = self._cache.pages * problem.page_size
        refresh_summaries(
            self._cache, torch.arange(BLOCK_SIZE - 1, slots, BLOCK_SIZE, device=device)
        )
        self._new_slots = torch.cat(
            [
                problem.slots(request, torch.arange(context - queries, context, device=device))
                for request, (queries, context) in enumerate(case.lengths)
            ]
        )

    def __call__(self, out: torch.Tensor) -> None:
        q, case = self._problem.q, self._problem.case
        if case.sparse is not None:
            refresh_summaries(self._cache, self._new_slots)
        paged_attention(
            q,
            self._cache,
            *self._batch,
            case.max_query_len,
            window=case.window,
            sparse=case.sparse,
            out=out,
        )

    def selected_blocks(self) -> torch.Tensor | None:
        """[tokens, kv_heads, count], in a case where every query selects."""
        q, case = self._problem.q, self._problem.case
        if case.sparse is None:
            return None
        step = Step(*self._batch, case.max_query_len, sparse=case.sparse)
        logits = Logits(case.head_dim**-0.5, None, None, None)
        return KernelPlan(step, q, self._cache).select(q, self._cache, logits).blocks

    def bytes_read(self) -> int:
        """The least that a call must read from the cache."""
        case = self._problem.case
        token_bytes = 2 * case.head_dim * self._cache.dtype.itemsize
        tokens = sum(context for _, context in case.lengths)
        if case.sparse is None:
            return case.kv_heads * tokens * token_bytes
        selected = len(case.lengths) * case.sparse.budget * token_bytes
        return case.kv_heads * (selected + tokens // BLOCK_SIZE * sketch_bytes(case.head_dim))
