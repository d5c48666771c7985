"""vLLM's own attention layers, metadata builders and batches, with no server."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from vllm.config import AttentionConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from nsa_vllm import _plugin
from nsa_vllm._backend import NSARocmBackend

SPEC = AttentionSpec(block_size=64, num_kv_heads=2, head_size=64, dtype=torch.float32)


@contextmanager
def current_config(monkeypatch, settings, **checkpoint):
    """vLLM's current config, with our `settings`, for a model whose config has these fields."""
    attention_config = AttentionConfig(backend=_plugin.register())
    config = VllmConfig(attention_config=attention_config, additional_config={"nsa_rocm": settings})
    config.scheduler_config.max_num_batched_tokens = 8
    with set_current_vllm_config(config):
        config.model_config = SimpleNamespace(
            hf_text_config=SimpleNamespace(**checkpoint),
            model_arch_config=SimpleNamespace(head_size=64, per_layer_overrides=None),
            dtype=torch.float32,
            get_total_num_kv_heads=lambda: 2,
            get_sliding_window=lambda: None,
            max_model_len=4096,
            is_mm_prefix_lm=False,
            is_diffusion=False,
            use_mla=False,
            runner_type="generate",
        )
        yield config


def attention(name="model.layers.2.attn", **options):
    return Attention(4, 64, 0.125, 2, prefix=name, attn_backend=NSARocmBackend, **options)


def builder_for(config, layer, backend=NSARocmBackend):
    return backend.get_builder_cls()(SPEC, [layer.layer_name], config, torch.device("cpu"))


def batch_of(*requests, **more):
    """From each request's count of queries and length. All of them have the same pages."""
    queries, lengths = torch.tensor(requests).int().T
    starts = torch.cat([queries.new_zeros(1), queries.cumsum(0).int()])
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(requests),
        num_actual_tokens=int(starts[-1]),
        max_query_len=int(queries.max()),
        max_seq_len=int(lengths.max()),
        block_table_tensor=torch.arange(8).int().repeat(len(requests), 1),
        slot_mapping=torch.full((int(starts[-1]),), -1),
        **more,
    )
