"""`throughput --served` at a size that fits a CPU."""

from nsa_backend._tools.throughput import served
from nsa_backend._tools.throughput.points import Point
from support.models import TINY


def shrink(monkeypatch, folder):
    """Six requests of 400 tokens each generate 20, from a tiny model that is kept in `folder`."""
    sparse = {"sparse": "decode", "budget": 384, "exact_below": 0, "exact_layers": 1}
    monkeypatch.setitem(served._SETTINGS, "sparse", sparse)
    monkeypatch.setattr(served, "_MODEL", served._MODEL | TINY | {"vocab_size": 100_000})
    monkeypatch.setattr(served, "_POINT", Point(400, 20, 6, 6))
    monkeypatch.setattr(served.tempfile, "tempdir", str(folder))


def sparse_queries(table):
    """Each row's backend, and its count of sparse queries."""
    return [(row[1], int(row[4])) for row in map(str.split, table.splitlines()[1:])]
