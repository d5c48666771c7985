"""The adapter against vLLM's own classes, with no server."""

import gc
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import Gemma4TextConfig, PreTrainedConfig, Qwen3Config
from vllm.config import AttentionConfig, VllmConfig
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.core.kv_cache_planning import unify_kv_cache_spec_page_size
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayout,
    compute_layout_strides,
    create_kv_cache_views,
)

from conftest import TORCH
from nsa_backend import PagedKVCache, SparseConfig
from nsa_backend._serving.settings import ServerConfig
from nsa_vllm import _plugin, _settings
from nsa_vllm._backend import NSARocmBackend
from nsa_vllm._model.config import NSAModelConfig
from nsa_vllm._support import check_server
from support.batches import Batch

SPEC = AttentionSpec(block_size=64, num_kv_heads=2, head_size=64, dtype=torch.bfloat16)


@pytest.fixture
def settings(monkeypatch):
    """Sets the variable, for a dense model whose config is vLLM's current one."""
    config = vllm_config()
    monkeypatch.setattr(_settings, "get_current_vllm_config_or_none", lambda: config)
    return lambda text: monkeypatch.setenv("NSA_ROCM", text)


def selector(**changes):
    options = dict(head_size=128, dtype=torch.bfloat16, kv_cache_dtype="auto", block_size=None)
    return AttentionSelectorConfig(**options | changes)


@pytest.fixture(params=["gfx942", "gfx950"])
def rocm(request, monkeypatch):
    """vLLM's ROCm platform class, on a device that is only a name."""
    device = SimpleNamespace(gcnArchName=request.param + ":sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: device)
    sys.modules.pop("vllm.platforms.rocm", None)
    yield importlib.import_module("vllm.platforms.rocm").RocmPlatform
    del sys.modules["vllm.platforms.rocm"]


def test_the_rocm_platform_accepts_the_backend(settings, rocm):
    _plugin.register()
    backend = AttentionConfig(backend="nsa_rocm").backend
    assert rocm.get_device_capability().major == 9
    path = rocm.get_attn_backend_cls(backend, selector(has_sliding_window=True))
    assert path == "nsa_vllm._checked.NSARocmBackend"
    with pytest.raises(ValueError, match="MLA"):
        rocm.get_attn_backend_cls(backend, selector(use_mla=True))


def test_vllm_counts_summaries_only_when_sparse(settings):
    assert NSARocmBackend.customize_spec(SPEC) == SPEC
    assert set(NSARocmBackend.supported_kv_cache_layouts()) == set(KVCacheLayout)
    settings('{"sparse": "decode"}')
    assert 1 < NSARocmBackend.customize_spec(SPEC).page_size_bytes / SPEC.page_size_bytes <= 1.09
    assert not NSARocmBackend.supports_block_size(16)


def test_with_no_current_config_the_workers_counts_for_as_long_as_it_lives(monkeypatch):
    monkeypatch.setattr(_settings, "_worker_config", None)
    config = VllmConfig(additional_config={"nsa_rocm": {"sparse": "decode"}})
    config.model_config = model_config(DENSE)
    _settings.remember_worker_config(config)
    assert NSARocmBackend.customize_spec(SPEC).page_size_bytes > SPEC.page_size_bytes
    del config
    gc.collect()
    with pytest.raises(RuntimeError, match="with no vLLM config"):
        NSARocmBackend.customize_spec(SPEC)


def vllm_pools(spec, layout, pages):
    """Two layers' views, made by vLLM, over one buffer of NaN."""
    strides = compute_layout_strides(spec, pages, 2, layout)
    placement = SimpleNamespace(
        layers="ab", layer_stride=strides[0], block_stride=strides[1], offset=0
    )
    raw = torch.full((2 * pages * spec.page_size_bytes,), -1, dtype=torch.int8)
    return create_kv_cache_views(raw, spec, pages, layout, placement)


@pytest.mark.parametrize(
    ("layout", "sparse"),
    [(layout, None) for layout in KVCacheLayout]
    + [
        (layout, SparseConfig(384, exact_below=0))
        for layout in (KVCacheLayout.LBHNC, KVCacheLayout.BLHNC)
    ],
)
def test_vllms_views_are_used_in_place(settings, layout, sparse):
    settings('{"sparse": "decode"}' if sparse else "{}")
    batch = Batch(TORCH, [(1, 700), (30, 100)], sparse=sparse)
    expected = batch.run()
    spec = AttentionSpec(block_size=64, num_kv_heads=2, head_size=64, dtype=torch.float32)
    other, pool = vllm_pools(NSARocmBackend.customize_spec(spec), layout, batch.cache.pages)
    batch.cache = PagedKVCache._over_pool(pool, 64, 64, sparse=sparse)
    batch.write()
    assert torch.equal(batch.run(), expected)
    assert other.isnan().all() and not pool.isnan().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_mla": True}, "MLA not supported .this model does not ask for its backend as"),
        ({"kv_cache_dtype": "int4_per_token_head"}, "set --kv-cache-dtype to one of auto"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "set --kv-cache-dtype"),
        ({"kv_cache_dtype": "fp8_per_token_head"}, "set --kv-cache-dtype"),
        ({"use_rswa": True}, "R-SWA not supported .choose another"),
        ({"use_dcp": True}, "turn off decode context parallelism"),
        ({"use_pcp": True}, "turn off prefill context parallelism"),
        ({"head_size": 576}, "heads of 32 to 512"),
        ({"block_size": 8}, "leave out --block-size"),
    ],
)
def test_refusals_say_what_to_do(settings, rocm, changes, message):
    with pytest.raises(ValueError, match=message):
        rocm.get_attn_backend_cls(_plugin.register(), selector(**changes))


def reasons(**changes):
    options = selector(**changes)._asdict()
    return NSARocmBackend.validate_configuration(device_capability=None, **options)


@pytest.mark.parametrize(
    "changes",
    [
        {"kv_cache_dtype": "fp8"},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"has_sink": True},
        {"use_mm_prefix": True},
        {"use_kv_connector": True},
        {"attn_type": "encoder_decoder"},
        {"attn_type": "encoder_only"},
    ],
)
def test_features_that_vllm_asks_about(settings, changes):
    assert reasons(**changes) == []
    settings('{"sparse": "decode"}')
    assert reasons(**changes) == []


@pytest.mark.parametrize("feature", ["use_non_causal", "use_batch_invariant"])
def test_exact_only_features(settings, feature):
    assert reasons(**{feature: True}) == []
    settings('{"sparse": "decode"}')
    assert 'set "sparse": "off"' in reasons(**{feature: True})[0]


def vllm_config(transfer=None, **model):
    return SimpleNamespace(
        model_config=model_config(DENSE, **model),
        parallel_config=SimpleNamespace(tensor_parallel_size=1),
        kv_transfer_config=transfer,
        additional_config={},
        speculative_config=None,
    )


def test_sparse_prefill_is_refused_where_images_attend_both_ways():
    config = vllm_config(is_mm_prefix_lm=True)
    check_server(config, ServerConfig.load({"sparse": "decode"}, None))
    with pytest.raises(ValueError, match="image tokens also attend to later ones"):
        check_server(config, ServerConfig.load({"sparse": "all"}, None))


def test_selection_is_refused_for_a_diffusion_model():
    config = vllm_config(is_diffusion=True)
    check_server(config, ServerConfig.load({}, None))
    with pytest.raises(ValueError, match="a diffusion model denoises with non-causal attention"):
        check_server(config, ServerConfig.load({"sparse": "decode"}, None))


def model_config(checkpoint, is_mm_prefix_lm=False, is_diffusion=False):
    shape = SimpleNamespace(head_size=64, per_layer_overrides=None)
    if isinstance(checkpoint, PreTrainedConfig):
        shape = ModelArchConfigConvertorBase(checkpoint, checkpoint).convert()
    return SimpleNamespace(
        hf_text_config=checkpoint,
        model_arch_config=shape,
        is_mm_prefix_lm=is_mm_prefix_lm,
        runner_type="generate",
        is_diffusion=is_diffusion,
        max_model_len=getattr(checkpoint, "max_position_embeddings", 1 << 24),
        get_total_num_kv_heads=lambda: getattr(checkpoint, "num_key_value_heads", 8),
        get_sliding_window=lambda: getattr(checkpoint, "sliding_window", None),
    )


DENSE = SimpleNamespace()
MINICPM = SimpleNamespace(
    architectures=["MiniCPMForCausalLM"], sparse_config={"topk": 64}, num_key_value_heads=2
)


@pytest.fixture
def build(settings, monkeypatch):
    """Makes a layer's checks as vLLM builds a model, and then its draft model if it has one."""

    def check(checkpoint, draft=None, ranks=1, connector=None):
        config = mock.Mock(additional_config={}, speculative_config=None)
        config.parallel_config.tensor_parallel_size = ranks
        config.kv_transfer_config.kv_connector = connector
        monkeypatch.setattr(_settings, "get_current_vllm_config_or_none", lambda: config)
        models = [model_config(each) for each in (checkpoint, draft) if each is not None]
        if draft is not None:
            config.speculative_config = SimpleNamespace(
                method="draft_model", target_model_config=models[0], draft_model_config=models[1]
            )
        for config.model_config in models:
            check_server(config, _settings.settings_of(config))

    return check


def test_a_context_past_the_limit_is_refused(build):
    with pytest.raises(ValueError, match="at most 16777216 tokens, not 16777217: lower --max-mod"):
        build(SimpleNamespace(max_position_embeddings=2**24 + 1))


@pytest.mark.parametrize(
    ("checkpoint", "draft", "growth", "least_page"),
    [
        (NSAModelConfig(block_size=16), None, 1 / 16, 16),
        (NSAModelConfig(block_size=32), DENSE, 1 / 32, 32),
        (MINICPM, DENSE, 5 / 128, 64),
        (DENSE, MINICPM, 0, 16),
    ],
    ids=["nsa", "nsa-with-draft", "minicpm-with-draft", "minicpm-as-draft"],
)
def test_pages_are_those_of_the_target_checkpoint(build, checkpoint, draft, growth, least_page):
    build(checkpoint, draft, ranks=2)
    grown = NSARocmBackend.customize_spec(SPEC)
    assert grown.page_size_bytes == SPEC.page_size_bytes * (1 + growth)
    assert min(filter(NSARocmBackend.supports_block_size, range(8, 65, 8))) == least_page


def bytes_per_token(windowed, whole, dtype):
    """What a token takes in each of two layers of (KV heads, head size), in vLLM's one pool."""
    first, second = (
        NSARocmBackend.customize_spec(
            AttentionSpec(block_size=64, num_kv_heads=heads, head_size=size, dtype=dtype)
        )
        for heads, size in (windowed, whole)
    )
    layers = {
        "windowed": SlidingWindowManager.layer_config(first, sliding_window=1024),
        "global": FullAttentionManager.layer_config(second),
    }
    specs = [layer.spec for layer in unify_kv_cache_spec_page_size(layers).values()]
    return torch.tensor([spec.page_size_bytes / spec.block_size for spec in specs])


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 1.08), (torch.uint8, 1.16)])
@pytest.mark.parametrize(
    ("checkpoint", "draft", "windowed", "whole"),
    [
        (Gemma4TextConfig(), None, (4, 256), (1, 512)),
        (Gemma4TextConfig(), None, (1, 256), (1, 512)),
        (Gemma4TextConfig(head_dim=64, global_head_dim=192), None, (1, 64), (1, 192)),
        (Qwen3Config(head_dim=128), Qwen3Config(head_dim=64), (8, 128), (8, 64)),
    ],
    ids=["gemma4", "gemma4-one-head", "three-to-one", "draft"],
)
def test_summaries_do_not_make_vllm_pad_the_pages_of_unlike_layers(
    settings, build, checkpoint, draft, windowed, whole, dtype, most
):
    build(checkpoint, draft)
    exact = bytes_per_token(windowed, whole, dtype)
    settings('{"sparse": "decode"}')
    growth = bytes_per_token(windowed, whole, dtype) / exact
    assert growth.min() > 1.07 and growth.max() < most


def test_a_model_with_one_head_size_gets_the_librarys_pages(settings, build):
    settings('{"sparse": "decode"}')
    build(Qwen3Config(head_dim=128))
    spec = AttentionSpec(block_size=64, num_kv_heads=1, head_size=128, dtype=torch.bfloat16)
    page = PagedKVCache.allocate(1, 64, 1, 128, sparse=SparseConfig()).k.untyped_storage()
    assert NSARocmBackend.customize_spec(spec).page_size_bytes == page.nbytes()


@pytest.mark.parametrize(
    ("checkpoint", "options", "message"),
    [
        (MINICPM, {"ranks": 4}, "--tensor-parallel-size from 4 to at most 2"),
        (NSAModelConfig(), {"ranks": 8}, "--tensor-parallel-size from 8 to at most 4"),
        (NSAModelConfig(), {"connector": "LMCacheConnectorV1"}, "LMCacheConnectorV1 is not"),
        (NSAModelConfig(sliding_window=64), {}, "not defined with a sliding_window"),
        (DENSE, {"draft": NSAModelConfig()}, "choose another draft model"),
    ],
    ids=["minicpm-group", "nsa-group", "connector", "window", "draft"],
)
def test_what_a_trained_checkpoint_refuses(build, checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        build(checkpoint, **options)


@pytest.mark.parametrize("feature", ["use_non_causal", "use_batch_invariant"])
def test_a_trained_checkpoint_has_no_exact_only_features(build, feature):
    build(MINICPM)
    assert "it needs exact attention" in reasons(**{feature: True})[0]
