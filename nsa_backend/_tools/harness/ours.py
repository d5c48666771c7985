"""Our kernels, set up to run a problem."""

from typing import Any

import torch

from nsa_backend._api.layouts import convert_cache
from nsa_backend._core.batch import GENERATING_LEN, BatchMetadata
from nsa_backend._core.cache import PagedKVCache, Scale
from nsa_backend._core.latent_cache import IndexCache, LatentCache, PackedLatentCache
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._core.method import Plan
from nsa_backend._methods import paths
from nsa_backend._methods.dsa import Dsa, DsaConfig
from nsa_backend._methods.mla import store_latents
from nsa_backend._triton.replay import Replays
from nsa_kernels.cache.packed_latents import ROW_BYTES
from nsa_kernels.common.gpus import gpu_of

from .cases import INDEX_DIM, Problem

_FAR_BYTES = 2 << 30


def _paged_cache(
    problem: Problem, pages: int, dtype: torch.dtype, scale: Scale, slots: torch.Tensor
) -> PagedKVCache:
    case = problem.case
    cache = PagedKVCache.allocate(
        *(pages, case.page_size, case.kv_heads, case.head_dim, dtype, slots.device),
        sparse=case.sparse if case.method.summary else None,
        v_head_dim=case.v_head_dim,
        k_scale=scale,
        v_scale=scale,
    )
    if case.packed:
        cache = convert_cache(cache, "packed")
    paths.store(cache, problem.k.flatten(0, 1), problem.v.flatten(0, 1), slots)
    return cache


def _latent_cache(
    problem: Problem, pages: int, dtype: torch.dtype, scale: Scale, slots: torch.Tensor
) -> LatentCache:
    width, rank = problem.case.dims
    packed, rows = problem.case.has_packed_latents, problem.k.flatten(0, 2)
    shape = pages, problem.case.page_size, ROW_BYTES if packed else width
    pool = torch.zeros(shape, dtype=dtype, device=slots.device)
    cache = PackedLatentCache(pool) if packed else LatentCache(pool, rank, scale)
    store_latents(cache, rows[:, :rank], rows[:, rank:], slots)
    return cache


class Ours:
    """A whole call: planning and, when sparse, the step's new summaries or DSA's indexer.

    It writes its own copy of the cache, in the layout that the backend asks vLLM for.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, case, device = problem, problem.case, problem.q.device
        dtype = gpu_of(device).fp8_dtypes[0] if case.fp8 else case.dtype
        width = case.head_dim if case.is_latent else sum(case.dims)
        page_bytes = case.page_size * case.kv_heads * width * dtype.itemsize
        self.first_page = _FAR_BYTES // page_bytes + 1 if case.far else 0
        pages = self.first_page + len(problem.k)
        scale = torch.ones(1, device=device) if case.fp8 else 1.0  # a tensor, as in vLLM
        first_slot = self.first_page * case.page_size
        slots = torch.arange(first_slot, pages * case.page_size, device=device)
        fill = _latent_cache if case.is_latent else _paged_cache
        self.cache: Any = fill(problem, pages, dtype, scale, slots)
        if isinstance(case.sparse, DsaConfig):
            shape = pages, case.page_size, INDEX_DIM + 4
            self.index_cache = IndexCache(torch.zeros(shape, dtype=torch.uint8, device=device))
            Dsa.store_index_keys(self.index_cache, problem.index_keys, slots)

        self._new_slots = first_slot + problem.new_slots()
        self.batch = BatchMetadata(
            problem.block_table + self.first_page,
            problem.query_start,
            problem.seq_lens,
            case.max_query_len,
            max_decode_len=min(case.max_query_len, GENERATING_LEN),
            batch_invariant=case.invariant,
        )
        self.method: Any = case.method
        self.view = self.cache._view
        self.layer = LayerSpec.of(problem.q, self.view, case.window)
        given = {"gates": problem.gates, "block_indices": problem.chosen}
        self._inputs = {name: tensor for name, tensor in given.items() if tensor is not None}

    def plan(self) -> Plan:
        return self.method.plan(self.batch, self.layer, len(self.problem.q))

    def __call__(self, out: torch.Tensor) -> None:
        self._run(out, self.problem.q)

    def _run(self, out: torch.Tensor, q: torch.Tensor) -> None:
        self.method.summarise(self.view, self._new_slots)
        inputs = {"token_indices": self.topk()} if isinstance(self.method, Dsa) else self._inputs
        self.plan().run(out, q, self.view, self.problem.score_mod, **inputs)

    def topk(self) -> torch.Tensor:
        """Run DSA's indexer."""
        q, weights = self.problem.index_q, self.problem.index_weights
        indices = self.batch.seq_lens.new_empty(len(q), self.method.config.topk)
        Dsa.select(indices, q, weights, self.index_cache, self.batch)
        return indices

    def replay(self, out: torch.Tensor) -> None:
        """Run as a server's eager call does: by replaying one that had other queries and output."""
        replays, q = Replays(), self.problem.q
        earlier = torch.empty_like(out), -q
        for arguments in earlier, earlier, (out, q):  # the second call is the one that is recorded
            replays.run(self._run, arguments, self.method, q.device)

    def summaries(self) -> torch.Tensor:
        """[blocks of the problem's pages, kv_heads, elements]."""
        return self.view.summary_rows[self.first_page :].flatten(0, 1)
