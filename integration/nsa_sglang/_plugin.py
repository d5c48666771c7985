"""The entry point. SGLang loads it in every process, chosen or not, so it imports little."""

import sys
from collections.abc import Callable
from typing import Any

from ._names import BACKEND_NAME, SGLANG
from ._patches import SIZES_THE_POOL

_SCHEDULER = "sglang.srt.managers.scheduler"


def register() -> None:
    """Add the backend. If that fails and it was asked for, exit: SGLang would log it and go on."""
    try:
        _register()
    except Exception as error:
        if any(word.split("=")[-1] == BACKEND_NAME for word in sys.argv):
            raise SystemExit(f"nsa_rocm could not register with this SGLang: {error!r}") from error
        raise


def _register() -> None:
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    from ._arguments import STEPS

    for step, wrapper in STEPS.items():
        register_resolution_hook(step)(wrapper)
    # After those, so that nobody can choose a backend whose checks are missing.
    add_attention_backend_choices([BACKEND_NAME])
    register_attention_backend(BACKEND_NAME)(_create_backend)
    # The launcher sizes no pool, and must not import that code before its arguments are resolved.
    if _SCHEDULER in sys.modules:
        SGLANG.install_patches([SIZES_THE_POOL])


def size_pool(original: Callable[..., Any], sizer: Any, budget: int, **options: Any) -> Any:
    from sglang.srt.runtime_context import attention_backends

    if BACKEND_NAME in attention_backends():
        from ._pool import less_summaries

        budget = less_summaries(sizer, budget)
    return original(sizer, budget, **options)


def _create_backend(runner: Any) -> Any:
    from ._backend import NSARocmBackend

    return NSARocmBackend(runner)
