"""Sparse decode against the oracle of its rule: the draws, and the output that they give."""

from functools import partial

import pytest
import torch

from nsa_backend import SparseConfig, refresh_summaries, write_kv
from nsa_backend._triton.stage import Step
from nsa_backend._triton.stages import sparse_decode as drawing
from nsa_backend._triton.stages.sparse_decode import SparseDecode
from support import oracle, oracle_sparse
from support.batches import Batch
from support.selections import generating_queries, run_decode

SMALL = SparseConfig(budget=384, sink=64, local=100, exact_below=0)


def config_for(path):
    return path.size(SMALL, SparseConfig(exact_below=0))


def decodes(batch, **options):
    """The token of q, the oracle and the values of each of `generating_queries`."""
    for request, position, token in generating_queries(batch):
        k, v = (x[: position + 1] for x in batch.stored(request))
        yield token, oracle_sparse.Decode(batch.q[token], k, batch.sparse, **options), v


def check_sparse(batch, **options):
    """Check the draws, and the output given those. Return the output and the draws.

    One token whose chance rounds the other way can change the output by far more than rounding.
    """
    count = torch.zeros(1, dtype=torch.int64, device=batch.path.device)
    out, draws = run_decode(batch, sparse_count=count, **options)
    expected = batch.expected(**options)
    for (token, decode, v), drawn in zip(decodes(batch, **options), draws, strict=True):
        assert decode.allows(drawn).all()
        expected[token] = decode.attention(v, drawn)
    oracle.assert_close(out, expected)
    assert count.item() == len(draws) > 0
    return out, draws


@pytest.mark.parametrize(("dim", "page"), [(64, 64), (128, 64), (256, 128), (80, 192)])
def test_mixed_batch(path, dim, page):
    """Long and short decodes, a prompt chunk, and a verify step that crosses the budget."""
    small = [(1, 1300), (1, 200), (20, 700), (3, 386)]
    lengths = path.size(small, [(1, 65536), (1, 1500), (300, 9000), (3, 1538), (1, 20001)])
    heads = path.size((2, 1) if dim > 64 else (4, 2), (16, 4))
    _, draws = check_sparse(Batch(path, lengths, heads, dim, page=page, sparse=config_for(path)))
    assert (draws[0] == 0).any() and (draws[0] > 2).any()


def test_several_rounds_in_few_programs(kernels, monkeypatch):
    """A round is one tile, the last round is a partial one, and a program runs items in turn."""
    batch = Batch(kernels, [(2, 4500), (1, 100), (1, 600)], sparse=SMALL)
    plan = partial(batch.plan, max_decode_len=2)
    monkeypatch.setattr(drawing, "ROUND_TOKENS", plan().stage(SparseDecode).drawing.config.keys)
    monkeypatch.setattr(Step, "items_to_fill", lambda *_: 1)
    monkeypatch.setattr(
        drawing,
        "LIST_BYTES",
        3 * sum(each.nbytes // each.shape[0] for each in plan().stage(SparseDecode)._lists),
    )
    items = int(plan().stage(SparseDecode).drawing.work.counts[0])
    assert items == 2 and plan().stage(SparseDecode).programs == 3 and drawing.ROUND_TOKENS < 4500
    check_sparse(batch)


def test_a_context_of_many_rounds(gpu, monkeypatch):
    monkeypatch.setattr(Step, "items_to_fill", lambda *_: 2)
    check_sparse(Batch(gpu, [(1, 600000)], sparse=SMALL))


def test_a_query_that_draws_every_token_is_exact(path, monkeypatch):
    """Two wide channels make the sketches useless. The lists are full in each of several rounds."""
    batch = Batch(path, [(2, path.size(2200, 70000))], path.size((2, 1), (4, 2)), sparse=SMALL)
    batch.k[0][..., :2] *= 100
    batch.q[..., :2] = 0
    batch.write()
    monkeypatch.setattr(Step, "items_to_fill", lambda *_: 1)
    if path.name == "interpreter":
        monkeypatch.setattr(
            drawing, "ROUND_TOKENS", batch.plan().stage(SparseDecode).drawing.config.keys
        )
    out, draws = run_decode(batch)
    assert len(draws) == 2 and all((drawn == 1).all() for drawn in draws)
    oracle.assert_close(out, batch.expected())


@pytest.mark.parametrize("heads", [(2, 2), (7, 1), (20, 1)])
def test_groups(path, heads):
    check_sparse(Batch(path, [(2, 1500), (1, 500)], heads, sparse=SMALL))


def test_packed_layout_with_summaries_beside_it(path):
    check_sparse(Batch(path, [(1, 800), (1, 100)], layout="packed", sparse=SMALL))


def test_a_budget_that_covers_the_context_is_exact(path):
    batch = Batch(path, [(1, 384), (2, 100)], sparse=SMALL)
    oracle.assert_close(batch.run(), batch.expected())


def test_contexts_below_exact_below_are_exact(path):
    config = SparseConfig(budget=384, local=100, exact_below=700)
    batch = Batch(path, [(1, 699), (2, 700)], sparse=config)
    assert generating_queries(batch) == [(1, 699, 2)]
    check_sparse(batch)


def test_only_generating_requests_select(path):
    """A prompt's last token stays exact, and a long verify step selects."""
    batch = Batch(path, [(1, 700), (10, 600)], sparse=SMALL)
    count = torch.zeros(1, dtype=torch.int64, device=path.device)
    out = batch.run(generating=torch.tensor([False, True], device=path.device), sparse_count=count)
    oracle.assert_close(out[:1], batch.expected()[:1])
    assert count.item() == 10


def test_a_planted_key_is_found(path):
    """One key among thousands answers the query, and leaves its block's mean unmoved."""
    batch = Batch(path, [(1, path.size(4000, 100000))], (2, 2), 128, sparse=config_for(path))
    k, needle = batch.k[0], batch.q[0]
    k[1280:1344] -= needle / 63
    k[1300] = needle
    batch.write()
    oracle.assert_close(batch.run(), batch.v[0][1300][None].double())


def test_only_drawn_forced_and_sampled_tokens_are_read(path):
    """All else is spoilt, once the sketches are written. Of a sample, only the key is read.

    The PyTorch path reads the rest too, and gives it no weight, so there it must be finite.
    """
    context, junk = path.size(3000, 50000), 1e4 if path.name == "torch" else torch.nan
    batch = Batch(path, [(1, context)], sparse=SMALL)
    out, (drawn,) = run_decode(batch)
    values = drawn[:, 0] > 0
    keys = values.clone()
    keys[:, oracle_sparse.sample_places(SMALL, context)] = True
    assert keys.float().mean() < 0.6

    for stored, read in (batch.cache.k, keys), (batch.cache.v, values):
        head, position = (~read).nonzero().unbind(1)
        slots = batch.slots(0)[position]
        stored[slots // 64, slots % 64, head] = junk
    assert torch.equal(batch.run(), out) and out.isfinite().all()
    assert not (batch.run(sparse=None).abs() < 100).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN
def test_a_nan_query_harms_no_other(path):
    batch = Batch(path, [(2, 900), (1, 700)], sparse=SMALL)
    clean = batch.run()
    batch.q[0] = torch.nan
    oracle.assert_close(batch.run()[1:], clean[1:].double())


def test_the_same_call_gives_the_same_bits(path):
    batch = Batch(path, [(1, path.size(900, 60000)), (1, 500)], sparse=SMALL)
    first = batch.run()
    for _ in range(path.size(1, 20)):
        assert torch.equal(batch.run(), first)


def apart(batch, queries):
    """A batch in which each of those `generating_queries` is a request, with pages of its own."""
    lengths = [(1, position + 1) for _, position, _ in queries]
    heads = batch.q.shape[1], batch.cache.kv_heads
    other = Batch(batch.path, lengths, heads, sparse=batch.sparse)
    other.q = batch.q[[token for _, _, token in queries]]
    other.k, other.v = ([x[n][: at + 1] for n, at, _ in queries] for x in (batch.k, batch.v))
    other.write()
    return other


@pytest.mark.slow_in_interpreter
def test_a_request_draws_the_same_in_any_batch(path):
    """Alone, it has more KV splits. That changes only the order of the sums."""
    lengths = path.size([(1, 781), (1, 2267)], [(1, 30781), (1, 120267)] + [(1, 60000)] * 14)
    together = Batch(path, lengths, sparse=SMALL)
    out, draws = run_decode(together)
    alone, (drawn,) = run_decode(apart(together, generating_queries(together)[1:2]))
    assert torch.equal(drawn, draws[1])
    oracle.assert_close(alone, out[1:2].double())


@pytest.mark.parametrize(("tokens", "heads"), [(5, (4, 2)), (8, (7, 1)), (2, (20, 1))])
@pytest.mark.slow_in_interpreter
def test_the_tokens_of_a_verify_step_get_what_they_get_alone(path, tokens, heads):
    """The last has one more block of candidates, and the fifth from the end has other coins.

    A step of 8 takes several jobs, and so does each token of a group of 20.
    """
    batch = Batch(path, [(tokens, 100 + 64 * path.size(12, 300))], heads, sparse=SMALL)
    out, draws = check_sparse(batch)
    queries = generating_queries(batch)
    chosen = {2: [0], 5: [0, 4], 8: [5]}[tokens] if path.name == "interpreter" else range(tokens)
    alone, own_draws = run_decode(apart(batch, [queries[nth] for nth in chosen]))
    moved = [int((draws[nth] != own).sum()) for nth, own in zip(chosen, own_draws, strict=True)]
    # The scan is compiled for each number of queries, and may fuse its products differently.
    assert sum(moved) <= path.size(0, 2)
    for nth, own, differs in zip(chosen, alone, moved, strict=True):
        if not differs:
            oracle.assert_close(own, out[nth].double())


@pytest.mark.slow_in_interpreter
def test_reused_pages_and_rejected_drafts_leave_no_trace(path):
    cold, used = (Batch(path, [(1, 700)], sparse=SMALL) for _ in range(2))
    slots, k, v = used.slots(0), used.k[0], used.v[0]
    write_kv(used.cache, -k, v, slots)  # an earlier owner of the pages
    write_kv(used.cache, k[:126], v[:126], slots[:126])
    write_kv(used.cache, 5 * k[126:130], v[126:130], slots[126:130])  # drafts that end a block
    write_kv(used.cache, k[126:], v[126:], slots[126:])
    assert torch.equal(used.cache.summaries, cold.cache.summaries)


def test_refresh_after_other_code_wrote_the_keys(path):
    batch = Batch(path, [(1, 700)], sparse=SMALL)
    written = batch.cache.summaries.clone()
    batch.cache.summaries.fill_(-1)
    assert not torch.equal(batch.cache.summaries, written)
    refresh_summaries(batch.cache, batch.slots(0))
    assert torch.equal(batch.cache.summaries, written)


def test_a_change_within_a_complete_block_waits_for_a_refresh(path):
    changed, rewritten = (Batch(path, [(1, 64)], sparse=SMALL) for _ in range(2))
    k, v, slots = changed.k[0].clone(), changed.v[0], changed.slots(0)
    k[5] *= -3
    before = changed.cache.summaries.clone()
    write_kv(changed.cache, k[5:6], v[5:6], slots[5:6])
    assert torch.equal(changed.cache.summaries, before)
    refresh_summaries(changed.cache, slots[-1:])
    write_kv(rewritten.cache, k, v, slots)
    assert torch.equal(changed.cache.summaries, rewritten.cache.summaries)
    assert not torch.equal(changed.cache.summaries, before)
