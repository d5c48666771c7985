"""The lossless mode in `eval` and in `throughput`."""

import json

import pytest

from nsa_backend._cli import main
from nsa_backend._tools import evaluation, throughput
from nsa_backend._tools.engines import ENGINES
from nsa_backend._tools.text import encode, paragraphs
from nsa_backend._tools.throughput.load import decode_rate
from nsa_backend._tools.throughput.points import Point
from nsa_backend._tools.throughput.sweep import plan_sweep
from support import forked
from support.draft_heads import with_eagle
from support.models import checkpoint
from tools.fake_sweep import SECONDS
from tools.reading import tiny_tokenizer

pytestmark = pytest.mark.usefixtures("saved")

TEXT = "Déjà vu.\n" + "".join(paragraphs()[:20]).strip()


@pytest.fixture
def model(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    checkpoint(tmp_path / "model", "qwen3")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    return str(tmp_path / "model")


@pytest.mark.engine
@pytest.mark.host
def test_eval_confirms_the_output_unless_drafts_go_unverified(model, tmp_path, monkeypatch, capsys):
    class Server(forked.VllmServer):
        def __enter__(self):
            super().__enter__()
            if self.log.name == "lossless-64.log":
                self.post("/collective_rpc", {"method": "accept_every_draft"})
            return self

    monkeypatch.setitem(ENGINES, "vllm", Server)
    options = "--sparse lossless --lengths 640 --budgets 64 192 --documents 1 --questions 2"
    options += ' --steps 24 --settings {"sink":0,"local":1} -- --dtype=float32'
    options += " --kv-cache-memory-bytes=64M --worker-extension-cls=support.worker_probe.Probe"
    assert main(["eval", model, *options.split()]) == 0

    report = json.loads((tmp_path / "nsa-rocm-eval/results.json").read_text())
    unverified, verified = report["lossless"]
    assert report["complete"] and verified["drafted_tokens"] > verified["accepted_tokens"]
    assert verified["same_tokens"] == verified["tokens"] > 26
    assert [row["verdict"]["outcome"] for row in (verified, unverified)] == ["holds", "fails"]
    assert f"{verified['tokens']} of {verified['tokens']}" in capsys.readouterr().out


@pytest.fixture
def with_head(model, tmp_path):
    """The engine's arguments for a model that takes the place of the usual one."""
    _, speculation = with_eagle(tmp_path / "model")
    sizes = "--dtype=float32", "--kv-cache-memory-bytes=64M"
    return "--", *sizes, "--speculative-config", json.dumps(speculation)


@pytest.mark.sweep
@pytest.mark.engine
@pytest.mark.host
def test_eval_confirms_the_output_beside_a_draft_head(model, with_head, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, "vllm", forked.VllmServer)
    options = "--sparse lossless --lengths 640 --budgets 192 --documents 1 --questions 1 --steps 24"
    assert main(["eval", model, *options.split(), '--settings={"local":1}', *with_head]) == 0
    (row,) = json.loads((tmp_path / "nsa-rocm-eval/results.json").read_text())["lossless"]
    assert row["verdict"]["outcome"] == "holds" and row["same_tokens"] == row["tokens"] > 24
    assert row["drafted_tokens"] > row["accepted_tokens"] > 0


@pytest.mark.sweep
@pytest.mark.engine
@pytest.mark.host
def test_throughput_gives_every_server_the_draft_head(model, with_head, saved, monkeypatch):
    monkeypatch.setattr(throughput, "StandbyServer", forked.VllmServer)
    monkeypatch.setenv("NSA_ROCM", '{"budget": 256, "local": 2, "exact_below": 0}')
    options = "--backends", "exact", "lossless", "--points", "300:8:1:1", "--text=text.txt"
    assert main(["throughput", model, *options, *with_head]) == 0
    exact, lossless = json.loads(saved.read_text())["rows"]
    assert exact["drafted_tokens"] > 0 == exact["sparse_queries"]
    assert lossless["drafted_tokens"] > 0 < lossless["sparse_queries"]


@pytest.mark.parametrize(
    ("options", "message"),
    [("lossless decode", "run it alone"), ("lossless --engine sglang", "lossless needs vLLM")],
)
def test_eval_names_what_it_cannot_confirm(capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        main(["eval", "model", "--sparse", *options.split()])
    assert message in capsys.readouterr().err


def test_eval_drafts_at_the_default_budget_one_request_at_a_time(model, monkeypatch):
    plans = []
    monkeypatch.setattr(evaluation, "confirm_lossless", lambda plan, _: plans.append(plan) or "")
    options = "--sparse=lossless", "--lengths=2048", "--documents=1", f"--output={model}-eval"
    assert main(["eval", model, *options]) == 0
    (setting,) = plans[0].settings
    assert (setting.budget, setting.share, setting.concurrency) == (1536, None, 1)


def test_prompts_are_different_passages_of_the_text(model, tmp_path):
    sweep = plan_sweep(model, None, ["200:8:4:4"], [], tmp_path / "text.txt")
    assert list(sweep.backends)[-1] == "lossless"
    prompts, tokens = sweep.prompts(Point(200, 8, 4, 4)), encode(tiny_tokenizer(), TEXT)
    assert len({tuple(prompt) for prompt in prompts}) == 4
    for first, *passage in prompts:
        assert first == 1 and len(passage) == 199
        assert any(tokens[at : at + 199] == passage for at in range(len(tokens)))
    with pytest.raises(ValueError, match=f"the text has {len(tokens)} tokens, .* need"):
        plan_sweep(model, None, [f"{len(tokens)}:8:2"], [], tmp_path / "text.txt")


@pytest.mark.usefixtures("fake")
@pytest.mark.parametrize(
    ("text", "remark"),
    [(["--text=text.txt"], "(75% of the drafts were accepted)"), ([], "give --text)")],
)
def test_acceptance_is_shown_only_for_real_text(model, monkeypatch, capsys, text, remark):
    monkeypatch.setitem(SECONDS, "lossless", 0.2)
    monkeypatch.setenv("NSA_ROCM", '{"drafts": 4}')
    options = "--backends", "exact", "lossless", "--points", "200:8:2@0.7"
    assert main(["throughput", model, *options, *text]) == 0
    exact, drafting = capsys.readouterr().out.splitlines()[1:3]
    assert exact.endswith(" 0") and drafting.endswith(remark)


def test_the_decoding_rate_counts_tokens_while_no_prompt_is_computed():
    first = [(1, 1), (2, 4), (4, 10), (6, 16), (7, 17)]
    second = [(3, 1), (4, 2), (6, 8)]
    third = [(9, 1), (10, 7)]  # it takes the second's place, when the first has ended
    assert decode_rate([first, second, third], concurrency=2) == (6 + 6 + 1 + 6) / (6 - 3)
    assert decode_rate([first, third], concurrency=2) is None
