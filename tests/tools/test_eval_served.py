"""The example scripts for accuracy, against real servers of a tiny model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nsa_backend import SparseConfig
from nsa_backend._tools.evaluation.tasks import make_document, make_passages
from nsa_backend._tools.text import paragraphs
from support.models import Completion, checkpoint, make_sparse, reference_logprobs
from tools.reading import tiny_tokenizer

pytestmark = [pytest.mark.engine, pytest.mark.host]

EXAMPLES = Path(__file__).parents[2] / "serving_examples"
ARGUMENTS = ["--dtype=float32", "--kv-cache-memory-bytes=67108864"]
OPTIONS = ["--lengths=512", "--budgets=64", "--documents=2", "--questions=2", "--steps=6"]
OPTIONS += ["--settings", '{"sink": 0, "local": 1, "exact_layers": 1}']


def run_example(script, *arguments, folder):
    env = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    env |= {"OMP_NUM_THREADS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    command = [EXAMPLES / script, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def model(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    return checkpoint(tmp_path / "model", "qwen3")


@torch.no_grad()
def greedy(model, prompt, count):
    tokens = []
    for _ in range(count):
        logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def write_text(file):
    text = "Déjà vu.\n" + "".join(paragraphs()[:20]).strip()
    file.write_text(text, encoding="utf-16", newline="\r\n")
    return text


def assert_is_transformers(report, model, text):
    """Check the report of a run with `OPTIONS` against transformers, and count its decode steps."""
    tokenizer, (exact, sparse) = tiny_tokenizer(), report["rows"]
    documents = [make_document(tokenizer, 512, f"0.{number}", 2) for number in range(2)]
    first = documents[0].questions[0]
    prompt = documents[0].tokens + first.tokens
    config = SparseConfig(64, sink=0, local=1, exact_below=0)
    passages = [
        Completion(passage.tokens + passage.sequel[:1], passage.sequel[1:], [])
        for passage in make_passages(tokenizer, text, 512, seed=0, count=2, sequel=8)
    ]
    expected = [tokenizer.decode(greedy(model, prompt, first.new_tokens))]
    p = torch.stack([reference_logprobs(model, passage)[1:] for passage in passages])
    make_sparse(model, config, 513, layers=[1])
    q = torch.stack([reference_logprobs(model, passage)[1:] for passage in passages])
    make_sparse(model, config, len(prompt), layers=[1])
    expected.append(tokenizer.decode(greedy(model, prompt, first.new_tokens)))

    assert [row["answers"][0][0]["completion"] for row in (exact, sparse)] == expected
    kl = (p.exp() * (p - q)).sum(-1)
    assert kl.min() > 1e-3
    torch.testing.assert_close(torch.tensor(sparse["kl_by_step"]), kl, rtol=0.01, atol=1e-5)
    return 2 * 6 + sum(question.new_tokens - 1 for d in documents for question in d.questions)


def test_eval_measures_what_transformers_computes(model, tmp_path):
    text = write_text(tmp_path / "my text.txt")
    done = run_example(
        "eval.sh", "model", "my text.txt", *OPTIONS, "--", *ARGUMENTS, folder=tmp_path
    )
    report = json.loads((tmp_path / "nsa-rocm-eval/results.json").read_text())
    steps, (exact, sparse) = assert_is_transformers(report, model, text), report["rows"]
    assert (exact["sparse_queries"], sparse["sparse_queries"]) == (0, steps)
    assert sparse["counted_queries"] == steps
    assert sparse["sparse_heads"] == steps * model.config.num_key_value_heads
    assert sparse["sharing_queries"] == 0 and 64 / 600 < sparse["read_share"] < 1
    assert f"{steps} of {steps}  " in done.stdout
    assert (report["complete"], report["recommended"]) == (True, {"decode": None})
    assert (tmp_path / "nsa-rocm-eval/accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_lm_eval_reaches_sparse_decode(serve, model, tmp_path):
    settings = {"sparse": "decode", "budget": 128, "sink": 0, "local": 64}
    settings |= {"exact_below": 0, "exact_layers": 0}
    server = serve(tmp_path / "model", *ARGUMENTS, "--served-model-name=tiny", settings=settings)
    done = run_example("lm_eval/run.sh", "tiny", server.url, folder=tmp_path)

    assert "exact_match" in done.stdout
    (samples,) = tmp_path.glob("lm-eval-results/*/samples_logbook_*.jsonl")
    assert len(samples.read_text().splitlines()) == 4
    assert server.sparse_queries() >= server.metric("vllm:generation_tokens_total") - 4 > 0
