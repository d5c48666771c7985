"""One request's attention in PyTorch: over its mask, or within given keys."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache_view import CacheView
from nsa_backend._core.layer_spec import LayerSpec
from nsa_kernels.common.draw_rule import GAIN
from nsa_kernels.common.score_mod import ScoreMod

from .cache import read_pages, scaled
from .sketch import noise, products

_SCORES_AT_ONCE = 1 << 24


class Attended(NamedTuple):
    out: torch.Tensor  # [n, heads, dim]
    lse: torch.Tensor | None  # [n, heads]; it may be None unless the batch is `with_lse`


def lse_of_no_keys(q: torch.Tensor, score_mod: ScoreMod) -> torch.Tensor:
    """The log-sum-exp [tokens, heads] of queries that see no key, but their sinks if any."""
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    return lse if score_mod.sinks is None else lse.copy_(score_mod.sinks)


def requests_of(
    batch: BatchMetadata, layer: LayerSpec, cache: CacheView, score_mod: ScoreMod
) -> list["Request"]:
    """The batch's requests, without those that are padding."""
    count = len(batch.seq_lens)
    requests = (Request(batch, index, layer, cache, score_mod) for index in range(count))
    return [request for request in requests if request.length]


class Request:
    """One request's view of a layer. Logits are [kv_heads, group, queries, keys]."""

    def __init__(
        self,
        batch: BatchMetadata,
        index: int,
        layer: LayerSpec,
        cache: CacheView,
        score_mod: ScoreMod,
    ) -> None:
        self._batch, self._layer, self.cache, self._score_mod = batch, layer, cache, score_mod
        self.tokens = range(*batch.query_start[index : index + 2].tolist())
        self.length = int(batch.seq_lens[index])
        self.to_position = self.length - self.tokens.stop  # add it to a token of q
        self._causal = batch.causal if isinstance(batch.causal, bool) else batch.causal[index]
        if batch.block_table is None:
            self._pages = torch.tensor(self.tokens, device=cache.device)
        else:
            self._pages = batch.block_table[index]
        flagged = batch.is_decode is None or bool(batch.is_decode[index])
        self.is_decode = flagged and len(self.tokens) <= batch.max_decode_len
        self.force_exact = batch.force_exact is not None and bool(batch.force_exact[index])

    def pieces(self, tokens: range) -> Iterator[torch.Tensor]:
        """Those tokens of the request, few enough at a time that their logits fit memory."""
        size = max(_SCORES_AT_ONCE // (self._layer.heads * self.length), 1)
        size = 1 if self._batch.batch_invariant else size
        for begin in tokens[::size]:
            yield torch.arange(begin, min(begin + size, tokens.stop), device=self.cache.device)

    def _visible_keys(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The first and the last key of each token."""
        spans, position = self._batch.spans, tokens + self.to_position
        window = self._layer.window or len(self.tokens) + self.length
        first, last = position - window + 1, position if self._causal else position + window - 1
        if spans is not None:
            span_first, span_last = spans[tokens].unbind(1)
            last = last.maximum(span_last)
            if not self._layer.spans_in_window:
                first = torch.where(span_first >= 0, first.minimum(span_first), first)
        return first.clamp(min=0), last.clamp(max=self.length - 1)

    def attend_exactly(self, q: torch.Tensor, tokens: torch.Tensor) -> Attended:
        """Attention for the queries [n, heads, dim] of those tokens."""
        first, last = self._visible_keys(tokens)
        keys = torch.arange(int(first.min()), int(last.max()) + 1, device=q.device)
        seen = (keys >= first[:, None]) & (keys <= last[:, None])
        k, v = self.read_run(int(keys[0]), int(keys[-1]) + 1)
        return self._attend(q, k, v, (tokens + self.to_position)[:, None] - keys, seen)

    def attend_within(
        self, q: torch.Tensor, position: torch.Tensor, kept: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Causal attention over the keys `kept` [kv_heads, n, keys], and its log-sum-exp."""
        keys = torch.arange(kept.shape[2], device=q.device)
        k, v = self.read_run(0, len(keys))
        logits = self.logits(q, k, position[:, None] - keys)
        logits.masked_fill_(~(kept & (keys <= position[:, None]))[:, None], -torch.inf)
        weights, row_lse = softmax(self.with_sinks(logits))
        return weighted(weights[..., : len(keys)], v), row_lse.flatten(0, 1).T

    def places(self, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Where the summaries of those blocks are: the page, and the block within it."""
        per_page = self.cache.page_size // self.cache.block
        return self._pages[blocks // per_page], blocks % per_page

    def estimated_logits(
        self, q: torch.Tensor, blocks: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The two parts of `products` as logits, with the draw's margin and its gain."""
        sketches = self.cache.summary_rows[self.places(blocks)]
        centres, deviations, error = (
            scaled(part * self._score_mod.scale, self.cache.k_scale)
            for part in (*products(q, sketches), noise(q, sketches))
        )
        return centres + error.square(), deviations * GAIN.value

    def with_sinks(self, logits: torch.Tensor) -> torch.Tensor:
        """Append each head's attention sink, if the layer has them."""
        if self._score_mod.sinks is None:
            return logits
        sinks = self._per_head(self._score_mod.sinks).expand(*logits.shape[:3], 1)
        return torch.cat([logits, sinks], dim=-1)

    def read_run(self, begin: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and the values [kv_heads, keys, dim] of those positions."""
        size = self.cache.page_size
        k, v = read_pages(self.cache, self._pages[begin // size : (end - 1) // size + 1])
        wanted = slice(begin % size, begin % size + end - begin)
        return k[:, wanted], v[:, wanted]

    def _per_head(self, values: torch.Tensor) -> torch.Tensor:
        return values.float().view(self.cache.kv_heads, -1, 1, 1)

    def modified(self, logits: torch.Tensor, distance: torch.Tensor) -> torch.Tensor:
        """Apply the softcap and ALiBi."""
        options = self._score_mod
        if options.softcap is not None:
            logits = options.softcap * torch.tanh(logits / options.softcap)
        if options.alibi_slopes is not None:
            distance = distance.clamp(min=0).sqrt() if options.alibi_sqrt else distance
            logits = logits - self._per_head(options.alibi_slopes) * distance
        return logits

    def logits(self, q: torch.Tensor, k: torch.Tensor, distance: torch.Tensor) -> torch.Tensor:
        """Takes q [n, heads, dim] and k [kv_heads, keys, dim]."""
        grouped = q.float().unflatten(1, (self.cache.kv_heads, -1))
        found = torch.einsum("nhgd,hkd->hgnk", grouped, k)
        return self.modified(found * self._score_mod.scale, distance)

    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        distance: torch.Tensor,
        seen: torch.Tensor,
    ) -> Attended:
        """`seen` is [queries, keys]."""
        options, group = self._score_mod, q.shape[1] // len(k)
        plain = options.softcap is None and options.alibi_slopes is None and options.sinks is None
        if plain and not self._batch.with_lse:
            rows = q.float().transpose(0, 1).reshape(1, len(k), -1, q.shape[2])
            mask = None if seen.all() else seen.repeat(group, 1)
            out = scaled_dot_product_attention(rows, k[None], v[None], mask, scale=options.scale)
            return Attended(out.reshape(q.shape[1], len(q), -1).transpose(0, 1), None)
        logits = self.with_sinks(self.logits(q, k, distance).masked_fill_(~seen, -torch.inf))
        return Attended(weighted(logits.softmax(-1)[..., : k.shape[1]], v), self.lse(logits))

    def lse(self, logits: torch.Tensor) -> torch.Tensor | None:
        return logits.logsumexp(-1).flatten(0, 1).T if self._batch.with_lse else None


def softmax(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, which are zero in a row that sees no key, and the log-sum-exp."""
    row_lse = logits.logsumexp(-1)
    finite = row_lse.clamp(min=torch.finfo(logits.dtype).min)
    return (logits - finite[..., None]).exp(), row_lse


def weighted(weights: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """From weights laid out like logits, and v [kv_heads, keys, dim], to [n, heads, dim]."""
    return torch.einsum("hgnk,hkd->nhgd", weights, v).flatten(1, 2)
