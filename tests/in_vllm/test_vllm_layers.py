"""The adapter under vLLM's own attention layers and metadata builders, with no server."""

import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.attention import StaticSinkAttention
from vllm.v1.attention.backends.utils import create_fast_prefill_custom_backend

from nsa_backend import SparseConfig
from nsa_vllm._backend import NSARocmBackend
from support import oracle, oracle_sparse
from support.vllm_layers import SPEC, attention, batch_of, builder_for, current_config

SELECTION = {"budget": 256, "local": 2, "exact_below": 0}


@pytest.fixture
def config(monkeypatch):
    """vLLM's current config, for sparse decode past the first two layers of a model."""
    with current_config(monkeypatch, {"sparse": "decode", **SELECTION}) as config:
        yield config


@pytest.mark.parametrize(
    ("name", "built_before", "selects"),
    [
        ("model.layers.1.attn", 5, False),
        ("2.attn", 0, True),
        ("towers.0.layers.2.attn", 0, True),
        ("towers.2.layers.1.attn", 5, False),
        ("model.layers.1.self_attn.3.attn", 5, False),
        ("model.layers.2.self_attn.0.attn", 0, True),
        ("model.stage.5.unit.5.attn", 1, False),
        ("model.last_attention", 2, True),
    ],
)
def test_a_layer_of_any_name_runs_by_its_depth(config, name, built_before, selects):
    for index in range(built_before):
        attention(f"earlier.{index}")
    layer = attention(name)
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 4, 64), torch.randn(2, 500, 2, 64)
    width = NSARocmBackend.customize_spec(SPEC).state_content_bytes // 4
    pool, out = torch.full((8, 2, 64, width), torch.nan), torch.empty_like(q)
    batch = batch_of((1, 500), is_prefilling=torch.tensor([False]))
    layer.impl.do_kv_cache_update(layer, k, v, pool, torch.arange(500))
    layer.impl.forward(layer, q, k, v, pool, builder_for(config, layer).build(0, batch), out)

    sparse = oracle_sparse.Decode(q[0], k, SparseConfig(**SELECTION)).attention(v)[None]
    oracle.assert_close(out, sparse if selects else oracle.attention(q, k, v))


def test_fast_prefill_keeps_which_requests_are_generating(config):
    """After vLLM cuts the batch down to its last tokens, every request has one query."""
    backend = create_fast_prefill_custom_backend("FastPrefill", NSARocmBackend)
    builder = builder_for(config, attention(), backend)
    last_tokens = dict(logits_indices_padded=torch.tensor([0, 5, 6]), num_logits_indices=3)
    for prefilling in [False, True, True], [True, True, False]:
        flags = torch.tensor(prefilling)
        requests = (1, 400), (5, 400), (1, 400)
        batch = batch_of(*requests, is_prefilling=flags, max_logits_per_req=1, **last_tokens)
        step = builder.build(0, batch).plans.batch
        assert step.query_start.tolist() == [0, 1, 2, 3]
        assert torch.equal(step.is_decode, ~flags)


def test_an_encoder_decoders_requests_generate_after_their_first_step(config):
    """Its runner gives no `is_prefilling`. The last request is a graph's padding."""
    step = builder_for(config, attention()).build(0, batch_of((1, 400), (4, 4), (1, 1), (0, 0)))
    assert step.plans.batch.is_decode.tolist() == [True, False, False, False]


def test_image_ranges_reach_the_step_and_do_not_outlive_it(config):
    config.model_config.is_mm_prefix_lm = True
    builder = builder_for(config, attention())

    def spans(*requests, ranges=None):
        batch = batch_of(*requests, mm_req_doc_ranges=ranges)
        return builder.build(0, batch).plans.batch.spans.tolist()

    none, image = [-1, -1], [11, 13]
    assert spans((1, 30), (5, 15), ranges={1: [(11, 13)]}) == 2 * [none] + 3 * [image] + 3 * [none]
    assert spans((3, 3)) == 8 * [none]


def test_a_layer_that_writes_static_sinks_is_refused_summaries(config):
    layer = StaticSinkAttention(4, 64, 0.125, 64, NSARocmBackend, prefix="model.layers.0.attn")
    with pytest.raises(ValueError, match=r"static sink tokens \(sink_len\)"):
        builder_for(config, layer)


def test_layers_that_the_model_gives_to_another_backend_are_named(config):
    ours, theirs = attention(), attention("model.layers.3.attn")
    with mock.patch.object(logging.getLogger("vllm.nsa_rocm"), "warning_once") as warn:
        builder_for(config, ours)
        warn.assert_not_called()
        theirs.attn_backend = SimpleNamespace(get_name=lambda: "ROCM_AITER_UNIFIED_ATTN")
        builder_for(config, ours)
    assert "ROCM_AITER_UNIFIED_ATTN" in warn.call_args.args


@pytest.mark.parametrize("attn_type", ["decoder", "encoder_only"])
@pytest.mark.parametrize("window", [None, 40])
def test_the_impl_describes_itself_as_vllms_triton_impl_does(config, window, attn_type):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    arguments = 4, 64, 0.125, 2, None, window, "auto", 30.0, attn_type, "model.layers.0.attn"
    ours, theirs = NSARocmBackend.get_impl_cls()(*arguments), TritonAttentionImpl(*arguments)
    names = "num_heads", "num_kv_heads", "head_size", "scale", "sliding_window", "logits_soft_cap"
    for name in *names, "kv_cache_dtype", "kv_sharing_target_layer_name", "sinks", "alibi_slopes":
        assert getattr(ours, name) == getattr(theirs, name), name
