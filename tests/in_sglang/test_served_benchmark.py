"""The served benchmark of inter-token latency, shrunk to fit a CPU."""

import pytest

from conftest import SGLANG_ANYWHERE, SGLANG_ON_CPU
from nsa_backend._cli import main
from nsa_backend._tools.engines import ENGINES
from nsa_backend._tools.throughput import served
from nsa_backend._tools.throughput.points import Point
from support import forked
from support.models import TINY

pytestmark = [pytest.mark.engine, pytest.mark.host]


def test_each_backend_gets_a_row_and_only_the_last_selects(tmp_path, monkeypatch, capsys):
    sparse = {"sparse": "decode", "budget": 384, "exact_below": 0, "exact_layers": 1}
    monkeypatch.setitem(ENGINES, "sglang", forked.SglangServer)
    monkeypatch.setitem(served._SETTINGS, "sparse", sparse)
    monkeypatch.setattr(served, "_MODEL", served._MODEL | TINY | {"vocab_size": 100_000})
    monkeypatch.setattr(served, "_POINT", Point(400, 20, 6, 6))
    monkeypatch.setattr(served.tempfile, "tempdir", str(tmp_path))
    options = ["--served", "sglang", "--backends", "torch_native", "--", "--max-total-tokens=4096"]
    assert main(["throughput", *options, *SGLANG_ANYWHERE, *SGLANG_ON_CPU]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [(row[1], int(row[4])) for row in rows] == [
        ("torch_native", 0),
        ("exact", 0),
        ("sparse", 6 * 19),
    ]
