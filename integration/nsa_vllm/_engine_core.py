"""Our part in admitting a request, where those of every frontend pass. Its imports are light."""

from collections.abc import Callable
from functools import cache
from typing import Any

from . import _connectors
from ._hooks import around
from ._names import is_ours


@cache
def join() -> None:
    from vllm.v1.engine.core import EngineCore

    around(EngineCore, "preprocess_add_request", _admit)
    _connectors.join()  # for the scheduler's


def _admit(preprocess: Callable[..., Any], core: Any, request: Any) -> Any:
    if is_ours(core.vllm_config.attention_config.backend):
        from ._exact_requests import salt

        salt(request, core.vllm_config)
    return preprocess(core, request)
