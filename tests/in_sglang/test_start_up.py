"""SGLang's own resolution of its arguments, with the plugin loaded."""

import sys

import pytest
import transformers
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from nsa_backend._methods.infllm import InfLLMConfig
from nsa_backend._tools.engines.server import ServerError
from nsa_sglang import _support
from support.models import TINY, checkpoint
from support.models_trained import minicpm_checkpoint

pytestmark = pytest.mark.host

SPARSE = '{"sparse": "decode", "budget": 512, "exact_below": 0, "exact_layers": 0}'


@pytest.fixture
def resolve(tmp_path, tmp_path_factory, monkeypatch):
    load_plugins()

    def run(*arguments, settings="", kind="qwen3", backend="nsa_rocm", **config):
        monkeypatch.setenv("NSA_ROCM", settings)
        folder = tmp_path
        if kind is not None:
            folder = tmp_path_factory.mktemp(kind)  # SGLang reads a folder's config only once
            transformers.AutoConfig.for_model(kind, **TINY | config).save_pretrained(folder)
        ours = [f"--model-path={folder}", "--device=cpu", f"--attention-backend={backend}"]
        (given := prepare_server_args([*ours, "--host=127.0.0.1", *arguments])).resolve_once()
        return resolving_view(given)

    return run


QWEN = {"architectures": ["Qwen3ForCausalLM"]}


def test_the_page_size_is_64_unless_given_or_another_backend_is_chosen(resolve):
    assert resolve(**QWEN).page_size == 64
    assert resolve("--page-size=16", **QWEN).page_size == 16
    assert resolve(backend="torch_native", settings="not json", **QWEN).page_size == 1


def test_a_model_whose_cache_cannot_be_paged_keeps_sglangs_page_size(resolve):
    hybrid = dict(
        kind="lfm2", architectures=["Lfm2ForCausalLM"], layer_types=["conv", "full_attention"]
    )
    assert resolve(**hybrid).page_size == 1
    with pytest.raises(ValueError, match="--disable-radix-cache"):
        resolve(settings=SPARSE, **hybrid)
    assert resolve("--disable-radix-cache", settings=SPARSE, **hybrid).page_size == 64

    windows = dict(kind="gpt_oss", architectures=["GptOssForCausalLM"], sliding_window=40)
    assert resolve(layer_types=2 * ["sliding_attention"], **windows).page_size == 1


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--speculative-algorithm=NGRAM", "trees: give --speculative-ngram-max-bfs-breadth 1"),
        ("--speculative-algorithm=DFLASH", "STANDALONE, and not DFLASH"),
        ("--enable-unified-memory", "--enable-unified-memory, as it moves pages"),
        ("--dcp-size=2", "needs --dcp-size 1"),
        ("--kv-cache-dtype=int8", "--kv-cache-dtype"),
    ],
)
def test_what_is_never_supported(resolve, argument, message):
    with pytest.raises(ValueError, match=message):
        resolve(argument, **QWEN)


def test_every_refused_flag_is_one_of_sglangs(resolve):
    arguments = resolve(**QWEN)
    for name in *_support._NEVER, *_support._ONLY_ONE, *_support._CACHE_TIERS:
        assert getattr(arguments, name) in (None, False, 1)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--enable-lmcache", "--enable-lmcache would fill pages"),
        ("--hicache-storage-backend=file", "would keep keys that selection computed"),
        ("--prefill-attention-backend=torch_native", "the torch_native backend would fill pages"),
        ("--page-size=16", "pages of a multiple of 64, not 16. Give --page-size 64"),
    ],
)
def test_what_only_exact_attention_supports(resolve, argument, message):
    resolve(argument, **QWEN)
    with pytest.raises(ValueError, match=message):
        resolve(argument, settings=SPARSE, **QWEN)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_disaggregation_needs_exact_prompts(resolve, role):
    resolve(argument := f"--disaggregation-mode={role}", settings=SPARSE, **QWEN)
    with pytest.raises(ValueError, match="--disaggregation-mode prompts must be exact"):
        resolve(argument, settings=SPARSE.replace("decode", "all"), **QWEN)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_disaggregation_refuses_a_trained_checkpoint(resolve, tmp_path, role):
    minicpm_checkpoint(tmp_path, InfLLMConfig())
    with pytest.raises(ValueError, match="--disaggregation-mode prompts must be exact"):
        resolve(f"--disaggregation-mode={role}", kind=None)


def test_mla_is_refused_with_the_name_of_sglangs_own_nsa(resolve):
    with pytest.raises(ValueError, match=r"DeepSeek-style MLA in vLLM alone.* nsa is now dsa"):
        resolve(kind="deepseek_v3", architectures=["DeepseekV3ForCausalLM"])


def test_gemma4_is_refused_only_where_its_images_attend_both_ways(resolve, tmp_path):
    text = TINY | {"use_bidirectional_attention": "vision"}
    architectures = ["Gemma4ForConditionalGeneration"]
    config = transformers.Gemma4Config(
        text_config=text, vision_config={}, architectures=architectures
    )
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tells only its own backends which they are"):
        resolve(kind=None)
    assert resolve("--disable-multimodal", kind=None).attention_backend == "nsa_rocm"


def test_qwen3_5_keeps_its_radix_cache_with_selection(resolve, tmp_path, monkeypatch):
    """As on a GPU. Without the overlap scheduler, SGLang pages its cache only if asked to."""
    allows = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
    monkeypatch.setattr(allows, lambda: True)
    text, architectures = TINY | {"num_hidden_layers": 4}, ["Qwen3_5ForConditionalGeneration"]
    config = transformers.Qwen3_5Config(text_config=text, architectures=architectures)
    config.save_pretrained(tmp_path)
    for arguments in [], ["--disable-overlap-schedule", "--page-size=64"]:
        resolved = resolve(*arguments, settings=SPARSE, kind=None)
        assert resolved.page_size == 64 and not resolved.disable_radix_cache
    with pytest.raises(ValueError, match="Give --page-size 64"):
        resolve("--disable-overlap-schedule", settings=SPARSE, kind=None)


def test_a_context_past_the_limit_is_refused(resolve):
    with pytest.raises(ValueError, match="at most 16777216 tokens, not 16777217: lower --context"):
        resolve(max_position_embeddings=2**24 + 1, **QWEN)


def test_chunked_local_attention_is_refused(resolve):
    with pytest.raises(ValueError, match="uses attention_chunk_size"):
        resolve(attention_chunk_size=128, **QWEN)


def test_a_trained_group_stays_on_one_gpu(resolve, tmp_path):
    minicpm_checkpoint(tmp_path, InfLLMConfig())
    with pytest.raises(ValueError, match="--tensor-parallel-size from 4 to at most 2"):
        resolve("--tensor-parallel-size=4", kind=None)


def test_a_missing_api_is_named(monkeypatch):
    _support.check_sglang()
    monkeypatch.delattr("sglang.srt.mem_cache.kv.router.KVLayerRouter.read")
    with pytest.raises(RuntimeError, match=r"KVLayerRouter\.read.*Install SGLang 1\.0"):
        _support.check_sglang()


def test_an_untested_release_is_refused_only_to_those_who_chose_the_backend(resolve, monkeypatch):
    monkeypatch.setattr("nsa_backend._patching.version", lambda _: "1.1.0")
    assert resolve(backend="torch_native", **QWEN).page_size == 1
    with pytest.raises(RuntimeError, match=r"SGLang 1\.1\.0.* NSA_ROCM_ALLOW_UNTESTED=1"):
        resolve(**QWEN)
    monkeypatch.setenv("NSA_ROCM_ALLOW_UNTESTED", "1")
    assert resolve(**QWEN).page_size == 64


def test_a_failure_to_register_stops_only_those_who_chose_the_backend(monkeypatch):
    """SGLang's loader catches `Exception`."""
    monkeypatch.delattr("sglang.srt.arg_groups.resolution_hooks.register_resolution_hook")
    monkeypatch.setattr("sglang.srt.plugins._plugins_loaded", False)
    monkeypatch.setattr(sys, "argv", ["sglang", "serve", "--attention-backend=triton"])
    load_plugins()
    monkeypatch.setattr("sglang.srt.plugins._plugins_loaded", False)
    monkeypatch.setattr(sys, "argv", ["sglang", "serve", "--attention-backend=nsa_rocm"])
    with pytest.raises(SystemExit, match=r"could not register.*register_resolution_hook"):
        load_plugins()


@pytest.mark.engine
@pytest.mark.parametrize(
    ("settings", "config", "message"),
    [
        ({"sparse": "decode", "budgt": 512}, {}, "unknown field `budgt`"),
        ({"sparse": "lossless"}, {}, '"lossless" needs vLLM'),
        ({}, {"head_dim": 16}, "heads of 16"),
    ],
    ids=["in-the-launcher", "lossless", "in-the-scheduler"],
)
def test_a_refusal_stops_the_server(serve_sglang, tmp_path, settings, config, message):
    checkpoint(tmp_path, "qwen3", **config)
    with pytest.raises(ServerError, match=message):
        serve_sglang(
            tmp_path, "--skip-tokenizer-init", "--max-total-tokens=1024", settings=settings
        )
