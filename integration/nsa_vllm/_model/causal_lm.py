"""A Llama-like decoder around NSA attention. Modules have the checkpoint's names."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import ClassVar

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.model_executor.models.qwen3 import Qwen3MLP as SwiGLU
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    PPMissingLayer,
    WeightsMapper,
    make_empty_intermediate_tensors_factory,
    make_layers,
    maybe_prefix,
)
from vllm.sequence import IntermediateTensors

from .attention import NSAAttention

logger = init_logger("vllm.nsa_rocm")

_STACKED = {
    ".q_proj": (".qkv_proj", "q"),
    ".k_proj": (".qkv_proj", "k"),
    ".v_proj": (".qkv_proj", "v"),
    ".gate_proj": (".gate_up_proj", 0),
    ".up_proj": (".gate_up_proj", 1),
}


class NSABlock(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config, quant = vllm_config.model_config.hf_config, vllm_config.quant_config
        hidden = config.hidden_size
        self.attn_norm = RMSNorm(hidden, config.norm_eps)
        self.attn = NSAAttention(vllm_config, f"{prefix}.attn")
        self.mlp_norm = RMSNorm(hidden, config.norm_eps)
        self.mlp = SwiGLU(hidden, config.intermediate_size, "silu", quant, f"{prefix}.mlp")

    def forward(
        self, positions: torch.Tensor, x: torch.Tensor, residual: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The stream is x + residual, in and out. Each norm does the pending addition."""
        x, residual = (self.attn_norm(x), x) if residual is None else self.attn_norm(x, residual)
        x, residual = self.mlp_norm(self.attn(positions, x), residual)
        return self.mlp(x), residual


@support_torch_compile
class NSAModel(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config, stage = vllm_config.model_config.hf_config, get_pp_group()
        self.quant_config = vllm_config.quant_config
        self.embeddings = PPMissingLayer()
        if stage.is_first_rank or (stage.is_last_rank and config.tie_word_embeddings):
            self.embeddings = VocabParallelEmbedding(
                config.vocab_size,
                config.hidden_size,
                quant_config=self.quant_config,
                prefix=f"{prefix}.embeddings",
            )
        self.start_layer, self.end_layer, self.layers = make_layers(
            config.num_hidden_layers,
            lambda prefix: NSABlock(vllm_config, prefix),
            f"{prefix}.layers",
        )
        self.norm = PPMissingLayer()
        if stage.is_last_rank:
            self.norm = RMSNorm(config.hidden_size, config.norm_eps)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.embeddings(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor | IntermediateTensors:
        if get_pp_group().is_first_rank:
            x = self.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
            residual = None
        else:
            assert intermediate_tensors is not None
            x, residual = intermediate_tensors["hidden_states"], intermediate_tensors["residual"]
        for layer in islice(self.layers, self.start_layer, self.end_layer):
            x, residual = layer(positions, x, residual)
        if not get_pp_group().is_last_rank:
            return IntermediateTensors({"hidden_states": x, "residual": residual})
        return self.norm(x, residual)[0]


class NSAForCausalLM(nn.Module, SupportsPP):
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    hf_to_vllm_mapper = WeightsMapper(
        # vLLM finds an fp8 cache's scales by itself only under the name `self_attn`.
        orig_to_new_regex={re.compile(r"\.attn\.(?:._proj\.)?([qkv]_scale)$"): r".attn.attn.\1"},
        orig_to_new_stacked=_STACKED,
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        config.check_implemented()
        self.model = NSAModel(vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model"))
        self.lm_head = PPMissingLayer()
        if get_pp_group().is_last_rank:
            self.lm_head = ParallelLMHead(
                config.vocab_size,
                config.hidden_size,
                quant_config=vllm_config.quant_config,
                prefix=maybe_prefix(prefix, "lm_head"),
            )
            if config.tie_word_embeddings:
                self.lm_head = self.lm_head.tie_weights(self.model.embeddings)
        self.logits_processor = LogitsProcessor(config.vocab_size)
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(
            ["hidden_states", "residual"], config.hidden_size
        )

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_input_ids(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor | IntermediateTensors:
        return self.model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)


class LlamaNSAForCausalLM(NSAForCausalLM):
    """The same model under Llama's names, as zen-E/NSA-1B has it."""

    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_regex={
            re.compile(r"\.self_attn\.(?:._proj\.)?([qkv]_scale)$"): r".attn.attn.\1"
        },
        orig_to_new_substr={
            "embed_tokens": "embeddings",
            ".self_attn.": ".attn.",
            ".input_layernorm": ".attn_norm",
            ".post_attention_layernorm": ".mlp_norm",
        },
        orig_to_new_stacked=_STACKED,
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if 2 * self.config.block_counts > self.config.block_size:
            logger.warning_once(
                "nsa_rocm takes each query's true top %d blocks. At these sizes, the kernel that "
                "LlamaNSAForCausalLM was trained with keeps only the best %d for certain, and "
                "fills up from the latest blocks. So the outputs differ from its remote code's.",
                self.config.block_counts,
                self.config.block_size // 2,
            )
