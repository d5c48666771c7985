"""The files of serving_examples/monitoring/, in a real Prometheus that scrapes a real server."""

import json
import math
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import count

import pytest
import requests

from support import metrics
from support.examples import FOLDER
from support.models import checkpoint, complete, prompts

pytestmark = [
    pytest.mark.engine,
    pytest.mark.sweep,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="there is no prometheus on PATH"),
]

MONITORING = FOLDER / "monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
ARGUMENTS = ["--dtype=float32", "--skip-tokenizer-init", "--max-num-batched-tokens=1024"]
ARGUMENTS += ["--max-model-len=2048", "--kv-cache-memory-bytes=64M", "--served-model-name=tiny"]
RATE_INTERVAL = "1m"  # the least that Grafana gives at the shipped scrape interval
THRESHOLD = re.compile(r" > 0\.\d+")


@contextmanager
def prometheus(folder, server):
    """Runs the shipped config, with only the server's port changed. Gives a client of its API."""
    config = shutil.copytree(MONITORING, folder / "monitoring") / "prometheus.yml"
    text = config.read_text()
    assert text.count("127.0.0.1:8000") == 1
    config.write_text(text.replace("127.0.0.1:8000", server.url.removeprefix("http://")))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    command = ["prometheus", f"--config.file={config}", f"--web.listen-address={address}"]
    command += [f"--storage.tsdb.path={folder / 'series'}"]
    with subprocess.Popen(command) as process, requests.Session() as session:
        session.trust_env = False  # a proxy from the environment must not get local requests

        def ask(path, **parameters):
            response = session.get(f"http://{address}/api/v1/{path}", params=parameters, timeout=60)
            assert response.ok, response.text
            return response.json()["data"]

        def is_ready():
            assert process.poll() is None, "Prometheus did not start"
            with suppress(requests.ConnectionError):
                return session.get(f"http://{address}/-/ready", timeout=60).ok

        try:
            assert eventually(is_ready)
            yield ask
        finally:
            process.kill()


def eventually(find):
    deadline = time.monotonic() + 120
    while not (found := find()) and time.monotonic() < deadline:
        time.sleep(1)
    return found


def dashboard_queries(ask):
    """Its queries, with the variables filled in as Grafana would."""
    (variable,) = (each for each in DASHBOARD["templating"]["list"] if each["name"] == "model")
    series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert eventually(lambda: ask(f"label/{label}/values", **{"match[]": series})) == ["tiny"]
    return [
        target["expr"].replace("$model", "tiny").replace("$__rate_interval", RATE_INTERVAL)
        for panel in DASHBOARD["panels"]
        for target in panel["targets"]
    ]


def alert_queries(ask):
    """The rules that Prometheus loaded, each without its threshold but with its other terms."""
    rules = [rule for group in ask("rules")["groups"] for rule in group["rules"]]
    assert len(rules) == (MONITORING / "alerts.yml").read_text().count("- alert:") > 0
    assert all(len(THRESHOLD.findall(rule["query"])) == 1 for rule in rules)
    return [THRESHOLD.sub("", rule["query"]) for rule in rules]


def test_every_query_returns_data(serve, tmp_path):
    """Most tokens of each prompt select, which the alert on prefill requires."""
    checkpoint(tmp_path, "qwen3")
    server = serve(tmp_path, *ARGUMENTS, settings=metrics.SETTINGS | {"exact_layers": 0})
    seeds = count()
    with prometheus(tmp_path, server) as ask:
        complete(server, prompts(7), 1)  # the series begin with the first reading
        queries, silent = dashboard_queries(ask) + alert_queries(ask), []

        def has_data(query):
            values = [float(each["value"][1]) for each in ask("query", query=query)["result"]]
            return any(values) and all(0 <= value < math.inf for value in values)  # so not NaN

        def all_have_data():
            complete(server, prompts(2000, seed=next(seeds)), 4)
            silent[:] = [query for query in queries if not has_data(query)]
            return not silent

        assert eventually(all_have_data), silent
