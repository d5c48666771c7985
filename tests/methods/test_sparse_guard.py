"""Sparse prefill's guard: a KV head whose sketches are too noisy is exact, and counted so."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from attention.test_features import fp8_batch
from methods.test_sparse_prefill import SMALL, check_prompts
from nsa_backend._core.method import method_of
from nsa_backend._serving.layer import Layer, PlanCache, make_score_mod, selection_stats
from support import oracle
from support.batches import Batch


def widen(batch, kv_head):
    for k in batch.k:
        k[:, kv_head, :2] *= 50
    batch.q[..., :2] = 0
    batch.write()


def stats_of(batch):
    """What a served layer counts in one step."""
    scale = make_score_mod(batch.cache.head_dim**-0.5)
    layer = Layer(scale, batch.q.device, method_of(batch.sparse))
    layer.attend(torch.empty_like(batch.q), batch.q, batch.cache, PlanCache(batch.metadata()))
    stats = selection_stats([layer])
    names = "sparse_queries", "eligible_queries", "sparse_heads", "guarded_heads"
    return [stats[name] for name in names]


@pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "fp8"])
def test_the_guard_acts_from_a_noise_of_3(path, fp8):
    """Keys of a unit step, and the longer query of each group 10% under and over the limit."""
    make = partial(fp8_batch, path, "e4m3") if fp8 else partial(Batch, path)
    batch = make([(129, 830)], (4, 2), 64, sparse=SMALL)
    norms = batch.q.new_tensor([0.9, 0.1, 0.1, 1.1]) * 3 / (0.35 / 8)
    batch.q[0] *= (norms / batch.q[0].norm(dim=1))[:, None]
    out, exact = check_prompts(batch)[0], batch.expected()[0]
    oracle.assert_close(out[2:], exact[2:])
    assert (out[1] - exact[1]).norm() > 0.1 * exact[1].norm()


@pytest.mark.parametrize(
    ("blind", "stats"), [([1], [12, 140, 12, 12]), ([0, 1], [0, 140, 0, 24])], ids=["one", "both"]
)
def test_each_kv_head_is_judged_and_counted_alone(path, blind, stats):
    """The exact end of a chunk counts among the queries that could have selected."""
    config = replace(SMALL, budget=448)
    batch = Batch(path, [(140, 830)], (2, 2), 32, sparse=config, runs=True)
    for kv_head in blind:
        widen(batch, kv_head)
    out = check_prompts(batch)
    oracle.assert_close(out[:, blind], batch.expected()[:, blind])
    assert stats_of(batch) == stats
