"""The adapter against vLLM's own classes, with no server."""

import importlib
import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import AttentionConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayout,
    compute_layout_strides,
    create_kv_cache_views,
)

from batches import Batch
from conftest import TORCH
from nsa_backend import PagedKVCache, SparseConfig
from nsa_backend._settings import ServerConfig
from nsa_vllm import _compat, _metadata, _plugin, _settings
from nsa_vllm._backend import NSARocmBackend
from nsa_vllm._support import check_server

SPEC = AttentionSpec(block_size=64, num_kv_heads=2, head_size=64, dtype=torch.bfloat16)


@pytest.fixture
def settings(monkeypatch):
    monkeypatch.setattr(_settings, "_latest", None)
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


def test_the_rocm_platform_accepts_the_backend(rocm):
    _plugin.register()
    backend = AttentionConfig(backend="nsa_rocm").backend
    assert rocm.get_device_capability().major == 9
    path = rocm.get_attn_backend_cls(backend, selector(has_sliding_window=True))
    assert path == "nsa_vllm._checked.NSARocmBackend"
    with pytest.raises(ValueError, match="MLA"):
        rocm.get_attn_backend_cls(backend, selector(use_mla=True))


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


def test_vllm_counts_summaries_only_when_sparse(settings):
    assert NSARocmBackend.customize_spec(SPEC) == SPEC
    assert set(NSARocmBackend.supported_kv_cache_layouts()) == set(KVCacheLayout)
    settings('{"sparse": "decode"}')
    assert 1 < NSARocmBackend.customize_spec(SPEC).page_size_bytes / SPEC.page_size_bytes <= 1.09
    assert not NSARocmBackend.supports_block_size(16)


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
        ({"use_mla": True}, "MLA not supported .nsa_rocm is for GQA models"),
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


def test_image_ranges_reach_the_step_and_do_not_outlive_it(settings):
    config = SimpleNamespace(
        speculative_config=None,
        compilation_config=SimpleNamespace(max_cudagraph_capture_size=0),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=8),
        model_config=SimpleNamespace(is_mm_prefix_lm=True),
    )
    with mock.patch.object(_metadata, "max_decode_query_len", return_value=1):
        builder = _metadata.NSARocmMetadataBuilder(SPEC, ["layer"], config, torch.device("cpu"))

    def spans(starts, lengths, ranges):
        starts, lengths = torch.tensor(starts).int(), torch.tensor(lengths).int()
        batch = mock.Mock(query_start_loc_cpu=starts, seq_lens_cpu_upper_bound=lengths)
        batch.seq_lens, batch.num_reqs = lengths, len(lengths)
        batch.num_actual_tokens, batch.mm_req_doc_ranges = int(starts[-1]), ranges
        return builder.build(0, batch).shared.step.spans.tolist()

    none, image = [-1, -1], [11, 13]
    assert spans([0, 1, 6], [30, 15], {1: [(11, 13)]}) == 2 * [none] + 3 * [image] + 3 * [none]
    assert spans([0, 3], [3], None) == 8 * [none]


def check_connector(mode, name, **extra):
    transfer = SimpleNamespace(kv_connector=name, kv_connector_extra_config=extra)
    config = SimpleNamespace(
        kv_transfer_config=transfer, model_config=SimpleNamespace(hf_text_config=None)
    )
    check_server(config, ServerConfig.load({"sparse": mode}, None))


@pytest.mark.parametrize("name", KVConnectorFactory._registry)
def test_every_connector_is_allowed_when_exact_and_only_cpu_offload_when_sparse(name):
    extra = {"connectors": [{"kv_connector": "NixlConnector"}]}
    check_connector("off", name, **extra)
    if name in ("OffloadingConnector", "SimpleCPUOffloadConnector"):
        check_connector("decode", name)
        check_connector("decode", "MultiConnector", connectors=[{"kv_connector": name}])
    else:
        with pytest.raises(ValueError, match="Offload to the CPU with --kv-offloading-size"):
            check_connector("decode", name, **extra)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("OffloadingConnector", {"spec_name": "FSOffloadingSpec"}),
        ("OffloadingConnector", {"spec_name": "TieringOffloadingSpec"}),
        ("OffloadingConnector", {"canonical_layout": True}),
        ("SimpleCPUOffloadConnector", {"kv_offload_backend": "disk"}),
    ],
)
def test_offload_beyond_the_cpu_is_refused_when_sparse(name, extra):
    with pytest.raises(ValueError, match=f"{name} (with|to) "):
        check_connector("decode", name, **extra)


def test_a_missing_api_is_named(monkeypatch):
    _compat.check_vllm()
    monkeypatch.delattr("vllm.v1.attention.backend.AttentionBackend.customize_spec")
    with pytest.raises(RuntimeError, match=r"AttentionBackend\.customize_spec.*Install vLLM 0\.35"):
        _compat.check_vllm()
