"""`nsa-rocm eval` on conversations, against stand-ins that have a prefix cache."""

import json
import math
from pathlib import Path

import pytest
import transformers

from nsa_backend._cli import main
from nsa_backend._tools.engines import ServerError, VllmServer
from nsa_backend._tools.engines.server import Counts, Reply
from nsa_backend._tools.evaluation.conversations import Turn, answered_turns, turn_ends
from nsa_backend._tools.text import encode, paragraphs
from tools.reading import tiny_tokenizer

FROM_TEXT = "--text=text --turns=4 --lengths=2048 --documents=5"
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


class Drifter:
    """Stands in for a server. If it is sparse, its error grows with what it finds in its cache."""

    def __init__(self, log, caches):
        self.log, self.sparse, self.caches, self.sent = log, log.stem.startswith("all"), caches, []

    def __exit__(self, *error):
        pass

    def __enter__(self):
        if self.log.stem.startswith("baseline"):
            raise ServerError("no such backend")
        return self

    def max_length(self):
        return 4096

    def render(self, body):
        texts = (f"[{each['role']}]{each['content']}</s>" for each in body["messages"])
        return encode(tiny_tokenizer(), "".join(texts) + "[assistant]")

    def generate(self, prompt, count):
        return self.force(prompt, [7] * count, 0)

    def force(self, prompt, tokens, top):
        held = (old + reply for old, reply in self.sent)
        shared = [len(text) for text in held if prompt[: len(text)] == text]
        cached = max(shared, default=0) // 64 * 64 * self.caches
        self.sent.append((prompt, tokens))
        likely = 0.9 - self.sparse * cached / 20_000
        return Reply(len(prompt), cached, tokens, [{0: math.log(likely)}] * len(tokens))

    def counts(self):
        return Counts(sparse_heads=len(self.sent) * self.sparse)


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer().save_pretrained("model")
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained("model")
    Path("text").write_text("".join(paragraphs()[:60]))

    def start(model, arguments, log, *rest):
        run.servers.append(Drifter(log, log.stem not in run.without_cache))
        return run.servers[-1]

    def run(options, code=0):
        common = "--sparse=all --budgets=512 --steps=4"
        assert main(["eval", "model", *common.split(), *options.split()]) == code
        results = json.loads(Path("nsa-rocm-eval/results.json").read_text())["prompts"]
        return results["comparisons"][0]["requests"]

    run.servers, run.without_cache = [], []
    monkeypatch.setattr(VllmServer, "for_eval", start)
    monkeypatch.setattr(VllmServer, "for_rendering", start)
    return run


@pytest.mark.parametrize(
    ("roles", "ends"),
    [("u", [1]), ("suaua", [2, 4]), ("uattau", [1, 4, 6]), ("sausaau", [4, 7]), ("sa", [])],
)
def test_a_turn_ends_where_the_assistant_is_next(roles, ends):
    assert turn_ends([{"role": ROLES[letter]} for letter in roles]) == ends


def test_a_reply_is_recorded_unless_the_template_rewrites_its_turn():
    prompts = [5], [5, 6, 2, 7], [5, 6, 2, 7, 8, 8, 8, 8], [5, 9, 9, 9, 9, 9, 9, 9, 9, 9]
    assert answered_turns(prompts, steps=3, end_tokens={2}) == [
        Turn(prompts[0], 3, [6, 2]),
        Turn(prompts[1], 3, [8, 8, 8]),
        Turn(prompts[2], 3, None),
    ]


def test_a_text_grows_turn_by_turn_and_the_last_turn_is_judged(evaluate, capsys):
    outcomes = evaluate(FROM_TEXT)
    exact, sparse = evaluate.servers
    assert exact.sent == sparse.sent
    assert [len(prompt) for prompt, _ in sparse.sent] == [512, 1024, 1536, 2048] * 5
    (first, reply), (second, _) = sparse.sent[:2]
    assert second[:516] == first + reply
    turns = [*outcomes[0]["earlier_turns"], outcomes[0]]
    assert [turn["cached"] for turn in turns] == [0, 512, 1024, 1536]

    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    for number, cached in enumerate([0, 512, 1024, 1536], 1):
        q = 0.9 - cached / 20_000
        kl = f"{0.9 * math.log(0.9 / q) + 0.1 * math.log(0.1 / (1 - q)):.4f}"
        assert rows[number] == ["all-512", str(number), "5", str(cached + 512), str(cached), kl]
    assert kl in rows[8] and "fails:" in rows[8]


@pytest.mark.parametrize("server", ["exact", "all-512"])
def test_turns_that_miss_the_prefix_cache_give_no_verdict(evaluate, capsys, server):
    evaluate.without_cache.append(server)
    evaluate(FROM_TEXT)
    output = capsys.readouterr().out
    assert "all-512: 15 turns missed the prefix cache" in output
    assert "unclear: some turns missed" in output


def test_a_baseline_that_fails_loses_no_other_result(evaluate, capsys):
    assert len(evaluate(f"{FROM_TEXT} --baseline=MISSING_ATTN", code=1)) == 5
    assert "FAILED MISSING_ATTN: no such backend" in capsys.readouterr().out


def test_the_users_chat_is_replayed_with_its_own_replies(evaluate):
    long = "".join(paragraphs())[:1500]
    said = ("u", long), ("a", "A"), ("t", long), ("a", "B"), ("u", "Go on"), ("a", "Unused")
    messages = [{"role": ROLES[role], "content": text} for role, text in said]
    chats = messages, messages * 9, messages[4:]
    Path("chats").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    (outcome,) = evaluate("--prompts=chats --replay")
    assert (outcome["line"], len(outcome["earlier_turns"])) == (1, 2)
    assert 0 < outcome["cached"] == outcome["exact_cached"] < outcome["length"]
    sparse = evaluate.servers[-1]
    prompts = [sparse.render({"messages": messages[:end]}) for end in (1, 3, 5)]
    replies = [encode(tiny_tokenizer(), text) for text in ("A</s>", "B</s>")]
    assert sparse.sent == list(zip(prompts, [*replies, [7] * 4], strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--turns=4", "--turns needs --text"),
        (f"{FROM_TEXT} --lengths 1024 2048", "one of --lengths"),
        (f"{FROM_TEXT} --questions=3", "--questions has no use with --turns"),
        (f"{FROM_TEXT} --turns=512", "a turn adds 4 tokens"),
        (f"{FROM_TEXT} --lengths=4096", "the model takes 4096"),
        (f"{FROM_TEXT} --lengths=1000000 --turns=1000", "the limit is 134217728"),
        (f"{FROM_TEXT} --sparse=lossless", "--turns has no use with --sparse lossless"),
        ("--replay", "--replay has no use without --prompts"),
        ("--prompts=chats --turns=4", "--turns has no use with --prompts"),
        ("--prompts=chats --replay", 'chats, line 1: a conversation needs "messages"'),
    ],
)
def test_bad_arguments_start_no_server(evaluate, capsys, options, message):
    Path("chats").write_text('{"prompt": "No chat"}')
    with pytest.raises(SystemExit, match="2"):
        evaluate(options)
    assert message in capsys.readouterr().err and not evaluate.servers
