"""Our part in resolving a server's arguments. Each function wraps one of SGLang's steps."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import (
    attention_backends_of,
    model_config_of,
    resolving_view,
)
from sglang.srt.arg_groups.overrides import declare_resolution

from ._plugin import BACKEND_NAME

Step = Callable[[Any], None]

_PAGE_SIZE = 64  # SGLang's is 1. With 64, a tile of keys needs one page lookup, and blocks fit.
_BACKEND_FIELDS = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
_NEEDS_SINKS = "GptOssForCausalLM"


def _chosen(arguments: Any) -> bool:
    """By the user. SGLang keeps what it resolves apart from the fields that it was given."""
    return BACKEND_NAME in attention_backends_of(arguments)


def _begin(arguments: Any, step: Step) -> None:
    """Early, so that SGLang neither builds on its own page size nor refuses ours for a flag."""
    step(arguments)
    if _chosen(arguments):
        from ._support import check_flags

        check_flags(resolved := resolving_view(arguments))
        if resolved.page_size is None:
            declare_resolution(arguments, BACKEND_NAME, page_size=_PAGE_SIZE)


def _admit_sinks(arguments: Any, step: Step) -> None:
    """SGLang has a fixed list of the backends with sinks, so ours passes under `triton`'s name."""
    if (
        not _chosen(arguments)
        or _NEEDS_SINKS not in model_config_of(arguments).hf_config.architectures
    ):
        return step(arguments)
    ours = [name for name in _BACKEND_FIELDS if getattr(arguments, name) == BACKEND_NAME]
    declare_resolution(arguments, BACKEND_NAME, **dict.fromkeys(ours, "triton"))
    step(arguments)
    declare_resolution(arguments, BACKEND_NAME, **dict.fromkeys(ours, BACKEND_NAME))


def _check(arguments: Any, step: Step) -> None:
    step(arguments)
    if _chosen(arguments):
        from ._support import check_server

        check_server(resolving_view(arguments), model_config_of(arguments))


STEPS = {
    "handle_missing_default_values": _begin,
    "handle_model_specific_adjustments": _admit_sinks,
    "handle_model_capability_adjustments": _check,
}
