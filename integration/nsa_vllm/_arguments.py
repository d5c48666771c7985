"""Check the settings among vLLM's `EngineArgs`, before any model loads."""

import logging
import sys
from collections.abc import Iterator
from typing import Any

from vllm import envs

from nsa_backend._serving import (
    KEYS,
    SETTINGS_KEY,
    ServerConfig,
    describe_approximation,
    ignored_settings,
)

from ._settings import settings_in

_logger = logging.getLogger("vllm.nsa_rocm")


def take_settings(arguments: Any) -> ServerConfig:
    """Check the settings, and put them in `--additional-config`, wherever they came from.

    vLLM hashes that into its `system_fingerprint` and into the key of its compile cache. An
    approximation is described there too, so that a new rule or default changes both.
    """
    config = settings_in(extra := arguments.additional_config)
    flags = [word.removeprefix("--additional-config=") for word in sys.argv if SETTINGS_KEY in word]
    warnings = list(ignored_settings(config, *flags))
    if isinstance(extra, dict):
        warnings += _misplaced_keys(extra)
        if config.given:
            arguments.additional_config = extra | {SETTINGS_KEY: config.given}
        if config.approximates:
            arguments.additional_config["nsa_rocm_runs"] = describe_approximation(config)
    if envs.VLLM_USE_RUST_FRONTEND and config.method.selects:
        warnings.append("nsa_rocm's metrics need the Python frontend, and this is the Rust one.")
    for warning in warnings:
        _logger.warning("%s", warning)
    return config


def _misplaced_keys(extra: dict[str, Any]) -> Iterator[str]:
    for key in extra.keys() - {SETTINGS_KEY}:
        if key in KEYS or str(key).lower().replace("-", "_") == SETTINGS_KEY:
            yield (
                f'nsa_rocm ignores "{key}" in --additional-config: its settings go under '
                f'"{SETTINGS_KEY}", as in {{"{SETTINGS_KEY}": {{"sparse": "decode"}}}}.'
            )
