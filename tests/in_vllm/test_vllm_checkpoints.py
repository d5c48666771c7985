"""The configs of checkpoints that were trained sparse, and NSA's model class, with no server."""

import json
from types import SimpleNamespace

import pytest
from transformers import AutoConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.transformers_utils.config import get_config
from vllm.transformers_utils.configs.step5 import Step5Config

from nsa_backend._methods.nsa import NSA_DEFAULTS
from nsa_backend._serving.settings import ServerConfig
from nsa_vllm import _plugin
from nsa_vllm._model.attention import GatedAttention
from nsa_vllm._model.causal_lm import LlamaNSAForCausalLM, NSAForCausalLM


@pytest.mark.parametrize("mode", ["auto", "decode"])
@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (Step5Config(sparse_config={"topk": 512}), "step5 was trained with Step-5's sparse att"),
        (
            SimpleNamespace(architectures=["NewForCausalLM"], sparse_config={"topk": 64}),
            "NewForCausalLM was trained with the sparse attention of its sparse_config",
        ),
    ],
)
def test_another_kind_of_sparse_config_is_refused_as_what_it_is(checkpoint, message, mode):
    with pytest.raises(ValueError, match=message) as refusal:
        ServerConfig.load({"sparse": mode}, None).for_checkpoint(checkpoint)
    assert "InfLLM" not in str(refusal.value) and "dense" not in str(refusal.value)


def test_a_step5_with_its_sparse_attention_switched_off_is_dense():
    checkpoint = Step5Config(sparse_config={"enabled": False, "topk": 512})
    assert ServerConfig.load({}, None).for_checkpoint(checkpoint).method.config is None


def test_nsa_refuses_another_backend(monkeypatch):
    def choose_triton(layer):
        layer.attn_backend = SimpleNamespace(get_name=lambda: "TRITON_ATTN")

    monkeypatch.setattr(Attention, "__init__", choose_triton)
    with pytest.raises(ValueError, match=r"TRITON_ATTN cannot .* --attention-backend nsa_rocm"):
        GatedAttention()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden_act", "powlu"),
        ("attnres_block_size", 4),
        ("rope_theta", None),
        ("rope_scaling", {"rope_type": "linear", "factor": 2.0}),
        ("rope_scaling", {"type": "linear", "factor": 2.0}),
        ("partial_rotary_factor", 0.5),
    ],
)
def test_nsa_options_that_are_not_implemented_are_named(tmp_path, name, value):
    _plugin.register()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "nsa", name: value}))
    model = SimpleNamespace(hf_config=get_config(tmp_path, trust_remote_code=False))
    with pytest.raises(ValueError, match=name.replace("rope_scaling", "rope_type")):
        NSAForCausalLM(vllm_config=SimpleNamespace(model_config=model))


def test_our_nsa_config_is_used_beside_flash_linear_attentions(tmp_path):
    from fla.models.nsa import NSAConfig as Theirs
    from fla.modules import GatedMLP

    _plugin.register()
    AutoConfig.register("nsa", Theirs, exist_ok=True)  # as importing that package does
    (tmp_path / "config.json").write_text('{"model_type": "nsa"}')
    ours, theirs = get_config(tmp_path, trust_remote_code=False), Theirs()
    for name in NSA_DEFAULTS.keys() - {"intermediate_size"}:
        assert getattr(ours, name) == getattr(theirs, name), name

    Theirs(hidden_size=200, hidden_ratio=6, num_heads=12, num_kv_heads=None).save_pretrained(
        tmp_path
    )
    ours = get_config(tmp_path, trust_remote_code=False)
    assert ours.num_attention_heads == ours.num_key_value_heads == 12
    assert ours.intermediate_size == GatedMLP(200, 6).intermediate_size


@pytest.mark.parametrize("name", ["attn.k_scale", "attn.k_proj.k_scale"])
def test_an_nsa_checkpoints_cache_scales_reach_the_attention_layer(name):
    mapper = NSAForCausalLM.hf_to_vllm_mapper | QuantizationConfig.get_cache_scale_mapper()
    assert mapper.map_name(f"model.layers.0.{name}") == "model.layers.0.attn.attn.k_scale"


@pytest.mark.parametrize("name", ["self_attn.k_scale", "self_attn.k_proj.k_scale"])
def test_so_do_those_under_llamas_names(name):
    mapper = LlamaNSAForCausalLM.hf_to_vllm_mapper | QuantizationConfig.get_cache_scale_mapper()
    assert mapper.map_name(f"model.layers.0.{name}") == "model.layers.0.attn.attn.k_scale"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window_size": 0}, "SSA and FullAttn"),
        ({"inference_mode": "sparse"}, "SSA and FullAttn"),
        ({"attention_bias": True}, "attention_bias=False, not True"),
        ({"mlp_bias": True}, "mlp_bias=False, not True"),
        ({"hidden_act": "gelu"}, "hidden_act='silu', not 'gelu'"),
    ],
)
def test_other_models_that_call_themselves_llama_nsa_are_refused(tmp_path, changes, message):
    _plugin.register()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama-nsa", **changes}))
    model = SimpleNamespace(hf_config=get_config(tmp_path, trust_remote_code=False))
    with pytest.raises(ValueError, match=message):
        LlamaNSAForCausalLM(vllm_config=SimpleNamespace(model_config=model))
