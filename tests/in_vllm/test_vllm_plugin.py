"""What vLLM meets as it loads the plugin, whether or not the backend is chosen."""

import importlib
import logging
import pickle
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from vllm import ModelRegistry, plugins

from nsa_vllm import _checked, _plugin


@pytest.mark.slow
def test_the_name_unpickles_before_plugins_load():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).name)"
    done = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(_plugin.register()), capture_output=True
    )
    assert done.stdout.split()[-1] == b"NSA_ROCM", done.stderr


@pytest.mark.parametrize("name", ["cuda", "rocm", "cpu"])
def test_the_host_platform_yields_to_any_other(name):
    with (
        mock.patch.dict("vllm.platforms.builtin_platform_plugins", {name: lambda: "some.Platform"}),
        mock.patch.dict("os.environ", clear=True) as environment,
    ):
        assert _plugin.host_platform() is None
        assert not environment


def test_the_host_platform_does_not_hide_a_gpu_that_vllm_missed(monkeypatch):
    with (
        mock.patch.dict("vllm.platforms.builtin_platform_plugins", clear=True),
        mock.patch.dict("os.environ", clear=True) as environment,
    ):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        assert _plugin.host_platform() is None
        assert not environment
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        assert _plugin.host_platform().endswith("HostPlatform")


def test_a_vllm_that_the_plugin_cannot_register_with_still_loads_its_plugins(monkeypatch):
    monkeypatch.delattr("vllm.v1.attention.backends.registry.register_backend")
    monkeypatch.setattr(plugins, "plugins_loaded", False)
    with mock.patch.object(logging.getLogger("vllm.nsa_rocm"), "warning") as warn:
        plugins.load_general_plugins()
    text, *values = warn.call_args.args
    assert re.search(r"could not register .*register_backend.* Install vLLM", text % tuple(values))


@pytest.mark.parametrize(
    ("configs", "models"), [({"nsa": "theirs"}, {}), ({}, {"NSAForCausalLM": "theirs"})]
)
def test_another_plugins_nsa_model_is_left_alone(monkeypatch, configs, models):
    configs, models = configs | {"llama-nsa": "theirs"}, dict(models)
    before = dict(configs), dict(models)
    monkeypatch.setattr("vllm.transformers_utils.config._CONFIG_REGISTRY", configs)
    monkeypatch.setattr(ModelRegistry, "models", models)
    _plugin._register_models()
    assert (configs, models) == before


def test_a_missing_api_is_named(monkeypatch):
    importlib.reload(_checked)
    monkeypatch.delattr("vllm.v1.attention.backend.AttentionBackend.customize_spec")
    with pytest.raises(RuntimeError, match=r"AttentionBackend\.customize_spec.*Install vLLM 0\.35"):
        importlib.reload(_checked)
