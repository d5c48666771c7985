"""The names that vLLM knows this package by, and the releases of vLLM that it supports."""

from typing import Any

BACKEND_NAME = "NSA_ROCM"
SPECULATIVE_METHOD = "nsa_rocm_lossless"
SUPPORTED = "0.34", "0.35"


def drafts_for_itself(vllm_config: Any) -> bool:
    return getattr(vllm_config.speculative_config, "custom_method", None) == SPECULATIVE_METHOD
