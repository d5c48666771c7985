"""CUDA graphs and events on a CPU, for the tools that capture and time calls."""

from types import SimpleNamespace

import torch

from nsa_backend._tools.harness import measure


class FakeGpu:
    """A graph's replay makes the captured call again, unless that call wrote nothing in capture.

    Attributes:
        capturing: Whether a call is being captured.
        now: A clock, in seconds, which only replays and `spend` move.
    """

    REPLAY_SECONDS = 1e-3

    def __init__(self, monkeypatch):
        self.capturing, self.now = False, 0.0
        zeros = torch.zeros
        monkeypatch.setattr(measure, "_graph_of", self._graph_of)
        monkeypatch.setattr(measure, "_FLUSH_BYTES", 4)
        monkeypatch.setattr(torch.cuda, "Event", self._event)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(torch, "zeros", lambda *size, device=None, **more: zeros(*size, **more))

    def spend(self, seconds):
        self.now += seconds

    def _graph_of(self, call):
        """The tools capture a `partial` whose last argument is the output."""
        out = call.args[-1]
        before, self.capturing = out.clone(), True
        try:
            call()
        finally:
            self.capturing = False
        wrote = not out.isnan().all()
        out.copy_(before)  # a real capture runs nothing

        def replay():
            self.spend(self.REPLAY_SECONDS)
            if wrote:
                call()

        return SimpleNamespace(replay=replay)

    def _event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: 1000 * (end.time - event.time))
        event.record = lambda: setattr(event, "time", self.now)
        return event
