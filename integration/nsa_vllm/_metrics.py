"""Carry the workers' counters to `/metrics` in vLLM's API process, which polls them by RPC."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from nsa_backend._serving import PERIOD, Meter, Method, Metrics

from ._names import is_chosen
from ._settings import settings_of
from .stats import _layers_of

_logger = logging.getLogger("vllm.nsa_rocm")
_TAKE_READING = "nsa_rocm_take_reading"


def give_meter(worker: Any) -> None:
    """Give a worker the method that the API process calls."""
    meter, config = Meter(), worker.vllm_config
    setattr(worker, _TAKE_READING, lambda: meter.take(_layers_of(config)))


def start_engine(start: Callable[..., None], engine: Any, *arguments: Any, **options: Any) -> None:
    start(engine, *arguments, **options)
    config = engine.vllm_config
    if engine.log_stats and is_chosen(config) and (method := settings_of(config).method).selects:
        engine.nsa_rocm_poller = _Poller(method, config.model_config.served_model_name)


def add_request(add: Callable[..., Any], engine: Any, *arguments: Any, **options: Any) -> Any:
    if poller := getattr(engine, "nsa_rocm_poller", None):
        poller.wake(engine)
    return add(engine, *arguments, **options)


class _Poller:
    """Takes readings while requests run, and one after. An idle engine is left alone.

    A reading goes to whoever asks first, so several API processes count nothing twice.
    """

    def __init__(self, method: Method, model_name: str) -> None:
        self._metrics, self._due = Metrics(method, model_name), False
        self._task: asyncio.Task | None = None

    def wake(self, engine: Any) -> None:
        self._due = True
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll(engine))

    async def _poll(self, engine: Any) -> None:
        while self._due and not engine.errored:
            self._due = False
            await asyncio.sleep(PERIOD)
            self._due |= engine.get_num_unfinished_requests() > 0
            try:
                # Not `engine.collective_rpc`, which drops all replicas' answers but the first's.
                ask_all = engine.engine_core.call_utility_all_async
                replicas = await ask_all("collective_rpc", _TAKE_READING)
            except Exception as error:
                _logger.warning("nsa_rocm's metrics wait for the next request: %r", error)
                return
            for workers in replicas:
                readings = list(filter(None, workers))
                for reading in readings:
                    self._metrics.add(reading, len(readings))
