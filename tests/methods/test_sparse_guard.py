"""The guard: a query and KV head whose sketches are too noisy is exact, and is counted so."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from attention.test_features import fp8_batch
from methods import test_sparse_prefill
from methods.test_sparse import SMALL, check_sparse
from nsa_backend._core.method import method_of
from nsa_backend._serving.layer import Layer, PlanCache, make_score_mod, selection_stats
from support import oracle, oracle_sparse
from support.batches import Batch


def rope(x, position):
    """Rotate x [tokens, heads, dim] in pairs of channels."""
    half = x.shape[2] // 2
    frequency = 10000 ** -(torch.arange(half, device=x.device) / half)
    turn = torch.exp(1j * position[:, None, None] * frequency)
    rotated = torch.complex(x[..., :half].float(), x[..., half:].float()) * turn
    return torch.cat([rotated.real, rotated.imag], -1).to(x.dtype)


def biased_under_rope(k):
    """The rotation keeps a block's mean from taking the bias away."""
    k[..., :2] += 600
    return rope(k, torch.arange(len(k), device=k.device))


def wide_channels(k):
    k[..., [0, 1, 32, 33]] *= 400
    return k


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


@pytest.mark.parametrize("outlying", [biased_under_rope, wide_channels])
def test_outlying_channels_lose_no_needle(path, outlying):
    """Each head seeks a key of its own, by the other channels. The sketch cannot find them."""
    context, heads = path.size(2000, 30000), 8
    batch = Batch(path, [(1, context)], (heads, 1), 64, sparse=SMALL)
    needles = torch.linspace(100, context - 300, heads).long().tolist()
    batch.k[0] = outlying(batch.k[0])
    batch.q[0] = 6 * batch.k[0][needles, 0]
    batch.q[..., [0, 1, 32, 33]] = 0
    batch.write()
    out, _ = check_sparse(batch)
    torch.testing.assert_close(out[0], batch.v[0][needles, 0], atol=0.05, rtol=0)

    unguarded = oracle_sparse.Decode(batch.q[0], batch.k[0], SMALL)
    unguarded.blind[:] = False
    assert unguarded.kept(list(unguarded.bins())[1])[0, needles].sum() <= heads // 2


@pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "fp8"])
def test_the_guard_acts_from_a_noise_of_3(path, fp8):
    """Keys of a unit step, and the longer query of each group 10% under and over the limit."""
    make = partial(fp8_batch, path, "e4m3") if fp8 else partial(Batch, path)
    batch = make([(1, 700)], (4, 2), 64, sparse=SMALL)
    norms = batch.q.new_tensor([0.9, 0.1, 0.1, 1.1]) * 3 / (0.35 * 0.25)
    batch.q *= (norms / batch.q[0].norm(dim=1))[:, None]
    _, (choice,) = check_sparse(batch, scale=0.25)
    assert choice.kept.all(1).tolist() == [False, True]


def test_each_query_and_kv_head_is_judged_and_counted_alone(path):
    """One verify step has a query with no blind KV head, one with one, and one with two."""
    batch = Batch(path, [(3, 700), (1, 100)], (4, 2), 32, sparse=SMALL)
    batch.q[1, 3] *= 10
    batch.q[2] *= 10
    out, choices = check_sparse(batch)
    assert [each.kept.all(1).tolist() for each in choices] == [[0, 0], [0, 1], [1, 1]]
    oracle.assert_close(out[1, 2:], batch.expected()[1, 2:])
    oracle.assert_close(out[2:], batch.expected()[2:])
    assert stats_of(batch) == [2, 3, 3, 3]


@pytest.mark.parametrize(
    ("blind", "stats"), [([1], [12, 140, 12, 12]), ([0, 1], [0, 140, 0, 24])], ids=["one", "both"]
)
def test_prompts_are_guarded_too(path, blind, stats):
    """The exact end of a chunk counts among the queries that could have selected."""
    config = replace(test_sparse_prefill.SMALL, budget=448)
    batch = Batch(path, [(140, 800)], (2, 2), 32, sparse=config, runs=True)
    for kv_head in blind:
        widen(batch, kv_head)
    out = test_sparse_prefill.check_prompts(batch)
    oracle.assert_close(out[:, blind], batch.expected()[:, blind])
    assert stats_of(batch) == stats
