"""NSA and InfLLM-V2 on the paged cache, against their float64 oracles."""

import random
from dataclasses import replace

import pytest
import torch

from attention.test_features import fp8_batch
from nsa_backend import NSAConfig, convert_cache, paged_attention, write_kv
from nsa_backend._methods.infllm import InfLLMConfig
from nsa_backend._reference.topk import as_mask
from nsa_backend._tools.harness.trained_stages import chosen_blocks
from nsa_backend._triton.stages import trained
from nsa_kernels.attention.output import Output
from nsa_kernels.common.score_mod import ScoreMod
from nsa_kernels.selection import mean_scores
from support import oracle, oracle_trained
from support.batches import LAYOUTS, Batch

NSA = NSAConfig(block_size=16, block_count=5, window=24)
INFLLM = InfLLMConfig(topk=3, window_size=64, dense_len=330)
each_rule = pytest.mark.parametrize("config", [NSA, INFLLM], ids=["nsa", "infllm"])

# How far apart two scores can be, and still swap places when the means are rounded.
NEAR_TIE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def gates_for(batch):
    if not isinstance(batch.sparse, NSAConfig):
        return None
    gates = torch.rand(*batch.q.shape[:2], 3, generator=torch.Generator().manual_seed(2))
    return gates.to(batch.q)


def kernels_choice(batch):
    """[tokens, kv_heads, n], or None on the PyTorch path."""
    if batch.path.name == "torch":
        return None
    plan, scale = batch.plan(), batch.q.shape[2] ** -0.5
    return chosen_blocks(plan, batch.q, batch.cache._view, ScoreMod(scale, None, None, None))


def checked_choice(scores, config, blocks, dtype):
    """The blocks that the kernels kept are the oracle's, apart from near-ties."""
    best = oracle_trained.chosen(scores, config)
    if blocks is None:
        return best
    kept = as_mask(blocks, scores.shape[2])
    assert torch.equal((blocks >= 0).sum(2), best.sum(2)) and torch.equal(kept.sum(2), best.sum(2))
    best_dropped = scores.masked_fill(kept, -torch.inf).amax(2)
    worst_kept = scores.masked_fill(~kept, torch.inf).amin(2)
    assert (best_dropped <= worst_kept * (1 + NEAR_TIE[dtype])).all()
    assert best_dropped.isposinf().sum() == 0 and (kept != best).sum() <= 2 + best.sum() / 50
    return kept


def expected_output(batch, gates):
    config, blocks, parts = batch.sparse, kernels_choice(batch), []
    for request in range(len(batch.lengths)):
        q, (k, v) = batch.queries(request), batch.stored(request)
        own = slice(*batch.starts[request : request + 2].tolist())
        scores = oracle_trained.scores(q, k, config)
        kept = checked_choice(scores, config, None if blocks is None else blocks[own], q.dtype)
        if gates is None:
            parts.append(oracle_trained.infllm(q, k, v, config, kept=kept))
        else:
            stored = torch.float64 if batch.cache.dtype.itemsize == 1 else batch.cache.dtype
            parts.append(oracle_trained.nsa(q, k, v, gates[own], config, None, kept, stored))
    return torch.cat(parts)


def check_trained(batch):
    gates, count = gates_for(batch), torch.zeros(1, dtype=torch.int64, device=batch.q.device)
    oracle.assert_close(batch.run(gates=gates, sparse_count=count), expected_output(batch, gates))
    config = batch.sparse
    budget = oracle_trained.count(config) * oracle_trained.block_of(config)
    longest_dense = max(budget, getattr(config, "dense_len", 0) - 1)
    assert count == sum(min(max(context - longest_dense, 0), n) for n, context in batch.lengths)


@each_rule
def test_a_mixed_batch(path, config):
    """A decode, a chunk that begins to select, a verify step, a short prompt and a first token."""
    small = [(1, 781), (22, 340), (3, 450), (18, 18), (1, 1)]
    lengths = path.size(small, [(1, 20001), (1267, 1267), (3, 4097), (515, 9000), (1, 1)])
    check_trained(Batch(path, lengths, path.size((8, 1), (32, 2)), sparse=config, runs=True))


def test_the_published_sizes_of_minicpm(gpu):
    lengths = [(1, 40000), (700, 8500), (1, 7000), (300, 30000)]
    check_trained(Batch(gpu, lengths, (32, 2), 128, sparse=InfLLMConfig(), runs=True))


@pytest.mark.parametrize(
    ("config", "heads", "dims"),
    [
        (NSAConfig(64, 4, 100), (16, 1), (192, 128)),
        (NSAConfig(32, 6, 0, force_current_only=True), (10, 2), (32, 32)),
        (NSAConfig(16, 128, 1), (1, 1), (64, 64)),
        (NSAConfig(16, 4, 512), (71, 1), (80, 80)),
        (InfLLMConfig(2, 0, 128, -1), (24, 1), (64, 64)),
    ],
    ids=["wide keys", "older rule", "most blocks", "large group", "no first block"],
)
@pytest.mark.slow_in_interpreter
def test_shapes_and_rules(path, config, heads, dims):
    context = oracle_trained.count(config) * oracle_trained.block_of(config) + path.size(130, 5000)
    lengths = [(path.size(5, 301), context), (1, context + 29)]
    check_trained(Batch(path, lengths, heads, *dims, sparse=config, runs=True))


@each_rule
def test_a_long_context_is_split(path, config, monkeypatch):
    """Chunks of one job leave their scores to another kernel, which takes several steps."""
    if not path.on_gpu:
        monkeypatch.setitem(mean_scores._STEPS, 1, 128)
    context = path.size(257, 4100) * oracle_trained.block_of(config)
    check_trained(Batch(path, [(1, context)], (16, 1), 32, page=256, sparse=config, runs=True))


def test_few_programs_take_turns_when_the_workspace_is_short(kernels, monkeypatch):
    monkeypatch.setattr(trained, "SCORE_BYTES", 1)
    check_trained(Batch(kernels, [(13, 200), (9, 150)], (16, 1), 32, sparse=NSA, runs=True))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow_in_interpreter
def test_random_batches(path, seed):
    draw = random.Random(seed)
    block = draw.choice([16, 32, 64])
    config = NSAConfig(block, draw.choice([4, 5]), draw.choice([1, 40]), draw.random() < 0.3)
    if seed % 3 == 2:
        config, block = InfLLMConfig(3, draw.choice([0, 1, 2]), 64, draw.choice([0, 400])), 64
    contexts = [block * draw.randint(5, path.size(8, 80)) + draw.randint(-1, 1) for _ in range(2)]
    lengths = [(draw.choice([1, 2, 9, path.size(17, 70)]), context) for context in contexts]
    options = {"heads": draw.choice([(2, 2), (3, 1), (16, 1)]), "dim": draw.choice([32, 64])}
    options |= {"page": block * draw.choice([1, 3]), "layout": draw.choice(LAYOUTS), "seed": seed}
    if seed % 2:  # an fp8 cache has 16-bit means, so its output is never as good as float32
        path = replace(path, dtype=torch.float16) if path.name == "torch" else path
        batch = fp8_batch(path, draw.choice(["e4m3", "e5m2"]), lengths, sparse=config, **options)
        check_trained(batch)
    else:
        check_trained(Batch(path, lengths, sparse=config, **options, runs=True))


@each_rule
def test_on_a_tie_the_lower_blocks_win(path, config):
    batch = Batch(path, [(5, path.size(700, 200_000))], (16, 1), 32, sparse=config)
    batch.q.zero_()
    gates, (k, v) = gates_for(batch), batch.stored(0)
    arguments = (config,) if gates is None else (gates, config)
    reference = oracle_trained.infllm if gates is None else oracle_trained.nsa
    oracle.assert_close(batch.run(gates=gates), reference(batch.q, k, v, *arguments))


def test_a_list_holds_only_blocks_that_a_query_keeps(kernels):
    """A query block of one query has spare places."""
    batch = Batch(kernels, [(1, 16 * 40)], (4, 1), 32, sparse=NSA, runs=True)
    plan, logits = batch.plan(), ScoreMod(0.2, None, None, None)
    (stage,), call = plan.stages, plan.call(batch.q, batch.q, batch.cache._view, logits)
    lists = stage.select(call, stage.attend_to_means(call._replace(out=Output(None))))
    assert lists.query_block.value > 1 and lists.dropped[0].item() == 40 - NSA.block_count


@pytest.mark.parametrize("config", [None, NSA], ids=["exact", "nsa"])
def test_the_output_may_take_the_place_of_q(path, config):
    batch = Batch(path, [(2, 200)], (2, 1), 32, sparse=config)
    expected = batch.run(gates=(gates := gates_for(batch)))
    arguments = batch.q, batch.cache, batch.table, batch.starts, batch.seq_lens
    assert torch.equal(
        paged_attention(*arguments, sparse=config, gates=gates, out=batch.q), expected
    )


@each_rule
@pytest.mark.slow_in_interpreter
def test_padding_is_zero_and_changes_nothing(path, config):
    batch = Batch(path, [(1, 400), (6, 390), (1, 5)], (16, 1), 32, sparse=config)
    expected = expected_output(batch, gates := gates_for(batch))[:7]
    batch.seq_lens[2] = 0
    batch.q = torch.cat([batch.q, batch.q[:5]])
    if gates is not None:
        gates = torch.cat([gates[:7], gates[:6] * torch.nan])
    out = batch.run(gates=gates)
    oracle.assert_close(out[:7], expected)
    assert (out[7:] == 0).all()


@each_rule
def test_means_follow_the_cache(path, config):
    """Token by token, over what a rejected draft left, and through a change of layout."""
    batch = Batch(path, [(1, 128)], (2, 2), 32, sparse=config)
    pages = batch.table[0, :2]
    at_once, slots = batch.cache._view.summary_rows[pages].clone(), batch.slots(0)
    write_kv(batch.cache, -batch.k[0][124:], -batch.v[0][124:], slots[124:])
    assert not torch.equal(batch.cache._view.summary_rows[pages], at_once)
    for token in range(124, 128):
        write_kv(batch.cache, *(x[token : token + 1] for x in (batch.k[0], batch.v[0], slots)))
    assert torch.equal(batch.cache._view.summary_rows[pages], at_once)
    torch.testing.assert_close(
        convert_cache(batch.cache, "packed")._view.summary_rows[pages], at_once
    )
