"""Find the server's settings in vLLM's config."""

import weakref
from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config_or_none

from nsa_backend._serving import HEAD_DIMS, SETTINGS_KEY, ServerConfig

_HEADS = {"mtp": "MTP", "eagle": "EAGLE", "eagle3": "EAGLE 3"}  # by vLLM's speculative method

_worker_config: Callable[[], Any] | None = None


def remember_worker_config(vllm_config: Any) -> None:
    """Let `current_config` find a worker's `VllmConfig`, for as long as the worker lives.

    This state cannot be passed. vLLM calls the backend's class methods with no config, and with
    none current, from many places: as it sizes the cache, and in its warm-up on ROCm.
    """
    global _worker_config
    _worker_config = weakref.ref(vllm_config)


def current_config() -> Any:
    """The `VllmConfig` that vLLM has made current, or else that of this process's worker."""
    for config in get_current_vllm_config_or_none(), _worker_config and _worker_config():
        if config is not None and config.model_config is not None:
            return config
    raise RuntimeError("nsa_rocm was asked about its cache outside a worker, with no vLLM config")


def served_model(vllm_config: Any) -> Any:
    """The target's model config, even while vLLM builds a draft model: they share one cache."""
    speculation = vllm_config.speculative_config
    return vllm_config.model_config if speculation is None else speculation.target_model_config


def settings_in(
    additional_config: object, model: Any = None, speculation: Any = None
) -> ServerConfig:
    """The settings in `--additional-config` or the environment.

    They are applied to vLLM's `ModelConfig` and `SpeculativeConfig`, if those are given.
    """
    extra = additional_config if isinstance(additional_config, dict) else {}
    settings = ServerConfig.from_environment(extra.get(SETTINGS_KEY))
    if getattr(speculation, "method", None) in _HEADS and speculation.custom_method is None:
        settings = settings.beside_head(_HEADS[speculation.method])
    if model is None:
        return settings
    facts = model.hf_text_config, model.max_model_len, model.get_sliding_window()
    return settings.for_model(*facts, pools=model.runner_type == "pooling")


def settings_of(vllm_config: Any) -> ServerConfig:
    """A server's settings, applied to the model that it serves."""
    model, speculation = served_model(vllm_config), vllm_config.speculative_config
    return settings_in(vllm_config.additional_config, model, speculation)


def head_sizes(vllm_config: Any) -> set[int]:
    """The head sizes of the layers that share the cache: the served model's and its draft's.

    They come from the configs and not from the layers, so that every pipeline rank finds the same.
    """
    draft, sizes = getattr(vllm_config.speculative_config, "draft_model_config", None), set()
    for model in filter(None, (served_model(vllm_config), draft)):
        shape = model.model_arch_config
        sizes.add(shape.head_size)
        sizes.update(layer.get("head_size") for layer in shape.per_layer_overrides or ())
    return {size for size in sizes if size in HEAD_DIMS}
