"""What a server says of its settings: those that do nothing, and the layers that select."""

from types import SimpleNamespace

import pytest

from nsa_backend._serving import EXACT, ServerConfig, forces_exact
from nsa_backend._serving.provenance import describe, describe_pages, idle_keys, repeated_keys

SLIDING, FULL = "sliding_attention", "full_attention"


def served(settings, max_len=32768, window=None, **checkpoint):
    checkpoint = SimpleNamespace(**{"num_hidden_layers": 8} | checkpoint)
    return ServerConfig.load(settings, None).for_model(checkpoint, max_len, window)


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ({"budget": 2048}, ['budget: set "sparse": "decode"']),
        ({"sparse": "off", "sink": 0, "exact_layers": 1}, ["sink", "exact_layers"]),
        ({"sparse": "decode", "prefill_budget": 4096}, ['prefill_budget: set "sparse": "all"']),
        ({"sparse": "all", "budget": 2048, "prefill_budget": 4096}, []),
        ({"sparse": "lossless", "budget": 2048}, []),
    ],
)
def test_a_key_that_does_nothing_is_named(settings, warnings):
    found = idle_keys(ServerConfig.load(settings, None))
    for line, expected in zip(found, warnings, strict=True):
        assert f"ignores {expected}" in line


def test_a_key_that_is_given_twice_is_named():
    (line,) = repeated_keys('{"nsa_rocm": {"sink": 0, "local": 9, "sink": 64}, "a": 1, "a": 2}')
    assert "last of 2 values of sink" in line
    assert repeated_keys("nsa_rocm") == repeated_keys("[" * 100_000) == []


def test_a_draft_head_drafts_for_the_lossless_mode_alone():
    """It selects even if the model's layers could not, and its server's pages are like no other."""
    checkpoint = SimpleNamespace(num_hidden_layers=8)
    settings = ServerConfig.load({"sparse": "lossless"}, None).beside_head("MTP")
    config = settings.for_model(checkpoint, 32768, window=128)
    assert (config.drafts, config.approximates, config.method.selects) == (0, False, True)
    assert describe(config).startswith("exact attention (lossless); the MTP head's drafts use spa")
    assert describe_pages(config, 64).endswith(
        "summaries for the draft head alone, exact attention"
    )
    too_short = settings.for_model(checkpoint, 8191, None)
    assert not too_short.head and "nothing can select" in describe(too_short)
    sparse = ServerConfig.load({"sparse": "decode"}, None)
    assert sparse.beside_head("MTP") == sparse


def test_yamls_off_is_exact():
    assert ServerConfig.load({"sparse": False}, None) == ServerConfig.load({"sparse": "off"}, None)


@pytest.mark.parametrize("depth", [900, 100_000])
def test_deep_nesting_is_refused(depth):
    with pytest.raises(ValueError, match=r"NSA_ROCM is not valid JSON|bad nsa_rocm settings"):
        ServerConfig.load(None, '{"budget": ' + "[" * depth + "]" * depth + "}")


@pytest.mark.parametrize("mode", ["decode", "all", "lossless"])
@pytest.mark.parametrize(
    ("settings", "model", "reason"),
    [
        ({}, {"max_len": 8191}, "a context of 8192 tokens, and the longest is 8191"),
        ({"budget": 512, "exact_below": 0}, {"max_len": 512}, "a context of 513 tokens"),
        ({"exact_layers": 99}, {}, "exact_layers 99 covers"),
        ({}, {"window": 4096}, "every layer has a window"),
        ({}, {"window": 128, "layer_types": [SLIDING] * 8}, "every layer has a window"),
        ({"exact_layers": 1}, {"window": 128, "layer_types": [FULL, SLIDING]}, "exact_layers 1"),
    ],
)
def test_where_nothing_can_select_there_are_no_summaries(mode, settings, model, reason):
    config = served({"sparse": mode, **settings}, **model)
    assert (config.method, config.drafts) == (EXACT, 0)
    assert describe(config).startswith("exact attention") and reason in describe(config)
    assert not forces_exact({"nsa_rocm_exact": True}, config)


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        ({"max_len": 8192}, "layers 2 to 7,"),
        ({"window": 128, "layer_types": [SLIDING, FULL] * 4}, "layers 3, 5, 7,"),
        ({"layer_types": [SLIDING] * 4}, "layers 2, 3,"),  # the engine has turned the window off
        ({"layer_types": ["mamba", "linear_attention", "mamba", "attention"]}, "layer 3,"),
    ],
)
def test_the_layers_that_select_are_named(model, layers):
    assert f"; in {layers}" in describe(served({"sparse": "decode"}, **model))


def test_a_checkpoint_that_was_trained_sparse_has_no_exact_request():
    config = served({}, model_type="nsa", block_size=32, block_counts=8, window_size=128)
    assert not forces_exact({"nsa_rocm_exact": False}, config)
    with pytest.raises(ValueError, match="is for dense checkpoints"):
        forces_exact({"nsa_rocm_exact": True}, config)
