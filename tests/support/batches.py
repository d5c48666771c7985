"""Random batches in a paged cache whose unused bytes are all NaN."""

import itertools
import math
import os
from unittest import mock

import torch

from nsa_backend import PagedKVCache, paged_attention, view_cache, write_kv
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._core.method import method_of
from support import oracle

# The physical order of [layers, pages, heads, tokens, content], as vLLM names them.
POOL_ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
LAYOUTS = [*POOL_ORDERS, "NHD", "HND", "packed", "packed-transposed-v"]


def poisoned(shape, dtype, device):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def layout_shapes(layout, pages, page, heads, dim, v_dim, dtype):
    if layout in POOL_ORDERS:
        sizes = {"L": 2, "B": pages, "H": heads, "N": page, "C": dim + v_dim}
        return [[sizes[axis] for axis in layout]]
    x = 16 // dtype.itemsize
    return {
        "NHD": [(pages, page, heads, dim), (pages, page, heads, v_dim)],
        "HND": [(pages, heads, page, dim), (pages, heads, page, v_dim)],
        "packed": [(pages, heads, dim // x, page, x), (pages, heads, page // x, v_dim, x)],
        "packed-transposed-v": [(pages, heads, dim // x, page, x), (pages, heads, v_dim, page)],
    }[layout]


def empty_cache(layout, pages, page, heads, dim, v_dim, dtype, device, sparse=None, **options):
    if layout == "allocate":
        cache = PagedKVCache.allocate(
            pages, page, heads, dim, dtype, device, sparse, v_head_dim=v_dim, **options
        )
        for view in cache.k, cache.v:
            view.copy_(poisoned([], dtype, device))
        if sparse:
            cache.summaries.fill_(-1)
        return cache
    if sparse:
        row = 20 * dim + 16 * math.ceil(v_dim / 4)  # bytes: enough for any summary, and aligned
        shape = (pages, page // getattr(sparse, "block_size", 64), heads, row)
        options |= {"sparse": sparse, "summaries": -torch.ones(shape, device=device).char()}
    shapes = layout_shapes(layout, pages, page, heads, dim, v_dim, dtype)
    tensors = [poisoned(shape, dtype, device) for shape in shapes]
    return view_cache(layout, *tensors, layer=1, head_dim=dim, **options)


class Batch:
    """`lengths` lists (queries, context) for each request. Pages are shuffled.

    With `runs`, each 16 tokens have something in common. The means of pure noise are near zero.
    """

    def __init__(
        self,
        path,
        lengths,
        heads=(4, 2),
        dim=64,
        v_dim=None,
        page=64,
        layout="allocate",
        sparse=None,
        cache_dtype=None,
        seed=0,
        runs=False,
        **scales,
    ):
        self.path, self.lengths, self.sparse, self.scales = path, lengths, sparse, scales
        device, v_dim = path.device, v_dim or dim
        random = torch.Generator(device).manual_seed(seed)

        def draw(*shape):
            return torch.randn(shape, generator=random, device=device).to(path.dtype)

        counts = [math.ceil(context / page) for _, context in lengths]
        order = torch.randperm(sum(counts) + 1, generator=random, device=device).int()
        # Entries past a request's end name a page that holds only NaN.
        self.table = order[-1].repeat(len(lengths), max(counts) + 1)
        for row, pages in zip(self.table, order[:-1].split(counts), strict=True):
            row[: len(pages)] = pages
        starts = [0, *itertools.accumulate(queries for queries, _ in lengths)]
        self.starts = torch.tensor(starts, dtype=torch.int32, device=device)
        self.seq_lens = torch.tensor([n for _, n in lengths], dtype=torch.int32, device=device)

        # Doubled queries give logits with a spread of 2, so that a few keys matter most.
        self.q = 2 * draw(starts[-1], heads[0], dim)
        self.k = [draw(context, heads[1], dim) for _, context in lengths]
        self.v = [draw(context, heads[1], v_dim) for _, context in lengths]
        for x in (*self.k, *self.v) if runs else ():
            x += draw(*x.shape)[::16].repeat_interleave(16, 0)[: len(x)]
        shape = (len(order), page, heads[1], dim, v_dim, cache_dtype or path.dtype, device)
        self.cache = empty_cache(layout, *shape, sparse, **scales)
        self.write()

    def slots(self, request):
        position = torch.arange(self.lengths[request][1], device=self.path.device)
        page = self.cache.page_size
        return self.table[request, position // page].long() * page + position % page

    def write(self):
        slots = torch.cat([self.slots(request) for request in range(len(self.lengths))])
        # The interpreter takes a millisecond for each slot, so only short batches test its writes.
        with mock.patch.dict(os.environ, {"NSA_ROCM_INTERPRET": "0"} if len(slots) > 800 else {}):
            write_kv(self.cache, torch.cat(self.k), torch.cat(self.v), slots)

    def share(self, request, other, pages):
        """Give a request those pages of another's, a slice of the block table, for its own."""
        size = self.cache.page_size
        tokens = slice((pages.start or 0) * size, pages.stop * size)
        self.table[request, pages] = self.table[other, pages]
        self.k[request][tokens], self.v[request][tokens] = (
            x[other][tokens] for x in (self.k, self.v)
        )

    def stored(self, request):
        """The request's keys and values, after the cache's rounding."""
        dtype, limit = self.cache.dtype, torch.finfo(self.cache.dtype).max
        for name, new in ("k_scale", self.k[request]), ("v_scale", self.v[request]):
            scale = torch.tensor([self.scales.get(name, 1.0)], device=new.device)
            yield (new.float() / scale).clamp(-limit, limit).to(dtype).double() * scale

    def queries(self, request):
        return self.q[self.starts[request] : self.starts[request + 1]]

    def metadata(self, **options):
        longest = max(queries for queries, _ in self.lengths)
        return BatchMetadata(self.table, self.starts, self.seq_lens, longest, **options)

    def plan(self, window=None, spans_in_window=False, **options):
        """The plan of the batch's own method. `options` are for its metadata."""
        layer = LayerSpec.of(self.q, self.cache, window, spans_in_window)
        return method_of(self.sparse).plan(self.metadata(**options), layer, len(self.q))

    def run(self, **options):
        options.setdefault("sparse", self.sparse)
        out = poisoned((*self.q.shape[:2], self.cache.v_head_dim), self.q.dtype, self.q.device)
        arguments = self.q, self.cache, self.table, self.starts, self.seq_lens
        return paged_attention(*arguments, out=out, **options)

    def expected(self, keep=None, **options):
        return torch.cat(
            [
                oracle.attention(
                    self.queries(request),
                    *self.stored(request),
                    keep=keep[request] if keep else None,
                    **options,
                )
                for request in range(len(self.lengths))
            ]
        )

    def check(self, **options):
        oracle.assert_close(self.run(**options), self.expected(**options))
