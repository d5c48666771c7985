"""Random batches of MLA and DSA, in caches whose unused bytes are NaN, and their oracles."""

import os
from unittest import mock

import torch

from nsa_backend import (
    IndexCache,
    LatentCache,
    dsa_topk,
    mla_attention,
    write_index_keys,
    write_latents,
)
from support import oracle
from support.batches import Batch, poisoned

SCALE = 0.07


def quickly(slots):
    """The interpreter is slow at writing, so it writes only short batches."""
    return mock.patch.dict(os.environ, {"NSA_ROCM_INTERPRET": "0"} if len(slots) > 800 else {})


class LatentBatch(Batch):
    """`k` holds each token's latent and rotary part. The cache is one layer of two."""

    def __init__(
        self, path, lengths, heads=4, rank=64, rope=64, page=64, fp8=None, seed=0, pool=poisoned
    ):
        self.latent_cache = None
        super().__init__(path, lengths, (1, 1), 32, page=page, seed=seed)
        self.random, self.rank, self.fp8 = torch.Generator(path.device).manual_seed(seed), rank, fp8
        self.q = 2 * self.draw(len(self.q), heads, rank + rope)
        self.k = [self.draw(context, 1, rank + rope) for _, context in lengths]
        if fp8:  # numbers that need no rounding, which the interpreter gets wrong
            self.k = [k.where(k.abs() > 0.1, 0).to(fp8).to(k.dtype) / 4 for k in self.k]
        self.pool, self.page = pool, page
        self.rows = pool((self.cache.pages, 2, page, rank + rope), fp8 or path.dtype, path.device)
        self.latent_cache = LatentCache(self.rows[:, 1], rank, 0.25 if fp8 else 1.0)
        self.write()

    def draw(self, *shape):
        return torch.randn(shape, generator=self.random, device=self.path.device).to(
            self.path.dtype
        )

    def every_slot(self):
        return torch.cat([self.slots(request) for request in range(len(self.lengths))])

    def write(self):
        if self.latent_cache is not None:
            k, slots = torch.cat(self.k)[:, 0], self.every_slot()
            with quickly(slots):
                write_latents(self.latent_cache, k[:, : self.rank], k[:, self.rank :], slots)

    def stored(self, request):
        return self.k[request], self.k[request][..., : self.rank]

    def run(self, **options):
        batch = self.table, self.starts, self.seq_lens
        return mla_attention(self.q, self.latent_cache, *batch, scale=SCALE, **options)

    def expected(self, keep=None, **options):
        return super().expected(keep, scale=SCALE, **options)


class DsaBatch(LatentBatch):
    """The indexer's keys differ in size, and each has only the 4 bits that fp8 keeps."""

    def __init__(self, path, lengths, topk, index_heads=8, index_dim=32, **options):
        super().__init__(path, lengths, **options)
        self.topk, shape = topk, (self.cache.pages, self.page, index_dim + 4)
        self.index_cache = IndexCache(
            torch.full(shape, 0xFF, dtype=torch.uint8, device=path.device)
        )
        self.index_q = self.draw(len(self.q), index_heads, index_dim).to(self.index_cache.dtype)
        self.weights = self.draw(len(self.q), index_heads).float()
        self.index_keys = [
            (self.draw(context, index_dim) * 3).round().clamp(-7, 7)
            * self.draw(context, 1).round().exp2()
            for _, context in lengths
        ]
        self.write_index()

    def write_index(self):
        with quickly(slots := self.every_slot()):
            write_index_keys(self.index_cache, torch.cat(self.index_keys), slots)

    def select(self, **options):
        batch = self.table, self.starts, self.seq_lens
        return dsa_topk(
            self.index_q, self.weights, self.index_cache, *batch, topk=self.topk, **options
        )

    def scores(self, request):
        """[queries, context] in float64, with -inf for the keys that a query does not see."""
        tokens, keys = slice(*self.starts[request : request + 2]), self.index_keys[request].double()
        scores = keys.new_zeros(self.lengths[request])
        for q, weight in zip(
            self.index_q[tokens].double().unbind(1), self.weights[tokens].T, strict=True
        ):
            scores += weight[:, None] * (q @ keys.T).clamp(min=0)
        seen = torch.ones_like(scores, dtype=torch.bool).tril(len(keys) - len(scores))
        return scores.where(seen, -torch.inf)

    def check_lists(self, indices):
        """Each list rises, is as long as it can be, and drops no key that beats a kept one.

        Hopper's fp8 products are summed in about 14 bits. Returns which keys each query keeps.
        """
        keep, tolerance = [], 2e-3 if self.path.on_gpu else 1e-5
        for request, (queries, context) in enumerate(self.lengths):
            lists = indices[self.starts[request] : self.starts[request + 1]].long()
            count = torch.arange(context - queries + 1, context + 1, device=lists.device)
            listed = torch.arange(self.topk, device=lists.device) < count[:, None]
            assert (lists[~listed] == -1).all() and (lists[listed] >= 0).all()
            assert (lists.diff()[listed[:, 1:]] > 0).all()
            kept = lists.new_zeros(queries, context + 1).scatter_(1, lists + 1, 1)[:, 1:].bool()
            scores = self.scores(request)
            worst, best = (
                scores.where(kept, torch.inf).amin(1),
                scores.where(~kept, -torch.inf).amax(1),
            )
            size = scores.nan_to_num(neginf=0).square().sum(1).div(count).sqrt()
            assert (worst > -torch.inf).all() and (best - worst <= tolerance * size).all()
            keep.append(kept[:, None])
        return keep

    def check(self):
        keep = self.check_lists(indices := self.select())
        oracle.assert_close(self.run(token_indices=indices), self.expected(keep))
