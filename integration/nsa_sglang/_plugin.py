"""The entry point. SGLang loads it in every process, chosen or not, so it imports little."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from ._hooks import hook
from ._names import BACKEND_NAME, TESTED

_SCHEDULER = "sglang.srt.managers.scheduler"
_SIZES_THE_POOL = (
    "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.config_from_budget"
)
_MAKES_A_DRAFTS_BACKEND = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"


def register() -> None:
    """SGLang would log an `Exception` and go on, so where the backend was asked for, this exits."""
    try:
        _register()
    except Exception as error:
        if any(word.split("=")[-1] == BACKEND_NAME for word in sys.argv):
            raise SystemExit(
                f"nsa_rocm, which supports SGLang {TESTED}, could not join this one: {error!r}"
            ) from error
        raise


def _register() -> None:
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    from ._arguments import STEPS

    for step, wrapper in STEPS.items():
        register_resolution_hook(step)(wrapper)
    # The launcher sizes no pool, and must not import that code before its arguments are resolved.
    if _SCHEDULER in sys.modules:
        hook(_SIZES_THE_POOL, _size_pool, "around")
    # Last, so that nobody can choose a backend whose checks are missing.
    add_attention_backend_choices([BACKEND_NAME])
    register_attention_backend(BACKEND_NAME)(_create_backend)


def _size_pool(original: Callable[..., Any], sizer: Any, budget: int, **options: Any) -> Any:
    from sglang.srt.runtime_context import attention_backends

    if BACKEND_NAME in attention_backends():
        from ._pool import less_summaries

        budget = less_summaries(sizer, budget)
    return original(sizer, budget, **options)


def _create_backend(runner: Any) -> Any:
    from ._backend import NSARocmBackend

    if runner.is_draft_worker:
        _offer_to_drafts()
    return NSARocmBackend(runner)


@cache
def _offer_to_drafts() -> None:
    from ._drafts import offer_ours

    hook(_MAKES_A_DRAFTS_BACKEND, offer_ours, "around")
