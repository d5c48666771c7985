"""The models with latent attention that need more than a backend: their classes and patches."""

from collections.abc import Callable
from typing import Any

from vllm import ModelRegistry
from vllm.platforms import current_platform

from nsa_backend._serving import USE_ANOTHER

_CLASSES = {
    # vLLM's portable classes, since those for CUDA and ROCm ignore the flag.
    "DeepseekV32ForCausalLM": "vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": "vllm.model_executor.models.deepseek_v2:GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": "vllm.model_executor.models.deepseek_mtp:DeepSeekMTP",
    # Those that ROCm takes, so that every platform runs the same code.
    "HYV4ForCausalLM": "vllm.models.hy_v4.amd.model:HYV4ForCausalLM",
    "KimiLinearForCausalLM": "vllm.models.kimi_k3.amd.linear:KimiLinearForCausalLM",
}
_FEATURES = {"HYV4ForCausalLM": "hy4", "KimiLinearForCausalLM": "kimi_linear"}


def features_of(model: Any, has_dsa: bool) -> set[str]:
    """The features, as `PATCHES` names them, that vLLM's `ModelConfig` with MLA needs."""
    features = {"mla", "dsa"} if has_dsa else {"mla"}
    return features | {_FEATURES[name] for name in _FEATURES.keys() & model.architectures}


def check_model(model: Any, has_dsa: bool, speculation: Any) -> None:
    """Refuse, before any layer is built, the variants that attend in ways of their own."""
    if model.is_hybrid and (has_dsa or not _is_kimi_linear(model)):
        raise ValueError(
            "nsa_rocm serves latent attention (MLA) beside state-space layers only in Kimi Linear, "
            f"and not in Kimi K3 or any other model, such as this {model.architecture}: "
            f"{USE_ANOTHER}"
        )
    if model.architecture.startswith(("HYV4Flash", "HYV4VL")):
        raise ValueError(
            f"nsa_rocm serves only Hy4's text model, and not {model.architecture}: {USE_ANOTHER}"
        )
    if getattr(speculation, "method", None) == "dfly":  # whose lists of keys have gaps
        raise ValueError(f"nsa_rocm does not serve Hy4's DFly drafts: use MTP, or {USE_ANOTHER}")


def _is_kimi_linear(model: Any) -> bool:
    """Kimi K3's text model has the same class, and another kind of gate."""
    if model.architecture != "KimiLinearForCausalLM":
        return False
    return not (model.hf_text_config.linear_attn_config or {}).get("use_full_rank_gate")


def choose_class(choose: Callable[..., Any], model_config: Any) -> Any:
    for name in _CLASSES.keys() & model_config.architectures:
        ModelRegistry.register_model(name, _CLASSES[name])
    return choose(model_config)


def never_fused(_: Callable[..., bool], layer: Any) -> bool:
    """AITER's fused decode would write the cache itself, and round the queries to fp8."""
    return False


def only_on_rocm(merge_weights: Callable[[Any], None], experts: Any) -> None:
    """vLLM may merge some weights for AITER's kernels, and asks for an AMD GPU's name to decide."""
    if current_platform.is_rocm():
        merge_weights(experts)


def say_nothing(_: Callable[[], None]) -> None:
    """Hy4's class warns that AITER is off, whichever backend serves it."""
