"""A worker extension with which vLLM's kernels for gated DeltaNet take float32 on a GPU.

The kernels can, but the function that launches them asserts otherwise.
"""

import inspect

from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as layer
from vllm.third_party.flash_linear_attention.ops import chunk

from nsa_vllm.stats import WorkerStats


def _unchecked(**arguments):
    scale = arguments["k"].shape[-1] ** -0.5
    bound = inspect.signature(chunk.chunk_gated_delta_rule).bind(scale=scale, **arguments)
    bound.apply_defaults()
    return chunk.ChunkGatedDeltaRuleFunction.apply(*bound.args)


layer.fla_chunk_gated_delta_rule = _unchecked


class InFloat32(WorkerStats):
    """vLLM imports this module for the sake of this class."""
