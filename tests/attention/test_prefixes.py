"""Requests that share pages: the oracle's result, from one read of each prefix that pays."""

import random
from collections import Counter

import pytest
import torch

from attention.test_features import expected_with, fp8_batch, per_head, run_layer
from attention.test_properties import draw_batch
from nsa_backend import paged_attention
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._triton import ExactPlan
from nsa_backend._triton.stages import cascade
from nsa_backend._triton.stages.cascade import Cascade
from nsa_kernels.common.work_list import Item
from nsa_kernels.scheduling.prefixes import LEVELS
from nsa_kernels.scheduling.routing import SHARED_PREFIXES, SHORT_RUNS
from support import oracle
from support.batches import Batch

TWO_LEVELS = [(1, 1600), (3, 700), (2, 1538), (1, 900), (1, 513), (1, 1800)]


def two_levels(batch):
    """All but request 3 share 512 tokens, and requests 0, 2 and 5 share 1024 more."""
    for request, tokens in (1, 512), (2, 1536), (4, 512), (5, 1536):
        batch.share(request, 0, slice(tokens // batch.cache.page_size))
    return batch


def cascade_of(plan):
    return plan.stage(Cascade) or plan.stages[0].exact


def own_from(batch, **options):
    return cascade_of(batch.plan(**options)).prefixes.own_from.tolist()


def launches_of(plan):
    """By the queries that they take."""
    return {each.request.params.takes: each for stage in plan.stages for each in stage.scheduled}


def items_of(plan, takes):
    work = launches_of(plan)[takes.value].work
    count = int(work.counts[0])
    assert count <= len(work.items)
    return [Item(*row) for row in work.items[:count].tolist()]


def share_small_prefixes(monkeypatch):
    """Small prefixes are shared too, on a GPU of any size."""
    monkeypatch.setattr(cascade, "_SPARED_PER_UNIT", 1)


@pytest.fixture
def any_gain(monkeypatch):
    share_small_prefixes(monkeypatch)


def test_each_segment_of_a_tree_is_read_once(kernels, any_gain):
    batch = two_levels(Batch(kernels, TWO_LEVELS))
    batch.check()
    plan = batch.plan()
    own = {item.request: item.first_key for item in items_of(plan, SHORT_RUNS)}
    assert list(own.values()) == [1536, 512, 1536, 0, 512, 1536]
    shared = [item for item in items_of(plan, SHARED_PREFIXES) if item.kv_split == 0]
    found = [(item.first_key, item.seq_len, item.query_len) for item in shared]
    assert found == [(0, 512, 8), (512, 1536, 4)]


@pytest.mark.parametrize("seed", range(14))
@pytest.mark.slow_in_interpreter
def test_random_trees(kernels, any_gain, monkeypatch, seed):
    """Each request follows an earlier one for some pages, or for none. Some are prompts."""
    monkeypatch.setattr(cascade, "_JOBS_PER_ITEM", 16)
    draw, longest = random.Random(seed), kernels.size(500, 9000)
    page, requests = draw.choice([16, 48, 64, 128]), draw.randint(3, kernels.size(7, 150))
    contexts = [draw.randint(longest // 2, longest) for _ in range(requests)]
    lengths = [(1, longest)] * 2 + [(draw.choice([1, 1, 1, 2, 4, 70]), n) for n in contexts[2:]]
    batch, options = draw_batch(kernels, draw, lengths, page=page)
    batch.share(1, 0, slice((longest - 1) // page))
    for request in range(2, requests):
        other = draw.randrange(request)
        most = min(context - queries for queries, context in (lengths[request], lengths[other]))
        batch.share(request, other, slice(draw.choice([0, most, draw.randint(0, most)]) // page))
    assert any(own_from(batch))
    options["window"] = draw.choice([None, None, None, 300])
    batch.check(**options)


def test_sharers_that_fill_several_tiles_and_straddle_them(kernels, any_gain):
    """A group of 7 divides no tile, and the requests verify different numbers of tokens."""
    batch = Batch(kernels, [(1 + request % 3, 270) for request in range(12)], heads=(7, 1), dim=32)
    for request in range(1, 12):
        batch.share(request, 0, slice(4))
    assert {item.first_row for item in items_of(batch.plan(), SHARED_PREFIXES)} > {0}
    batch.check(**per_head(kernels, "alibi", heads=7), **per_head(kernels, "sinks", heads=7))


def test_pages_that_are_equal_after_a_difference_are_not_a_prefix(kernels, any_gain):
    batch = Batch(kernels, [(1, 1300)] * 2, page=16, dim=32)
    batch.share(1, 0, slice(70))
    batch.share(1, 0, slice(71, 80))
    assert own_from(batch) == [70 * 16 // 64 * 64] * 2
    batch.check()


def test_queries_inside_shared_pages_stay_causal(kernels, any_gain):
    """Request 1 ends within request 0's pages, so it must not see all that they have in common."""
    batch = Batch(kernels, [(1, 400), (3, 321)])
    batch.table[1, :6] = batch.table[0, :6]
    batch.k[1], batch.v[1] = batch.k[0][:321], batch.v[0][:321]
    assert own_from(batch) == [256, 256]
    batch.check()


def test_padding_that_names_one_page_shares_nothing(kernels, any_gain):
    batch = two_levels(Batch(kernels, TWO_LEVELS, dim=32))
    expected = batch.expected()
    batch.seq_lens[2], expected[4:6] = 0, 0
    assert own_from(batch) == [1536, 512, 0, 0, 512, 1536]
    oracle.assert_close(batch.run(), expected)


def test_non_causal_requests_share_too(kernels, any_gain):
    batch = two_levels(Batch(kernels, TWO_LEVELS, dim=32))
    assert any(own_from(batch, causal=False))
    expected = expected_with(batch, lambda request, query, key: key >= 0)
    oracle.assert_close(run_layer(batch, causal=False), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's NumPy
@pytest.mark.parametrize("in_fp8", [False, True], ids=["plain", "fp8"])
def test_a_request_that_overflowed_harms_no_other(kernels, any_gain, in_fp8):
    batch = fp8_batch(kernels, "e4m3", TWO_LEVELS) if in_fp8 else Batch(kernels, TWO_LEVELS)
    two_levels(batch)
    batch.q[0] = torch.inf
    oracle.assert_close(batch.run()[1:], batch.expected()[1:])


def test_batch_invariant_mode_gives_the_bits_of_a_request_alone(kernels, any_gain):
    batch = two_levels(Batch(kernels, TWO_LEVELS, dim=32))
    together = run_layer(batch, batch_invariant=True)
    batch.seq_lens[1:] = 0
    assert torch.equal(run_layer(batch, batch_invariant=True)[0], together[0])


def planned(path, table, contexts, layer):
    """The plan of a decode step, which needs no cache."""
    lengths = torch.tensor(contexts, dtype=torch.int32, device=path.device)
    starts = torch.arange(len(contexts) + 1, dtype=torch.int32, device=path.device)
    batch = BatchMetadata(table.int().to(path.device), starts, lengths, 1, max_decode_len=1)
    return ExactPlan(batch, layer, len(contexts))


def test_a_short_system_prompt_goes_with_the_documents_after_it(kernels):
    """It would take a level and spare little. Request 8 shares nothing else."""
    table = torch.arange(9 * 513).view(9, 513)
    table[:8, :512] = table[:2, :512].repeat(4, 1)
    table[:, :2] = 0
    plan = planned(kernels, table, [32800] * 9, LayerSpec(4, 1, (128, 128)))
    assert cascade_of(plan).prefixes.own_from.tolist() == [32768] * 8 + [0]
    segments = {
        (item.request, item.first_key, item.seq_len) for item in items_of(plan, SHARED_PREFIXES)
    }
    assert segments == {(0, 0, 32768), (1, 0, 32768)}


@pytest.mark.parametrize("requests", [9, 40, 140])
def test_a_bushy_tree_fits_the_work_list(kernels, any_gain, requests):
    """The tree is binary, so it has more branches than there are levels, or room for jobs."""
    bits = torch.arange(requests)[:, None] >> torch.arange(7, -1, -1)
    table = bits * 8 + torch.arange(8)
    plan = planned(kernels, table, [8 * 64] * requests, LayerSpec(4, 1, (64, 64)))
    jobs = [item for item in items_of(plan, SHARED_PREFIXES) if item.kv_split == 0]
    assert 0 < len(jobs) <= cascade_of(plan).shared.request.max_jobs

    sharers, reads, levels = cascade_of(plan).prefixes.sharers[:, 0].tolist(), Counter(), Counter()
    for job in (job for job in jobs if job.first_row == 0):
        for request in sharers[job.query_start : job.query_start + job.query_len]:
            reads[request] += job.seq_len - job.first_key
            levels[request] += 1
            pages = job.seq_len // 64
            assert torch.equal(table[request, :pages], table[job.request, :pages])
    assert [reads[n] for n in range(requests)] == cascade_of(plan).prefixes.own_from.tolist()
    assert max(levels.values()) <= LEVELS.value


def test_a_graph_follows_the_live_block_table(gpu):
    """It is captured while nothing is shared, with the default threshold."""
    batch = Batch(gpu, [(1, 9000 + 50 * request) for request in range(32)], (32, 8), 128)
    arguments = batch.q, batch.cache, batch.table, batch.starts, batch.seq_lens
    paged_attention(*arguments, max_query_len=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = paged_attention(*arguments, max_query_len=1)
    for groups in 32, 1, 3:
        for request in range(groups, 32):
            batch.share(request, request % groups, slice(128))
        assert own_from(batch) == [0 if groups == 32 else 8192] * 32
        graph.replay()
        oracle.assert_close(out, batch.expected())
