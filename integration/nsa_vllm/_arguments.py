"""Our part in reading a server's arguments. Every process imports this, so it is light."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ._hooks import around
from ._names import BACKEND_NAME, is_ours

_logger = logging.getLogger("vllm.nsa_rocm")


def install() -> None:
    from vllm.engine.arg_utils import EngineArgs

    around(EngineArgs, "create_engine_config", _create_engine_config)


def chooses_backend(arguments: Any) -> bool:
    return is_ours(arguments.attention_backend or arguments.attention_config.backend)


def _create_engine_config(
    create: Callable[..., Any], arguments: Any, *rest: Any, **more: Any
) -> Any:
    if chooses_backend(arguments):
        _take_settings(arguments)
        _join_frontend(arguments)
    elif _has_settings(arguments):
        _logger.warning("nsa_rocm's settings do nothing without --attention-backend nsa_rocm.")
    return create(arguments, *rest, **more)


def _join_frontend(arguments: Any) -> None:
    from vllm import envs

    from . import _engine_core, _exact_requests, _metrics
    from ._settings import settings_in

    # A process that is forked from this one loads no plugin again.
    _engine_core.join()
    _metrics.join_workers()
    if not envs.VLLM_USE_RUST_FRONTEND:
        _exact_requests.join_api_process()
        _metrics.join_api_process()
    elif settings_in(arguments.additional_config).method.selects:
        _logger.warning("nsa_rocm's metrics need the Python frontend, and this is the Rust one.")


def _extra(arguments: Any) -> dict[str, Any]:
    return arguments.additional_config if isinstance(arguments.additional_config, dict) else {}


def _has_settings(arguments: Any) -> bool:
    in_variable = os.environ.get(BACKEND_NAME, "").strip() not in ("", "{}")
    return in_variable or bool(_extra(arguments).get(BACKEND_NAME.lower()))


def _take_settings(arguments: Any) -> None:
    """Check the settings before any model loads, and put them in `--additional-config`.

    vLLM hashes that into its `system_fingerprint` and into the key of its compile cache.
    """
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


def _misplaced_keys(extra: dict[str, Any]) -> Iterator[str]:
    from nsa_backend._serving import KEYS, SETTINGS_KEY

    for key in extra.keys() - {SETTINGS_KEY}:
        if key in KEYS or str(key).lower().replace("-", "_") == SETTINGS_KEY:
            yield (
                f'nsa_rocm ignores "{key}" in --additional-config: its settings go under '
                f'"{SETTINGS_KEY}", as in {{"{SETTINGS_KEY}": {{"sparse": "decode"}}}}.'
            )
