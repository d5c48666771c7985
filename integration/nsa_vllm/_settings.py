"""The server's settings, for the class methods that vLLM calls with no config at hand."""

import os

from vllm.config import get_current_vllm_config_or_none

from nsa_backend._settings import SETTINGS_KEY, SETTINGS_VARIABLE, ServerConfig

_latest: ServerConfig | None = None


def server_config() -> ServerConfig:
    """The settings in vLLM's current config, or else those that the layers were built with."""
    global _latest
    vllm_config = get_current_vllm_config_or_none()
    if vllm_config is not None and vllm_config.model_config is not None:
        extra = vllm_config.additional_config
        from_flag = extra.get(SETTINGS_KEY) if isinstance(extra, dict) else None
        _latest = ServerConfig.load(from_flag, os.environ.get(SETTINGS_VARIABLE))
    return _latest or ServerConfig.load(None, os.environ.get(SETTINGS_VARIABLE))
