"""What the tools ask of a server, against a stand-in that listens in this process."""

import json
import math
import pickletools
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest
import torch

from nsa_backend._cli import main
from nsa_backend._tools.engines import (
    ENGINES,
    Server,
    ServerError,
    SglangServer,
    VllmServer,
    sglang,
)
from nsa_backend._tools.engines.server import Counts
from nsa_backend._tools.runs import signals_as_interrupts
from nsa_backend._tools.throughput import served


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.answer(200, json.dumps({"path": self.path}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        if self.path == "/refuse":
            self.answer(400, "too long")
        elif self.path == "/hang-up":
            self.close_connection = True
        elif body.get("stream"):
            self.stream()
        else:
            self.answer(200, json.dumps(self.server.reply))

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def stream(self):
        """Sends the second event only once the client has seen the first."""
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"a\r\ndata: {}\n\n\r\n")
        if self.server.seen.wait(10):
            self.wfile.write(b"a\r\ndata: {}\n\n\r\n")
        self.wfile.write(b"0\r\n\r\n")


class StandIn(SglangServer):
    def _launch(self, arguments, env):
        self.http = ThreadingHTTPServer(("127.0.0.1", int(arguments[-1])), Handler)
        self.http.bodies, self.http.seen = [], threading.Event()
        threading.Thread(target=self.http.serve_forever, args=[0.01]).start()

    def _wait(self):
        pass

    def stop(self):
        self.http.shutdown()
        self.http.server_close()


@pytest.fixture
def server(tmp_path):
    with StandIn("model", [], tmp_path / "my.log") as server:
        yield server


def test_proxy_variables_are_ignored(server, monkeypatch):
    """The server stands as the proxy too, to which a request would name the whole URL."""
    monkeypatch.setenv("http_proxy", server.url)
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    assert server.post("/health", None) == {"path": "/health"}


@pytest.mark.parametrize(
    ("path", "problem"),
    [("/refuse", "refused a request to /refuse: too long"), ("/hang-up", "stopped answering")],
)
def test_a_failed_request_names_the_log(server, path, problem):
    with pytest.raises(ServerError, match=rf"{problem}.*my\.log"):
        server.post(path, {})


def test_streamed_tokens_are_timed_as_they_arrive(server, monkeypatch):
    monkeypatch.setattr(served.time, "perf_counter", lambda: server.http.seen.set())
    assert len(served._token_times(server, 2, [7])) == 2


def test_forcing_sglang_names_our_processor_and_recovers_the_logprobs(server):
    own = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64).log()
    raised = own.index_fill(0, torch.tensor(1), sglang.RAISED).log_softmax(0).tolist()
    listed = [[logprob, token, None] for token, logprob in enumerate(raised)]
    facts = {"cached_tokens": 0, "output_top_logprobs": [listed]}
    server.http.reply = {"output_ids": [1], "meta_info": facts}
    (logprobs,) = server.force([7], [1], top=3).logprobs
    assert logprobs == pytest.approx({0: math.log(0.5), 1: math.log(0.3), 2: math.log(0.2)})

    pickled = json.loads(server.http.bodies[0]["custom_logit_processor"])["callable"]
    module, name = next(pickletools.genops(bytes.fromhex(pickled)))[1].split()
    assert f"class {name}(" in find_spec(module).loader.get_source(module)

    with pytest.raises(ServerError, match="did not follow the text"):
        server.force([7], [2], top=3)
    with pytest.raises(ServerError, match="cut an answer short"):
        server.generate([7], 2)


def test_workers_share_their_queries_and_replicas_do_not(monkeypatch):
    workers = (5, 6, 7, 2, 50, 40), (4, 6, 5, 2, 50, 30)
    stats = [dict(zip(Counts._fields, each, strict=False)) for each in workers]
    replies = {
        "/collective_rpc": {"results": stats},
        "/server_info": {"internal_states": [*({"nsa_rocm": each} for each in stats), {}]},
    }
    monkeypatch.setattr(Server, "_launch", lambda *_: None)
    monkeypatch.setattr(Server, "post", lambda server, path, body: replies[path])
    assert VllmServer("model", [], None).counts() == Counts(5, 6, 12, 2, 100, 70)
    assert SglangServer("model", [], None).counts() == Counts(9, 12, 12, 4, 100, 70)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_interrupts_unless_it_is_ignored(number):
    usual = signal.signal(number, signal.SIG_IGN)
    try:
        with signals_as_interrupts():
            assert signal.getsignal(number) is signal.SIG_IGN
        signal.signal(number, signal.SIG_DFL)
        with signals_as_interrupts():
            assert signal.getsignal(number) is signal.default_int_handler
        assert signal.getsignal(number) is signal.SIG_DFL
    finally:
        signal.signal(number, usual)


def test_throughput_reaches_the_served_benchmark(monkeypatch, capsys, tmp_path):
    times = iter([26.0, 20.0, 10.0])
    counts = iter([Counts(), Counts(), Counts(7, 8, 99, 0, 1000, 961)])
    monkeypatch.setitem(ENGINES, "sglang", StandIn)
    monkeypatch.setattr(StandIn, "counts", lambda server: next(counts))
    monkeypatch.setattr(served, "median_itl_ms", lambda *_: next(times))
    monkeypatch.setattr(served.tempfile, "tempdir", str(tmp_path))
    assert main(["throughput", "--served", "sglang", "--", "--seed=1"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "In:out:at once  Backend  Between tokens, ms  Sparse queries",
        "64k:200:6       triton        26.00   1.00x               0",
        "64k:200:6       exact         20.00   1.30x               0",
        "64k:200:6       sparse        10.00   2.60x               7  "
        "(decode read 3.9% of the keys)",
    ]


def test_a_served_baseline_that_fails_is_a_row(monkeypatch, capsys, tmp_path):
    def itl(server, *_):
        if server.log.stem == "aiter":
            raise ServerError("it\nbroke")
        return {"triton": 30.0, "exact": 20.0, "sparse": 10.0}[server.log.stem]

    monkeypatch.setitem(ENGINES, "sglang", StandIn)
    monkeypatch.setattr(StandIn, "counts", lambda server: Counts())
    monkeypatch.setattr(served, "median_itl_ms", itl)
    monkeypatch.setattr(served.tempfile, "tempdir", str(tmp_path))
    assert main(["throughput", "--served", "sglang", "--backends", "aiter", "triton"]) == 1
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]] == [
        "64k:200:6 triton 30.00 1.00x 0",
        "64k:200:6 exact 20.00 1.50x 0",
        "64k:200:6 sparse 10.00 3.00x 0",
        "FAILED aiter: it broke",
        "Ratios are to triton, since aiter has no figures.",
    ]
