"""Carry the workers' counters to `/metrics` in vLLM's API process. Its imports are light."""

import asyncio
import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from ._names import is_chosen

_logger = logging.getLogger("vllm.nsa_rocm")
TAKE_READING = "nsa_rocm_take_reading"  # the method that each worker gets


def take_reading(vllm_config: Any) -> dict[str, float]:
    from .stats import _layers_of

    return _meter().take(_layers_of(vllm_config))


@cache
def _meter() -> Any:
    from nsa_backend._serving import Meter

    return Meter()


def start_engine(start: Callable[..., None], engine: Any, *arguments: Any, **options: Any) -> None:
    from ._settings import settings_for

    start(engine, *arguments, **options)
    config, engine.nsa_rocm_poller = engine.vllm_config, None
    if engine.log_stats and is_chosen(config):
        method = settings_for(config.model_config, config.additional_config).method
        if method.selects:
            engine.nsa_rocm_poller = _Poller(method, config.model_config.served_model_name)


def add_request(add: Callable[..., Any], engine: Any, *arguments: Any, **options: Any) -> Any:
    if poller := getattr(engine, "nsa_rocm_poller", None):  # an older engine may be another's
        poller.wake(engine)
    return add(engine, *arguments, **options)


class _Poller:
    """Takes readings while requests run, and one after. An idle engine is left alone.

    A reading goes to whoever asks first, so several API processes count nothing twice.
    """

    def __init__(self, method: Any, model_name: str) -> None:
        from nsa_backend._serving import Metrics

        self._metrics, self._due = Metrics(method, model_name), False
        self._task: asyncio.Task | None = None

    def wake(self, engine: Any) -> None:
        self._due = True
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll(engine))

    async def _poll(self, engine: Any) -> None:
        from nsa_backend._serving import PERIOD

        while self._due and not engine.errored:
            self._due = False
            await asyncio.sleep(PERIOD)
            self._due |= engine.get_num_unfinished_requests() > 0
            try:
                # Not `engine.collective_rpc`, which drops all replicas' answers but the first's.
                ask_all = engine.engine_core.call_utility_all_async
                replicas = await ask_all("collective_rpc", TAKE_READING)
            except Exception as error:
                _logger.warning("nsa_rocm's metrics wait for the next request: %r", error)
                return
            for workers in replicas:
                readings = list(filter(None, workers))
                for reading in readings:
                    self._metrics.add(reading, len(readings))
