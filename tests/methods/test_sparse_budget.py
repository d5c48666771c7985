"""A budget that is left unset follows the context, and one that is given stays as it is."""

import copy
import json
import pickle
from dataclasses import asdict, replace
from fractions import Fraction

import pytest

from conftest import TORCH
from methods.test_sparse import check_sparse
from methods.test_sparse_prefill import check_prompts
from nsa_backend import SparseConfig
from nsa_backend._serving.provenance import describe
from nsa_backend._serving.settings import ServerConfig
from support.batches import Batch
from support.selections import run_decode, run_prefill

SAMPLES = 256  # of each budget here, that many tokens are for the tail


@pytest.mark.parametrize(
    ("settings", "context", "budget"),
    [
        ({}, 8191, None),
        ({}, 8192, 2048),
        ({}, 33791, 2048),
        ({}, 33792, 2112),
        ({}, 131072, 8192),
        ({"budget": 2048}, 131072, 2048),
        ({"budget": 4096}, 8192, 4096),
        ({"budget_share": 0.25}, 20000, 4992),
        ({"budget_share": 1 / 4096}, 131072, 2048),
        ({"exact_below": 0}, 2048, None),
        ({"exact_below": 0}, 2049, 2048),
        ({"local": 2048}, 8192, 4352),  # twice the forced blocks
    ],
    ids=str,
)
def test_the_tokens_that_decode_reads(settings, context, budget):
    batch = Batch(TORCH, [(1, context)], (1, 1), 32, sparse=SparseConfig(**settings))
    _, choices = run_decode(batch)
    assert [int(each.kept.sum()) + SAMPLES for each in choices] == ([budget] if budget else [])


@pytest.mark.parametrize(
    ("settings", "before", "budget"),
    [
        ({}, 8191, None),
        ({}, 8192, 8192),
        ({}, 65536, 8192),
        ({}, 131072, 16384),
        ({"budget": 2048}, 131072, 16384),
        ({"prefill_budget": 8192}, 131072, 8192),
        ({"budget_share": 0.25}, 32768, 16384),
        ({"budget_share": 0.5}, 16384, 16320),  # one block is always dropped
    ],
    ids=str,
)
def test_the_tokens_that_prefill_reads(settings, before, budget):
    config = SparseConfig(prefill=True, **settings)
    _, lists = run_prefill(Batch(TORCH, [(129, before + 129)], (1, 1), 32, sparse=config))
    assert [64 * blocks.shape[1] for blocks in lists] == ([budget] if budget else [])


def test_each_query_of_a_batch_has_the_budget_of_its_own_context(path):
    """The verify step crosses to a larger budget, and the other request is at the floor."""
    config = SparseConfig(exact_below=0, budget_share=path.size(1 / 2, None))
    context = path.size(4352, 65536)
    _, choices = check_sparse(Batch(path, [(2, context), (1, 2100)], (2, 1), 32, sparse=config))
    larger = path.size(2176, 4096)
    assert [int(each.kept.sum()) + SAMPLES for each in choices] == [larger - 64, larger, 2048]


def test_each_query_block_has_the_budget_of_its_own_context(path):
    """The second of the chunk's query blocks keeps one more block than the first."""
    config = SparseConfig(prefill=True, budget_share=1 / 4)
    check_prompts(Batch(path, [(258, 16384 + 386)], (1, 1), 32, sparse=config, runs=True))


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


def test_the_floor_of_an_unset_budget_follows_a_change_of_local():
    assert replace(SparseConfig(local=4000), local=256) == SparseConfig()


def test_the_words_that_name_stored_pages():
    """Pages that a server of the last release stored are found by them."""
    config = ServerConfig.load({"sparse": "all", "local": 5000, "sink": 1}, None)
    assert config.method.describe() == (
        "sparse decode (approximate) at contexts of 10369 tokens or more: budget 6.25% of the "
        "context and at least 10368, sink 1, local 5000; sparse prefill from 10625 tokens, budget "
        "12.50% of the context and at least 10624"
    )


@pytest.mark.parametrize(
    ("sizes", "decode", "prefill"),
    [
        ({}, "6.25% of the context and at least 2048", "12.50% of the context and at least 8192"),
        ({"budget_share": 0.125}, "12.50% of the context and", "25.00% of the context and"),
        ({"budget": 2048}, "2048, sink", "12.50% of the context and"),
        ({"prefill_budget": 8192}, "6.25% of the context and", "8192;"),
    ],
    ids=["unset", "share", "budget", "prefill_budget"],
)
def test_an_engines_settings_give_the_budgets_and_its_log_names_them(sizes, decode, prefill):
    settings = {"sparse": "all", **sizes}
    config = ServerConfig.load(settings, None)
    assert config == ServerConfig.load(None, json.dumps(settings))
    assert config.method.config == SparseConfig(prefill=True, **sizes)
    assert f"or more: budget {decode}" in describe(config)
    assert f"from 8193 tokens, budget {prefill}" in describe(config)
