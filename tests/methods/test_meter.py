"""From a layer's counters to the server's statistics and its Prometheus series."""

import pytest

from nsa_backend import SparseConfig
from nsa_backend._methods.sketch import Sketch
from nsa_backend._serving import Layer, Meter, Metrics, make_score_mod, selection_stats
from nsa_kernels.common.counters import COUNTERS


def layer_with(kv_heads, **counts):
    layer = Layer(make_score_mod(1.0), "cpu", Sketch(SparseConfig()))
    layer.kv_heads = kv_heads
    for name, count in counts.items():
        layer.sparse_count[COUNTERS.index(name)] = count
    return layer


def test_queries_that_shared_a_prefix_are_exact_for_that_reason():
    registry = pytest.importorskip("prometheus_client").REGISTRY
    layers = [layer_with(kv_heads, sharing_queries=6) for kv_heads in (2, 4)]
    Metrics(layers[0].method, "sharing").add(Meter().take(layers), workers=1)
    labels = {"model_name": "sharing", "reason": "shared_prefix"}
    assert registry.get_sample_value("nsa_rocm_exact_queries_total", labels) == 6
    assert selection_stats(layers)["sharing_queries"] == 6


def test_the_keys_that_are_seen_and_skipped_are_both_over_kv_heads():
    layers = [layer_with(n, decode_keys=100, decode_skipped_keys=90 * n) for n in (2, 4)]
    stats = selection_stats(layers)
    assert (stats["decode_keys"], stats["decode_skipped_keys"]) == (600, 540)


def test_a_reading_in_the_middle_of_a_step_makes_no_series_fall():
    """Prometheus's counters raise an error if they do."""
    layer, meter, readings = layer_with(1), Meter(), []
    for count in 1000, 950, 1900:
        layer.sparse_count[COUNTERS.index("decode_skipped_keys")] = count
        readings.append(meter.take([layer])["decode_skipped_keys"])
    assert readings == [1000, 0, 900]
