"""Where each of a server's processes learns whether this backend was chosen.

Another backend's server runs these functions too, so they import nothing until it was.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from . import _arguments, _connectors, _metrics
from ._names import is_chosen
from ._patches import Process, require


def features_of(vllm_config: Any) -> set[str]:
    """The names by which `PATCHES` knows what this server needs."""
    from ._settings import served_model, settings_for

    settings = settings_for(served_model(vllm_config), vllm_config.additional_config)
    features = _features_in(settings)
    if settings.method.summary is not None:
        features |= _connectors.features_of(vllm_config.kv_transfer_config)
    return features


def _features_in(settings: Any) -> set[str]:
    used = {
        "always": True,
        "selection": settings.method.selects,
        "approximation": settings.approximates,
        "lossless": settings.drafts,
    }
    return {feature for feature, is_used in used.items() if is_used}


def _surely(is_chosen: Callable[[], bool]) -> bool:
    """A vLLM whose config we cannot read must still serve other backends.

    If ours was chosen there, its layers ask the same question with no such guard, and stop.
    """
    try:
        return is_chosen()
    except Exception:
        return False


def enter_frontend(create: Callable[..., Any], arguments: Any, *rest: Any, **more: Any) -> Any:
    if _surely(lambda: _arguments.choose_backend(arguments)):
        require(Process.FRONTEND, {"always"})
        require(Process.FRONTEND, _features_in(_arguments.take_settings(arguments)))
    else:
        _arguments.warn_of_unused_settings(arguments)
    return create(arguments, *rest, **more)


def enter_core(initialize: Callable[..., Any], core: Any, *rest: Any, **more: Any) -> Any:
    if _surely(lambda: is_chosen(core.vllm_config)):
        require(Process.CORE, features_of(core.vllm_config))
    return initialize(core, *rest, **more)


def enter_worker(initialize: Callable[..., None], worker: Any, *rest: Any, **more: Any) -> None:
    initialize(worker, *rest, **more)
    if _surely(lambda: is_chosen(worker.vllm_config)):
        require(Process.WORKER, features_of(worker.vllm_config))
        setattr(worker, _metrics.TAKE_READING, partial(_metrics.take_reading, worker.vllm_config))


def enter_layer(vllm_config: Any) -> None:
    """The last check, which runs even where vLLM reached none of the others."""
    if not is_chosen(vllm_config):
        raise ValueError(
            "a layer was given to nsa_rocm behind vLLM's config, so the rest of the server is not "
            "set up for it: give --attention-backend nsa_rocm"
        )
    require(Process.WORKER, features_of(vllm_config))
