"""Mixture-of-experts layers in PyTorch, where vLLM has only compiled kernels."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

_ACTIVATIONS: dict[MoEActivation, Callable[[], Callable[[torch.Tensor], torch.Tensor]]] = {
    MoEActivation.SILU: SiluAndMul,
    MoEActivation.GELU: GeluAndMul,
    MoEActivation.GELU_TANH: partial(GeluAndMul, approximate="tanh"),
    MoEActivation.SWIGLUOAI: SwigluOAIAndMul,
    MoEActivation.RELU2_NO_MUL: lambda: lambda x: x.relu().square(),
}


def lacking(layer: Any) -> str | None:
    """What one of vLLM's `RoutedExperts` has that `HostExperts` cannot run, if anything."""
    if not isinstance(layer.quant_method, HostExperts):
        return "quantised weights"
    if layer.activation not in _ACTIVATIONS:
        return f"the activation {layer.activation.value}"
    if layer.swiglu_limit is not None and layer.activation != MoEActivation.SWIGLUOAI:
        return "a clamped activation"
    if layer.moe_config.is_lora_enabled:
        return "LoRA"
    if layer.expert_map is not None:
        return "expert parallelism"
    return None


def as_vllms_cpu(_: object) -> SimpleNamespace:
    """A platform for which vLLM chooses its router in PyTorch."""
    return SimpleNamespace(is_cpu=lambda: True)


def as_a_gpu(platform: Any) -> SimpleNamespace:
    """A platform on which vLLM allows experts that have no gate, as Nemotron's."""
    return SimpleNamespace(is_cuda_alike=lambda: True, fp8_dtype=platform.fp8_dtype)


@UnquantizedFusedMoEMethod.register_oot
class HostExperts(UnquantizedFusedMoEMethod):
    """Runs each expert in turn, on the tokens that chose it."""

    is_monolithic = False  # vLLM routes, and then calls `apply`

    def process_weights_after_loading(self, layer: Any) -> None:
        """The weights stay as they were loaded."""
        self._activate = _ACTIVATIONS[layer.activation]()

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """The routed experts' sum. vLLM runs the shared ones itself."""
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids.unique().tolist():
            tokens, ranks = torch.where(topk_ids == expert)
            weights = topk_weights[tokens, ranks, None]
            if layer.apply_router_weight_on_input:
                result = self._run(layer, expert, (x[tokens] * weights).to(x.dtype))
            else:
                result = self._run(layer, expert, x[tokens]) * weights
            out.index_add_(0, tokens, result.float())
        return out.to(x.dtype)

    def _run(self, layer: Any, expert: int, x: torch.Tensor) -> torch.Tensor:
        up_bias = layer.w13_bias[expert] if self.moe.has_bias else None
        down_bias = layer.w2_bias[expert] if self.moe.has_bias else None
        hidden = self._activate(functional.linear(x, layer.w13_weight[expert], up_bias))
        return functional.linear(hidden, layer.w2_weight[expert], down_bias)
