"""`nsa-rocm inspect --model`, on the shapes of models that people serve."""

import copy
import itertools
import json

import pytest
import transformers

from nsa_backend._cli import main
from nsa_backend._tools.harness.latent_layers import LatentLayer, latent_launches
from nsa_backend._tools.harness.model_options import max_length, traits_of
from nsa_kernels.common.gpus import KNOWN_GPUS
from nsa_kernels.configs.shipped import AMD_TARGETS

pytestmark = pytest.mark.compiles
in_sweep = pytest.mark.sweep

LLAMA = transformers.LlamaConfig(max_position_embeddings=1 << 17)
M_ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
GEMMA_4 = dict(  # 31B
    num_hidden_layers=60,
    num_attention_heads=32,
    num_key_value_heads=16,
    head_dim=256,
    global_head_dim=512,
    num_global_key_value_heads=4,
    attention_k_eq_v=True,
    sliding_window=1024,
    use_bidirectional_attention="vision",
)


def config_of(kind, heads, kv_heads, dim, **more):
    sizes = dict(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=dim)
    sizes["max_position_embeddings"] = 1 << 17
    return transformers.AutoConfig.for_model(kind, hidden_size=heads * dim, **sizes, **more)


# Each has its config, its GPUs, and the kinds of layer that a GPU then has.
MODELS = {
    "SmolLM2-135M": (config_of("llama", 9, 3, 64), 1, ["9/3 heads of 64, pages of 64"]),
    "Llama-3.1-8B": (config_of("llama", 32, 8, 128), 1, ["32/8 heads of 128, pages of 64"]),
    "Llama-3.1-70B": (config_of("llama", 64, 8, 128), 8, ["8/1 heads of 128, pages of 64"]),
    "Qwen3-32B": (config_of("qwen3", 64, 8, 128), 1, ["64/8 heads of 128, pages of 64"]),
    "gpt-oss-120b": (
        transformers.GptOssConfig(),
        1,
        [
            "64/8 heads of 64, pages of 64, window 128, sinks",
            "64/8 heads of 64, pages of 64, sinks",
        ],
    ),
    "Gemma-2-9B": (
        config_of("gemma2", 16, 8, 256),
        1,
        [
            "16/8 heads of 256, pages of 64, window 4096, softcap",
            "16/8 heads of 256, pages of 64, softcap",
        ],
    ),
    "Gemma-4-31B": (
        transformers.Gemma4Config(text_config=GEMMA_4),
        1,
        ["32/16 heads of 256, pages of 64, window 1024, spans", "32/4 heads of 512, pages of 128"],
    ),
}


@pytest.fixture
def inspect(tmp_path, capsys, monkeypatch):
    def run(config, *arguments, arch="gfx942", sparse="auto"):
        config.save_pretrained(tmp_path)
        monkeypatch.setenv("NSA_ROCM", json.dumps({"sparse": sparse}))
        status = main(["inspect", "--arch", arch, "--model", str(tmp_path), "--json", *arguments])
        report = json.loads(capsys.readouterr().out)
        assert {row["name"]: row["faults"] for row in report["launches"] if row["faults"]} == {}
        assert status == 0
        return report["layers"], [row["name"] for row in report["launches"]]

    return run


def each_model_on_each_target_and_cache():
    in_ci = {("gfx942", "Llama-3.1-8B", "fp8"), ("gfx950", "Gemma-4-31B", "bf16")}
    for setup in itertools.product(AMD_TARGETS, MODELS, ["bf16", "fp8"]):
        yield pytest.param(*setup, marks=[] if setup in in_ci else [pytest.mark.sweep])


@pytest.mark.parametrize(("arch", "model", "cache"), list(each_model_on_each_target_and_cache()))
def test_a_model_keeps_the_rules(inspect, arch, model, cache):
    config, ranks, kinds = MODELS[model]
    arguments = "-tp", str(ranks), "--kv-cache-dtype", "fp8" if cache == "fp8" else "auto"
    exact_variants = {"write", "prefix", "plan", "prefill", "decode", "shared", "merge"}
    if cache == "fp8":
        exact_variants |= {"place", "dequantize", "widened"}

    layers, names = inspect(config, *arguments, arch=arch)
    assert layers == [f"{kind}, exact" for kind in kinds]
    assert {name.split("-")[0] for name in names} == exact_variants
    assert all(f"-{cache}" in name for name in names)

    layers, names = inspect(config, *arguments, arch=arch, sparse="decode")
    assert layers[0] == f"{kinds[0]}, exact" and layers[-1] == f"{kinds[-1]}, sparse"
    sparse_variants = {"summarise", "total", "sparse_decode"}
    assert {name.split("-")[0] for name in names} == exact_variants | sparse_variants


@pytest.mark.sweep
@pytest.mark.parametrize("arch", AMD_TARGETS)
@pytest.mark.parametrize(
    "shape",
    [
        ("qwen2", 28, 4, 128),
        ("qwen2_moe", 16, 16, 128),
        ("qwen3_moe", 32, 4, 128),
        ("mistral", 32, 8, 128),
        ("gemma3_text", 32, 16, 128),
        ("phi3", 32, 32, 96),
        ("granite", 32, 8, 128),
        ("glm4", 32, 2, 128),
    ],
    ids=lambda shape: shape[0],
)
def test_a_family_keeps_the_rules(inspect, arch, shape):
    """The rest of the shapes in docs/models.md."""
    config = config_of(*shape)
    if shape[0] == "mistral":
        config.sliding_window = None
    layers, _ = inspect(config, arch=arch, sparse="decode")
    assert all(layer.startswith("{}/{} heads of {},".format(*shape[1:])) for layer in layers)
    assert layers[0].endswith("exact") and layers[-1].endswith("sparse")


QWEN3_5 = transformers.Qwen3_5Config(text_config={"mamba_ssm_dtype": "float32"})
QWEN3_5_MOE = transformers.Qwen3_5MoeConfig(text_config={"mamba_ssm_dtype": "float32"})
NEMOTRON_H = transformers.NemotronHConfig(max_position_embeddings=1 << 17)
GEMMA_4_HEAD = GEMMA_4 | dict(num_hidden_layers=4, use_bidirectional_attention=None)
GEMMA_4_HEAD |= dict(hidden_size_per_layer_input=0, vocab_size_per_layer_input=0)
# Each has its config, and the shape of its last layer. An MTP head with no entry has the model's.
SHIPPED = {
    "Qwen3.5": (QWEN3_5, "16/4 heads of 256"),
    "Qwen3.5-MoE": (QWEN3_5_MOE, "16/2 heads of 256"),
    "Nemotron-H": (NEMOTRON_H, "32/8 heads of 128"),
    "MiniMax-M2": (transformers.MiniMaxM2Config(), "48/8 heads of 128"),
    "Gemma-4": (MODELS["Gemma-4-31B"][0], "32/4 heads of 512"),
    "Gemma-4-MTP": (
        transformers.Gemma4AssistantConfig(text_config=GEMMA_4_HEAD),
        "32/4 heads of 512",
    ),
    "gpt-oss": (transformers.GptOssConfig(), "64/8 heads of 64"),
    "gpt-oss-EAGLE-3": (config_of("llama", 64, 8, 64, num_hidden_layers=1), "64/8 heads of 64"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("arch", AMD_TARGETS)
@pytest.mark.parametrize("model", SHIPPED)
def test_a_model_that_verifies_drafts_keeps_the_rules(inspect, model, arch, cache):
    """The lossless mode has each global layer both exact and sparse, in pages with summaries."""
    config, shape = SHIPPED[model]
    arguments = "--speculative-tokens", "3", "--kv-cache-dtype", cache
    for sparse, kinds in ("off", {"exact"}), ("lossless", {"exact", "sparse"}):
        layers, _ = inspect(config, *arguments, arch=arch, sparse=sparse)
        assert {layer.split(", ")[-1] for layer in layers if layer.startswith(shape)} == kinds


@pytest.mark.sweep
@pytest.mark.parametrize(("ranks", "cache", "sparse"), [(1, "auto", "off"), (2, "fp8", "decode")])
@pytest.mark.parametrize(
    ("config", "architecture"),
    [
        (QWEN3_5, "Qwen3_5ForConditionalGeneration"),
        (QWEN3_5_MOE, "Qwen3_5MoeForConditionalGeneration"),
        (transformers.Qwen3NextConfig(), "Qwen3NextForCausalLM"),
        (NEMOTRON_H, "NemotronHForCausalLM"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hybrids_page_size_is_the_one_that_vllm_chooses(
    inspect, tmp_path, monkeypatch, config, architecture, ranks, cache, sparse
):
    from vllm import EngineArgs
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    from nsa_vllm._backend import NSARocmBackend

    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
    (config := copy.deepcopy(config)).architectures = [architecture]
    arguments = "-tp", str(ranks), "--kv-cache-dtype", cache, "--speculative-tokens", "3"
    layers, _ = inspect(config, *arguments, "--only", "merge", sparse=sparse)
    served = EngineArgs(
        str(tmp_path),
        skip_tokenizer_init=True,
        language_model_only=True,
        dtype="bfloat16",
        block_size=64,
        tensor_parallel_size=ranks,
        distributed_executor_backend="mp",
        kv_cache_dtype=cache,
        speculative_config={"method": "ngram", "num_speculative_tokens": 3},
    ).create_engine_config()
    current_platform._align_hybrid_block_size(served, NSARocmBackend)
    assert f"pages of {served.cache_config.block_size}," in layers[-1]


def test_a_hybrid_whose_states_are_unknown_asks_for_its_page_size(tmp_path, capsys):
    transformers.Lfm2Config(full_attn_idxs=[2]).save_pretrained(tmp_path)
    assert main(["inspect", "--arch", "gfx942", "--model", str(tmp_path), "--only", "merge"]) == 0
    assert "give it as --block-size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (transformers.BloomConfig(hidden_size=512), ["8/8 heads of 64, pages of 16, alibi"]),
        (transformers.FalconConfig(), ["71/1 heads of 64, pages of 16"]),
        (transformers.MistralConfig(), ["32/8 heads of 128, pages of 16, window 4096"]),
        (transformers.Qwen2Config(sliding_window=99), ["32/32 heads of 128, pages of 16"]),
        (transformers.Qwen3NextConfig(), ["16/2 heads of 256, pages of 544"]),
        (transformers.BertConfig(), ["12/12 heads of 64, uncached, bidirectional"]),
        (
            transformers.Gemma3Config(),
            [
                "8/4 heads of 256, pages of 16, window 4096, spans",
                "8/4 heads of 256, pages of 16, spans",
            ],
        ),
        (
            transformers.WhisperConfig(),
            [
                "6/6 heads of 64, pages of 16",
                "6/6 heads of 64, uncached, bidirectional",
                "6/6 heads of 64, pages of 16, bidirectional",
            ],
        ),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_the_layers_of_other_families(inspect, config, layers):
    found, _ = inspect(config, "--block-size", "16", "--only", "merge")
    assert found == [f"{layer}, exact" for layer in layers]


def test_only_global_layers_select(inspect):
    layers, _ = inspect(transformers.Llama4TextConfig(), "--only", "merge", sparse="decode")
    shape = "40/8 heads of 128, pages of 64"
    assert layers == [f"{shape}, chunked, exact", f"{shape}, sparse"]


def test_drafts_make_taller_tiles(inspect):
    config = MODELS["Llama-3.1-8B"][0]
    _, names = inspect(
        config, "--speculative-tokens", "4", "--dtype", "float16", "--only", "decode"
    )
    # Alone and sharing, for a step of drafts and for one of turns.
    assert names == [f"decode-h128-fp16-r{rows}" for rows in ("32", "32.2", "64", "64.2")]


@pytest.mark.parametrize("arch", [AMD_TARGETS[0], pytest.param(AMD_TARGETS[1], marks=in_sweep)])
@pytest.mark.parametrize("cache", ["auto", pytest.param("fp8", marks=in_sweep)])
@pytest.mark.parametrize(
    ("config", "method", "variants"),
    [
        (transformers.DeepseekV3Config(), "exact", {"mla", "mla_shared", "mla_prefill"}),
        (transformers.DeepseekV32Config(), "DSA of 2048 keys", {"dsa", "index_score"}),
    ],
    ids=["DeepSeek-V3", "DeepSeek-V3.2"],
)
def test_latent_attention_on_8_gpus(inspect, config, method, variants, cache, arch):
    options = "-tp", "8", "--speculative-tokens", "1", "--kv-cache-dtype", cache
    layers, names = inspect(config, *options, arch=arch)
    assert layers == [f"16 heads over latents of 512 + 64, pages of 64, {method}"]
    assert {name.split("-")[0] for name in names} >= variants


@pytest.mark.parametrize(
    ("config", "arguments", "sparse", "words"),
    [
        (transformers.DeepseekV3Config(), [], "decode", "has latent attention"),
        (transformers.DeepseekV3Config(kv_lora_rank=384), [], "auto", "a latent of 384"),
        (transformers.LlamaConfig(), ["--block-size", "24"], "auto", "a multiple of 16, not 24"),
        (LLAMA, ["--block-size", "16"], "decode", "a multiple of 64, not 16"),
        (transformers.LlamaConfig(), [], "fast", "Invalid enum value 'fast'"),
        (LLAMA, ["--block-size", str(1 << 40)], "auto", "the limit is 65536"),
        (LLAMA, ["--max-model-len", "131073"], "auto", "the model takes 131072"),
        (transformers.LlamaConfig(max_position_embeddings=1 << 25), [], "auto", "at most 16777216"),
        (transformers.LlamaConfig(num_hidden_layers=10**9), [], "auto", "the limit is 4096"),
        (config_of("llama", 8, 8, 36), [], "decode", "a multiple of 8, not 36"),
        (config_of("llama", 8, 8, 64, canvas_length=256), [], "decode", "a diffusion model"),
        (config_of("llama", 8, 8, 64, param_sink_number=128), [], "decode", "static sink tokens"),
        (transformers.Gemma3Config(), [], "all", "image tokens also attend to later ones"),
        (transformers.Qwen3NextConfig(), [], "lossless", "state-space layers"),
        (transformers.Llama4TextConfig(), [], "lossless", "chunked local attention"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_server_refuses_is_refused(inspect, capsys, config, arguments, sparse, words):
    with pytest.raises(SystemExit, match="2"):
        inspect(config, *arguments, sparse=sparse)
    assert words in capsys.readouterr().err


def test_beside_a_draft_head_the_lossless_mode_takes_a_hybrid(inspect):
    arguments = "--speculative-tokens", "3", "--only", "merge"
    layers, _ = inspect(transformers.Qwen3NextConfig(), *arguments, sparse="lossless")
    assert layers == [f"16/2 heads of 256, pages of 576, {kind}" for kind in ("exact", "sparse")]


def test_the_advice_of_a_refusal_can_be_followed(inspect):
    arguments = "--language-model-only", "--only", "merge"
    layers, _ = inspect(transformers.Gemma3Config(), *arguments, sparse="all")
    assert layers[-1] == "8/4 heads of 256, pages of 64, sparse"


def test_a_server_that_could_never_select_is_exact(inspect):
    arguments = "--max-model-len", "2048", "--block-size", "16", "--only", "merge"
    layers, _ = inspect(LLAMA, *arguments, sparse="decode")
    assert layers == ["32/32 heads of 128, pages of 16, exact"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("config", "architecture"),
    [
        (LLAMA, "LlamaForCausalLM"),
        (LLAMA, "LlamaForSequenceClassification"),
        (config_of("llama", 8, 8, 64, rope_parameters=LINEAR_ROPE), "LlamaForCausalLM"),
        (transformers.Gemma3Config(), "Gemma3ForConditionalGeneration"),
        (transformers.Qwen3NextConfig(), "Qwen3NextForCausalLM"),
        (transformers.Llama4TextConfig(), "Llama4ForCausalLM"),
        (transformers.Qwen2VLConfig(rope_parameters=M_ROPE), "Qwen2VLForConditionalGeneration"),
        (transformers.BertConfig(), "BertModel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_models_traits_are_those_that_vllm_finds(tmp_path, monkeypatch, config, architecture):
    from vllm.config import ModelConfig
    from vllm.model_executor.models import registry

    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
    (config := copy.deepcopy(config)).architectures = [architecture]
    config.save_pretrained(tmp_path)
    served = ModelConfig(str(tmp_path), skip_tokenizer_init=True)
    ours = traits_of(config, language_model_only=False)._asdict()
    assert ours == {name: getattr(served, name) for name in ours}
    assert max_length(config.get_text_config()) == served.max_model_len


@in_sweep
@pytest.mark.parametrize("arch", AMD_TARGETS)
@pytest.mark.parametrize("ranks", ["8", "1"])
def test_the_packed_format_of_dsa(inspect, arch, ranks):
    options = "-tp", ranks, "--kv-cache-dtype", "fp8_ds_mla"
    _, names = inspect(transformers.DeepseekV32Config(), *options, arch=arch)
    assert {name.split("-")[0] for name in names} >= {"packed_write", "dsa"}


@in_sweep
@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_hy4_is_inspected_with_its_sinks(inspect, arch):
    config = transformers.HYV4Config(learnable_sink=True)
    launches = latent_launches(KNOWN_GPUS[arch], LatentLayer.of(config, heads=8))
    score_mods = [x for launch in launches for x in launch.arguments if hasattr(x, "sinks")]
    assert score_mods and all(each.sinks is not None for each in score_mods)
    assert any(name.startswith("dsa") for name in inspect(config, "-tp", "8", arch=arch)[1])
