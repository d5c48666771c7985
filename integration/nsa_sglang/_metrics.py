"""Put a scheduler's counters on SGLang's `/metrics`, which sums those of all its processes."""

import time
from collections.abc import Iterable
from typing import Any

from sglang.srt.runtime_context import get_observability, get_parallel, get_serving

from nsa_backend._serving import PERIOD, Layer, Meter, Metrics, ServerConfig

from ._hooks import hook

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


class Publisher:
    """Takes a reading between steps, once a period, for as long as steps run."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._layers, self._meter, self._due_at = layers, Meter(), float("inf")
        self._metrics: Any = None

    def start(self, config: ServerConfig) -> None:
        if self._metrics is None and config.method.selects and get_observability().enable_metrics:
            self._metrics = Metrics(config.method, get_serving().served_model_name)
            self._sparse_layers = len(config.layers)  # of the whole model, or 0 if unknown
            hook(f"{_SCHEDULER}.process_batch_result", self._after_step, "after")
            hook(f"{_SCHEDULER}.on_idle", self._publish_if_due, "after")

    def _after_step(self, *_: Any, **__: Any) -> None:
        self._due_at = min(self._due_at, time.monotonic() + PERIOD)
        self._publish_if_due()

    def _publish_if_due(self, *_: Any) -> None:
        if time.monotonic() >= self._due_at:
            self._due_at = float("inf")
            self._metrics.add(self._meter.take(self._layers), self._workers())

    def _workers(self) -> float:
        """How many workers like this would hold all the sparse layers. Pipeline stages differ."""
        parallel, own = get_parallel(), sum(layer.method.selects for layer in self._layers)
        if parallel.pp_size > 1 and self._sparse_layers and own:
            return parallel.attn_tp_size * self._sparse_layers / own
        return parallel.attn_tp_size * parallel.pp_size
