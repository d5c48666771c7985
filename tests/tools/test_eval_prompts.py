"""`nsa-rocm eval --prompts`: the files that users bring, and a run on real servers."""

import copy
import json

import pytest
import torch

from nsa_backend import SparseConfig
from nsa_backend._cli import main
from nsa_backend._tools.engines import ENGINES
from nsa_backend._tools.evaluation.request_file import Limits, read_requests
from nsa_backend._tools.text import encode, paragraphs
from support import forked
from support.models import Completion, checkpoint, make_sparse, reference_logprobs
from tools.test_eval import tiny_tokenizer
from tools.test_eval_served import greedy

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "[{{ m.role }}] {{ m.content }}{% for call in m.tool_calls %}"
    "{{ call.function.arguments.city }}{% endfor %}{{ '\n' }}{% endfor %}"
    "{% if tools %}{{ tools | length }} tools\n{% endif %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
LIMITS = Limits(requests=9, new_tokens=4, shortest=6, longest=200, vocabulary=512)
ASKING = [{"role": "user", "content": "Où est le café ?"}]
ASKED = "[user] Où est le café ?\n[assistant]"
CALL = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"city": "Oslo"}'}}]}
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]


def chat_tokenizer():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def read(tmp_path, lines, saved_as="utf-8", newline="\n", encoding=None, **limits):
    texts = [each if type(each) is str else json.dumps(each, ensure_ascii=False) for each in lines]
    (file := tmp_path / "r.jsonl").write_text("\n".join(texts), saved_as, newline=newline)
    return read_requests(file, encoding, chat_tokenizer(), LIMITS._replace(**limits))


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        ({"messages": ASKING}, ASKED),
        (ASKING, ASKED),
        ({"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": ASKING}}, ASKED),
        ({"messages": [{"role": "user", "content": PARTS}]}, "[user] one\ntwo\n[assistant]"),
        ({"messages": [CALL], "tools": [{}]}, "[assistant] Oslo\n1 tools\n[assistant]"),
        ({"prompt": "Once upon a time"}, "<s>Once upon a time"),
        ('"Once upon a time"', "<s>Once upon a time"),
        ({"prompt": encode(tiny_tokenizer(), "Once upon a time")}, "Once upon a time"),
    ],
)
def test_each_form_of_request(tmp_path, entry, text):
    (request,) = read(tmp_path, [entry]).usable
    assert tiny_tokenizer().decode(request.tokens) == text


@pytest.mark.parametrize(
    ("saved_as", "newline", "encoding"),
    [("utf-8-sig", "\r\n", None), ("utf-16", "\r\n", None), ("cp1252", "\r", "cp1252")],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved_as, newline, encoding):
    lines = [{"messages": ASKING}, "", "  ", {"messages": ASKING, "max_tokens": 2}, ""]
    found = read(tmp_path, lines, saved_as, newline, encoding)
    assert found == read(tmp_path, lines)
    assert [(each.line, each.new_tokens) for each in found.usable] == [(1, 4), (4, 2)]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        pytest.param("[" * 100_000, "recursion", id="nested"),
        ({"input": "hello"}, 'either "prompt" or "messages"'),
        ({"prompt": ["one", "two"]}, "one string"),
        ({"prompt": [512]}, "token ids"),
        ({"prompt": "a", "max_tokens": "9"}, "max_tokens"),
        ({"messages": ["hello"]}, "with a role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "has image_url"),
        ({"messages": [{"role": "robot"}]}, "no robots"),
        ({"body": 3}, "not shaped like"),
        ({"prompt": "£5"}, "give --encoding"),
    ],
)
def test_a_bad_line_is_named(tmp_path, entry, cause):
    with pytest.raises(ValueError, match=rf"r\.jsonl, line 3: .*{cause}"):
        read(tmp_path, [{"prompt": "Once upon a time"}, "", entry], "cp1252")


def test_reading_stops_at_the_last_request_that_is_needed(tmp_path):
    lines = [{"prompt": [3] * size} for size in (2, 3, 197, 196)] + ["never read"]
    found = read(tmp_path, lines, requests=2)
    assert [each.line for each in found.usable] == [2, 4]
    assert (found.too_short, found.too_long) == ([1], [3])
    with pytest.raises(ValueError, match="no request to measure: 1 are too short"):
        read(tmp_path, lines[:1])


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
    lines = [json.dumps({"custom_id": f"r{nth}", "body": body}) for nth, body in enumerate(bodies)]
    (tmp_path / "r.jsonl").write_text("\n".join(lines))
    options = ["--prompts=r.jsonl", "--budgets=192", "--steps=6", "--baseline=NSA_ROCM"]
    options += ["--settings", '{"local": 64, "exact_layers": 1}', "--", "--api-key", "hush"]
    assert main(["eval", "model", *options, "--dtype=float32", "--kv-cache-memory-bytes=64M"]) == 0

    prompt = encode(tokenizer, f"[user] {texts[1]}\n[assistant]")
    completion = Completion(prompt, greedy(model, prompt, 6), [])
    p = reference_logprobs(model, completion)
    make_sparse(model, SparseConfig(192, local=64, exact_below=0), len(prompt), layers=[1])
    kl = (p.exp() * (p - reference_logprobs(model, completion))).sum(-1)
    assert kl[1:].min() > 1e-4

    report = json.loads((tmp_path / "nsa-rocm-eval/results.json").read_text())
    (baseline,), (sparse,) = (each["requests"] for each in report["prompts"]["comparisons"])
    torch.testing.assert_close(torch.tensor(sparse["kl_by_step"]), kl, rtol=0.01, atol=1e-5)
    assert max(baseline["kl_by_step"]) < 1e-5 and baseline["same_tokens"] == 6
    assert (sparse["selected"], baseline["selected"], report["complete"]) == (True, False, True)
    output = capsys.readouterr().out
    assert "1 of 2 requests were too short" in output and "line 2 (r1)" in output
