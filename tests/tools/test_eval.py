"""`nsa-rocm eval` with no server: its tasks, its files, its statistics and its errors."""

import json
import math
import random
import re
import time
from contextlib import contextmanager
from functools import cache

import pytest
import tokenizers
import torch
import transformers

from nsa_backend._cli import main
from nsa_backend._tools.engines import ServerError, VllmServer
from nsa_backend._tools.engines.server import Counts, Reply
from nsa_backend._tools.evaluation import plan
from nsa_backend._tools.evaluation.divergence import Prediction, divergence
from nsa_backend._tools.evaluation.similar_lines import make_similar_lines
from nsa_backend._tools.evaluation.tasks import (
    MAX_QUESTIONS,
    TASKS,
    Question,
    make_document,
    make_passages,
)
from nsa_backend._tools.text import encode, paragraphs, read_text


@cache
def tiny_tokenizer():
    """512 tokens. A text begins with <s>."""
    bytes_ = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>"]
    bytes_.train_from_iterator(paragraphs(), 512, special_tokens=special, show_progress=False)
    inner = tokenizers.Tokenizer.from_str(bytes_.to_str())
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")


def look_up(text):
    """Answers the question that ends the text, by reading the rest."""
    document, subject = re.fullmatch(r"(?s)(.*)\nAnswer: The (.*) is", text).groups()
    if not subject.startswith("numeric value of "):
        (code,) = re.findall(rf"The {subject} is (\d+)\.", document)
        return code
    copy = re.search(rf"Let {subject.split()[-1]} = (\w+)\.", document)
    (code,) = re.findall(rf"Let {copy[1]} = (\d+)\.", document[: copy.start()])
    return code


@pytest.mark.parametrize("tasks", [TASKS, *([task] for task in TASKS)], ids="+".join)
def test_each_question_has_one_answer_at_its_depth(tasks):
    tokenizer = tiny_tokenizer()
    document = make_document(tokenizer, 6000, 3, MAX_QUESTIONS, tasks, depths=(0.3, 0.8))
    assert len(document.tokens) == 6000
    assert document.tokens.count(1) == document.tokens[0] == 1
    assert len({question.answer for question in document.questions}) == MAX_QUESTIONS
    assert {question.task for question in document.questions} == set(tasks)
    for question in document.questions:
        assert look_up(tokenizer.decode(document.tokens + question.tokens)) == question.answer
        start = round(question.depth * 6000)
        assert question.answer in tokenizer.decode(document.tokens[start : start + 40])
        assert 0.22 < question.depth < 0.8
        assert question.new_tokens > len(encode(tokenizer, " " + question.answer))


@pytest.mark.parametrize("depth", [0, 1])
def test_facts_at_either_end_are_whole(depth):
    tokenizer = tiny_tokenizer()
    document = make_document(tokenizer, 2048, 0, 8, depths=(depth, depth))
    for question in document.questions:
        assert look_up(tokenizer.decode(document.tokens + question.tokens)) == question.answer
        assert abs(question.depth - depth) < 0.3


def test_a_seed_fixes_the_document_and_its_prose_goes_on():
    tokenizer = tiny_tokenizer()
    one, again, other = (make_document(tokenizer, 2048, s, 4, sequel=30) for s in (0, 0, 1))
    assert one == again
    assert one.tokens != other.tokens
    assert one.questions != other.questions
    assert len(one.sequel) == 30
    assert tokenizer.decode(one.tokens[-5:] + one.sequel) in "".join(paragraphs())


@pytest.mark.parametrize("depths", [(0.3, 0.8), (1, 1)])
def test_among_similar_lines_each_question_has_one_answer(depths):
    tokenizer = tiny_tokenizer()
    document = make_similar_lines(tokenizer, 6000, 3, 8, depths, sequel=200)
    assert document == make_similar_lines(tokenizer, 6000, 3, 8, depths, sequel=200)
    assert (len(document.tokens), document.tokens[0], len(document.sequel)) == (6000, 1, 200)
    text = tokenizer.decode(document.tokens)
    lines = text.splitlines()[1:]
    assert all(re.fullmatch(r"The password of the \w+ \w+ is \d{5}\.", line) for line in lines)
    assert len({question.answer for question in document.questions}) == 8
    for question in document.questions:
        assert look_up(text + tokenizer.decode(question.tokens)) == question.answer
        start = round(question.depth * 6000)
        assert question.answer in tokenizer.decode(document.tokens[start : start + 40])
        assert depths[0] - 0.05 < question.depth < depths[1] + 0.05
    recalled = re.findall(r"Answer: (.*\.)\n", tokenizer.decode(document.sequel))
    assert recalled and set(recalled) <= set(lines)


@pytest.mark.parametrize(
    ("completion", "correct"),
    [(" 48213.", True), (' "48213', True), (" 482130", False), (" 7 48213", False), (" no", False)],
)
def test_the_first_number_is_the_answer(completion, correct):
    assert Question([], "48213", "one_key", 0.5, 7).is_answered_by(completion) == correct


FRENCH = "Le maître d'hôtel a servi un café très sucré à côté de la fenêtre.\nOù est le garçon ?\n"
RUSSIAN = "Мы вышли из порта на рассвете, и ветер был слабым.\nДнём команда чинила сети.\n"
JAPANESE = "私たちは夜明けに港を出ました。風は弱く、\n乗組員は網を直していました。\n"


@pytest.mark.parametrize(
    ("text", "encoding", "newline"),
    [
        (FRENCH, "utf-8", "\n"),
        (FRENCH, "utf-8-sig", "\r\n"),
        (FRENCH, "utf-16", "\r\n"),
        (FRENCH, "utf-16-be", "\r"),
        (FRENCH, "utf-32", "\n"),
        (RUSSIAN, "utf-16", "\r\n"),
        (JAPANESE, "utf-8", "\r\n"),
    ],
    ids=lambda value: ascii(value[:9]),
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, text, encoding, newline):
    (file := tmp_path / "text").write_text(text * 20, encoding=encoding, newline=newline)
    assert read_text(file).content == read_text(file, encoding).content == (text * 20).strip()


@pytest.mark.parametrize("repeats", [1, 2, 200])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [("£5, naïve", "cp1252"), (FRENCH, "cp1252"), (RUSSIAN, "cp1251"), (JAPANESE, "shift_jis")],
    ids=lambda value: ascii(value[:9]),
)
def test_no_code_page_is_guessed(tmp_path, text, encoding, repeats):
    (file := tmp_path / "text").write_text(text * repeats, encoding=encoding, newline="\r\n")
    with pytest.raises(ValueError, match="give --encoding"):
        read_text(file)
    assert read_text(file, encoding).content == (text * repeats).strip()


def test_only_parts_of_a_long_text_are_tokenised():
    class Words:
        bos_token_id, letters = None, 0

        def encode(self, text, **options):
            self.letters += len(text)
            return [int(word) for word in text.split()[1:-1]]

    text, tokenizer = " ".join(map(str, range(1_000_000))), Words()
    passages = make_passages(tokenizer, text, length=100, seed=0, count=4, sequel=10)
    assert tokenizer.letters < len(text) / 100
    assert passages[0].sequel[0] < 400_000 and passages[-1].sequel[0] > 700_000
    assert all(len(passage.tokens + passage.sequel) == 110 for passage in passages)


def test_passages_are_the_text_and_share_no_scored_token():
    class Numbers:
        bos_token_id = None

        def encode(self, text, **options):
            return list(range(len(text)))

    passages = make_passages(Numbers(), "x" * 140, length=100, seed=0, count=4, sequel=10)
    assert [token for passage in passages for token in passage.sequel] == list(range(100, 140))
    assert passages[1].tokens == list(range(10, 110))
    with pytest.raises(ValueError, match=r"has 139 tokens.* need 140"):
        make_passages(Numbers(), "x" * 139, length=100, seed=0, count=4, sequel=10)


def top(logprobs, count):
    best = logprobs.topk(count)
    return Prediction.of(dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)))


def test_kl_from_the_likeliest_tokens_is_a_close_bound():
    torch.manual_seed(0)
    logits = -1.5 * torch.arange(1, 20001).log()[torch.randperm(20000)]
    p, q = logits.log_softmax(0), (logits + 0.1 * torch.randn(20000)).log_softmax(0)
    whole = float(
        torch.nn.functional.kl_div(q.double(), p.double(), log_target=True, reduction="sum")
    )
    assert divergence(top(p, 20000), top(q, 20000)).kl == pytest.approx(whole, rel=1e-3)
    kl, coverage = divergence(top(p, 2048), top(q, 2048))
    assert 0.95 * whole < kl < whole
    assert 0.98 < coverage < 0.995


def test_kl_sees_a_likely_token_that_sparse_does_not_list():
    exact = Prediction.of({0: math.log(0.9), 1: math.log(0.1)})
    sparse = Prediction.of({1: math.log(0.999)})
    expected = 0.9 * math.log(0.9 / 0.001) + 0.1 * math.log(0.1 / 0.999)
    assert divergence(exact, sparse) == pytest.approx((expected, 0.1), rel=1e-4)


@pytest.mark.parametrize("logprob", [-9999.0, math.nan])  # vLLM sends -9999 for NaN
def test_broken_output_is_no_prediction(logprob):
    with pytest.raises(ValueError, match="broken"):
        Prediction.of({0: logprob, 1: logprob})


class Reader:
    """Stands in for a server. Under a budget of 512 it is wrong about everything."""

    def __init__(self, budget):
        self.budget, self.count = budget, 0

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

    @contextmanager
    def start(model, arguments, log, settings, *rest):
        run.started.append(arguments)
        settings = {"budget": 512} if settings == "WRONG_ATTN" else settings
        yield Reader(settings.get("budget") or settings.get("budget_share"))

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
    assert evaluate() == code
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
        ("--text huge", "over the limit of 1 GiB"),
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
        ("-- --attention_backend=FLASH_ATTN", "sets --attention-backend itself"),
        ("-- --worker_extension_cls=json.JSONDecoder", "sets --worker-extension-cls itself"),
        ("--text missing.txt", "missing.txt"),
        ("--text model/config.json", "give more text"),
        ("--text photo", "If it is text, give --encoding"),
        ("--text photo --encoding utf-8", "cannot read photo as utf-8"),
        ("--text photo --encoding klingon", "unknown encoding"),
        ("--encoding utf-8", "there is none"),
        ("--requests 5", "there is none"),
        ("--prompts photo", "--lengths is for made-up documents"),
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


def test_what_cannot_be_evaluated_is_named(evaluate, tmp_path, monkeypatch, capsys):
    def refusal():
        with pytest.raises(SystemExit, match="2"):
            evaluate()
        return capsys.readouterr().err

    (tmp_path / "model/config.json").write_text('{"model_type": "nsa"}')
    assert "trained sparse" in refusal()
    monkeypatch.setenv("NSA_ROCM", '{"sparse": "decode"}')
    assert "unset NSA_ROCM" in refusal()
    monkeypatch.setattr(plan, "find_spec", lambda name: None)
    assert "needs matplotlib: install nsa-rocm[tools]" in refusal()
