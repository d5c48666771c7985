"""What a served layer counts, against sums worked out by hand and the oracle's dropped mass."""

from dataclasses import replace

import pytest
import torch

from methods.test_sparse_guard import widen
from nsa_backend import SparseConfig
from nsa_backend._core.method import method_of
from nsa_backend._serving import Layer, Meter, PlanCache, make_score_mod, selection_stats
from nsa_backend._triton import sketch
from nsa_kernels.common.counters import MASS_BUCKETS, MASS_UNIT
from support import oracle_sparse
from support.batches import Batch
from support.selections import generating_queries, run_decode

DECODE = SparseConfig(budget=384, local=100, exact_below=0)
ALL = replace(DECODE, prefill=True, prefill_budget=448)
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
    return {name: count for name, count in reading.items() if count and "mass" not in name}


def test_every_query_is_sparse_or_has_a_reason(path):
    """The last request is an engine's padding. The second crosses the budget within its step."""
    lengths = [(1, 700), (3, 385), (2, 500), (1, 600), (5, 90), (1, 1)]
    batch = Batch(path, lengths, dim=32, sparse=DECODE)
    layer, _ = served(batch, generating=[1, 1, 1, 0, 0, 1], spared=[0, 0, 1, 0, 0, 0])
    assert without_mass(Meter().take([layer])) == {
        "sparse_queries": 2,
        "short_queries": 2,
        "spared_queries": 2,
        "prompt_queries": 6,
        "decode_keys": 700 + 383 + 384 + 385 + 499 + 500,
        "decode_skipped_keys": (700 - 384) + (385 - 384),
        "prefill_keys": 600 + 86 + 87 + 88 + 89 + 90,
    }


def test_query_blocks_and_a_guarded_head(path):
    """Of 300 queries from position 400, 128 are too early, 44 select, and 128 end the chunk."""
    batch = Batch(path, [(300, 700), (1, 800)], (2, 2), 32, sparse=ALL, runs=True)
    widen(batch, kv_head=1)
    reading = Meter().take([served(batch)[0]])
    assert without_mass(reading) == {
        "sparse_queries": 45 / 2,
        "guarded_heads": 45 / 2,
        "prompt_queries": 256,
        "kept_exact_queries": 128,
        "prefill_keys": sum(range(401, 701)),
        "prefill_skipped_keys": 44 * (576 - 448) / 2,
        "decode_keys": 800,
        "decode_skipped_keys": (800 - 384) / 2,
    }
    assert sum(reading[name] for name in MASS_BUCKETS) == 1


@pytest.mark.parametrize("how", ["kv-splits", "no-split", "rounds"])
def test_the_histogram_is_of_the_oracles_tails(path, how, monkeypatch):
    """Longer queries look at fewer keys, and so fill the lower buckets."""
    if how == "rounds":
        monkeypatch.setattr(sketch, "TOKEN_BYTES", 1)
    if how == "no-split":
        monkeypatch.setattr("nsa_backend._triton.dense.target_work_items", lambda *_: 1)
    batch = Batch(path, [(2, 2500), (1, 200), (1, 900)], (6, 2), 32, sparse=DECODE)
    batch.q *= torch.linspace(0.1, 1.8, 6).to(batch.q)[:, None]
    sinks = torch.linspace(0, 5, 6, device=path.device)
    layer, out = served(batch, sinks=sinks)
    batch.plan().run(uncounted := torch.empty_like(out), batch.q, batch.cache, layer.score_mod)
    assert torch.equal(out, uncounted)

    shares, choices = [], run_decode(batch, sinks=sinks)[1]
    for (request, position, token), choice in zip(generating_queries(batch), choices, strict=True):
        k, v = (x[: position + 1] for x in batch.stored(request))
        decode = oracle_sparse.Decode(batch.q[token], k, DECODE, sinks)
        shares.append(decode.tail_shares(v, choice.bins).cpu())
    shares, reading = torch.cat(shares), Meter().take([layer])
    total = reading["dropped_mass"] / MASS_UNIT.value
    assert total == pytest.approx(shares.sum().item(), rel=1e-3)
    up_to = torch.tensor([reading[name] for name in MASS_BUCKETS]).cumsum(0)
    fewest, most = ((shares[:, None] <= EDGES * slack).sum(0) for slack in (0.999, 1.001))
    assert (fewest <= up_to).all() and (up_to <= most).all()
    assert up_to[-1] == len(shares) == 3 * 6 and len(up_to.unique()) >= 4


def test_the_dropped_mass_tracks_the_true_one(path):
    """Samples estimate it, so it is right on the whole and not in every head."""
    means = []
    for budget in 384, 1024:
        config = replace(DECODE, budget=budget)
        batch = Batch(path, [(4, 2000)], (4, 2), 32, sparse=config)
        true = []
        for _, position, token in generating_queries(batch):
            decode = oracle_sparse.Decode(batch.q[token], batch.k[0][: position + 1], config)
            dropped = ~decode.kept(list(decode.bins())[1])
            true.append((decode.logits.softmax(-1) * dropped[:, None]).sum(-1))
        means.append(Meter().take([served(batch)[0]])["dropped_mass"] / MASS_UNIT.value / 16)
        assert means[-1] == pytest.approx(torch.stack(true).mean().item(), rel=0.25)
    assert means[0] > 3 * means[1]


def test_a_meter_gives_each_count_once_and_resets_nothing(path):
    batch, meter = Batch(path, [(1, 500)], dim=32, sparse=DECODE), Meter()
    layers = [served(batch, steps)[0] for steps in (1, 2)]
    reading = meter.take(layers)
    assert reading["sparse_queries"] == 1.5 and reading["decode_keys"] == 750
    assert sum(reading[name] for name in MASS_BUCKETS) == 3 * 4
    assert not any(meter.take(layers).values())
    assert selection_stats(layers)["sparse_heads"] == 3 * 2


def test_a_graph_counts_its_live_lengths(gpu):
    batch = Batch(gpu, [(1, 5000), (1, 3000)], sparse=DECODE)
    spared, meter = torch.zeros(2, dtype=torch.bool, device=gpu.device), Meter()
    layer, out = served(batch, spared=[0, 0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layer.attend(out, batch.q, batch.cache, PlanCache(batch.metadata(spared=spared)))
    meter.take([layer])
    graph.replay()
    spared[0], batch.seq_lens[1] = True, 300
    graph.replay()
    reading = meter.take([layer])
    assert without_mass(reading) == {
        "sparse_queries": 2,
        "spared_queries": 1,
        "short_queries": 1,
        "decode_keys": 5000 + 3000 + 5000 + 300,
        "decode_skipped_keys": 8000 - 2 * 384,
    }
    assert sum(reading[name] for name in MASS_BUCKETS) == 2 * 4
