"""One test of the metrics, for both engines."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.models import complete, prompts

SETTINGS = {"sparse": "all", "budget": 256, "local": 64, "prefill_budget": 64, "exact_below": 0}


def scrape(server):
    """Our series, by their name and then their labels' values, less the model's."""
    found = {}
    for family in text_string_to_metric_families(server.request("/metrics").text):
        for name, labels, value, *_ in family.samples:
            if name.startswith("nsa_rocm_") and not name.endswith("_created"):
                assert labels.pop("model_name")
                found[" ".join([name.removeprefix("nsa_rocm_"), *labels.values()])] = value
    return found


def settled(server, done):
    """The metrics once `done` accepts them. They lag by a few seconds."""
    deadline = time.monotonic() + 40
    while not done(found := scrape(server)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return found


def assert_sparse_queries_are_exported(server):
    """For a checkpoint that was trained sparse, whose server needs no setting for its series."""
    expected = {"sparse_queries_total": pytest.approx(server.sparse_queries())}
    assert settled(server, expected.__eq__) == expected


def assert_metrics_are_the_counts(server, field, heads, layers, has_statistics=False):
    """The server has `SETTINGS` and chunks of 384. `field` holds a request's extra options.

    The first prompt's second chunk has query blocks of 128 and 60, and then its exact end. The
    second request passes the budget as it generates. With `has_statistics`, the share read is also
    compared with the workers' own, which vLLM gives only in its development mode.
    """
    wanted = {
        "sparse_queries_total": 316 - 128 + 3 + 2,
        "exact_queries_total prompt": 384 + 128 + 254,
        "exact_queries_total short_context": 2,
        "exact_queries_total request": 300 + 1,
        "exact_queries_total shared_prefix": 0,
        "kv_tokens_total prefill": sum(range(701)) + sum(range(255)) + sum(range(301)),
        "kv_tokens_total decode": 701 + 702 + 703 + 255 + 256 + 257 + 258 + 301,
        "prefill_dropped_mass_count": (316 - 128) * heads * layers,
        "dropped_mass_count": 5 * heads * layers,
    }
    # A first reading brings in whatever the engine ran as it warmed up.
    complete(server, prompts(7, seed=9), 1, **{field: {"nsa_rocm_exact": True}})
    before = settled(server, lambda found: found.get("exact_queries_total request", 0) > 6.99)

    def added(found):
        return {name: found[name] - before[name] for name in wanted}

    counts, (long, crossing, force_exact) = (
        has_statistics and server.counts(),
        prompts(700, 254, 300),
    )
    complete(server, [long], 4)
    complete(server, [crossing], 5)
    complete(server, [force_exact], 2, **{field: {"nsa_rocm_exact": True}})
    after = settled(server, lambda found: added(found) == pytest.approx(wanted))
    assert added(after) == pytest.approx(wanted)
    skipped = after["kv_tokens_skipped_total decode"] - before["kv_tokens_skipped_total decode"]
    assert 0 < skipped < 3 * 512 + 2 * 128  # those are the candidates, and some are drawn
    name = "kv_tokens_skipped_total prefill"
    assert 0 < after[name] - before[name] < 128 * 256 + 60 * 384
    assert 0 < after["prefill_dropped_mass_sum"] < after["prefill_dropped_mass_count"]
    if has_statistics:
        read_share = server.counts().since(counts).read_share
        assert 1 - skipped / wanted["kv_tokens_total decode"] == pytest.approx(read_share)
    assert 0 < after["dropped_mass_sum"] < after["dropped_mass_count"]
    assert after["dropped_mass_bucket 0.01"] < after["dropped_mass_bucket +Inf"]
