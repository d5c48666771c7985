"""The served benchmark of inter-token latency, shrunk to fit a CPU."""

import pytest

from conftest import SGLANG_ANYWHERE, SGLANG_ON_CPU
from nsa_backend._cli import main
from nsa_backend._tools.engines import ENGINES
from support import forked
from support.served_benchmark import shrink, sparse_queries

pytestmark = [pytest.mark.engine, pytest.mark.host]


def test_each_backend_gets_a_row_and_only_the_last_selects(tmp_path, monkeypatch, capsys):
    shrink(monkeypatch, tmp_path)
    monkeypatch.setitem(ENGINES, "sglang", forked.SglangServer)
    options = ["--served", "sglang", "--backends", "torch_native", "--", "--max-total-tokens=4096"]
    assert main(["throughput", *options, *SGLANG_ANYWHERE, *SGLANG_ON_CPU]) == 0
    rows = sparse_queries(capsys.readouterr().out)
    assert rows == [("torch_native", 0), ("exact", 0), ("sparse", 6 * 19)]
