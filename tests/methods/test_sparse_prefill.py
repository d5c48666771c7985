"""Sparse prefill, against the oracle's draws."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from attention.test_features import fp8_batch, per_head
from nsa_backend import SparseConfig
from nsa_backend._serving import make_score_mod
from nsa_backend._triton.stages import sparse_prefill
from nsa_kernels.common.gpus import overriding
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, Shape
from support import oracle, oracle_sparse
from support.batches import Batch
from support.selections import query_blocks, run_prefill

# Generating queries keep everything here, so that the count is of prompt tokens alone.
SMALL = SparseConfig(1 << 20, local=60, exact_below=449, prefill=True, prefill_budget=64)
REAL = replace(SMALL, local=256, exact_below=2049, prefill_budget=1024)


def check_prompts(batch, **scoring):
    """The draws are the oracle's, and the output is attention in which blocks count that often."""
    count = torch.zeros(1, dtype=torch.int64, device=batch.q.device)
    out, found = run_prefill(batch, sparse_count=count, **scoring)
    expected = batch.expected(**scoring)
    for (request, first, end), draws in zip(query_blocks(batch), found, strict=True):
        k, v = batch.stored(request)
        to_token = int(batch.starts[request + 1]) - len(k)
        own = slice(first + to_token, end + to_token)
        prefill = oracle_sparse.Prefill(batch.q[own], k[:end], batch.sparse, **scoring)
        assert prefill.allows(draws).all()
        expected[own] = prefill.attention(v, draws)[0]

    assert max(draws.max() for draws in found) > 1 and min(draws.min() for draws in found) == 0
    oracle.assert_close(out, expected)
    assert count.item() == sum(end - first for _, first, end in query_blocks(batch)) > 0
    return out


@pytest.mark.parametrize(("heads", "dim", "page"), [((4, 1), 128, 64), ((3, 1), 80, 192)])
def test_a_mixed_batch(path, heads, dim, page):
    """Chunks that cross `exact_below`, lie past it, are short or are tiny, and a decode."""
    small = [(278, 698), (1, 300), (259, 1100), (9, 900), (8, 800)]
    lengths = path.size(small, [(3000, 3000), (1, 3000), (643, 40000), (9, 9000), (8, 8000)])
    heads = path.size(heads, (2 * heads[0], 2))
    check_prompts(
        Batch(path, lengths, heads, dim, page=page, sparse=path.size(SMALL, REAL), runs=True)
    )


def test_the_first_query_block_that_selects(path):
    """Its first query is the first whose context is over the blocks that can be forced."""
    batch = Batch(path, [(148, 467), (148, 468)], (1, 1), 32, sparse=replace(SMALL, exact_below=0))
    batch.q[:] = 0
    assert [request for request, _, _ in query_blocks(batch)] == [1]
    check_prompts(batch)


def test_rare_blocks_count_twice_even_if_none_is_dropped(path):
    """There are two candidates, and both their coins win at a chance of a half."""
    config = replace(SMALL, sink=0, local=2, exact_below=0)
    batch = Batch(path, [(136, 328)], (1, 1), 32, sparse=config)
    batch.q.zero_()
    assert run_prefill(batch)[1][0].tolist() == [[2, 2, 1, 1]]
    counted = batch.run(return_lse=True)[1].exp().round()[:8, 0]
    assert counted.tolist() == list(range(321, 329))


def test_exact_below_holds_for_prompts(path):
    config = replace(SMALL, exact_below=700)
    batch = Batch(path, [(130, 828), (130, 829)], (16, 1), 32, sparse=config, runs=True)
    assert len(query_blocks(batch)) == 1
    check_prompts(batch)


@pytest.mark.parametrize("option", ["softcap", "sinks", "alibi"])
def test_logit_options_in_an_fp8_cache(path, option):
    config = replace(SMALL, sink=0, local=1)
    batch = fp8_batch(path, "e4m3", [(158, 1000)], sparse=config, layout="packed")
    check_prompts(batch, **per_head(path, option, 4))


def test_the_widest_scan_that_a_tuning_table_may_name(kernels):
    """Its tile is longer than the context, and must not reach into the next head's weights."""
    config = KernelConfig(16, 4096, per_unit=1)
    with overriding(configs={ConfigKey("prompt_scan", Shape(32, 32, 2, 2)): config}):
        check_prompts(Batch(kernels, [(130, 900)], (2, 2), 32, sparse=SMALL, runs=True))


def test_several_rounds_of_scoring(kernels, monkeypatch):
    monkeypatch.setattr(sparse_prefill, "WEIGHT_BYTES", 1)
    check_prompts(Batch(kernels, [(258, 900), (138, 700)], (1, 1), 32, sparse=SMALL, runs=True))


@pytest.mark.parametrize(("query", "head"), [(127, 3), (1, 0), (59, 1)])
def test_a_key_that_one_sampled_row_seeks_is_certain(path, query, head):
    """The other rows attend to the first token, as most heads mostly do."""
    config = replace(SMALL, prefill_budget=4096)
    batch = Batch(path, [(256, path.size(4400, 60000))], (4, 1), 64, sparse=config)
    batch.k[0][0] *= 3
    batch.k[0][700] = batch.k[0][700].sign()  # so its logit is 24, whatever the random numbers
    batch.q[:] = batch.k[0][0]
    batch.q[query, head] = 3 * batch.k[0][700]
    batch.write()
    out, (drawn,) = run_prefill(batch)
    assert drawn[0, 700 // 64] == 1 and (drawn == 0).any()
    torch.testing.assert_close(out[query, head], batch.v[0][700, 0], atol=0.05, rtol=0)


@pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "fp8"])
def test_a_head_whose_sketches_are_blind_reads_every_block(path, fp8):
    """Two wide channels leave nothing of the others in a sketch, and the margin makes up for it."""
    make = partial(fp8_batch, path, "e4m3") if fp8 else partial(Batch, path)
    batch = make([(140, 830)], (2, 2), 32, sparse=SMALL)
    batch.k[0][:, 1, :2] *= 30
    batch.q[..., :2] = 0
    batch.write()
    oracle.assert_close(check_prompts(batch)[:, 1], batch.expected()[:, 1])


def test_the_error_of_a_wide_head_falls_as_the_budget_grows(quick):
    """Blocks differ in their keys and values, so dropping the lesser ones would leave a bias."""
    errors = []
    for budget in 256, 1024, 2048:
        config = replace(SMALL, prefill_budget=budget)
        batch = Batch(quick, [(640, 16384)], (2, 1), 32, sparse=config, runs=True)
        batch.q /= 2
        out, lse = batch.run(return_lse=True)
        true_lse = batch.run(return_lse=True, sparse=None)[1]
        assert (lse - true_lse).exp().mean().item() == pytest.approx(1, abs=0.1)
        errors.append((out - batch.expected()).norm())
    assert errors[0] > 1.5 * errors[1] > 1.8 * errors[2] > 0


def test_the_last_128_queries_of_a_chunk_are_exact(path):
    """So a chunk of 128 is exact throughout, and one of 129 has one query that selects."""
    batch = Batch(path, [(128, 900), (129, 900)], (1, 1), 32, sparse=SMALL)
    assert query_blocks(batch) == [(1, 771, 772)]
    error = (check_prompts(batch) - batch.expected()).norm(dim=(1, 2))
    assert (error > 0.05).nonzero().tolist() == [[128]]


def test_a_long_verify_step_is_no_prompt(path):
    config = replace(SMALL, budget=640)
    batch = Batch(path, [(130, 600), (130, 600), (2, 700)], (2, 1), 32, sparse=config)
    count = torch.zeros(1, dtype=torch.int64, device=path.device)
    generating = torch.tensor([True, False, True], device=path.device)
    out = batch.run(generating=generating, sparse_count=count)
    oracle.assert_close(out[:130], batch.expected()[:130])
    assert count.item() == 2 + 2


def test_a_spared_request_is_exact_beside_others_that_select(path):
    """Each kind of request comes twice: a chunk and a decode, of which the second is kept exact."""
    config = replace(SMALL, budget=448)
    batch = Batch(path, [(259, 800), (259, 800), (1, 3000), (1, 3000)], (2, 1), 32, sparse=config)
    force_exact = torch.tensor([False, True, False, True], device=path.device)
    out, usual = batch.q.new_empty((2, *batch.q.shape))
    for into, flags in (out, force_exact), (usual, None):
        batch.plan(force_exact=flags).run(
            into, batch.q, batch.cache._view, make_score_mod(32**-0.5)
        )
    rows, exact = force_exact.repeat_interleave(batch.starts.diff()), batch.expected()
    oracle.assert_close(out[rows], exact[rows])
    oracle.assert_close(out[~rows], usual[~rows].double())
    assert (usual - exact)[[300, -1]].abs().flatten(1).amax(1).min() > 0.02
