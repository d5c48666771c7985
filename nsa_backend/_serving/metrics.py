"""The Prometheus metrics of selection. `docs/sparse.md` defines them.

Kernels count on the device, and no step reads the counts. Between steps, at most once in `PERIOD`
seconds, each worker's `Meter` takes what is new, and `Metrics` adds that to the engine's registry.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from nsa_backend._core.method import Method
from nsa_kernels.common.counters import HISTOGRAMS, MASS_EDGES, MASS_UNIT

from .layer import Layer, read_counters

PERIOD = 5.0

_HELP = {
    "sparse_queries": "Queries that selected, as a mean over the sparse layers.",
    "exact_queries": "Queries that stayed exact in the sparse layers, as the same mean.",
    "kv_tokens": "Tokens of K/V that exact attention reads for those queries, in one layer.",
    "kv_tokens_skipped": "Tokens of K/V that they skipped, as a mean over the KV heads too.",
    "dropped_mass": "Share of a head's attention that sparse decode estimated, and did not read.",
    "prefill_dropped_mass": "The same share, for sparse prefill.",
}

# For a layer's counter, the metric that it adds to, and that series' labels.
_SERIES: dict[str, tuple[str, dict[str, str]]] = {
    "sparse_queries": ("sparse_queries", {}),
    "prompt_queries": ("exact_queries", {"reason": "prompt"}),
    "short_queries": ("exact_queries", {"reason": "short_context"}),
    "force_exact_queries": ("exact_queries", {"reason": "request"}),
    "sharing_queries": ("exact_queries", {"reason": "shared_prefix"}),
    "decode_keys": ("kv_tokens", {"phase": "decode"}),
    "prefill_keys": ("kv_tokens", {"phase": "prefill"}),
    "decode_skipped_keys": ("kv_tokens_skipped", {"phase": "decode"}),
    "prefill_skipped_keys": ("kv_tokens_skipped", {"phase": "prefill"}),
}
_OVER_KV_HEADS = "decode_skipped_keys", "prefill_skipped_keys"


class Meter:
    """Reads one worker's layers. It leaves their counters as they are, for `selection_stats`."""

    def __init__(self) -> None:
        self._taken: WeakKeyDictionary[Layer, dict[str, int]] = WeakKeyDictionary()

    def take(self, layers: Iterable[Layer]) -> dict[str, float]:
        """What the counters have gained since the last call.

        The histograms' counters are summed over the layers. The others are a mean over the layers,
        and over the KV heads where a kernel counts for each.
        """
        counters, reading = read_counters(layers), defaultdict[str, float](float)
        for layer, counts in counters.items():
            taken = self._taken.setdefault(layer, dict.fromkeys(counts, 0))
            for name, count in counts.items():
                # A step in flight adds all its keys to the skipped, and then takes its draws off.
                new = max(count - taken[name], 0)
                taken[name] += new
                parts = len(counters) if name in _SERIES else 1
                parts *= layer.kv_heads if name in _OVER_KV_HEADS else 1
                reading[name] += new / parts
        return dict(reading)


@cache
def _family(name: str, *labels: str) -> Any:
    # Not imported sooner: an engine first chooses whether its processes share their metrics.
    from prometheus_client import Counter, Histogram

    arguments = f"nsa_rocm_{name}", _HELP[name], ["model_name", *labels]
    if name in HISTOGRAMS:
        return Histogram(*arguments, buckets=MASS_EDGES)
    return Counter(*arguments)


class Metrics:
    """The series that a method's counters feed, in this process's Prometheus registry."""

    def __init__(self, method: Method, model_name: str) -> None:
        self._series = {}
        for counter in filter(_SERIES.__contains__, method.counters):
            name, labels = _SERIES[counter]
            self._series[counter] = _family(name, *labels).labels(model_name, *labels.values())
        self._histograms = {
            name: _family(name).labels(model_name) for name in HISTOGRAMS if name in method.counters
        }

    def add(self, reading: Mapping[str, float], workers: float) -> None:
        """Add a reading from one of the `workers` that share the model's sparse layers."""
        for counter, series in self._series.items():
            series.inc(reading.get(counter, 0) / workers)
        for name, histogram in self._histograms.items():  # `observe` takes one value at a time
            total, *buckets = HISTOGRAMS[name]
            histogram._sum.inc(reading.get(total, 0) / MASS_UNIT.value)
            for counter, bucket in zip(buckets, histogram._buckets, strict=True):
                bucket.inc(reading.get(counter, 0))
