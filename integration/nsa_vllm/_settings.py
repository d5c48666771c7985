"""The server's settings, for the class methods that vLLM calls with no config at hand."""

import os
from typing import Any

from vllm.config import get_current_vllm_config_or_none

from nsa_backend._settings import SETTINGS_KEY, SETTINGS_VARIABLE, ServerConfig

_latest: ServerConfig | None = None


def served_model(vllm_config: Any) -> Any:
    """The target's model config, even while vLLM builds a draft model: they share one cache."""
    speculation = vllm_config.speculative_config
    return vllm_config.model_config if speculation is None else speculation.target_model_config


def server_config() -> ServerConfig:
    """The settings in vLLM's current config, or else those that the layers were built with."""
    global _latest
    vllm_config = get_current_vllm_config_or_none()
    if vllm_config is not None and vllm_config.model_config is not None:
        extra = vllm_config.additional_config
        from_flag = extra.get(SETTINGS_KEY) if isinstance(extra, dict) else None
        settings = ServerConfig.load(from_flag, os.environ.get(SETTINGS_VARIABLE))
        _latest = settings.for_checkpoint(served_model(vllm_config).hf_text_config)
    return _latest or ServerConfig.load(None, os.environ.get(SETTINGS_VARIABLE))
