"""The names that vLLM knows this package by, and the releases of vLLM that it supports."""

from typing import Any

from nsa_backend._patching import Engine

BACKEND_NAME = "NSA_ROCM"
SPECULATIVE_METHOD = "nsa_rocm_lossless"
VLLM = Engine("vLLM", tested=("0.35", "0.36"), logger="vllm.nsa_rocm")


def drafts_for_itself(vllm_config: Any) -> bool:
    """Whether vLLM's speculation is set up for the lossless mode."""
    return getattr(vllm_config.speculative_config, "custom_method", None) == SPECULATIVE_METHOD


def is_ours(backend: Any) -> bool:
    """Whether vLLM's choice of an attention backend, which may be a name or None, comes to this."""
    from vllm.platforms import current_platform

    if (name := (getattr(backend, "name", backend) or "auto").upper()) != "AUTO":
        return name == BACKEND_NAME
    return type(current_platform).__module__.startswith("nsa_vllm.")  # it has no other default


def _any_is_ours(usual: Any, for_draft: Any, attention_config: Any) -> bool:
    for_some = filter(None, (for_draft, *attention_config.backend_per_kind.values()))
    return any(map(is_ours, (usual, *for_some)))


def is_chosen(vllm_config: Any) -> bool:
    """Whether any of a server's layers are given to this backend."""
    attention = vllm_config.attention_config
    for_draft = getattr(vllm_config.speculative_config, "attention_backend", None)
    return _any_is_ours(attention.backend, for_draft, attention)


def is_chosen_by(arguments: Any) -> bool:
    """The same for vLLM's `EngineArgs`, before there is a config."""
    attention, draft = arguments.attention_config, arguments.speculative_config
    for_draft = draft.get("attention_backend") if isinstance(draft, dict) else None
    return _any_is_ours(arguments.attention_backend or attention.backend, for_draft, attention)
