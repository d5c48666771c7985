"""The served benchmark of inter-token latency in vLLM, shrunk to fit a CPU."""

import pytest

from nsa_backend._cli import main
from nsa_backend._tools.engines import ENGINES
from support import forked
from support.served_benchmark import shrink, sparse_queries

pytestmark = [pytest.mark.engine, pytest.mark.host]


def test_each_backend_gets_a_row_and_only_the_last_selects(tmp_path, monkeypatch, capsys):
    """vLLM has no backend of its own for this host, so ours stands in as the baseline."""
    shrink(monkeypatch, tmp_path)
    monkeypatch.setitem(ENGINES, "vllm", forked.VllmServer)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    options = ["--served", "vllm", "--backends", "nsa_rocm", "--"]
    assert main(["throughput", *options, "--dtype=float32", "--kv-cache-memory-bytes=64M"]) == 0
    rows = sparse_queries(capsys.readouterr().out)
    assert rows == [("nsa_rocm", 0), ("exact", 0), ("sparse", 6 * 19)]
