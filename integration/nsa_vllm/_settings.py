"""The server's settings, for the class methods that vLLM calls with no config at hand."""

from collections.abc import Iterator
from typing import Any

from vllm.config import get_current_vllm_config_or_none

from nsa_backend._serving import HEAD_DIMS, SETTINGS_KEY, ServerConfig

_latest: ServerConfig | None = None
_head_sizes: frozenset[int] = frozenset()


def served_model(vllm_config: Any) -> Any:
    """The target's model config, even while vLLM builds a draft model: they share one cache."""
    speculation = vllm_config.speculative_config
    return vllm_config.model_config if speculation is None else speculation.target_model_config


def _read_head_sizes(vllm_config: Any) -> Iterator[int]:
    """From the configs and not from the layers, so that every pipeline rank finds the same."""
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    for model in filter(None, (served_model(vllm_config), draft)):
        shape = model.model_arch_config
        yield shape.head_size
        for layer in shape.per_layer_overrides or ():
            yield layer.get("head_size", shape.head_size)


def settings_in(additional_config: object) -> ServerConfig:
    """The settings in vLLM's `--additional-config`, or in the environment."""
    extra = additional_config if isinstance(additional_config, dict) else {}
    return ServerConfig.from_environment(extra.get(SETTINGS_KEY))


def settings_for(model: Any, additional_config: object) -> ServerConfig:
    """The settings, applied to vLLM's `ModelConfig`."""
    facts = model.hf_text_config, model.max_model_len, model.get_sliding_window()
    return settings_in(additional_config).for_model(*facts, pools=model.runner_type == "pooling")


def server_config() -> ServerConfig:
    """The settings in vLLM's current config, or else those that the layers were built with."""
    global _latest, _head_sizes
    vllm_config = get_current_vllm_config_or_none()
    if vllm_config is not None and vllm_config.model_config is not None:
        _latest = settings_for(served_model(vllm_config), vllm_config.additional_config)
        _head_sizes = frozenset(size for size in _read_head_sizes(vllm_config) if size in HEAD_DIMS)
    return _latest or ServerConfig.from_environment()


def head_sizes() -> frozenset[int]:
    """The head sizes of the layers that share the cache: the served model's and its draft's."""
    server_config()
    return _head_sizes
