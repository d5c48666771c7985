"""Doctor checks a replayed call and a graph, besides the eager call."""

from unittest import mock

import pytest
import torch

from api.test_replay import launches  # noqa: F401  # it lets the interpreter replay
from nsa_backend import NSAConfig, SparseConfig
from nsa_backend._tools import doctor
from nsa_backend._tools.harness import measure
from nsa_backend._tools.harness.cases import Case
from nsa_backend._triton import replay
from support.fake_graphs import FakeGpu

pytestmark = pytest.mark.slow


@pytest.fixture
def verdict(kernels, launches, monkeypatch):  # noqa: F811
    if not kernels.on_gpu:
        FakeGpu(monkeypatch)
        monkeypatch.setattr(doctor, "_has_graphs", lambda device: True)

    def of(lengths=((1, 100), (2, 70)), **more):
        case = Case("", lengths, 2, 1, 64, dtype=kernels.dtype, **more)
        return doctor._verdict(case, torch.empty(0, device=kernels.device).device)

    return of


@pytest.mark.parametrize(
    "more",
    [
        {"logit_options": True},
        {"sparse": SparseConfig(budget=512, exact_below=0), "lengths": ((1, 700),)},
        {"sparse": NSAConfig(64, 4, 64), "lengths": ((1, 400),)},
    ],
    ids=["exact", "sketch", "nsa"],
)
def test_right_kernels_pass_and_are_replayed(verdict, more):
    real = replay._Recording.replay
    with mock.patch.object(replay._Recording, "replay", autospec=True, side_effect=real) as spy:
        passed, text = verdict(**more)
    assert passed and spy.call_count == 1, text


def test_a_replay_on_stale_queries_fails(verdict, monkeypatch):
    aim = replay._Recorder._aim

    def forgetting_q(recorder, pointer, tensor):
        aim(recorder, pointer, tensor)
        if pointer.base == 1:
            pointer.base, pointer.offset = replay._ABSOLUTE, tensor.data_ptr()

    monkeypatch.setattr(replay._Recorder, "_aim", forgetting_q)
    passed, text = verdict()
    assert not passed and text.startswith("WRONG replayed output") and "graph" not in text


def test_a_graph_that_runs_nothing_fails(verdict, monkeypatch):
    monkeypatch.setattr(measure, "_graph_of", lambda call: mock.Mock())
    assert verdict() == (False, "WRONG graph's output (nan)")
