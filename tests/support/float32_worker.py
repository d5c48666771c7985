"""A worker extension with which vLLM serves Qwen3.5 in float32 on a GPU, and starts quickly."""

import inspect

from triton.runtime import Autotuner
from vllm import ModelRegistry
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as layer
from vllm.third_party.flash_linear_attention.ops import chunk

from nsa_vllm.stats import WorkerStats


def _unchecked_delta_rule(**arguments):
    """The kernels take float32, but the function that launches them asserts otherwise."""
    scale = arguments["k"].shape[-1] ** -0.5
    bound = inspect.signature(chunk.chunk_gated_delta_rule).bind(scale=scale, **arguments)
    bound.apply_defaults()
    return chunk.ChunkGatedDeltaRuleFunction.apply(*bound.args)


def _use_portable_classes():
    """Those for GPUs have fused kernels for 16 bits alone."""
    for family in "Qwen3_5", "Qwen3_5Moe":
        for kind, module in ("ForConditionalGeneration", "qwen3_5"), ("MTP", "qwen3_5_mtp"):
            name = family + kind
            ModelRegistry.register_model(name, f"vllm.model_executor.models.{module}:{name}")


def _first_config(tuner, arguments, prune=Autotuner.prune_configs):
    """Tuning the state-space kernels in float32 would take over five minutes."""
    return prune(tuner, arguments)[:1]


layer.fla_chunk_gated_delta_rule = _unchecked_delta_rule
Autotuner.prune_configs = _first_config
_use_portable_classes()


class InFloat32(WorkerStats):
    """vLLM imports this module for the sake of this class."""
