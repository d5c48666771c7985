"""Sparse decode against the oracle: the bins, the tokens chosen by them, and the output."""

import pytest
import torch
import triton.language as tl

from nsa_backend import SparseConfig, refresh_summaries, write_kv
from nsa_backend._triton import sketch
from nsa_kernels.selection import token_scores, token_topk
from support import oracle, oracle_sparse
from support.batches import Batch
from support.selections import generating_queries, run_decode

SMALL = SparseConfig(budget=384, sink=64, local=100, exact_below=0)


def config_for(path):
    return path.size(SMALL, SparseConfig(exact_below=0))


def check_sparse(batch, **options):
    """Check each stage given the one before, and return the output and the queries' choices.

    One token that rounds into the next bin can change the output by far more than rounding does.
    """
    count = torch.zeros(1, dtype=torch.int64, device=batch.path.device)
    out, choices = run_decode(batch, sparse_count=count, **options)
    expected, sparse = batch.expected(**options), 0
    for (request, position, token), choice in zip(generating_queries(batch), choices, strict=True):
        k, v = (x[: position + 1] for x in batch.stored(request))
        decode = oracle_sparse.Decode(batch.q[token], k, batch.sparse, **options)
        lowest, _, highest = decode.bins()
        assert ((lowest <= choice.bins) & (choice.bins <= highest))[~decode.blind].all()
        assert torch.equal(choice.kept, decode.kept(choice.bins))
        expected[token] = decode.attention(v, choice.bins)
        sparse += not decode.blind.all()
    oracle.assert_close(out, expected)
    assert count.item() == sparse and choices
    return out, choices


def assert_same(choice, other, at_an_edge=0):
    """Up to `at_an_edge` tokens may be in another bin, and each may then displace one token."""
    moved = int((choice.bins != other.bins).sum())
    assert moved <= at_an_edge and (choice.kept != other.kept).sum() <= 2 * moved


@pytest.mark.parametrize(("dim", "page"), [(64, 64), (128, 64), (256, 128), (80, 192)])
def test_mixed_batch(path, dim, page):
    """Long and short decodes, a prompt chunk, and a verify step that crosses the budget."""
    small = [(1, 1300), (1, 200), (20, 700), (3, 386), (1, 640)]
    lengths = path.size(small, [(1, 65536), (1, 2000), (300, 9000), (3, 2050), (1, 20001)])
    heads = path.size((4, 2), (16, 4))
    check_sparse(Batch(path, lengths, heads, dim, page=page, sparse=config_for(path)))


@pytest.fixture
def many_steps(path, monkeypatch):
    """A context whose histograms and top-k take several steps."""
    if not path.on_gpu:
        monkeypatch.setattr(token_topk, "_RUNS_PER_WARP", 2)
        monkeypatch.setattr(token_topk, "_SPLITS_AT_ONCE", tl.constexpr(2))
        monkeypatch.setattr(token_scores, "_HISTOGRAM_STEP", tl.constexpr(256))
    return path.size(2560, 600000)


def test_more_tokens_than_one_step_of_top_k(path, many_steps):
    check_sparse(Batch(path, [(1, many_steps)], (2, 1), 32, sparse=SMALL))


@pytest.mark.parametrize("per_round", [1, 3])
def test_several_rounds_of_scoring(kernels, monkeypatch, per_round):
    """A round may end within a verify step, and an exact request runs in only one."""
    batch = Batch(kernels, [(2, 700), (1, 100), (2, 600)], sparse=SMALL)
    each = batch.plan(generating_len=2)._token_selector._list_bytes
    monkeypatch.setattr(sketch, "TOKEN_BYTES", per_round * each)
    assert batch.plan(generating_len=2)._token_selector._per_round == per_round
    check_sparse(batch)


@pytest.mark.parametrize("heads", [(2, 2), (7, 1), (20, 1)])
def test_groups(path, heads):
    check_sparse(Batch(path, [(2, 800), (1, 500)], heads, sparse=SMALL))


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


def test_ties_go_to_the_later_tokens(path, many_steps):
    batch = Batch(path, [(1, length := many_steps + 10)], (2, 1), 32, sparse=SMALL)
    batch.q.zero_()
    _, (choice,) = run_decode(batch)
    last = 384 - 48 - 64  # the budget, less the samples and the sink
    assert choice.kept[0].nonzero()[:, 0].tolist() == [*range(64), *range(length - last, length)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on NaN
def test_a_nan_query_still_gets_valid_tokens(path):
    batch = Batch(path, [(1, 1300), (1, 700)], sparse=SMALL)
    clean = batch.run()
    batch.q[0] = torch.nan
    out, (choice, _) = run_decode(batch)
    assert choice.kept.sum(1).tolist() == [384 - 48] * 2
    assert choice.kept[:, :64].all() and choice.kept[:, -100:].all()
    assert torch.equal(out[1], clean[1])


def test_the_same_call_gives_the_same_bits(path):
    batch = Batch(path, [(1, path.size(900, 60000)), (1, 500)], sparse=SMALL)
    first, choices = run_decode(batch)
    for _ in range(path.size(1, 20)):
        out, again = run_decode(batch)
        assert torch.equal(out, first)
        for pair in zip(choices, again, strict=True):
            assert_same(*pair)


def test_ragged_requests_select_as_they_do_alone(path):
    together = Batch(path, [(1, 781), (1, 1267)], sparse=SMALL)
    for request, choice in enumerate(run_decode(together)[1]):
        alone = Batch(path, [together.lengths[request]], sparse=SMALL)
        alone.q, alone.k = together.queries(request), [together.k[request]]
        alone.write()
        assert_same(run_decode(alone)[1][0], choice)


@pytest.mark.parametrize(
    ("tokens", "heads"), [(2, (4, 2)), (4, (4, 1)), (5, (4, 2)), (8, (2, 1)), (3, (20, 1))]
)
def test_the_tokens_of_a_verify_step_select_as_they_do_alone(path, tokens, heads):
    """The last has one more block of candidates than the others. A group of 20 takes two jobs."""
    context = 100 + 64 * path.size(6, 300)
    batch = Batch(path, [(tokens, context)], heads, sparse=SMALL)
    _, choices = check_sparse(batch)
    assert choices[-1].bins.shape[1] == choices[-2].bins.shape[1] + 64

    batch.lengths = [(1, context - before) for before in reversed(range(tokens))]
    batch.seq_lens = batch.seq_lens.new_tensor([length for _, length in batch.lengths])
    batch.starts = batch.starts.new_tensor(range(tokens + 1))
    batch.table = batch.table.repeat(tokens, 1)
    for pair in zip(choices, run_decode(batch)[1], strict=True):
        # The scan is compiled for each number of queries, and may fuse its products differently.
        assert_same(*pair, at_an_edge=path.size(0, 3))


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
