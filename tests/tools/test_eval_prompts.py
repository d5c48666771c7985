"""`nsa-rocm eval --prompts`: the files that users bring, and a run on real servers."""

import copy
import json
import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from nsa_backend import SparseConfig
from nsa_backend._cli import main
from nsa_backend._tools.engines import ENGINES, Server
from nsa_backend._tools.evaluation.rendering import Wanted, render_requests
from nsa_backend._tools.evaluation.request_file import read_entries
from nsa_backend._tools.text import encode, paragraphs
from project.released import save_model
from support import forked
from support.models import Completion, checkpoint, make_sparse, reference_logprobs
from tools.reading import tiny_tokenizer
from tools.test_eval_served import greedy

TEMPLATE = (  # as strict as many are
    "{% for m in messages %}{% if m.role not in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ raise_exception('no such role') }}{% endif %}"
    "[{{ m.role }}] {{ m.content }}{% for call in m.tool_calls %}"
    "{{ call.function.arguments.city }}{% endfor %}{{ '\n' }}{% endfor %}"
    "{% if tools %}{{ tools | length }} tools\n{% endif %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ASKING = [{"role": "user", "content": "Où est le café ?"}]
ASKED = "[user] Où est le café ?\n[assistant]"
FUNCTION = {"name": "go", "arguments": '{"city": "Oslo"}'}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": FUNCTION}]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "go"}}], "tool_choice": "none"}
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
BATCH = {"model": "gpt-4o", "messages": ASKING, "max_tokens": 9999, "min_tokens": 9, "stream": True}
ONCE = "Once upon a time"


def chat_tokenizer(template=TEMPLATE):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def write(file, lines, saved_as="utf-8", newline="\n"):
    texts = [each if type(each) is str else json.dumps(each, ensure_ascii=False) for each in lines]
    file.write_text("\n".join(texts), saved_as, newline=newline)
    return file


def read(tmp_path, lines, saved_as="utf-8", newline="\n", encoding=None):
    return read_entries(write(tmp_path / "r.jsonl", lines, saved_as, newline), encoding, 512)


@pytest.mark.parametrize(
    ("saved_as", "newline", "encoding"),
    [
        ("utf-8-sig", "\r\n", None),
        ("utf-8-sig", "\n", "utf-8"),
        ("utf-16", "\r\n", None),
        ("cp1252", "\r", "cp1252"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved_as, newline, encoding):
    lines = [{"messages": ASKING}, "", "  ", {"messages": ASKING, "max_tokens": 2}, ""]
    found = read(tmp_path, lines, saved_as, newline, encoding)
    assert [(each.line, json.loads(each.body), each.max_tokens) for each in found] == [
        (1, {"messages": ASKING}, None),
        (4, {"messages": ASKING}, 2),
    ]


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    lines = [{"prompt": f"{ONCE} {nth}"} for nth in range(9000)]
    with ThreadPoolExecutor() as pool:
        pool.submit(write, pipe, lines)
        assert [json.loads(each.body) for each in read_entries(pipe, None, 512)] == lines


@pytest.mark.parametrize("most", [12, 12.0, "12", " 12.0", None, 12.5, "many", 0, -1, [12]])
def test_max_tokens_is_read_as_the_server_reads_it(tmp_path, most):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    body = {"messages": ASKING, "max_tokens": most}
    try:
        served = (request := ChatCompletionRequest(**body)).model_dump()["max_tokens"]
        request.to_sampling_params(12 if most is None else served, {})
    except Exception:  # vLLM's own errors and pydantic's share no other class
        assert most not in (12, "12", None)
        with pytest.raises(ValueError, match="line 1: max_tokens must be a whole number"):
            read(tmp_path, [body])
    else:
        assert read(tmp_path, [body])[0].max_tokens == served


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        pytest.param("[" * 100_000, "recursion", id="nested"),
        pytest.param(lambda: {"prompt": "a" * (1 << 24)}, "the limit is 16777216", id="long"),
        ("[", "a JSON array"),
        ('[{"prompt": "a"},', "a JSON array"),
        ([{"prompt": "a"}, {"prompt": "b"}], "a JSON array"),
        ("{", "each line must be one whole request"),
        ({"custom_id": math.nan, "prompt": "a"}, "custom_id must be"),
        ('{"custom_id": 1e999, "prompt": "a"}', "custom_id must be"),
        ({"input": "hello"}, 'either "prompt" or "messages"'),
        ({"prompt": 3}, "must be a string"),
        ({"messages": []}, "with a role"),
        ('"Once"', "not an object"),
        ({"prompt": [512]}, "token ids are from 0 to 511"),
        ({"messages": ["hello"]}, "with a role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "has image_url"),
        ({"messages": [{"role": "user", "content": [{"video_url": "a"}]}]}, "has video_url"),
        ({"body": 3}, "must be an object"),
        ({"prompt": "£5"}, "give --encoding"),
    ],
)
def test_a_bad_line_is_named_before_any_server_starts(tmp_path, monkeypatch, capsys, entry, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Server, "__init__", lambda *_, **__: pytest.fail("a server started"))
    save_model(vocab_size=512)
    entry = entry() if callable(entry) else entry
    write(tmp_path / "r.jsonl", [*[{"prompt": ONCE}] * 999, "", entry], "cp1252", "\r\n")
    with pytest.raises(SystemExit, match="2"):
        main(["eval", "model", "--prompts=r.jsonl"])
    assert re.search(rf"r\.jsonl, line 1001: .*{cause}", capsys.readouterr().err)


def test_reading_ends_at_the_limit_and_says_so(tmp_path, capsys):
    assert len(read(tmp_path, ['{"prompt": "a"}'] * 100_000 + ["never read"])) == 100_000
    assert "Read the first 100000 lines" in capsys.readouterr().err


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    """Renders lines on a real server, whose --chat-template is not the model's own."""
    folder = tmp_path_factory.mktemp("render")
    chat_tokenizer("The model's own").save_pretrained(folder / "model")
    checkpoint(folder / "model", "qwen3")
    (template := folder / "strict.jinja").write_text(TEMPLATE)
    arguments = [f"--chat-template={template}", "--max-model-len=200", "-tp", "2"]

    def render(lines, requests=9):
        wanted = Wanted(requests, new_tokens=4, shortest=6)
        return render_requests(server, Path("r.jsonl"), read(folder, lines), wanted)

    with forked.VllmServer.for_rendering(
        str(folder / "model"), arguments, folder / "log"
    ) as server:
        yield render


@pytest.mark.engine
@pytest.mark.host
def test_each_form_of_request_is_rendered_by_the_server(render):
    forms = [
        ({"messages": ASKING}, ASKED),
        ({"custom_id": "a", "url": "/v1/chat/completions", "body": BATCH}, ASKED),
        ({"messages": ASKING, "prompt": math.nan, "use_beam_search": True}, ASKED),
        (
            {"messages": [{"role": "developer", "content": "Be brief"}, *ASKING]},
            f"[system] Be brief\n{ASKED}",
        ),
        ({"messages": [{"role": "user", "content": PARTS}]}, "[user] one\ntwo\n[assistant]"),
        ({"messages": [CALL], **TOOLS}, "[assistant] Oslo\n1 tools\n[assistant]"),
        ({"prompt": ONCE}, f"<s>{ONCE}"),
        ({"prompt": ONCE, "add_special_tokens": False}, ONCE),
        ({"prompt": encode(tiny_tokenizer(), ONCE)}, ONCE),
        ({"prompt": [ONCE, "Twice upon a time"]}, f"<s>{ONCE}", "<s>Twice upon a time"),
    ]
    found = render([entry for entry, *_ in forms], requests=99).usable
    assert [(each.line, tiny_tokenizer().decode(each.turns[0].tokens)) for each in found] == [
        (line, text) for line, (_, *texts) in enumerate(forms, 1) for text in texts
    ]


@pytest.mark.engine
@pytest.mark.host
def test_the_server_says_what_fits_and_what_it_refuses(render):
    robot = {"messages": [{"role": "robot", "content": "Beep"}]}
    long = [
        {"prompt": [3] * 999},
        {"prompt": ONCE * 99},
        {"messages": [{"role": "user", "content": "a" * 99999}]},
    ]
    lines = [*({"prompt": [3] * size} for size in (0, 2, 3, 197)), *long, {"prompt": [3] * 196}]
    found = render([*lines, robot], requests=2)
    assert [each.line for each in found.usable] == [3, 8]
    assert (found.too_short, found.too_long) == ([1, 2], [4, 5, 6, 7])
    with pytest.raises(ValueError, match="no request to measure: 2 are too short"):
        render(lines[:2])
    with pytest.raises(
        ValueError, match=r"r\.jsonl, line 2: the server refuses it: .*no such role"
    ):
        render([{"messages": ASKING}, robot])


@pytest.mark.engine
@pytest.mark.host
def test_requests_are_measured_as_transformers_computes_them(tmp_path, monkeypatch, capsys):
    """The servers have an API key. The baseline is this backend, as no other runs on a CPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ENGINES, "vllm", forked.VllmServer)
    (tokenizer := chat_tokenizer()).save_pretrained("model")
    model = checkpoint(tmp_path / "model", "qwen3")
    texts = "Hi", " ".join(paragraphs())[:1100]
    bodies = [{"messages": [{"role": "user", "content": text}]} for text in texts]
    bodies[1]["messages"] += [{"role": "assistant", "content": "Yes</s>"}, *ASKING]
    write(tmp_path / "r.jsonl", [{"custom_id": "é\x1b[2J\n", "body": body} for body in bodies])
    options = ["--prompts=r.jsonl", "--replay", "--budgets=128", "--steps=6", "--baseline=NSA_ROCM"]
    options += ["--settings", '{"local": 1, "exact_layers": 1}', "--", "--api-key", "hush"]
    assert main(["eval", "model", *options, "--dtype=float32", "--kv-cache-memory-bytes=64M"]) == 0

    first = encode(tokenizer, f"[user] {texts[1]}\n[assistant]")
    last = encode(tokenizer, f"[user] {texts[1]}\n[assistant] Yes</s>\n{ASKED}")
    turns = [Completion(first, encode(tokenizer, " Yes</s>"), [])]
    turns.append(Completion(last, greedy(model, last, 6), []))
    exact = [reference_logprobs(model, turn) for turn in turns]

    report = json.loads((tmp_path / "nsa-rocm-eval/results.json").read_text())
    (baseline,), (sparse,) = (each["requests"] for each in report["prompts"]["comparisons"])
    for turn, p, found in zip(turns, exact, [*sparse["earlier_turns"], sparse], strict=True):
        # Only the last layer selects, so what the earlier turn left in the cache is exact.
        make_sparse(model, SparseConfig(128, local=1, exact_below=0), len(turn.prompt), layers=[1])
        kl = (p.exp() * (p - reference_logprobs(model, turn))).sum(-1)
        assert kl[1:].min() > 1e-4
        torch.testing.assert_close(torch.tensor(found["kl_by_step"]), kl, rtol=0.01, atol=1e-5)
    assert sparse["earlier_turns"][0]["cached"] == 0
    for cached in sparse["cached"], sparse["exact_cached"]:
        assert len(first) - 64 < cached < len(last)
    assert max(baseline["kl_by_step"]) < 1e-5 and baseline["same_tokens"] == 6
    assert (sparse["selected"], baseline["selected"], report["complete"]) == (True, False, True)
    output = capsys.readouterr().out
    assert "1 of 2 requests were too short" in output and r"line 2 (é\x1b[2J\n)" in output
    assert sparse["custom_id"] == "é\x1b[2J\n" and "missed" not in output
