"""MLA's prefill: expand a context's latents into keys and values, a bounded piece at a time.

Contexts that fit the workspace share a *pass*. A longer one takes several, whose results are merged
by their log-sum-exps.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch

from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache_view import CacheView, plain_runs
from nsa_backend._core.latent_cache import LatentCache
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._core.method import Plan
from nsa_backend._methods.mla import EXPANDED
from nsa_kernels.common.score_mod import ScoreMod

EXPANDED_BYTES = 512 << 20
"""The cap on one pass's keys and values, unless a step's own tokens need more."""

_PAGE, _TABLE_UNIT = 64, 16  # with a multiple of 16, no width of a table compiles anything new

Project = Callable[[torch.Tensor], torch.Tensor]
"""From latents [tokens, rank] to each head's key, less its rotary part, and then its value."""


class Heads(NamedTuple):
    """The sizes of the expanded form, on one GPU."""

    number: int
    key_dim: int  # with the rotary part
    value_dim: int
    element_bytes: int

    @property
    def pass_tokens(self) -> int:
        """A pass holds the projection's result, and the keys again with their rotary parts."""
        per_token = self.number * (2 * self.key_dim + self.value_dim) * self.element_bytes
        return max(EXPANDED_BYTES // per_token // _PAGE, 1) * _PAGE


class Piece(NamedTuple):
    """Some keys of one request."""

    request: int
    queries: int
    begin: int
    end: int
    causal: bool  # whether these are its last keys, among which are its queries' own

    @property
    def pages(self) -> int:
        return -(-(self.end - self.begin) // _PAGE)


def _pieces_by_pass(lengths: Sequence[tuple[int, int]], most: int) -> Iterator[list[Piece]]:
    """A request's last piece comes first, so that only a pass of one piece continues another."""
    packed: list[Piece] = []
    for request, (queries, context) in enumerate(lengths):
        begin = max(context - max(most, queries), 0)
        last = Piece(request, queries, begin, context, causal=True)
        if packed and sum(piece.pages for piece in (*packed, last)) * _PAGE > most:
            yield packed
            packed = []
        packed.append(last)
        if begin:
            yield packed
            packed = []
        for first in range(0, begin, most):
            yield [Piece(request, queries, first, min(first + most, begin), causal=False)]
    if packed:
        yield packed


class _Pass:
    """The indices and the plan of one pass, which every layer of a step uses."""

    def __init__(
        self, pieces: list[Piece], table: torch.Tensor, page_size: int, layer: LayerSpec
    ) -> None:
        def upload(values: Sequence[object], dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.tensor(values, dtype=dtype, device="cpu").to(
                table.device, non_blocking=True
            )

        self.request, self.continues = pieces[0].request, not pieces[0].causal
        pages = [
            (piece.request, first, piece.end - 1)
            for piece in pieces
            for first in range(piece.begin, piece.end, _PAGE)
        ]
        request, first, last = upload(pages).view(-1, 3, 1).unbind(1)
        # A last page is filled up with its last token, so the projection sees no stale numbers.
        position = (first + torch.arange(_PAGE, device=table.device)).minimum(last)
        self.places = table[request, position // page_size], position % page_size

        width = -(-max(piece.pages for piece in pieces) // _TABLE_UNIT) * _TABLE_UNIT
        firsts = upload([*accumulate((piece.pages for piece in pieces[:-1]), initial=0)])
        starts = [*accumulate((piece.queries for piece in pieces), initial=0)]
        batch = BatchMetadata(
            firsts[:, None] + torch.arange(width, dtype=torch.int32, device=table.device),
            upload(starts),
            upload([piece.end - piece.begin for piece in pieces]),
            max(piece.queries for piece in pieces),
            causal=upload([piece.causal for piece in pieces], torch.bool),
            with_lse=True,
        )
        self.queries = starts[-1]
        self.plan: Plan = EXPANDED.plan(batch, layer, self.queries)


class Expansion:
    """One step's prefill, given the queries and the context of each request in `block_table`."""

    def __init__(
        self,
        block_table: torch.Tensor,
        lengths: Sequence[tuple[int, int]],
        page_size: int,
        heads: Heads,
    ) -> None:
        self._table, self._lengths, self._page_size, self._heads = (
            block_table,
            lengths,
            page_size,
            heads,
        )
        self._starts = [*accumulate((queries for queries, _ in lengths), initial=0)]

    @cached_property
    def _passes(self) -> list[_Pass]:
        count, key_dim, value_dim, size = self._heads
        layer = LayerSpec(count, count, (key_dim, value_dim), size, size, _PAGE)
        every = _pieces_by_pass(self._lengths, self._heads.pass_tokens)
        return [_Pass(pieces, self._table, self._page_size, layer) for pieces in every]

    def attend(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: LatentCache,
        project: Project,
        score_mod: ScoreMod,
    ) -> None:
        """Attend with q [tokens, heads, key_dim], over a cache that holds the new tokens too."""
        lse = q.new_empty(0)
        for each in self._passes:
            tokens = slice(first := self._starts[each.request], first + each.queries)
            result = torch.empty_like(out[tokens]) if each.continues else out[tokens]
            found = each.plan.run(
                result, q[tokens], self._expand(each, cache, project, q.dtype), score_mod
            )
            assert found is not None
            if each.continues:  # every query saw keys on both sides, so no sum is empty
                out[tokens] = (
                    out[tokens].float().lerp_(result.float(), (found - lse).sigmoid()[..., None])
                )
                found = found.logaddexp(lse)
            lse = found

    def _expand(
        self, each: _Pass, cache: LatentCache, project: Project, dtype: torch.dtype
    ) -> CacheView:
        """The pass's keys and values, as a cache."""
        rows, view = cache._view.keys[:, :, 0, 0, :, 0][each.places], cache._view
        rows = rows if view.k_scale is None else rows.float().mul_(view.k_scale)
        latents, rotary = rows.to(dtype).tensor_split([cache.rank], dim=-1)
        count, _, value_dim, _ = self._heads
        projected = project(latents.flatten(0, 1).contiguous()).view(len(rows), _PAGE, count, -1)
        keys = torch.cat(
            [projected[..., :-value_dim], rotary[:, :, None].expand(-1, -1, count, -1)], dim=-1
        )
        return CacheView(
            plain_runs(keys), plain_runs(projected[..., -value_dim:]), (None, None), None, None
        )


def warm_up_expansion(
    heads: Heads, tokens: int, cache: LatentCache, project: Project, dtype: torch.dtype
) -> None:
    """Run the largest pass on a cache of one page, for an engine's profiler and to compile it."""
    context = heads.pass_tokens + tokens
    table = torch.zeros(1, context // cache.page_size + 1, dtype=torch.int32, device=cache.device)
    q, out = (table.new_zeros(tokens, heads.number, dim, dtype=dtype) for dim in heads[1:3])
    expansion = Expansion(table, [(tokens, context)], cache.page_size, heads)
    expansion.attend(out, q, cache, project, ScoreMod(1.0, None, None, None))
