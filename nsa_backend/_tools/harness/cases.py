"""A piece of work for the tools to check, time or compile, and its random data."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from nsa_backend._core.batch import GENERATING_LEN
from nsa_backend._core.method import Method, method_of
from nsa_backend._core.summary import BLOCK_SIZE
from nsa_backend._methods.dsa import DsaConfig
from nsa_backend._methods.given import Given, GivenConfig
from nsa_backend._methods.mla import MlaConfig
from nsa_kernels.common.gpus import gpu_of
from nsa_kernels.common.score_mod import ScoreMod

K = 1024
INDEX_HEADS, INDEX_DIM = 64, 128  # of DeepSeek-V3.2's indexer

# Attention like SmolLM3-3B's: the spread of a head's logits, and the odds of the softmax outside
# the forced tokens, at 128k and as a power of the context. With these, a group of 4 reads the share
# of the keys that the model does.
_MODEL_SPREAD, _MODEL_ODDS, _MODEL_GROWTH = 2.0, 0.2, 0.5
# A query block reads for all its queries, so to it attention looks wider, and differs by the block.
# With these, the query blocks of a 128k prompt read 25% of their keys, as the model's do.
_PROMPT_ODDS, _BLOCK_SPREAD = 0.25, 1.0
_SINK_KEY = 64.0  # which every cache holds exactly


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[tuple[int, int], ...]  # (queries, context) of each request
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    sparse: Any = None  # a baseline that selects no blocks attends to everything
    window: int | None = None
    fp8: bool = False  # ours alone: baselines keep the 16-bit cache
    dtype: torch.dtype = torch.bfloat16
    page_size: int = 64
    v_head_dim: int | None = None
    steepness: int = 1  # a factor on the logits
    like_model: bool = False  # whether attention is spread as in a real model, and not evenly
    shared: int = 0  # the first tokens of each context, whose pages are the same in every request
    # These are for ours alone too.
    far: bool = False  # whether the pages lie past 2 GiB in the cache, as a server's do
    packed: bool = False  # whether the cache is in the x-packed layout
    invariant: bool = False
    logit_options: bool = False  # whether softcap, ALiBi and sinks are on
    chunk: int = 0  # for the benchmark: a prompt's tokens in each call, if it takes several
    chosen: int = 0  # blocks that the caller chooses for each query, at random

    @property
    def block(self) -> int:
        """The tokens that selection keeps or drops together."""
        if isinstance(self.sparse, DsaConfig):
            return 1
        summary = method_of(self.sparse).summary
        return BLOCK_SIZE if summary is None else summary.block

    @property
    def dims(self) -> tuple[int, int]:
        return self.head_dim, self.v_head_dim or self.head_dim

    @property
    def is_latent(self) -> bool:
        """Whether the cache is MLA's: one KV head, whose values are the first part of its keys."""
        return isinstance(self.sparse, DsaConfig) or self.sparse == MlaConfig(absorbed=True)

    @property
    def has_packed_latents(self) -> bool:
        return isinstance(self.sparse, DsaConfig) and self.sparse.packed

    @property
    def method(self) -> Method:
        return (
            Given(GivenConfig(self.block, self.chosen)) if self.chosen else method_of(self.sparse)
        )

    @property
    def max_query_len(self) -> int:
        return max(queries for queries, _ in self.lengths)

    @property
    def is_decode(self) -> bool:
        return self.max_query_len <= GENERATING_LEN

    @property
    def max_seq_len(self) -> int:
        return max(context for _, context in self.lengths)

    @property
    def operations(self) -> int:
        """Multiplications and additions of exact causal attention."""
        seen = (key + 1 for n, context in self.lengths for key in range(context - n, context))
        pairs = sum(min(keys, self.window or keys) for keys in seen)
        return 2 * pairs * self.heads * sum(self.dims)


def decodes(requests: int, context: int, queries: int = 1) -> tuple[tuple[int, int], ...]:
    return ((queries, context),) * requests


class Problem:
    """A case's tensors: normal random numbers, in shuffled pages, in vLLM's default layout.

    `k` and `v` are [pages, page_size, kv_heads, head_dim].
    """

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, page_size, dtype = case, case.page_size, case.dtype
        random = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
        counts = [case.shared // page_size]
        counts += [math.ceil(context / page_size) - counts[0] for _, context in case.lengths]
        pages = torch.randperm(sum(counts), generator=random, device=device, dtype=torch.int32)
        prefix, *own = pages.split(counts)
        tables = [torch.cat([prefix, each]) for each in own]
        self.block_table = torch.nn.utils.rnn.pad_sequence(tables, batch_first=True)
        starts = [0, *itertools.accumulate(queries for queries, _ in case.lengths)]
        self.query_start = pages.new_tensor(starts)
        self.seq_lens = pages.new_tensor([context for _, context in case.lengths])

        def draw(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=random, dtype=dtype, device=device)

        self.q = draw(starts[-1], case.heads, case.head_dim)
        width = case.head_dim if case.is_latent else sum(case.dims)
        pool = draw(len(pages), page_size, case.kv_heads, width)
        if case.fp8:  # numbers that every cache holds exactly, so one reference serves all
            pool = pool.to(gpu_of(device).fp8_dtypes[0]).to(dtype)
        self.k, self.v = pool[..., : case.head_dim], pool[..., case.head_dim :]
        if case.is_latent:
            self.v = pool[..., : case.v_head_dim]
        self.score_mod = ScoreMod(case.steepness * case.head_dim**-0.5, None, None, None)
        if case.like_model:
            self._spread_like_model()
        if case.logit_options:
            slopes, sinks = draw(case.heads).float().abs() / 256, draw(case.heads) + 4
            self.score_mod = ScoreMod(self.score_mod.scale, 3.0, slopes, sinks)
        if isinstance(case.sparse, DsaConfig):
            fp8 = gpu_of(device).fp8_dtypes[0]
            self.index_q = draw(starts[-1], INDEX_HEADS, INDEX_DIM).to(fp8)
            self.index_weights = draw(starts[-1], INDEX_HEADS).float()
            self.index_keys = draw(len(pages) * page_size, INDEX_DIM).to(fp8).to(dtype)
        self.gates = self.chosen = None
        if "gates" in case.method.inputs:
            self.gates = draw(starts[-1], case.heads, 3).sigmoid()
        if case.chosen:  # some are in the future, or are padding; the first never is
            shape, blocks = (starts[-1], case.kv_heads, case.chosen), case.max_seq_len // case.block
            self.chosen = torch.randint(-1, blocks, shape, generator=random, device=device).int()
            self.chosen[..., 0] = 0

    def _spread_like_model(self) -> None:
        """Sharpen the heads, and make each request's first token a sink with a value of zero."""
        first_pages = self.block_table[:, 0]
        self.q *= _MODEL_SPREAD
        self.k[..., 0] = 0
        odds, variance = _MODEL_ODDS, _MODEL_SPREAD**2
        if not self.case.is_decode:
            odds, variance = _PROMPT_ODDS, variance + _BLOCK_SPREAD**2
            blocks = self.k[..., 1].unflatten(1, (-1, BLOCK_SIZE))
            blocks.copy_(blocks[:, :, :1].clone())
            self.q[..., 1] = _BLOCK_SPREAD / self.score_mod.scale
        self.k[first_pages, 0], self.v[first_pages, 0] = 0, 0
        self.k[first_pages, 0, :, 0] = _SINK_KEY
        lengths = [context for queries, context in self.case.lengths for _ in range(queries)]
        context = torch.tensor(lengths, dtype=torch.float32)
        far = odds * (context / (128 * K)) ** _MODEL_GROWTH
        logits = ((context / far).log() + variance / 2).to(self.q.device)
        self.q[..., 0] = logits[:, None] / (_SINK_KEY * self.score_mod.scale)
        if self.case.fp8:  # so that one reference serves a baseline that rounds its queries too
            self.q.copy_(self.q.to(torch.float8_e4m3fn))

    def new_output(self) -> torch.Tensor:
        return self.q.new_full((*self.q.shape[:2], self.v.shape[3]), torch.nan)

    def slots(self, request: int, positions: torch.Tensor) -> torch.Tensor:
        size = self.case.page_size
        return self.block_table[request, positions // size].long() * size + positions % size

    def new_slots(self) -> torch.Tensor:
        """The slot of each query's own token."""
        return torch.cat(
            [
                self.slots(request, torch.arange(context - queries, context, device=self.q.device))
                for request, (queries, context) in enumerate(self.case.lengths)
            ]
        )

    def samples(self, count: int) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each request, with the tokens and the positions of a spread of its queries."""
        start = 0
        for request, (queries, context) in enumerate(self.case.lengths):
            query = torch.linspace(0, queries - 1, min(queries, count)).round().long()
            query = query.to(self.q.device)
            yield request, start + query, context - queries + query
            start += queries


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The worst error among the rows, each relative to its own norm. Zeros must be exact."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max()
