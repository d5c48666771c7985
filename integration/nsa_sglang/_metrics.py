"""Put a scheduler's counters on SGLang's `/metrics`, which sums those of all its processes."""

import time
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from sglang.srt.runtime_context import get_observability, get_parallel, get_serving

from nsa_backend._serving import (
    PERIOD,
    SETTINGS_KEY,
    Layer,
    Meter,
    Metrics,
    ServerConfig,
    selection_stats,
)

from ._patches import install_patches


class Publisher:
    """Takes a reading between steps, once a period, for as long as steps run."""

    def __init__(self) -> None:
        self.layers: WeakSet[Layer] = WeakSet()
        self._meter, self._due_at = Meter(), float("inf")
        self._metrics: Any = None

    def start(self, config: ServerConfig) -> None:
        if self._metrics is None and config.method.selects and get_observability().enable_metrics:
            install_patches("metrics")
            self._metrics = Metrics(config.method, get_serving().served_model_name)
            self._sparse_layers = len(config.layers)  # of the whole model, or 0 if unknown

    def report_stats(self, get_state: Callable[..., Any], *arguments: Any) -> Any:
        reply = get_state(*arguments)
        reply.internal_state[SETTINGS_KEY] = selection_stats(self.layers)
        return reply

    def after_step(self, process: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._due_at = min(self._due_at, time.monotonic() + PERIOD)
        return self.publish_after(process, *arguments, **options)

    def publish_after(self, run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = run(*arguments, **options)
        if time.monotonic() >= self._due_at:
            self._due_at = float("inf")
            self._metrics.add(self._meter.take(self.layers), self._workers())
        return result

    def _workers(self) -> float:
        """How many workers like this would hold all the sparse layers. Pipeline stages differ."""
        parallel, own = get_parallel(), sum(layer.method.selects for layer in self.layers)
        if parallel.pp_size > 1 and self._sparse_layers and own:
            return parallel.attn_tp_size * self._sparse_layers / own
        return parallel.attn_tp_size * parallel.pp_size


PUBLISHER = Publisher()
