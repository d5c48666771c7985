from types import SimpleNamespace

import pytest

from nsa_backend import SparseConfig
from nsa_backend._settings import ServerConfig


@pytest.mark.parametrize("settings", [None, {}, {"sparse": "auto"}, {"sparse": "off", "sink": 0}])
def test_exact_unless_asked(settings):
    config = ServerConfig.load(settings, None)
    assert config.selection_for(layer=10, window=None) is None
    assert config.describe() == "exact attention"


def test_flag_and_variable_mean_the_same():
    flag = {"sparse": "decode", "budget": 2048, "exact_layers": 1}
    variable = '{"exact_layers": 1, "sparse": "decode", "budget": 2048}'
    config = ServerConfig.load(flag, None)
    assert config == ServerConfig.load(None, variable) == ServerConfig.load(flag, variable)
    assert config.selection_for(layer=1, window=None) == SparseConfig(budget=2048)
    assert config.selection_for(layer=0, window=None) is None
    assert config.selection_for(layer=5, window=4096) is None


@pytest.mark.parametrize(
    ("flag", "variable", "message"),
    [
        (
            {"top_k": 1},
            None,
            "'top_k'; the keys are sparse, budget, sink, local, exact_below, exact_l",
        ),
        ({"sparse": True}, None, "True is not a mode; the modes are auto, decode, off"),
        ({"sparse": "all"}, None, "'all' is not supported yet"),
        ({"budget": "4096"}, None, "budget must be an integer"),
        ({"budget": 1000}, None, "budget must be a multiple of 64"),
        ({"budget": 320}, None, "cannot hold sink 64 and local 256, whose blocks take up to 384"),
        ({"local": 0}, None, "local must be an integer from 1"),
        ({"exact_layers": -1}, None, "exact_layers must be an integer from 0"),
        ({"exact_layers": True}, None, "exact_layers must be an integer"),
        ("decode", None, "expected an object"),
        (None, "{sparse: decode}", "NSA_ROCM is not valid JSON"),
        ({"sparse": "off"}, '{"sparse": "decode"}', "given twice and differ"),
    ],
)
def test_bad_settings_name_their_cause(flag, variable, message):
    with pytest.raises(ValueError, match=message):
        ServerConfig.load(flag, variable)


def test_selection_in_prefill_is_refused():
    with pytest.raises(NotImplementedError, match="prefill"):
        SparseConfig(prefill=True)


def test_checkpoints_that_were_trained_sparse_do_not_run_dense_unasked():
    minicpm = SimpleNamespace(model_type="minicpm", sparse_config={"topk": 64})
    with pytest.raises(ValueError, match="InfLLM-V2"):
        ServerConfig().check_checkpoint(minicpm)
    ServerConfig("off").check_checkpoint(minicpm)
    with pytest.raises(ValueError, match="NSA checkpoints"):
        ServerConfig("off").check_checkpoint(SimpleNamespace(model_type="nsa"))
