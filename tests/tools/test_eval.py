"""`nsa-rocm eval` as a command, against stand-ins for its servers."""

import json
import math
import random
import re
import time
from types import SimpleNamespace

import pytest
import transformers

from nsa_backend._cli import main
from nsa_backend._tools import inputs
from nsa_backend._tools.engines import ServerError, VllmServer
from nsa_backend._tools.engines.server import Counts, Reply
from nsa_backend._tools.text import encode, paragraphs
from tools.reading import look_up, tiny_tokenizer


class Reader:
    """Stands in for a server. Under a budget of 512 it is wrong about everything."""

    def __init__(self, budget, log):
        self.budget, self.log, self.count = budget, log, 0

    def __enter__(self):
        if self.budget == "MISSING_ATTN":
            raise ServerError("no such backend")
        return self

    def __exit__(self, *error):
        pass

    def generate(self, prompt, count):
        text = tiny_tokenizer().decode(prompt)
        answer = look_up(text) if count > 1 and self.budget != 512 else "0"
        return self.force(prompt, (encode(tiny_tokenizer(), f" {answer}.") + [3] * count)[:count])

    def force(self, prompt, tokens, top=0):
        self.count += len(tokens) - 1 if self.budget else 0
        likely = 0.6 if self.budget == 512 else 0.9
        return Reply(len(prompt), 0, tokens, [{0: math.log(likely)}] * len(tokens))

    def counts(self):
        return Counts(self.count, self.count, self.count)


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Runs the command in a folder with a model, on `Reader`s."""
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer().save_pretrained("model")
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained("model")

    def start(model, arguments, log, settings, *rest):
        run.started.append(arguments)
        if isinstance(settings, str):
            return Reader(512 if settings == "WRONG_ATTN" else settings, log)
        return Reader(settings.get("budget") or settings.get("budget_share"), log)

    def run(*arguments, sizes=("--lengths=1536", "--budgets", "512", "1024"), model="model"):
        counts = "--documents=5", "--questions=8", "--steps=2"
        return main(["eval", model, *sizes, *counts, *arguments])

    run.started = []
    monkeypatch.setattr(VllmServer, "for_eval", start)
    return run


def results(tmp_path):
    return json.loads((tmp_path / "nsa-rocm-eval/results.json").read_text())


def test_a_run_recommends_a_budget_and_is_never_overwritten(evaluate, tmp_path, capsys):
    assert evaluate("--", "--dtype", "float32") == 0
    assert evaluate.started == [["--dtype", "float32"]] * 3
    report = results(tmp_path)
    assert [row["correct"] for row in report["rows"]] == [40, 0, 40]
    assert report["recommended"] == {"decode": 1024}
    advice = 'For "decode", use a budget of 1024.\n  Tested at 1536 tokens: NSA_ROCM='
    settings = '{"sparse": "decode", "budget": 1024, "exact_below": 0}'
    assert f"{advice}'{settings}'" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        evaluate()
    assert "already has results" in capsys.readouterr().err


def test_requests_that_select_never_run_together_on_one_document(evaluate, monkeypatch):
    """The kernels would read their shared prefix exactly."""
    force, running, most = Reader.force, [], {}

    def slow_force(reader, *arguments):
        running.append(reader)
        time.sleep(0.02)
        most[reader.budget] = max(most.get(reader.budget, 0), len(running))
        running.pop()
        return force(reader, *arguments)

    monkeypatch.setattr(Reader, "force", slow_force)
    assert evaluate("--budgets=1024", "--documents=1") == 0
    assert most[None] > most[1024] == 1


def test_a_baseline_is_set_beside_exact_and_is_never_recommended(evaluate, tmp_path, capsys):
    assert evaluate("--budgets=1024", "--baseline=WRONG_ATTN") == 0
    report = results(tmp_path)
    rows = [(row["backend"], row["correct"]) for row in report["rows"]]
    assert rows == [(None, 40), ("WRONG_ATTN", 0), (None, 40)]
    kl = 0.9 * math.log(0.9 / 0.6) + 0.1 * math.log(0.1 / 0.4)
    assert report["rows"][1]["kl"]["value"] == pytest.approx(kl, rel=1e-5)
    assert report["recommended"] == {"decode": 1024}
    assert re.search(rf"WRONG_ATTN +1536 .* {kl:.4f} ", capsys.readouterr().out)


def test_a_baseline_that_fails_loses_no_other_result(evaluate, tmp_path, capsys):
    assert evaluate("--budgets=1024", "--baseline=MISSING_ATTN") == 1
    report = results(tmp_path)
    assert [row["setting"] for row in report["rows"]] == ["exact", "decode-1024"]
    assert report["errors"] == ["MISSING_ATTN: no such backend"]
    assert (report["complete"], report["recommended"]) == (True, {"decode": 1024})
    assert "FAILED MISSING_ATTN: no such backend" in capsys.readouterr().out


def test_the_default_run_sweeps_budgets_and_shares(evaluate, tmp_path, capsys):
    assert evaluate("--", "--max-model-len=5000", sizes=["--lengths=4160"]) == 0
    report = results(tmp_path)
    ran = [(row["budget"], row["budget_share"]) for row in report["rows"] if not row["same_as"]]
    assert ran == [(budget, None) for budget in (None, 1024, 1536, 2048, 4096)]
    assert len(evaluate.started) == 5
    twins = [row["budget_share"] for row in report["rows"] if row["same_as"] == "decode-1536"]
    assert twins == [1 / 32, 1 / 16, 1 / 8]
    advice = [report[key]["decode"] for key in ("recommended", "recommended_share", "floor_holds")]
    assert advice == [1024, 1 / 32, True]
    assert "decode-1/16 has the budgets of decode-1536" in capsys.readouterr().out


@pytest.mark.parametrize(("budgets", "fixed"), [([], []), (["--budgets=2048"], [(2048, None)])])
def test_shares_run_with_the_budgets_that_are_given(evaluate, tmp_path, capsys, budgets, fixed):
    sizes = ["--lengths=4352", "--shares", "1/2", *budgets, "--tasks=similar_lines"]
    assert evaluate("--", "--max-model-len=5000", sizes=sizes) == 0
    report = results(tmp_path)
    rows = report["rows"][1:]
    assert [(row["budget"], row["budget_share"]) for row in rows] == [*fixed, (2176, 0.5)]
    assert (rows[-1]["correct"], report["recommended_share"]) == (40, {"decode": 0.5})
    output = capsys.readouterr().out
    assert "similar_lines" in output and "use a budget_share of 0.5 (1/2)." in output


def test_the_users_text_stays_text(evaluate, tmp_path, capsys):
    (tmp_path / "model").rename(name := "a$_$\x1b[2J")
    (tmp_path / "text").write_text("\x1b]0;title\x07 \x9b2J " + "".join(paragraphs()[:60]))
    assert evaluate("--text=text", "--budgets=1024", "--output=\x1b[1m", model=name) == 0
    printed = "".join(capsys.readouterr())
    assert r"\x1b]0;title\x07 \x9b2J" in printed and printed.replace("\n", "").isprintable()
    assert json.loads((tmp_path / "\x1b[1m/results.json").read_text())["model"] == name
    assert (tmp_path / "\x1b[1m/accuracy.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["accuracy.png", "exact.log", "decode-512.log"])
def test_no_input_is_overwritten(evaluate, tmp_path, capsys, name):
    (tmp_path / name).write_text(text := "".join(paragraphs()[:60]))
    with pytest.raises(SystemExit, match="2"):
        evaluate("--text", str(tmp_path / name), "--output=.")
    assert "would overwrite the input" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == text and not evaluate.started


def test_secrets_reach_the_server_and_not_the_results(evaluate, tmp_path):
    line = "--hf-token {0} --seed 1 --api_key {0} {0} -tp 2 --hf_token={0} --api-key={0} "
    line += "--admin-api-key {0} --hf-tok {0} --hf-token --dtype=float32"
    given = line.format("hush=").split()
    assert evaluate("--budgets=512", "--documents=1", "--", *given) == 0
    assert evaluate.started == [given] * 2
    assert results(tmp_path)["engine_arguments"] == line.format("<redacted>").split()


@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt, 130), (ServerError("died"), 2)])
def test_a_run_that_stops_keeps_its_results(evaluate, tmp_path, monkeypatch, error, code):
    def counts(reader):
        if reader.count > 120:  # during the third document
            raise error
        return Counts()

    monkeypatch.setattr(Reader, "counts", counts)
    with pytest.raises(SystemExit, match=str(code)):
        raise SystemExit(evaluate())
    report = results(tmp_path)
    assert (report["complete"], report["recommended"]) == (False, None)
    assert [len(row["answers"]) for row in report["rows"]] == [5, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--budgets 1000", "multiple of 64"),
        ("--budgets 1536", "every length must be over every budget"),
        ("--shares 1/16", "1536 (the least that a share gives) covers a context of 1536"),
        ("--shares 0.6", "from 1/4096 to 0.5"),
        ("--shares 0", "from 1/4096 to 0.5"),
        ("--shares 1/0", "expected a share"),
        ("--shares nan", "expected a share"),
        ('--settings {"budget_share":0.1}', "sets 'budget_share' itself"),
        ("--tasks one_key similar_lines", "run it alone"),
        ("--tasks similar_lines --questions 32 --budgets 384 --lengths 448", "too few for 32"),
        ("--lengths 4096", "the model takes 4096"),
        ("-- --max_model_len 1024", "the model takes 1024"),
        ("--documents 0", "1 or more"),
        ("--lengths 16384000", "--lengths is 16384000, and the limit is 4194304"),
        ("--lengths 4000000", "the model takes 4096"),
        ("--lengths 4000000 --documents 99", "and the limit is 67108864"),
        ("--documents 99999999999", "and the limit is 1024"),
        ("--steps 99999999999", "and the limit is 1048576"),
        ("--shares 1e999999999", "expected a share"),
        ("--text huge", "the size of huge is 4294967296, and the limit is 1073741824"),
        ("--text \x1b[2J", "\\x1b[2J"),
        ("--questions 99", "from 1 to 32 questions"),
        ("--questions 32 --budgets 384 --lengths 448", "too few for 32 questions"),
        ("--depths 10 90", "depths must"),
        ("--settings {local:1}", "not valid JSON"),
        ("--settings [1]", "takes an object"),
        ('--settings {"exact_below":9}', "sets 'exact_below' itself"),
        ('--settings {"locale":9}', "unknown field `locale`"),
        ('--settings {"prefill_budget":512}', "no effect without --sparse all"),
        ('--settings {"exact_layers":32}', "no layer of this model would select"),
        ("-- --attention_backend=FLASH_ATTN", "leave out --attention-backend"),
        ("-- --worker_extension_cls=json.JSONDecoder", "sets --worker-extension-cls itself"),
        ("--text missing.txt", "missing.txt"),
        ("--text model/config.json", "give more text"),
        ("--text photo", "If it is text, give --encoding"),
        ("--text photo --encoding utf-8", "photo is not utf-8"),
        ("--text photo --encoding klingon", "unknown encoding"),
        ("--encoding utf-8", "there is none"),
        ("--requests 5", "--requests has no use without --prompts"),
        ("--prompts photo", "--questions has no use with --prompts"),
        pytest.param("--settings " + "[" * 100_000, "not valid JSON", id="nested"),
        ("--output photo/results", "cannot write"),
    ],
)
def test_bad_arguments_start_no_server(evaluate, tmp_path, capsys, arguments, message):
    (tmp_path / "photo").write_bytes(random.Random(0).randbytes(5000))
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(4 << 30)  # which takes no room
    with pytest.raises(SystemExit, match="2"):
        evaluate(*arguments.split())
    assert message in capsys.readouterr().err
    assert not evaluate.started


@pytest.mark.parametrize("name", ["nsa_vllm.stats.WorkerStats", "support.worker_probe.Probe"])
def test_a_worker_extension_that_counts_is_allowed(name):
    arguments = ["--worker-extension-cls", name, "--revision=main"]
    assert VllmServer.read_eval_arguments(arguments).revision == "main"


@pytest.mark.parametrize(
    ("rope", "arguments", "limit"),
    [
        ({"rope_type": "llama3", "factor": 8}, [], 4096),
        ({"type": "yarn", "factor": 4}, [], None),
        (None, ["--hf-overrides.max_position_embeddings=9999"], None),
        (None, ["--max-model-len", "99"], 99),
    ],
)
def test_the_engine_works_out_a_length_that_is_scaled_or_overridden(rope, arguments, limit):
    config = SimpleNamespace(max_position_embeddings=4096, rope_scaling=rope)
    assert inputs.length_limit(config, VllmServer.model_options(arguments)) == limit


def test_what_cannot_be_evaluated_is_named(evaluate, tmp_path, monkeypatch, capsys):
    def refusal():
        with pytest.raises(SystemExit, match="2"):
            evaluate()
        return capsys.readouterr().err

    (tmp_path / "model/config.json").write_text('{"model_type": "nsa"}')
    assert "trained sparse" in refusal()
    monkeypatch.setenv("NSA_ROCM", '{"sparse": "decode"}')
    assert "unset NSA_ROCM" in refusal()
    monkeypatch.delenv("NSA_ROCM")
    monkeypatch.setattr(inputs, "find_spec", lambda name: None)
    assert "needs matplotlib: install nsa-rocm[tools]" in refusal()
