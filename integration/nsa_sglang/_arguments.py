"""Our part in resolving a server's arguments. Each function wraps one of SGLang's steps."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import (
    attention_backends_of,
    model_config_of,
    resolving_view,
)
from sglang.srt.arg_groups.overrides import declare_resolution

from ._names import BACKEND_NAME, SGLANG

Step = Callable[[Any], None]

_PAGE_SIZE = 64  # SGLang's is 1. With 64, a tile of keys needs one page lookup, and blocks fit.
_BACKEND_FIELDS = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
# SGLang serves these only on a fixed list of backends, so ours passes under `triton`'s name.
_WITH_A_LIST = {
    "GptOssForCausalLM",
    "Gemma4ForCausalLM",
    "Gemma4ForConditionalGeneration",
    "Gemma4UnifiedForConditionalGeneration",
}


def _chosen(arguments: Any) -> bool:
    """Whether the user asked for this backend, whatever SGLang has resolved since."""
    return BACKEND_NAME in attention_backends_of(arguments)


def _check_early(arguments: Any, step: Step) -> None:
    """Refuse bad settings and flags first, since SGLang's own reasons would mislead."""
    step(arguments)
    if _chosen(arguments):
        SGLANG.require_tested_release()

        from nsa_backend._serving import ServerConfig

        from ._support import check_flags

        ServerConfig.from_environment()
        check_flags(resolving_view(arguments))


def _fit_to_model(arguments: Any, step: Step) -> None:
    if not _chosen(arguments):
        return step(arguments)
    model, resolved = model_config_of(arguments), resolving_view(arguments)
    if _WITH_A_LIST.intersection(model.hf_config.architectures):
        ours = [name for name in _BACKEND_FIELDS if getattr(arguments, name) == BACKEND_NAME]
        declare_resolution(arguments, BACKEND_NAME, **dict.fromkeys(ours, "triton"))
        step(arguments)
        declare_resolution(arguments, BACKEND_NAME, **dict.fromkeys(ours, BACKEND_NAME))
    else:
        step(arguments)
    if resolved.page_size is None and _can_be_paged(resolved, model):
        declare_resolution(arguments, BACKEND_NAME, page_size=_PAGE_SIZE)


def _can_be_paged(resolved: Any, model: Any) -> bool:
    """False for the two of SGLang's caches that take only pages of one token."""
    unpaged_states = (
        resolved.uses_mamba_radix_cache and resolved.mamba_radix_cache_strategy == "no_buffer"
    )
    only_windows = model.is_hybrid_swa and model.full_attention_layer_ids == []
    return not (unpaged_states or only_windows)


def _check(arguments: Any, step: Step) -> None:
    step(arguments)
    if _chosen(arguments):
        from ._support import check_server

        check_server(resolving_view(arguments), model_config_of(arguments))


STEPS = {
    "handle_missing_default_values": _check_early,
    "handle_model_specific_adjustments": _fit_to_model,
    "handle_model_capability_adjustments": _check,
}
