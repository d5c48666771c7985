"""What a served layer counts, against sums worked out by hand and the oracle's dropped mass."""

from dataclasses import replace

import pytest
import torch

from attention.test_prefixes import cascade_of, own_from, share_small_prefixes
from methods.test_sparse import SMALL, decodes
from nsa_backend import SparseConfig
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._core.method import method_of
from nsa_backend._serving import Layer, Meter, PlanCache, make_score_mod, selection_stats
from nsa_backend._triton.stage import Step
from nsa_backend._triton.stages import sparse_decode as drawing
from nsa_backend._triton.stages.sparse_decode import SparseDecode
from nsa_kernels.common.counters import COUNTERS, HISTOGRAMS, MASS_UNIT
from support import oracle, oracle_sparse
from support.batches import Batch
from support.selections import query_blocks, run_decode, run_prefill

ALL = replace(SMALL, prefill=True, prefill_budget=64, local=60)
MASS_BUCKETS, PREFILL_BUCKETS = (names[1:] for names in HISTOGRAMS.values())
EDGES = torch.tensor([0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 1], dtype=torch.float64)


def served(batch, steps=1, sinks=None, **flags):
    """A layer that has run the batch, and its output."""
    scale = make_score_mod(batch.cache.head_dim**-0.5, sinks=sinks)
    layer, out = Layer(scale, batch.q.device, method_of(batch.sparse)), torch.empty_like(batch.q)
    flags = {name: batch.q.new_tensor(each, dtype=torch.bool) for name, each in flags.items()}
    for _ in range(steps):
        layer.attend(out, batch.q, batch.cache, PlanCache(batch.metadata(**flags)))
    return layer, out


def without_mass(reading):
    """The counters that are not 0, less the histograms and `sparse_heads`, which has no series."""
    kept = (name for name in reading if "mass" not in name and name != "sparse_heads")
    return {name: reading[name] for name in kept if reading[name]}


def unread(draws):
    """The keys that those queries skipped, as a mean over the KV heads and their teams."""
    return sum((drawn == 0).sum(-1).double().mean().item() for drawn in draws)


def test_every_query_is_sparse_or_has_a_reason(path):
    """The last request is an engine's padding. The second crosses the budget within its step."""
    lengths = [(1, 1500), (3, 385), (2, 500), (1, 600), (5, 90), (1, 1)]
    batch = Batch(path, lengths, sparse=SMALL)
    layer, _ = served(batch, is_decode=[1, 1, 1, 0, 0, 1], force_exact=[0, 0, 1, 0, 0, 0])
    draws = run_decode(batch)[1][:2]
    assert without_mass(Meter().take([layer])) == {
        "sparse_queries": 2,
        "short_queries": 2,
        "force_exact_queries": 2,
        "prompt_queries": 6,
        "decode_keys": 1500 + 383 + 384 + 385 + 499 + 500,
        "decode_skipped_keys": unread(draws),
        "prefill_keys": 600 + 86 + 87 + 88 + 89 + 90,
    }


def test_the_keys_that_a_large_group_skips_are_a_mean_over_its_teams(path):
    batch = Batch(path, [(1, 1500)], (20, 1), sparse=SMALL)
    batch.q /= 4
    counters = batch.starts.new_zeros(len(COUNTERS), dtype=torch.int64)
    plan, out = batch.plan(max_decode_len=1), torch.empty_like(batch.q)
    plan.run(out, batch.q, batch.cache._view, make_score_mod(64**-0.5), counters)
    reading, draws = dict(zip(COUNTERS, counters.tolist(), strict=True)), run_decode(batch)[1]
    assert reading["sparse_queries"] == 1 and sum(reading[name] for name in MASS_BUCKETS) == 20
    assert reading["decode_skipped_keys"] == pytest.approx(unread(draws), abs=2)
    assert unread(draws) > 100


def test_query_blocks_beside_a_decode(path):
    """Of 300 queries from position 200, 128 are too early, 44 select, and 128 end the chunk."""
    batch = Batch(path, [(300, 500), (1, 800)], (2, 2), 32, sparse=ALL)
    batch.q /= 4
    layer, (drawn,) = served(batch)[0], run_prefill(batch)[1]
    reading = Meter().take([layer])
    assert without_mass(reading) == {
        "sparse_queries": 44 + 1,
        "prompt_queries": 256,
        "kept_exact_queries": 128,
        "prefill_keys": sum(range(201, 501)),
        "prefill_skipped_keys": 44 * 64 * unread([drawn]),
        "decode_keys": 800,
        "decode_skipped_keys": unread(run_decode(batch)[1]),
    }
    assert sum(reading[name] for name in MASS_BUCKETS) == 2
    assert sum(reading[name] for name in PREFILL_BUCKETS) == 44 * 2
    assert selection_stats([layer])["eligible_queries"] == 44 + 1 + 128


def test_requests_on_one_prefix_are_exact_and_counted_so(kernels, monkeypatch):
    """The last request shares nothing, and draws. A verify step counts each of its tokens."""
    share_small_prefixes(monkeypatch)
    batch = Batch(kernels, [(1, 1100), (2, 1090), (1, 1030), (1, 1100)], sparse=SMALL)
    for request in 1, 2:
        batch.share(request, 0, slice(16))
    assert own_from(batch) == [1024, 1024, 1024, 0]
    layer, out = served(batch)
    oracle.assert_close(out[:4], batch.expected()[:4])
    (drawn,), (*_, (_, decode, v)) = run_decode(batch)[1], decodes(batch)
    assert decode.allows(drawn).all()
    oracle.assert_close(out[4], decode.attention(v, drawn))
    assert without_mass(Meter().take([layer])) == {
        "sparse_queries": 1,
        "sharing_queries": 4,
        "decode_keys": 1100 + 1089 + 1090 + 1030 + 1100,
        "decode_skipped_keys": unread([drawn]),
    }


@pytest.mark.parametrize(
    ("requests", "shared", "exact"), [(32, 65536, True), (2, 65536, False), (32, 1024, False)]
)
def test_a_prefix_is_read_exactly_only_where_that_is_cheaper(kernels, requests, shared, exact):
    """Two requests draw faster than they read, and a system prompt spares too little."""
    table = torch.arange(requests * 1040, dtype=torch.int32).view(requests, -1)
    table[:, : shared // 64] = table[0, : shared // 64].clone()
    starts, lengths = torch.arange(requests + 1).int(), torch.full([requests], 66000).int()
    batch = BatchMetadata(*(x.to(kernels.device) for x in (table, starts, lengths)), 1)
    plan = method_of(SparseConfig()).plan(batch, LayerSpec(32, 8, (128, 128)), requests)
    assert cascade_of(plan).prefixes.own_from.tolist() == [shared * exact] * requests
    assert (plan.stage(SparseDecode).drawing.work.counts[0] == 0) == exact


@pytest.mark.parametrize("how", ["kv-splits", "no-split-in-rounds"])
def test_the_histogram_is_of_the_oracles_dropped_mass(path, how, monkeypatch):
    """Longer queries look at fewer keys, and so fill the lower buckets."""
    batch = Batch(path, [(2, 4200), (1, 200), (1, 900)], sparse=SMALL)
    if how != "kv-splits" and path.name != "torch":
        monkeypatch.setattr(
            drawing, "ROUND_TOKENS", batch.plan().stage(SparseDecode).drawing.config.keys
        )
        monkeypatch.setattr(Step, "items_to_fill", lambda *_: 1)
    batch.q *= batch.q.new_tensor([0.1, 0.5, 0.9, 1.8])[:, None]
    sinks = torch.linspace(0, 5, 4, device=path.device)
    layer, out = served(batch, sinks=sinks)
    uncounted, draws = run_decode(batch, sinks=sinks)
    oracle.assert_close(out, uncounted.double())

    pairs = zip(decodes(batch, sinks=sinks), draws, strict=True)
    shares = torch.cat([decode.dropped_mass(drawn) for (_, decode, _), drawn in pairs]).cpu()
    assert len(shares) == 3 * 4
    assert_histogram(Meter().take([layer]), "dropped_mass", shares)


@pytest.mark.parametrize("how", ["kv-splits", "no-split"])
def test_prefills_histogram_is_of_the_oracles_dropped_mass(path, how, monkeypatch):
    """The second request is exact in the same launch, and is left out."""
    config = replace(ALL, prefill_budget=256)
    batch = Batch(path, [(140, 2500), (40, 200)], (4, 1), sparse=config, runs=True)
    if how != "kv-splits":
        monkeypatch.setattr(Step, "items_to_fill", lambda *_: 1)
    batch.q *= batch.q.new_tensor([0.1, 0.3, 0.5, 0.7])[:, None]
    sinks = torch.linspace(3, 12, 4, device=path.device)
    layer, out = served(batch, sinks=sinks)
    uncounted, (drawn,) = run_prefill(batch, sinks=sinks)
    oracle.assert_close(out, uncounted.double())

    ((_, first, end),), (k, v) = query_blocks(batch), batch.stored(0)
    prefill = oracle_sparse.Prefill(batch.q[: end - first], k[:end], config, sinks)
    shares = prefill.attention(v, drawn)[1].flatten().cpu()
    assert_histogram(Meter().take([layer]), "prefill_dropped_mass", shares)


def assert_histogram(reading, name, shares):
    assert reading[name] / MASS_UNIT.value == pytest.approx(shares.sum().item(), rel=1e-3)
    up_to = torch.tensor([reading[bucket] for bucket in HISTOGRAMS[name][1:]]).cumsum(0)
    fewest, most = ((shares[:, None] <= EDGES * slack).sum(0) for slack in (0.999, 1.001))
    assert (fewest <= up_to).all() and (up_to <= most).all()
    assert up_to[-1] == len(shares) and len(up_to.unique()) >= 4


def test_the_dropped_mass_tracks_the_true_one(quick):
    """At a budget of 384 the forced tokens take it all, and the estimate must still be true."""
    means = []
    for config in SparseConfig(384, exact_below=0), SparseConfig(exact_below=0):
        batch = Batch(quick, [(4, 12000)], sparse=config)
        batch.q /= 2
        pairs = zip(decodes(batch), run_decode(batch)[1], strict=True)
        true = [(each.logits.softmax(-1) * (drawn == 0)).sum(-1) for (_, each, _), drawn in pairs]
        means.append(Meter().take([served(batch)[0]])["dropped_mass"] / MASS_UNIT.value / 16)
        assert means[-1] == pytest.approx(torch.stack(true).mean().item(), rel=0.05)
    assert means[0] > 0.6 and means[0] > 1.3 * means[1]


def test_a_meter_gives_each_count_once_and_resets_nothing(path):
    batch, meter = Batch(path, [(1, 500)], sparse=SMALL), Meter()
    layers = [served(batch, steps)[0] for steps in (1, 2)]
    reading = meter.take(layers)
    assert reading["sparse_queries"] == 1.5 and reading["decode_keys"] == 750
    assert sum(reading[name] for name in MASS_BUCKETS) == 3 * 4
    assert not any(meter.take(layers).values())
    assert selection_stats(layers)["sparse_heads"] == 3 * 2


def test_a_graph_counts_its_live_lengths(gpu):
    batch = Batch(gpu, [(1, 5000), (1, 3000)], sparse=SMALL)
    skipped = unread(run_decode(batch)[1])
    force_exact, meter = torch.zeros(2, dtype=torch.bool, device=gpu.device), Meter()
    layer, out = served(batch, force_exact=[0, 0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layer.attend(out, batch.q, batch.cache, PlanCache(batch.metadata(force_exact=force_exact)))
    meter.take([layer])
    graph.replay()
    force_exact[0], batch.seq_lens[1] = True, 300
    graph.replay()
    reading = meter.take([layer])
    assert without_mass(reading) == {
        "sparse_queries": 2,
        "force_exact_queries": 1,
        "short_queries": 1,
        "decode_keys": 5000 + 3000 + 5000 + 300,
        "decode_skipped_keys": pytest.approx(skipped, abs=1),
    }
    assert sum(reading[name] for name in MASS_BUCKETS) == 2 * 4
