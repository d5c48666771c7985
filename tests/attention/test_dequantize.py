"""Long runs of queries on a 16-bit copy of an fp8 cache: the oracle's result, whatever fits."""

import random

import pytest
import torch

from api.test_lse import assert_lse, logits_of, seen_by
from attention.test_features import expected_with, fp8_batch, per_head, run_layer
from attention.test_prefixes import items_of, share_small_prefixes
from methods.test_sparse import SMALL, check_sparse
from nsa_backend._serving import make_score_mod
from nsa_backend._triton.stages import decode, dequantize
from nsa_backend._triton.stages.dequantize import Dequantize
from nsa_kernels.scheduling.routing import COPIED_RUNS, LONG_RUNS, SHARED_PREFIXES, SHORT_RUNS
from support import oracle
from support.batches import LAYOUTS, Batch

LONG = 40
MIXED = [(1, 300), (LONG, 200), (LONG - 1, 130), (70, 70), (2, 65)]
DIMS = [(32, 32), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)]


def copy_short_runs(monkeypatch):
    """Runs of `LONG` queries are copied, which suits the interpreter and the emulator."""
    monkeypatch.setattr(dequantize, "_MIN_QUERIES", LONG)
    monkeypatch.setattr(dequantize, "_MIN_ROWS", LONG)
    monkeypatch.setattr(decode, "_LONGEST_TURN", LONG - 1)


@pytest.fixture
def short_runs(monkeypatch):
    copy_short_runs(monkeypatch)


def limit_copy(monkeypatch, batch, pages):
    cache = batch.cache
    page_bytes = 64 * cache.kv_heads * (cache.head_dim + cache.v_head_dim) * 2
    monkeypatch.setattr(dequantize, "_MOST_BYTES", pages * page_bytes)


def requests_in(plan, stage):
    """Padding counts as a request, and has no items here."""
    return sorted({item.request for item in items_of(plan, stage)})


def test_only_long_runs_are_copied(kernels, short_runs):
    batch = fp8_batch(kernels, "e4m3", MIXED)
    batch.check()
    stages = [requests_in(batch.plan(), stage) for stage in (COPIED_RUNS, LONG_RUNS, SHORT_RUNS)]
    assert stages == [[1, 3], [2], [0, 4]]


@pytest.mark.parametrize(("group", "least"), [(1, 2048), (3, 683), (4, 512), (16, 512)])
def test_a_run_is_long_at_512_queries_and_2048_rows(kernels, group, least):
    lengths = [(least - 1, least - 1), (least, least)]
    batch = fp8_batch(kernels, "e4m3", lengths, (group, 1), dim=32)
    assert requests_in(batch.plan(), COPIED_RUNS) == [1]


def test_a_chunk_among_decodes_with_the_shipped_limits(kernels):
    chunk, context = kernels.size((512, 600), (4096, 32768))
    lengths, heads = [(1, 700), (chunk, context)], kernels.size((4, 1), (32, 8))
    batch = fp8_batch(kernels, "e4m3", lengths, heads, kernels.size(32, 128))
    batch.check()
    assert requests_in(batch.plan(), COPIED_RUNS) == [1]


@pytest.mark.parametrize(
    ("pages", "copied"), [(1, [3]), (2, [2]), (3, [0]), (4, [0]), (5, [0, 2]), (6, [0, 2, 3])]
)
def test_what_does_not_fit_is_read_in_place(kernels, short_runs, monkeypatch, pages, copied):
    """The contexts take 3, 7, 2 and 1 pages."""
    batch = fp8_batch(kernels, "e4m3", [(LONG, 129), (LONG, 400), (LONG, 128), (LONG, 64)], (2, 1))
    limit_copy(monkeypatch, batch, pages)
    batch.check()
    assert requests_in(batch.plan(), COPIED_RUNS) == copied
    assert requests_in(batch.plan(), LONG_RUNS) == sorted({0, 1, 2, 3} - set(copied))


def check_every_number(path, flavour):
    """The interpreter flushes e5m2's subnormals, so this is for a GPU and for the emulator."""
    batch = fp8_batch(path, flavour, [(1, 70), (LONG, 100)], layout="NHD")
    cache, page, token = batch.cache, batch.slots(1) // 64, batch.slots(1) % 64
    numbers = torch.arange(256, device=path.device).byte().view(cache.dtype)
    finite = numbers.view(torch.uint8)[numbers.float().isfinite()]
    for view in cache.k, cache.v:
        view.view(torch.uint8)[page, token] = finite.repeat(60)[: 100 * 128].view(100, 2, 64)
    plan = batch.plan()
    copy = plan.stage(Dequantize).copy_contexts(
        plan.call(batch.q, batch.q, cache._view, make_score_mod(1))
    )
    for wide, view in (copy.k, cache.k), (copy.v, cache.v):
        found = wide.base.squeeze((2, 5)).flatten(0, 1)[:100]
        assert found.dtype == path.dtype and torch.equal(found.float(), view.float()[page, token])


@pytest.mark.parametrize("flavour", ["e4m3", "e5m2"])
def test_the_copy_holds_every_finite_fp8_number_exactly(gpu, short_runs, flavour):
    check_every_number(gpu, flavour)


@pytest.mark.parametrize("seed", range(len(LAYOUTS)))
@pytest.mark.slow_in_interpreter
def test_random_batches(kernels, short_runs, monkeypatch, seed):
    """Every layout, with random heads, pages, options and room."""
    rng = random.Random(seed)
    queries = [rng.choice([1, 3, LONG - 1, LONG, LONG + 27]) for _ in range(rng.randint(0, 3))]
    queries.insert(rng.randint(0, len(queries)), LONG + rng.randint(0, 30))
    lengths = [(n, n + rng.choice([0, rng.randint(1, kernels.size(200, 5000))])) for n in queries]
    heads, (dim, v_dim) = rng.choice([(2, 2), (3, 1), (4, 2)]), rng.choice(DIMS)
    sizes = dict(dim=dim, v_dim=v_dim, page=rng.choice([16, 48, 64, 128]), layout=LAYOUTS[seed])
    batch = fp8_batch(kernels, rng.choice(["e4m3", "e5m2"]), lengths, heads, seed=seed, **sizes)
    longest = max(context for _, context in lengths)
    limit_copy(monkeypatch, batch, rng.choice([1, 4]) * (longest // 64 + 1))
    options = per_head(kernels, rng.choice(["softcap", "sinks", "alibi"]), heads[0])
    batch.check(**options)
    assert requests_in(batch.plan(), COPIED_RUNS)


@pytest.mark.slow_in_interpreter
def test_more_requests_than_the_scheduler_takes_at_once(kernels, short_runs):
    lengths = [(LONG, 70), *[(0, 1)] * 256, (LONG, 130)]
    batch = fp8_batch(kernels, "e4m3", lengths, (1, 1), dim=32)
    batch.check()
    assert batch.plan().stage(Dequantize).placement.first_pages[[0, 1, 257]].tolist() == [0, -1, 2]


def test_the_lse(kernels, short_runs):
    batch = fp8_batch(kernels, "e4m3", MIXED)
    _, lse = batch.run(return_lse=True)
    for request, rows in enumerate(map(slice, batch.starts[:-1], batch.starts[1:])):
        unseen = ~seen_by(batch, request, causal=True)[:, None]
        expected = logits_of(batch, request).masked_fill(unseen, -torch.inf).logsumexp(2)
        assert_lse(lse[rows], expected, kernels)


def test_requests_that_are_not_causal(kernels, short_runs):
    batch = fp8_batch(kernels, "e4m3", MIXED)
    causal = torch.tensor([True, False, False, True, True], device=kernels.device)
    expected = expected_with(batch, lambda request, query, key: (key <= query) | ~causal[request])
    oracle.assert_close(run_layer(batch, causal=causal), expected)


def test_beside_sparse_decode(kernels, short_runs):
    batch = fp8_batch(kernels, "e4m3", [(1, 900), (LONG, 300)], sparse=SMALL)
    check_sparse(batch)
    assert requests_in(batch.plan(), COPIED_RUNS) == [1]


def test_chunks_and_decodes_on_one_shared_prefix(kernels, short_runs, monkeypatch):
    share_small_prefixes(monkeypatch)
    lengths = [(1, 700), (LONG, 600), (3, 650), (LONG + 9, 577), (1, 529)]
    batch = fp8_batch(kernels, "e4m3", lengths, (6, 2), dim=80, page=48)
    for request in range(1, len(lengths)):
        batch.share(request, 0, slice(528 // 48))
    batch.check()
    plan = batch.plan()
    assert requests_in(plan, COPIED_RUNS) == [1, 3] and items_of(plan, SHARED_PREFIXES)


def test_where_no_copy_is_made(kernels, short_runs):
    batch = fp8_batch(kernels, "e4m3", MIXED)
    plans = batch.plan(window=100), batch.plan(batch_invariant=True), Batch(kernels, MIXED).plan()
    assert not any(plan.stage(Dequantize) for plan in plans)
