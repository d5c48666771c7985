"""`nsa-rocm throughput`. One test has real servers, and none depends on a time."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from nsa_backend._cli import main
from nsa_backend._tools import throughput
from nsa_backend._tools.engines import ServerError
from nsa_backend._tools.engines.server import Counts
from nsa_backend._tools.engines.vllm import StandbyServer
from nsa_backend._tools.throughput.load import LoadGenerator, summarise
from nsa_backend._tools.throughput.points import Point, parse_points
from nsa_backend._tools.throughput.report import Report, Row
from nsa_backend._tools.throughput.sweep import DEFAULT_BASELINE, plan_sweep
from project.released import save_model
from support import forked
from support.examples import arguments_for
from support.models import checkpoint
from tools.fake_sweep import LLAMA, SECONDS, fail, result_of, sweep

pytestmark = pytest.mark.usefixtures("saved")

NSA = {"model_type": "nsa"}
INFLLM = {
    "model_type": "llama",
    "architectures": ["MiniCPMForCausalLM"],
    "sparse_config": {"topk": 8},
}


@pytest.mark.engine
@pytest.mark.host
def test_the_example_measures_real_servers(tmp_path, saved, monkeypatch):
    """A model with no tokenizer is timed, and its sparse queries leave out the warm-up."""
    checkpoint(tmp_path / "tiny", "qwen3")
    kinds = iter([forked.VllmServer, StandbyServer])  # one that imports vLLM for itself is enough
    monkeypatch.setattr(throughput, "StandbyServer", lambda *a, **named: next(kinds)(*a, **named))
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    monkeypatch.setenv(
        "NSA_ROCM", '{"budget": 256, "local": 2, "exact_below": 0, "exact_layers": 0}'
    )
    options = ["--backends", "exact", "decode", "--points", "40,300:4:2:3", "--"]
    options += ["--skip-tokenizer-init", "--dtype=float32", "--kv-cache-memory-bytes=64M"]
    assert main(arguments_for("nsa-rocm", "benchmark.sh", tmp_path / "tiny", *options)) == 0

    report = json.loads(saved.read_text())
    counts = [
        (row["backend"], row["input_tokens"], row["sparse_queries"]) for row in report["rows"]
    ]
    assert counts == [("exact", 40, 0), ("exact", 300, 0), ("decode", 40, 0), ("decode", 300, 9)]
    assert all(row["first_token_ms"] > 0 < row["between_tokens_ms"] for row in report["rows"])
    assert report["rows"][0]["decode_tokens_per_second"] > 0
    assert (report["format_version"], report["device"], report["errors"]) == (1, "cpu", [])
    assert saved.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    log = (tmp_path / "nsa-rocm-throughput-logs/decode.log").read_text()
    assert "enable_prefix_caching=False" in log


def test_points_combine_their_lists():
    assert parse_points("1k,100:8:2") == [Point(1024, 8, 2, 6), Point(100, 8, 2, 6)]
    assert parse_points("128k:1:1:1") == [Point(131072, 1, 1, 1)]
    assert [str(point) for point in parse_points("1k:8:2@0,0.7")] == ["1k:8:2", "1k:8:2@0.7"]


def test_default_points_are_those_that_fit(tmp_path):
    checkpoint(tmp_path, "qwen3", max_position_embeddings=8192)
    points = plan_sweep(str(tmp_path), ["exact"], None, []).points
    assert [str(point) for point in points] == ["1k:128:1", "1k:128:8", "4k:128:1", "4k:128:8"]


def stand_in_for_launches(monkeypatch, launch):
    load = SimpleNamespace(machine={"device": "GPU", "versions": {}}, close=lambda: None)
    monkeypatch.setattr(throughput, "LoadGenerator", lambda *_: load)
    monkeypatch.setattr(
        throughput, "time_point", lambda _, name, __, at: Row.of(name, at, Counts())
    )
    monkeypatch.setattr(throughput, "_show", lambda *_: None)
    monkeypatch.setattr(StandbyServer, "__enter__", lambda server: server)
    monkeypatch.setattr(StandbyServer, "_launch", launch)
    monkeypatch.setattr(StandbyServer, "stop", lambda server: None)


def test_servers_differ_only_in_their_attention(monkeypatch):
    launched = []

    def launch(server, arguments, env):
        launched.append((arguments, json.loads(env["NSA_ROCM"])))

    monkeypatch.setenv("NSA_ROCM", '{"budget": 2048}')
    stand_in_for_launches(monkeypatch, launch)
    options = "--backends FLASH_ATTN decode --points 128k:1:1 1k:256:64 -- --seed=1"
    assert main(["throughput", LLAMA, *options.split()]) == 0

    common = ["serve", LLAMA, "--worker-extension-cls", "nsa_vllm.stats.WorkerStats"]
    common += ["--max-num-seqs=64", "--seed=1", "--max-model-len=131073"]
    common.append("--no-enable-prefix-caching")
    (baseline, no_settings), (ours, settings) = launched
    address = ["--host", "127.0.0.1", "--port"]
    assert baseline[:-1] == [*common, "--attention-backend=FLASH_ATTN", *address]
    assert ours[:-1] == [*common, "--attention-backend=nsa_rocm", *address]
    assert (no_settings, settings) == ({}, {"sparse": "decode", "budget": 2048})


@pytest.mark.parametrize(
    ("config", "modes", "refused"),
    [
        (
            {"model_type": "llama"},
            {DEFAULT_BASELINE: None, "exact": "off", "decode": "decode", "all": "all"},
            ["trained"],
        ),
        (
            INFLLM,
            {DEFAULT_BASELINE: None, "exact": "off", "trained": "auto"},
            ["decode", "lossless"],
        ),
        (NSA, {"trained": "auto"}, ["FLEX_ATTENTION", "exact", "decode", "all"]),
    ],
)
def test_the_checkpoint_decides_which_backends_run(tmp_path, monkeypatch, config, modes, refused):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    on_a_cpu = plan_sweep(str(tmp_path), None, None, []).backends
    assert list(on_a_cpu) == [name for name in modes if name != DEFAULT_BASELINE]
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    backends = plan_sweep(str(tmp_path), None, None, []).backends
    assert list(backends.items()) == [
        (name, mode and {"sparse": mode}) for name, mode in modes.items()
    ]
    for name in refused:
        with pytest.raises(ValueError, match=f"{name} cannot run .* from {', '.join(modes)}"):
            plan_sweep(str(tmp_path), [name], None, [])


def test_an_nsa_checkpoint_is_timed_with_no_options(fake, tmp_path, saved, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(NSA))
    monkeypatch.setitem(SECONDS, "trained", 0.2)
    assert main(["throughput", str(tmp_path)]) == 0
    rows = Report.read(saved).rows
    assert [(row.backend, row.first_token_ms) for row in rows] == [("trained", 200)] * 2


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ("--points 8k:64", "", "expected IN:OUT:CONCURRENCY"),
        ("--points 8k:8:1@hot", "", "'hot' is not a temperature"),
        ("--encoding utf-8", "", "--encoding is for the file of --text"),
        ("", '{"drafts": 3}', "is only for the backend lossless"),
        ("", "[]", "NSA_ROCM takes an object"),
        ("--points 8k:0:1", "", "'0' is not a count"),
        ("--points 8k:64:4:2", "", "too few requests"),
        ("--points 1k:8:1 1024:8:1", "", "point 1k:8:1 is given twice"),
        ("--points 129k:1:1", "", "needs 132097 tokens"),
        ("--backends exact ../X", "", "'../X' is not one of exact, decode, all"),
        ("--points 16000k:1:1 -- --hf-overrides={}", "", "and the limit is 4194304"),
        ("--points 1k:1:99999999", "", "and the limit is 65536"),
        ("--points 64k:1:9999", "", "and the limit is 268435456"),
        pytest.param(f"--points {':'.join(['1,' * 999 + '1'] * 3)}", "", "is 256", id="product"),
        ("--backends sparse", "", "'sparse' is not one of"),
        ("--backends exact exact", "", "given twice"),
        ("--json missing/speed.json", "", "cannot write"),
        ("--json speed.png", "", "cannot write"),
        ("-- --enable_prefix_caching", "", "leave out --enable-prefix-caching"),
        ("-- --max-model-len=9", "", "leave out --max-model-len"),
        ("-- --additional-config.nsa_rocm.budget 64", "", "give settings in NSA_ROCM"),
        ("-- --hf-tok=secret", "", "leave out --hf-token"),
        ("--served", "", "--served takes only vllm or sglang"),
        ("-- stray", "", "not 'stray'"),
        ("", '{"bugdet": 64}', "unknown field `bugdet`"),
        ("", '{"sparse": "decode"}', "sets 'sparse' itself"),
    ],
)
def test_mistakes_start_no_server(fake, monkeypatch, capsys, options, settings, message):
    monkeypatch.setenv("NSA_ROCM", settings)
    with pytest.raises(SystemExit, match="2"):
        main(["throughput", LLAMA, "--backends", "exact", *options.split()])
    assert message in capsys.readouterr().err
    assert not fake.events


def test_matplotlib_is_missed_at_start_up(fake, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        sweep("1k:8:1")
    assert "nsa-rocm[tools]" in capsys.readouterr().err
    assert not fake.events


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"failed": 1, "errors": ["", "Traceback\nOSError: reset\n"]}, "1 of 2 .* OSError: reset"),
        ({"output_lens": [8, 3]}, r"\[3, 8\] output tokens, not 8"),
        ({"input_lens": [63, 63]}, r"\[63\] input tokens, not 64"),
    ],
)
def test_a_request_that_did_less_gives_no_time(damage, message):
    point = Point(64, 8, 1, 2)
    with pytest.raises(ServerError, match=message):
        summarise(point, result_of(point) | damage, "exact.log")


def test_a_load_generator_that_dies_names_its_log(tmp_path):
    load = LoadGenerator(None, tmp_path / "load.log")
    load.close()
    with pytest.raises(ChildProcessError, match=r"load\.log"):
        _ = load.machine


def test_a_row_says_what_decode_read(fake, saved, capsys):
    fake.each_load = Counts(10, 10, 20, decode_keys=800, decode_skipped_keys=750)
    assert sweep("8k:16:1") == 0
    assert [row.read_share for row in Report.read(saved).rows] == [None, None, 0.0625]
    assert capsys.readouterr().out.count("(decode read 6.2% of the keys)") == 1


def test_a_failure_is_reported_and_the_rest_is_measured(fake, saved):
    fake.faults = {"BASE 1k:16:1": fail, "start exact": fail}
    assert sweep("1k,2k:16:1") == 1
    report = Report.read(saved)
    measured = [(row.backend, row.input_tokens) for row in report.rows]
    assert measured == [("BASE", 2048), ("decode", 1024), ("decode", 2048)]
    assert report.errors[0].startswith("BASE at 1k:16:1: it broke")
    assert report.errors[1:] == ["exact: it broke"]


def test_a_baseline_that_fails_is_a_row_with_its_reason(fake, saved, capsys):
    fake.faults = {"start BASE": fail}
    assert sweep("1k:16:1") == 1
    table = capsys.readouterr().out
    assert [" ".join(line.split()) for line in table.splitlines()[1:-1]] == [
        "1k:16:1 exact 500.00 1.00x 50.00 1.00x 2.00 1.00x 20.00 1.00x 0",
        "1k:16:1 decode 100.00 5.00x 10.00 5.00x 10.00 5.00x 100.00 5.00x 0",
        "FAILED BASE: it broke",
        "Ratios are to exact, since BASE has no figures.",
    ]
    assert main(["throughput", "--redraw", saved.name]) == 0
    assert capsys.readouterr().out == table


def test_if_no_server_starts_earlier_results_stay(fake, saved):
    saved.write_text("earlier")
    fake.faults = {f"start {name}": fail for name in SECONDS}
    with pytest.raises(SystemExit, match="2"):
        sweep("1k:16:1")
    assert saved.read_text() == "earlier" and not fake.running


@pytest.mark.parametrize(
    ("baselines", "given", "value"),
    [
        (["ROCM_ATTN"], None, None),
        (["ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"], None, "1"),
        (["ROCM_AITER_UNIFIED_ATTN"], "0", "0"),
    ],
)
def test_aiter_is_on_in_every_server_or_in_none(monkeypatch, baselines, given, value):
    from vllm import envs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    variable, launched = "VLLM_ROCM_USE_AITER", []
    assert variable in envs.environment_variables
    assert set(baselines) <= set(AttentionBackendEnum.__members__)
    monkeypatch.setenv(variable, given) if given else monkeypatch.delenv(variable, raising=False)
    stand_in_for_launches(monkeypatch, lambda _, arguments, env: launched.append((arguments, env)))
    assert main(["throughput", LLAMA, "--backends", *baselines, "exact"]) == 0
    assert [(arguments[-5], env.get(variable)) for arguments, env in launched] == [
        (f"--attention-backend={name}", value) for name in [*baselines, "nsa_rocm"]
    ]


@pytest.mark.slow
def test_on_rocm_the_baselines_are_the_engines_defaults():
    script = """
import torch
torch.version.hip = "7.0"
from nsa_backend._tools.throughput import DEFAULT_BASELINE, ENGINES
print(DEFAULT_BASELINE, *(engine.baseline for engine in ENGINES.values()))
"""
    names = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert names.split() == ["ROCM_ATTN", "ROCM_ATTN", "aiter"]


@pytest.mark.parametrize(
    "options",
    [
        "--json model/config.json",
        "--json table.json",
        "--json mine.json -- --chat-template=mine.json",
        "--json mine.json --text mine.json",
        "--json mine.json --text mine.png",
        "--json mine.json --text mine-logs/exact.log",
    ],
)
def test_a_sweep_overwrites_no_input(fake, tmp_path, monkeypatch, capsys, options):
    save_model()
    (tmp_path / "mine-logs").mkdir()
    for name in "table.json", "mine.json", "mine.png", "mine-logs/exact.log":
        (tmp_path / name).write_text("Some text. " * 20)
    monkeypatch.setenv("NSA_ROCM_TUNING", "table.json")
    with pytest.raises(SystemExit, match="2"):
        main(["throughput", "model", "--backends=exact", "--points=8:8:1", *options.split()])
    assert "would overwrite the input" in capsys.readouterr().err and not fake.events


def test_a_terminated_run_stops_its_servers_and_keeps_its_results(fake, saved):
    fake.faults = {"exact 2k:16:1": lambda: signal.raise_signal(signal.SIGTERM)}
    assert sweep("1k,2k:16:1") == 130
    assert not fake.running
    assert [row.backend for row in Report.read(saved).rows] == ["BASE", "BASE", "exact"]
    assert Report.read(saved).format_table().endswith("the sweep did not reach its end")
