"""The layers that the CPU platform cannot run."""

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from .experts import lacking


def _needs_gpu(kind: str, detail: str) -> ValueError:
    return ValueError(
        f"this model's {kind} layers ({detail}) need vLLM's GPU kernels, and no GPU was found: "
        "serve it on a GPU, or try another model on the CPU"
    )


def check_layer(module: torch.nn.Module | None, dtype: torch.dtype) -> None:
    """Refuse a layer, of a model of that dtype, that needs a GPU."""
    if isinstance(module, RoutedExperts) and (feature := lacking(module)):
        raise _needs_gpu("mixture-of-experts", f"with {feature}")
    if not isinstance(module, MambaBase):
        return
    name = type(module).__name__
    if not isinstance(
        module, QwenGatedDeltaNetAttention | KimiGatedDeltaNetAttention | MambaMixer2
    ):
        raise _needs_gpu("state-space", name)
    if isinstance(module, KimiGatedDeltaNetAttention) and module.gate_lower_bound is not None:
        raise _needs_gpu("state-space", f"{name} with a bounded gate")
    if dtype == torch.bfloat16:
        raise ValueError(
            f"with no GPU, this model's state-space layers ({name}) run in Triton's interpreter, "
            "which cannot compute in bfloat16: pass --dtype float32"
        )
