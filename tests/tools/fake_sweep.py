"""Stand-ins for the servers and the load of `throughput`. conftest.py offers the fixtures."""

from types import SimpleNamespace

import pytest

from nsa_backend._cli import main
from nsa_backend._tools import throughput
from nsa_backend._tools.engines import ServerError
from nsa_backend._tools.engines.server import Counts
from support.examples import FOLDER

LLAMA = str(FOLDER / "llama-8b-shape")
SECONDS = {"BASE": 0.4, "exact": 0.5, "decode": 0.1}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Where the results go by default."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NSA_ROCM", raising=False)
    return tmp_path / "nsa-rocm-throughput.json"


def result_of(point, seconds=1.0):
    return {
        "failed": 0,
        "errors": [""] * point.requests,
        "input_lens": [point.input_tokens] * point.requests,
        "output_lens": [point.output_tokens] * point.requests,
        "ttfts": [seconds] * point.requests,
        "itls": [[seconds / 10] * (point.output_tokens - 1)] * point.requests,
        "output_throughput": 1 / seconds,
        "progress": [[(n * seconds / 10, n) for n in range(point.output_tokens)]]
        * point.concurrency,
    }


@pytest.fixture
def fake(monkeypatch, saved):
    """Stands in for servers and their load. `faults` maps an event to a function to call at it."""
    fake = SimpleNamespace(events=[], faults={}, running=set(), each_load=Counts())

    def happen(event):
        fake.events.append(event)
        fake.faults.get(event, lambda: None)()

    class Server:
        def __init__(self, model, arguments, log, env, backend):
            self.name, self.log, self.counted = log.stem, log, Counts(7, 7, 7)
            self.drafted = 40
            fake.running.add(self.name)

        def __enter__(self):
            happen(f"start {self.name}")

        def stop(self, *error):
            fake.running.discard(self.name)

        def counts_and_metrics(self):
            accepted = self.drafted * 3 // 4
            return self.counted._replace(drafted_tokens=self.drafted, accepted_tokens=accepted)

        __exit__ = stop

    def run(server, point):
        happen(f"{server.name} {point}")
        if server.name == "decode":
            server.counted = Counts.total([server.counted, fake.each_load])
        server.drafted += 100 * (server.name == "lossless")
        return result_of(point, SECONDS[server.name])

    machine = {"device": "GPU", "versions": {}}
    load = SimpleNamespace(machine=machine, run=run, close=lambda: None)
    monkeypatch.setattr(throughput, "StandbyServer", Server)
    monkeypatch.setattr(throughput, "LoadGenerator", lambda *_: load)
    return fake


def sweep(*points):
    return main(["throughput", LLAMA, "--backends", *SECONDS, "--points", *points])


def fail():
    raise ServerError("it broke")
