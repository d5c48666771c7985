"""The names that vLLM knows this package by, and the releases of vLLM that it supports."""

from typing import Any

BACKEND_NAME = "NSA_ROCM"
SPECULATIVE_METHOD = "nsa_rocm_lossless"
SUPPORTED = "0.34", "0.35"


def drafts_for_itself(vllm_config: Any) -> bool:
    return getattr(vllm_config.speculative_config, "custom_method", None) == SPECULATIVE_METHOD


def is_ours(backend: Any) -> bool:
    """Whether vLLM's choice of an attention backend, which may be a name or None, comes to this."""
    from vllm.platforms import current_platform

    if (name := (getattr(backend, "name", backend) or "auto").upper()) != "AUTO":
        return name == BACKEND_NAME
    return type(current_platform).__module__.startswith("nsa_vllm.")  # it has no other default
