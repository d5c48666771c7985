"""An NSA layer's attention: its projections, and the way its gates reach the backend."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.utils.torch_utils import _encode_layer_name

from nsa_vllm._names import BACKEND_NAME

BRANCHES = 3


class GatedAttention(Attention):
    """vLLM's attention layer, with gates.

    One vLLM op writes K and V to the cache, and a second attends. The second has no use for its
    `key` argument, so that carries the gates. They are then an input of the graph like q, and
    the op is one that vLLM already knows to split graphs at and to run connectors around.
    """

    inputs_as_key = ("gates",)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if (backend := self.attn_backend.get_name()) != BACKEND_NAME:
            raise ValueError(
                f"{backend} cannot compute the attention of an NSA checkpoint: "
                "serve it with --attention-backend nsa_rocm"
            )

    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, gates: torch.Tensor
    ) -> torch.Tensor:
        """Each argument, and the result, has one row for each token."""
        q = q.view(-1, self.num_heads, self.head_size)
        k = k.view(-1, self.num_kv_heads, self.head_size)
        v = v.view(-1, self.num_kv_heads, self.head_size)
        gates = gates.view(-1, self.num_heads, BRANCHES)
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        name = _encode_layer_name(self.layer_name)
        written = torch.ops.vllm.unified_kv_cache_update(k, v, name)
        torch.ops.vllm.unified_attention_with_output(
            q, gates, v, out, name, kv_cache_dummy_dep=written
        )
        return out.view(-1, self.num_heads * self.head_size)


class NSAAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        hidden, heads, dim = config.hidden_size, config.num_heads, config.head_dim

        def named(name: str) -> dict[str, Any]:
            return {"quant_config": vllm_config.quant_config, "prefix": f"{prefix}.{name}"}

        self.qkv_proj = QKVParallelLinear(
            hidden, dim, heads, config.num_kv_heads, bias=config.qkv_bias, **named("qkv_proj")
        )
        self.g_proj = ColumnParallelLinear(hidden, heads * BRANCHES, bias=False, **named("g_proj"))
        self.o_proj = RowParallelLinear(heads * dim, hidden, bias=False, **named("o_proj"))
        positions = max(config.max_position_embeddings, vllm_config.model_config.max_model_len)
        self.rotary = get_rope(dim, positions, rope_parameters=config.rope())

        heads, kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads  # on this rank
        self.widths = [heads * dim, kv_heads * dim, kv_heads * dim]
        self.attn = GatedAttention(
            heads, dim, dim**-0.5, kv_heads, cache_config=vllm_config.cache_config, **named("attn")
        )

    def forward(self, positions: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv_proj(x)[0].split(self.widths, dim=-1)
        q, k = self.rotary(positions, q, k)
        gates = self.g_proj(x)[0].sigmoid()
        return self.o_proj(self.attn(q, k, v, gates))[0]
