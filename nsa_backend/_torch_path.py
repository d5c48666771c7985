"""The PyTorch path, for CPU tensors: what the kernels compute, one request at a time."""

from collections.abc import Iterator

import torch

from nsa_kernels.softmax import Logits

from . import _torch_sketch
from ._cache import PagedKVCache
from ._config import BLOCK_SIZE
from ._step import Step
from ._torch_cache import read_slots, scaled
from ._torch_choice import best_blocks, block_scores, candidates

_SCORES_AT_ONCE = 1 << 24


class TorchPlan:
    """Exact attention, and selection for dense checkpoints."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache,
        logits: Logits,
        sparse_count: torch.Tensor | None = None,
        gates: torch.Tensor | None = None,
    ) -> None:
        out.zero_()
        for request in requests_of(self._step, cache, logits):
            exact_end = request.tokens.stop - request.selecting
            for tokens in request.pieces(exact_end, q.shape[1]):
                out[tokens] = request.attend_exactly(q[tokens], tokens).to(out.dtype)
            for token in range(exact_end, request.tokens.stop):
                out[token] = request.attend_sparsely(q[token], token + request.to_position)
            if sparse_count is not None:
                sparse_count += request.selecting


def requests_of(step: Step, cache: PagedKVCache, logits: Logits) -> list["Request"]:
    requests = (Request(step, index, cache, logits) for index in range(len(step.seq_lens)))
    return [request for request in requests if request.length]


class Request:
    """One request's view of a layer. Logits are [kv_heads, group, queries, keys]."""

    def __init__(self, step: Step, index: int, cache: PagedKVCache, logits: Logits) -> None:
        self._step, self._cache, self._logits = step, cache, logits
        self.tokens = range(*step.query_start[index : index + 2].tolist())
        self.length = int(step.seq_lens[index])
        self.to_position = self.length - self.tokens.stop  # from a token of q
        self._causal = step.causal if isinstance(step.causal, bool) else step.causal[index]
        table = step.block_table
        self._pages = torch.tensor(self.tokens) if table is None else table[index]
        self.selecting = 0  # of its last queries
        generating = step.generating is None or step.generating[index]
        if step.sparse and generating and len(self.tokens) <= step.generating_len:
            long_enough = max(self.length - step.sparse._rule.selects_from + 1, 0)
            self.selecting = min(long_enough, len(self.tokens))

    def pieces(self, end: int, heads: int) -> Iterator[torch.Tensor]:
        """Its tokens up to `end`, few enough at a time that their logits fit in memory."""
        size = 1 if self._step.batch_invariant else max(_SCORES_AT_ONCE // (heads * self.length), 1)
        for begin in range(self.tokens.start, end, size):
            yield torch.arange(begin, min(begin + size, end))

    def _visible_keys(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The first and the last key of each token."""
        step, position = self._step, tokens + self.to_position
        window = step.window or len(self.tokens) + self.length
        first, last = position - window + 1, position if self._causal else position + window - 1
        if step.spans is not None:
            span_first, span_last = step.spans[tokens].unbind(1)
            last = last.maximum(span_last)
            if not step.spans_in_window:
                first = torch.where(span_first >= 0, first.minimum(span_first), first)
        return first.clamp(min=0), last.clamp(max=self.length - 1)

    def attend_exactly(self, q: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Attention for the queries [n, heads, dim] of those tokens."""
        first, last = self._visible_keys(tokens)
        keys = torch.arange(int(first.min()), int(last.max()) + 1)
        seen = (keys >= first[:, None]) & (keys <= last[:, None])
        k, v = (part.transpose(0, 1) for part in self._read(keys))
        return self._attend(q, k, v, (tokens + self.to_position)[:, None] - keys, seen)

    def attend_within(
        self, q: torch.Tensor, position: torch.Tensor, kept: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Causal attention over the keys `kept` [kv_heads, n, keys], and its log-sum-exp."""
        keys = torch.arange(kept.shape[2])
        k, v = (part.transpose(0, 1) for part in self._read(keys))
        logits = self.logits(q, k, position[:, None] - keys)
        logits.masked_fill_(~(kept & (keys <= position[:, None]))[:, None], -torch.inf)
        weights, log_mass = softmax(logits)
        return weighted(weights, v), log_mass.flatten(0, 1).T

    def attend_sparsely(self, q: torch.Tensor, position: int) -> torch.Tensor:
        """Attention for one query [heads, dim] over the blocks that it selects."""
        keys = self.select(q, position)[:, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)
        keys = keys.flatten(1)[:, : keys[0].numel() - BLOCK_SIZE + position % BLOCK_SIZE + 1]
        own_head = torch.arange(self._cache.kv_heads)
        k, v = (part[own_head, :, own_head] for part in self._read(keys))
        return self._attend(q[None], k, v, (position - keys)[:, None, None], None)[0]

    def select(self, q: torch.Tensor, position: int) -> torch.Tensor:
        """The blocks [kv_heads, count] of one query [heads, dim]."""
        cache, config = self._cache, self._step.sparse
        assert config is not None and cache.summaries is not None
        competing = candidates(position, config._rule)
        blocks = torch.arange(competing.start, competing.stop)
        grouped = q.float().unflatten(0, (cache.kv_heads, -1))
        products = _torch_sketch.largest_products(grouped, cache.summaries[self.places(blocks)])
        distance = position - (blocks * BLOCK_SIZE + BLOCK_SIZE - 1)
        logits = self._to_logits(scaled(products, cache._k_scale)[:, :, None], distance)
        scores = block_scores(logits[:, :, 0], position, config._rule)
        return best_blocks(scores, config._rule.kept)

    def places(self, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Where the summaries of those blocks are: the page, and the block within it."""
        assert self._cache.summaries is not None
        per_page = self._cache.summaries.shape[1]
        return self._pages[blocks // per_page], blocks % per_page

    def _read(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cache, size = self._cache, self._cache.page_size
        slots = self._pages[positions // size].long() * size + positions % size
        keys, values = read_slots(cache._keys, slots), read_slots(cache._values, slots)
        return scaled(keys, cache._k_scale), scaled(values, cache._v_scale)

    def _per_head(self, values: torch.Tensor) -> torch.Tensor:
        return values.float().view(self._cache.kv_heads, -1, 1, 1)

    def _to_logits(self, products: torch.Tensor, distance: torch.Tensor) -> torch.Tensor:
        options = self._logits
        logits = products * options.scale
        if options.softcap is not None:
            logits = options.softcap * torch.tanh(logits / options.softcap)
        if options.alibi_slopes is not None:
            distance = distance.clamp(min=0).sqrt() if options.alibi_sqrt else distance
            logits = logits - self._per_head(options.alibi_slopes) * distance
        return logits

    def logits(self, q: torch.Tensor, k: torch.Tensor, distance: torch.Tensor) -> torch.Tensor:
        """Takes q [n, heads, dim] and k [kv_heads, keys, dim]."""
        grouped = q.float().unflatten(1, (self._cache.kv_heads, -1))
        return self._to_logits(torch.einsum("nhgd,hkd->hgnk", grouped, k), distance)

    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        distance: torch.Tensor,
        seen: torch.Tensor | None,
    ) -> torch.Tensor:
        logits = self.logits(q, k, distance)
        if seen is not None:
            logits = logits.masked_fill_(~seen, -torch.inf)
        if self._logits.sinks is not None:
            sinks = self._per_head(self._logits.sinks).expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, sinks], dim=-1)
        return weighted(logits.softmax(-1)[..., : k.shape[1]], v)


def softmax(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, which are zero in a row that sees no key, and the log-sum-exp."""
    log_mass = logits.logsumexp(-1)
    return (logits - log_mass.clamp(min=torch.finfo().min)[..., None]).exp(), log_mass


def weighted(weights: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """From weights laid out like logits, and v [kv_heads, keys, dim], to [n, heads, dim]."""
    return torch.einsum("hgnk,hkd->nhgd", weights, v).flatten(1, 2)
