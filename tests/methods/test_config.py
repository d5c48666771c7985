from types import SimpleNamespace

import pytest

from nsa_backend import NSAConfig, SparseConfig
from nsa_backend._methods.infllm import InfLLMConfig
from nsa_backend._serving.provenance import describe
from nsa_backend._serving.settings import ServerConfig


@pytest.mark.parametrize("settings", [None, {}, {"sparse": "auto"}, {"sparse": "off", "sink": 0}])
def test_exact_unless_asked(settings):
    config = ServerConfig.load(settings, None)
    assert config.method_for(layer=10, window=None).config is None
    assert describe(config) == "exact attention"


def test_flag_and_variable_mean_the_same():
    flag = {"sparse": "decode", "budget": 2048, "exact_layers": 1}
    variable = '{"exact_layers": 1, "sparse": "decode", "budget": 2048}'
    config = ServerConfig.load(flag, None)
    assert config == ServerConfig.load(None, variable) == ServerConfig.load(flag, variable)
    assert config.method_for(layer=1, window=None).config == SparseConfig(budget=2048)
    assert config.method_for(layer=0, window=None).config is None
    assert config.method_for(layer=5, window=4096).config is None


@pytest.mark.parametrize(
    ("flag", "variable", "message"),
    [
        (
            {"top_k": 1},
            None,
            "unknown field `top_k`. The keys are sparse, budget, sink, local, exact_below, prefill",
        ),
        ({"sparse": True}, None, "got `bool` - at `..sparse`.* are auto, decode, all, lossless"),
        ({"sparse": "decod"}, None, "'decod' - at `..sparse`.* are auto, decode, all, lossless"),
        ({"sparse": "lossless", "drafts": 0}, None, ">= 1 - at `..drafts`"),
        ({"sparse": "lossless", "drafts": 16}, None, "<= 15 - at `..drafts`"),
        ({"sparse": "lossless", "prefill_budget": 8192}, None, "leave out prefill_budget"),
        ({"sparse": "decode", "drafts": 3}, None, 'drafts is only for "sparse": "lossless"'),
        ({"prefill_budget": 1000}, None, "prefill_budget must be a multiple of 64"),
        ({"budget": "4096"}, None, "budget must be an integer"),
        ({"budget": 1000}, None, "budget must be a multiple of 64"),
        ({"budget_share": "1/16"}, None, "budget_share must be a number"),
        (None, '{"budget_share": 0.1, "budget": 4096}', "give it or budget_share, not both"),
        ({"local": 0}, None, "local must be an integer from 1"),
        ({"exact_layers": -1}, None, ">= 0 - at `..exact_layers`"),
        ({"exact_layers": True}, None, "Expected `int`, got `bool` - at `..exact_layers`"),
        ("decode", None, "Expected `object.*, got `str`"),
        (None, "{sparse: decode}", "NSA_ROCM is not valid JSON"),
        ({"sparse": "off"}, '{"sparse": "decode"}', "given twice and differ"),
    ],
)
def test_bad_settings_name_their_cause(flag, variable, message):
    with pytest.raises(ValueError, match=message):
        ServerConfig.load(flag, variable)


def test_only_true_turns_sparse_prefill_on():
    with pytest.raises(ValueError, match="prefill must be a bool"):
        SparseConfig(prefill="false")


def test_all_selects_in_prefill_too_and_says_so():
    config = ServerConfig.load({"sparse": "all", "prefill_budget": 2048, "exact_below": 0}, None)
    assert config.method.config == SparseConfig(exact_below=0, prefill=True, prefill_budget=2048)
    assert "sparse prefill from 2049 tokens, budget 2048; the other" in describe(config)


def nsa(**changes):
    sizes = dict(block_size=32, block_counts=8, window_size=128)
    return SimpleNamespace(model_type="nsa", **sizes | changes)


def minicpm(architecture="MiniCPMForCausalLM", **sparse_config):
    usual = dict(kernel_size=32, kernel_stride=16, block_size=64, use_nope=False, topk=16)
    return SimpleNamespace(architectures=[architecture], sparse_config=usual | sparse_config)


def resolved(checkpoint, **settings):
    return ServerConfig.load(settings, None).for_checkpoint(checkpoint)


@pytest.mark.parametrize(
    ("checkpoint", "settings", "selection", "line"),
    [
        (nsa(), {}, NSAConfig(32, 8, 128), "8 blocks of 32 with the first, previous and current"),
        (
            nsa(window_size=0),
            {"sparse": "auto", "force_current_only": True},
            NSAConfig(32, 8, 0, True),
            "NSA as trained: 8 blocks of 32 with the current forced, window 0",
        ),
        (minicpm(), {}, InfLLMConfig(topk=16), "48 blocks of 64 at contexts of 8192"),
        (
            minicpm(init_blocks=2, window_size=128, dense_len=-1),
            {},
            InfLLMConfig(16, 2, 128, -1),
            "InfLLM-V2 as trained: 18 blocks of 64 at contexts of 1153",
        ),
    ],
)
def test_a_checkpoint_runs_as_trained_in_every_layer(checkpoint, settings, selection, line):
    config = resolved(checkpoint, **settings)
    assert config.method_for(layer=0, window=None).config == selection
    assert line in describe(config)


@pytest.mark.parametrize("checkpoint", [minicpm(), minicpm("Other", use_nope=True)])
def test_off_runs_any_sparse_config_dense(checkpoint):
    assert resolved(checkpoint, sparse="off", budget=1024, exact_layers=0).method.config is None


def test_a_minicpm_with_no_sparse_config_is_dense():
    checkpoint = SimpleNamespace(architectures=["MiniCPMForCausalLM"], sparse_config=None)
    assert resolved(checkpoint).method.config is None
    assert resolved(checkpoint, sparse="decode").method.config == SparseConfig()


@pytest.mark.parametrize("checkpoint", [nsa(), minicpm()])
@pytest.mark.parametrize(
    ("key", "value"),
    [("sparse", "decode"), ("exact_layers", 2), ("budget", 4096), ("budget_share", 0.1)]
    + [(key, 64) for key in ("sink", "local", "exact_below")],
)
def test_settings_for_dense_checkpoints_are_refused_with_trained_ones(checkpoint, key, value):
    with pytest.raises(ValueError, match=f"for dense checkpoints .*{key}"):
        resolved(checkpoint, **{key: value})


@pytest.mark.parametrize(
    ("checkpoint", "settings", "message"),
    [
        (nsa(), {"sparse": "off"}, "no dense form"),
        (nsa(), {"force_current_only": 1}, "Expected `bool`.* at `..force_current_only`"),
        (nsa(block_size=128), {}, "block_size must be 16, 32 or 64"),
        (nsa(block_counts=None), {}, "block_counts.* must be from 4 to 128"),
        (nsa(window_size=None), {}, "window_size.* must be an integer"),
        (minicpm(), {"force_current_only": False}, "only for NSA"),
        (SimpleNamespace(), {"force_current_only": True}, "only for NSA"),
        (minicpm(kernel_size=64), {}, 'kernel_size must be 32, not 64. Set "sparse": "off"'),
        (minicpm(kernel_stride=32), {}, "kernel_stride must be 16"),
        (minicpm(block_size=32), {}, "block_size must be 64"),
        (minicpm(use_nope=True), {}, "use_nope must be False"),
        (minicpm(window_size=100), {}, "window_size must be a multiple of 64"),
        (minicpm(select_blocks=24), {}, "unknown key 'select_blocks'"),
        (minicpm("MiniCPMSALAForCausalLM"), {}, "is for MiniCPMForCausalLM, not .*SALA"),
    ],
)
def test_what_would_not_run_as_trained_is_refused_by_name(checkpoint, settings, message):
    with pytest.raises(ValueError, match=message):
        resolved(checkpoint, **settings)
