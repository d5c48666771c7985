"""Our part in reading a server's arguments. Every process imports this, so it is light."""

import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from ._names import BACKEND_NAME, is_ours

_logger = logging.getLogger("vllm.nsa_rocm")


def choose_backend(arguments: Any) -> bool:
    """Whether vLLM's `EngineArgs` give any layers to this backend."""
    attention, draft = arguments.attention_config, arguments.speculative_config
    for_draft = draft.get("attention_backend") if isinstance(draft, dict) else None
    for_some = filter(None, (for_draft, *attention.backend_per_kind.values()))
    return any(map(is_ours, (arguments.attention_backend or attention.backend, *for_some)))


def _extra(arguments: Any) -> dict[str, Any]:
    extra = getattr(arguments, "additional_config", None)
    return extra if isinstance(extra, dict) else {}


def warn_of_unused_settings(arguments: Any) -> None:
    """For a server that runs another backend."""
    in_variable = os.environ.get(BACKEND_NAME, "").strip() not in ("", "{}")
    if in_variable or _extra(arguments).get(BACKEND_NAME.lower()):
        _logger.warning("nsa_rocm's settings do nothing without --attention-backend nsa_rocm.")


def take_settings(arguments: Any) -> Any:
    """Check the settings before any model loads, and put them in `--additional-config`.

    vLLM hashes that into its `system_fingerprint` and into the key of its compile cache.
    """
    from vllm import envs

    from nsa_backend._serving import SETTINGS_KEY, SETTINGS_VARIABLE, idle_keys, repeated_keys

    from ._settings import settings_in

    config = settings_in(arguments.additional_config)
    texts = [os.environ.get(SETTINGS_VARIABLE, "")]
    texts += (
        word.removeprefix("--additional-config=") for word in sys.argv if SETTINGS_KEY in word
    )
    repeats = (warning for text in texts for warning in repeated_keys(text))
    for warning in *_misplaced_keys(_extra(arguments)), *idle_keys(config), *repeats:
        _logger.warning("%s", warning)
    if config.given and isinstance(arguments.additional_config, dict):
        arguments.additional_config = {**arguments.additional_config, SETTINGS_KEY: config.given}
    if envs.VLLM_USE_RUST_FRONTEND and config.method.selects:
        _logger.warning("nsa_rocm's metrics need the Python frontend, and this is the Rust one.")
    return config


def _misplaced_keys(extra: dict[str, Any]) -> Iterator[str]:
    from nsa_backend._serving import KEYS, SETTINGS_KEY

    for key in extra.keys() - {SETTINGS_KEY}:
        if key in KEYS or str(key).lower().replace("-", "_") == SETTINGS_KEY:
            yield (
                f'nsa_rocm ignores "{key}" in --additional-config: its settings go under '
                f'"{SETTINGS_KEY}", as in {{"{SETTINGS_KEY}": {{"sparse": "decode"}}}}.'
            )
