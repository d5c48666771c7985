"""The budgets: the defaults, those that are given, and those that follow the context."""

import copy
import json
import math
import pickle
from dataclasses import asdict, replace
from fractions import Fraction

import pytest

from conftest import TORCH
from methods.test_sparse import check_sparse
from nsa_backend import SparseConfig
from nsa_backend._serving.provenance import describe
from nsa_backend._serving.settings import ServerConfig
from support import oracle_sparse
from support.batches import Batch
from support.selections import run_decode, run_prefill


def flat_odds(context, budget):
    """Where all weights are equal, a chance is the budget over the context, rounded up."""
    return 2 ** int(math.log2(context / budget))


@pytest.mark.parametrize(
    ("settings", "context", "budget"),
    [
        ({}, 8191, None),
        ({}, 8192, 1536),
        ({}, 12280, 1536),
        ({}, 12300, 1536),
        ({}, 131072, 1536),
        ({"budget": 2048}, 131000, 2048),
        ({"budget": 4096}, 9000, 4096),
        ({"budget_share": 0.24}, 20000, 4800),
        ({"budget_share": 0.26}, 20000, 5200),
        ({"budget_share": 1 / 4096}, 131072, 1536),
        ({"exact_below": 0}, 1536, None),
        ({"exact_below": 0}, 1537, 1536),
        ({"local": 2048}, 8700, 1536),
        ({"local": 9000}, 9152, None),  # the forced blocks may fill it
        ({"budget": 64}, 12000, 64),
    ],
    ids=str,
)
def test_the_chances_of_tokens_that_weigh_the_same(settings, context, budget):
    batch = Batch(TORCH, [(1, context)], (1, 1), 32, sparse=SparseConfig(**settings))
    batch.q.zero_()
    _, draws = run_decode(batch)
    assert len(draws) == bool(budget)
    for drawn in draws:
        odds = flat_odds(context, budget)
        free = drawn[0, 0, oracle_sparse.candidates(batch.sparse, context)]
        assert free[free > 0].unique().tolist() == [odds]
        assert (free > 0).sum().item() == pytest.approx(len(free) / odds, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "before", "budget"),
    [
        ({}, 16383, None),
        ({}, 16384, 16384),
        ({}, 45000, 16384),
        ({}, 300000, 100000),
        ({"budget": 2048}, 150000, 50000),
        ({"prefill_budget": 8192}, 140000, 8192),
        ({"prefill_budget": 64}, 9000, 64),
        ({"budget_share": 0.1}, 150000, 50000),
        ({"budget_share": 0.2}, 140000, 56000),
        ({"budget_share": 0.5}, 70000, 70000),
    ],
    ids=str,
)
def test_the_chances_of_blocks_that_weigh_the_same(settings, before, budget):
    """They are twice a token's at the same budget, within their limits."""
    batch = Batch(
        TORCH, [(129, before + 129)], (1, 1), 32, sparse=SparseConfig(prefill=True, **settings)
    )
    batch.q.zero_()
    _, draws = run_prefill(batch)
    assert len(draws) == bool(budget)
    for drawn in draws:
        free, odds = drawn[0, 1:-6], min(max(flat_odds(before, 2 * budget), 1), 64)
        assert free[free > 0].unique().tolist() == [odds]
        assert (free > 0).sum().item() == pytest.approx(len(free) / odds, abs=3)


def test_each_query_of_a_batch_has_the_budget_of_its_own_context(path):
    """One request is past the floor, and the other is at it."""
    config = SparseConfig(exact_below=0, budget_share=0.4)
    batch = Batch(path, [(2, 6200), (1, 3100)], (2, 1), 32, sparse=config)
    batch.q[1:] = 0
    _, draws = check_sparse(batch)
    assert [int(each.max()) for each in draws[1:]] == [flat_odds(6200, 2480), flat_odds(3100, 1536)]
    assert flat_odds(6200, 1536) != flat_odds(6200, 2480) and flat_odds(3100, 2480) == 1


def test_each_query_block_has_the_budget_of_its_own_context(path):
    """Past the floor, a share gives other chances than the floor would."""
    config = SparseConfig(prefill=True, budget_share=1 / 4)
    batch = Batch(path, [(130, 50000)], (1, 1), 32, sparse=config)
    batch.q[:] = 0
    with_sinks = {"sinks": batch.q.new_tensor([11.5])}  # which take two thirds of the attention
    assert run_prefill(batch, **with_sinks)[1][0].max() == 2
    at_floor = oracle_sparse.Prefill(batch.q[:2], batch.k[0][:-128], SparseConfig(), **with_sinks)
    assert at_floor.draws().max() > 2


@pytest.mark.parametrize("share", [0, -0.1, 1 / 4097, 0.51, 16, True, "0.1", float("nan"), [0.1]])
def test_a_bad_share_is_refused(share):
    with pytest.raises(ValueError, match=r"budget_share must be a number from 1/4096 to 0\.5"):
        SparseConfig(budget_share=share)


def test_a_share_and_a_fixed_budget_exclude_each_other():
    with pytest.raises(ValueError, match="give it or budget_share, not both"):
        SparseConfig(budget=2048, budget_share=0.1)
    assert SparseConfig(prefill_budget=4096, budget_share=0.1).budget_share == 0.1


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        replace,
        lambda config: pickle.loads(pickle.dumps(config)),
        lambda config: SparseConfig(**json.loads(json.dumps(asdict(config)))),
        lambda config: eval(repr(config)),
    ],
    ids=["deepcopy", "replace", "pickle", "json", "repr"],
)
def test_an_unset_budget_stays_unset_in_a_copy(duplicate):
    """Engines pickle configs for their workers, and plans are shared by equal configs."""
    unset, fixed = SparseConfig(), SparseConfig(budget=2048)
    assert duplicate(unset) == unset != fixed == duplicate(fixed)
    assert len({unset, duplicate(unset), fixed, SparseConfig(prefill_budget=8192)}) == 3
    share = SparseConfig(local=4000, prefill=True, budget_share=Fraction(1, 8))
    assert duplicate(share) == share


def test_the_words_that_name_stored_pages():
    """A change of these words makes servers compute their approximate pages again."""
    config = ServerConfig.load({"sparse": "all", "local": 17000, "sink": 1}, None)
    assert config.method.describe() == (
        "sparse decode (approximate, drawn) at contexts of 17153 tokens or more: budget 1536, "
        "sink 1, local 17000; sparse prefill from 17281 tokens, budget "
        "33.33% of the context and at least 16384"
    )


@pytest.mark.parametrize(
    ("sizes", "decode", "prefill"),
    [
        ({}, "1536, sink", "33.33% of the context and at least 16384"),
        (
            {"budget_share": 0.25},
            "25.00% of the context and at least 1536",
            "50.00% of the context and",
        ),
        ({"budget": 2048}, "2048, sink", "33.33% of the context and"),
        ({"prefill_budget": 8192}, "1536, sink", "8192;"),
    ],
    ids=["unset", "share", "budget", "prefill_budget"],
)
def test_an_engines_settings_give_the_budgets_and_its_log_names_them(sizes, decode, prefill):
    settings = {"sparse": "all", **sizes}
    config = ServerConfig.load(settings, None)
    assert config == ServerConfig.load(None, json.dumps(settings))
    assert config.method.config == SparseConfig(prefill=True, **sizes)
    assert f"or more: budget {decode}" in describe(config)
    assert f"from {sizes.get('prefill_budget', 16384) + 1} tokens, budget {prefill}" in describe(
        config
    )
