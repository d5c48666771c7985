"""The PyTorch path, for CPU tensors: what the kernels compute, one request at a time."""

import torch

from nsa_kernels.softmax import Logits

from . import _torch_sketch
from ._cache import PagedKVCache
from ._config import BLOCK_SIZE
from ._step import Step

_SCORES_AT_ONCE = 1 << 24


def _index(runs: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
    pack = runs.shape[2]
    page_size = runs.shape[1] * pack
    return slots // page_size, slots % page_size // pack, slots % pack


def read_slots(runs: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """What is stored in `slots` [...], as [..., kv_heads, dim]."""
    return runs[_index(runs, slots)].flatten(-2)


def _scaled(x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    return x.float() if scale is None else x.float() * scale


def write(cache: PagedKVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    live = slots >= 0
    for runs, scale, new in (cache._keys, cache._k_scale, k), (cache._values, cache._v_scale, v):
        new = new[live] if scale is None else new[live].float() / scale
        if cache.dtype.itemsize == 1:
            limit = torch.finfo(cache.dtype).max
            new = new.float().clamp(-limit, limit)
        runs[_index(runs, slots[live])] = new.to(cache.dtype).unflatten(-1, runs.shape[-2:])


def summarise(cache: PagedKVCache, slots: torch.Tensor) -> None:
    assert cache.summaries is not None
    ends = slots[(slots >= 0) & (slots % BLOCK_SIZE == BLOCK_SIZE - 1)]
    if len(ends):
        keys = read_slots(cache._keys, ends[:, None] + torch.arange(1 - BLOCK_SIZE, 1))
        sketches = _torch_sketch.sketch(keys.float().transpose(1, 2))
        page, block = ends // cache.page_size, ends % cache.page_size // BLOCK_SIZE
        cache.summaries[page, block, :, : sketches.shape[-1]] = sketches


class TorchPlan:
    def __init__(self, step: Step) -> None:
        self._step = step

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: PagedKVCache,
        logits: Logits,
        sparse_count: torch.Tensor | None = None,
    ) -> None:
        step = self._step
        out.zero_()
        for index in range(len(step.seq_lens)):
            request = _Request(step, index, cache, logits)
            if request.length == 0:
                continue
            exact_end = request.tokens.stop - request.selecting
            at_once = (
                1 if step.batch_invariant else _SCORES_AT_ONCE // (q.shape[1] * request.length)
            )
            for begin in range(request.tokens.start, exact_end, at_once := max(at_once, 1)):
                tokens = torch.arange(begin, min(begin + at_once, exact_end))
                out[tokens] = request.attend_exactly(q[tokens], tokens).to(out.dtype)
            for token in range(exact_end, request.tokens.stop):
                out[token] = request.attend_sparsely(q[token], token + request.to_position)
            if sparse_count is not None:
                sparse_count += request.selecting


class _Request:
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
            long_enough = max(self.length - step.sparse._selects_from + 1, 0)
            self.selecting = min(long_enough, len(self.tokens))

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
        competing = _torch_sketch.candidates(position, config)
        starts = torch.arange(competing.start, competing.stop) * BLOCK_SIZE
        page, block = self._pages[starts // cache.page_size], starts % cache.page_size // BLOCK_SIZE
        grouped = q.float().unflatten(0, (cache.kv_heads, -1))
        products = _torch_sketch.largest_products(grouped, cache.summaries[page, block])
        distance = position - (starts + BLOCK_SIZE - 1)
        logits = self._to_logits(_scaled(products, cache._k_scale)[:, :, None], distance)
        return _torch_sketch.choose(logits[:, :, 0], position, config)

    def _read(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cache, size = self._cache, self._cache.page_size
        slots = self._pages[positions // size].long() * size + positions % size
        keys, values = read_slots(cache._keys, slots), read_slots(cache._values, slots)
        return _scaled(keys, cache._k_scale), _scaled(values, cache._v_scale)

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

    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        distance: torch.Tensor,
        seen: torch.Tensor | None,
    ) -> torch.Tensor:
        """Takes q [n, heads, dim], and k and v [kv_heads, keys, dim]."""
        grouped = q.float().unflatten(1, (self._cache.kv_heads, -1))
        logits = self._to_logits(torch.einsum("nhgd,hkd->hgnk", grouped, k), distance)
        if seen is not None:
            logits = logits.masked_fill_(~seen, -torch.inf)
        if self._logits.sinks is not None:
            sinks = self._per_head(self._logits.sinks).expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, sinks], dim=-1)
        weights = logits.softmax(-1)[..., : k.shape[1]]
        return torch.einsum("hgnk,hkd->nhgd", weights, v).flatten(1, 2)
