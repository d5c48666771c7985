"""The tail of sparse decode: what it adds to the kept tokens, and what it may read."""

import pytest
import torch

from attention.test_features import fp8_batch, per_head
from methods.test_sparse import SMALL, check_sparse
from nsa_backend import SparseConfig
from support import oracle, oracle_sparse
from support.batches import Batch
from support.selections import run_decode


def dropping(batch, choice, **options):
    """Attention over the kept tokens alone, for a batch of one query."""
    return batch.expected([choice.kept[None]], **options)


@pytest.mark.parametrize("option", [None, "softcap", "sinks", "alibi", "fp8"])
def test_the_tail_is_nearer_to_exact_than_dropping_is(path, option):
    """Attention is diffuse, and the forced tokens' values are unlike the others', as a sink's."""
    arguments = [(1, path.size(2000, 30000))], (4, 1), 32
    config, options = path.size(SMALL, SparseConfig(exact_below=0)), {}
    if option == "fp8":
        batch = fp8_batch(path, "e4m3", *arguments, sparse=config)
    else:
        batch = Batch(path, *arguments, sparse=config)
        options = per_head(path, option) if option else {}
    if option == "alibi":  # or no dropped token would have any mass
        options["alibi_slopes"] /= path.size(64, 1024)
    batch.q /= 2
    batch.v[0][oracle_sparse.candidates(config, len(batch.v[0]))] += 2
    batch.v[0].mul_(2).round_().div_(2)  # the interpreter cannot round to fp8
    batch.write()

    out, (choice,) = check_sparse(batch, **options)
    exact = batch.expected(**options)
    assert (out - exact).norm() < 0.5 * (dropping(batch, choice, **options) - exact).norm()


def test_a_tail_of_like_tokens_is_exact(path):
    """Its mass is that of every dropped token, not of the samples alone."""
    batch = Batch(path, [(1, 1500)], (2, 1), 32, sparse=SMALL)
    free = oracle_sparse.candidates(SMALL, 1500)
    batch.k[0][free], batch.v[0][free] = batch.k[0][0] / 2, batch.v[0][0] + 1
    batch.write()
    oracle.assert_close(batch.run(), batch.expected())


def test_a_sample_that_the_sketch_misjudged_does_not_stand_for_all_the_others(path):
    """The key changes after its block was sketched, to one with twice the mass of the rest."""
    batch = Batch(path, [(1, 2000)], (1, 1), 32, sparse=SMALL)
    batch.q /= 2
    _, (choice,) = run_decode(batch)
    at = next(at for at in oracle_sparse.sample_places(SMALL, 2000) if not choice.kept[0, at])
    q, sketched = batch.q[0, 0], batch.cache.summaries.clone()
    batch.k[0][at, 0], batch.v[0][:] = q * (9 * 32**0.5 / q.float().square().sum()), 0
    batch.v[0][at] = 1
    batch.write()
    batch.cache.summaries.copy_(sketched)
    assert batch.expected().min() > 0.6
    assert 0 < batch.run().min() <= batch.run().max() < 0.3


def test_a_budget_with_no_room_for_samples_has_no_tail(path):
    config = SparseConfig(budget=256, sink=64, local=129, exact_below=0)
    batch = Batch(path, [(1, 640)], (2, 1), 32, sparse=config)
    out, (choice,) = check_sparse(batch)
    assert choice.kept.sum() == 256
    oracle.assert_close(out, dropping(batch, choice))


@pytest.mark.parametrize("growing", [False, True], ids=["fixed", "growing"])
def test_no_more_than_the_budget_is_read(path, growing):
    """Every other key and value is made NaN, once the sketches are written."""
    config, context, budget = SMALL, path.size(1500, 50000), 384
    if growing:
        config = SparseConfig(exact_below=0, budget_share=path.size(1 / 2, None))
        context, budget = path.size((4300, 2112), (100000, 6208))
    batch = Batch(path, [(1, context)], (4, 2), 32, sparse=config)
    out, (choice,) = run_decode(batch)
    read = choice.kept.clone()
    read[:, oracle_sparse.sample_places(config, context)] = True
    assert (read.sum(1) <= budget).all() and (read.sum(1) > 0.85 * budget).all()

    head, position = (~read).nonzero().unbind(1)
    slots = batch.slots(0)[position]
    for stored in batch.cache.k, batch.cache.v:
        stored[slots // 64, slots % 64, head] = torch.nan
    assert torch.equal(batch.run(), out) and out.isfinite().all()
    assert batch.run(sparse=None).isnan().all()
