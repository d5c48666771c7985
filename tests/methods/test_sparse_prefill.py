"""Selection in prefill for dense checkpoints, against the oracle's scores."""

from dataclasses import replace

import pytest
import torch

from attention.test_features import fp8_batch, per_head
from nsa_backend import SparseConfig
from nsa_backend._serving import make_score_mod
from nsa_backend._triton import sketch
from support import oracle, oracle_sparse
from support.batches import Batch
from support.oracle_sparse import budget_at
from support.selections import query_blocks, run_prefill

# Generating queries keep everything here, so that the count is of prompt tokens alone.
SMALL = SparseConfig(1 << 20, local=60, exact_below=0, prefill=True, prefill_budget=448)
REAL = replace(SMALL, local=256, prefill_budget=2048)


def check_prompts(batch, sinks=None, **scoring):
    """The lists hold the oracle's best blocks, and the output is attention over just those."""
    config, kv_heads, sparse = batch.sparse, batch.cache.kv_heads, 0
    keep = [batch.q.new_ones(n, kv_heads, length, dtype=bool) for n, length in batch.lengths]
    count = torch.zeros(1, dtype=torch.int64, device=batch.q.device)
    out, lists = run_prefill(batch, sparse_count=count, sinks=sinks, **scoring)
    for (request, first, end), listed in zip(query_blocks(batch), lists, strict=True):
        k, _ = batch.stored(request)
        own = slice(first - len(k), end - len(k))
        q, size = batch.queries(request)[own], budget_at(config, first + 1, "prefill_budget") // 64
        selects = ~oracle_sparse.is_blind(q[-1], k, config, first + 1)
        scores = oracle_sparse.query_block_scores(q, k[:end], config, **scoring)[selects]
        blocks = listed[selects, :size].long()
        assert blocks.shape[1] == size and (blocks.diff() > 0).all()
        chosen = torch.zeros_like(scores, dtype=bool).scatter_(1, blocks, True)
        worst_in = scores.masked_fill(~chosen, torch.inf).amin(1)
        # A number at the edge of a level can round the other way.
        assert (worst_in >= 0.99 * scores.masked_fill(chosen, 0).amax(1)).all()
        keep[request][own, selects, :end] = chosen.repeat_interleave(64, 1)[:, :end]
        sparse += len(q) * bool(selects.any())

    oracle.assert_close(out, batch.expected(keep, sinks=sinks, **scoring))
    assert count.item() == sparse and lists
    return out


@pytest.mark.parametrize(("heads", "dim", "page"), [((4, 1), 128, 64), ((3, 1), 80, 192)])
def test_a_mixed_batch(path, heads, dim, page):
    """Chunks that cross the budget, lie past it, are short or are tiny, and a decode."""
    small = [(278, 698), (1, 300), (259, 1100), (9, 900), (8, 800)]
    lengths = path.size(small, [(3000, 3000), (1, 3000), (643, 40000), (9, 9000), (8, 8000)])
    heads = path.size(heads, (2 * heads[0], 2))
    check_prompts(
        Batch(path, lengths, heads, dim, page=page, sparse=path.size(SMALL, REAL), runs=True)
    )


def test_the_first_query_block_that_selects(path):
    """Its first query is the first whose context is over the budget."""
    batch = Batch(path, [(148, 595), (148, 596)], (1, 1), 32, sparse=SMALL, runs=True)
    assert [request for request, _, _ in query_blocks(batch)] == [1]
    check_prompts(batch)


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


def test_several_rounds_of_scoring(kernels, monkeypatch):
    monkeypatch.setattr(sketch, "ESTIMATE_BYTES", 1)
    check_prompts(Batch(kernels, [(258, 900), (138, 700)], (1, 1), 32, sparse=SMALL, runs=True))


def test_a_key_that_the_last_query_seeks_is_found(path):
    """The other queries of its query block attend to the first token, as most heads mostly do."""
    batch = Batch(path, [(256, path.size(2000, 60000))], (1, 1), 64, sparse=SMALL)
    batch.k[0][0] *= 3
    batch.q[:] = batch.k[0][0] / 3
    batch.q[127] = 4 * batch.k[0][700]
    batch.write()
    torch.testing.assert_close(check_prompts(batch)[127], batch.v[0][700], atol=0.02, rtol=0)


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
    """Each kind of request comes twice: a chunk and a decode, of which the second is spared."""
    config = replace(SMALL, budget=448)
    batch = Batch(path, [(259, 800), (259, 800), (1, 3000), (1, 3000)], (2, 1), 32, sparse=config)
    spared = torch.tensor([False, True, False, True], device=path.device)
    out, usual = batch.q.new_empty((2, *batch.q.shape))
    for into, flags in (out, spared), (usual, None):
        batch.plan(spared=flags).run(into, batch.q, batch.cache, make_score_mod(32**-0.5))
    rows, exact = spared.repeat_interleave(batch.starts.diff()), batch.expected()
    oracle.assert_close(out[rows], exact[rows])
    oracle.assert_close(out[~rows], usual[~rows].double())
    assert (usual - exact)[[300, -1]].abs().flatten(1).amax(1).min() > 0.02
