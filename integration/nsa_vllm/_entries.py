"""Where each of a server's processes learns whether this backend was chosen, and patches itself.

Another backend's server runs these functions too, so they import nothing until it was.
"""

import logging
import os
from collections.abc import Callable
from typing import Any

from ._names import BACKEND_NAME, VLLM, is_chosen, is_chosen_by
from ._patches import Process, install_patches


def _features_of(settings: Any) -> set[str]:
    """The features, as `PATCHES` names them, that these settings need."""
    used = {
        "always": True,
        "selection": settings.method.selects,
        "approximation": settings.approximates,
        "lossless": settings.drafts,
        "head": settings.head,
    }
    return {feature for feature, is_used in used.items() if is_used}


def _install_for(process: Process, vllm_config: Any) -> None:
    from . import _connectors, _settings

    features = _features_of(settings := _settings.settings_of(vllm_config))
    if settings.method.summary is not None:
        features |= _connectors.features_of(vllm_config.kv_transfer_config)
    if (model := vllm_config.model_config).use_mla:
        from . import _latent_models

        _latent_models.check_model(model, settings.trained, vllm_config.speculative_config)
        features |= _latent_models.features_of(model, settings.trained)
    install_patches(process, features)


def _surely(is_chosen: Callable[[], bool]) -> bool:
    """Ask, and take an error for no: a vLLM that we cannot read must still serve other backends.

    If ours was chosen there, `enter_layer` asks the same question with no such guard, and stops.
    """
    try:
        return is_chosen()
    except Exception:
        return False


def _has_settings(arguments: Any) -> bool:
    extra = getattr(arguments, "additional_config", None)
    in_flag = isinstance(extra, dict) and bool(extra.get(BACKEND_NAME.lower()))
    return in_flag or os.environ.get(BACKEND_NAME, "").strip() not in ("", "{}")


def enter_frontend(create: Callable[..., Any], arguments: Any, *rest: Any, **more: Any) -> Any:
    if _surely(lambda: is_chosen_by(arguments)):
        install_patches(Process.FRONTEND, {"always"})  # which first refuses an untested vLLM
        from ._arguments import take_settings
        from ._settings import settings_of

        install_patches(Process.FRONTEND, _features_of(take_settings(arguments)))
        vllm_config = create(arguments, *rest, **more)
        # Only now is the checkpoint known, and one that was trained sparse selects with no setting.
        install_patches(Process.FRONTEND, _features_of(settings_of(vllm_config)))
        return vllm_config
    if _has_settings(arguments):
        message = "nsa_rocm's settings do nothing without --attention-backend nsa_rocm."
        logging.getLogger(VLLM.logger).warning(message)
    return create(arguments, *rest, **more)


def enter_core(initialize: Callable[..., Any], core: Any, *rest: Any, **more: Any) -> Any:
    if _surely(lambda: is_chosen(core.vllm_config)):
        _install_for(Process.CORE, core.vllm_config)
    return initialize(core, *rest, **more)


def enter_worker(initialize: Callable[..., None], worker: Any, *rest: Any, **more: Any) -> None:
    initialize(worker, *rest, **more)
    if _surely(lambda: is_chosen(worker.vllm_config)):
        _install_for(Process.WORKER, worker.vllm_config)
        from . import _metrics, _settings

        _settings.remember_worker_config(worker.vllm_config)
        _metrics.give_meter(worker)


def enter_layer(vllm_config: Any) -> None:
    """Check the patches as a layer is built, in case vLLM has reached none of the other entries."""
    if not is_chosen(vllm_config):
        raise ValueError(
            "a layer was given to nsa_rocm behind vLLM's config, so the rest of the server is not "
            "set up for it: give --attention-backend nsa_rocm"
        )
    _install_for(Process.WORKER, vllm_config)
