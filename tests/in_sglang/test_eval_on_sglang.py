"""`nsa-rocm eval` against real SGLang servers of a tiny model."""

import json

import pytest

from conftest import SGLANG_ANYWHERE, SGLANG_ON_CPU
from nsa_backend._cli import main
from nsa_backend._tools.engines import ENGINES
from support import forked
from support.models import checkpoint
from tools.reading import tiny_tokenizer
from tools.test_eval_served import OPTIONS, assert_is_transformers, write_text

pytestmark = [pytest.mark.engine, pytest.mark.host]


def test_eval_measures_what_transformers_computes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ENGINES, "sglang", forked.SglangServer)
    tiny_tokenizer().save_pretrained("model")
    model, text = checkpoint("model", "qwen3"), write_text(tmp_path / "my text.txt")
    arguments = [*SGLANG_ANYWHERE, *SGLANG_ON_CPU, "--max-total-tokens=4096"]
    assert main(["eval", "model", "--text=my text.txt", *OPTIONS, "--", *arguments]) == 0
    report = json.loads((tmp_path / "nsa-rocm-eval/results.json").read_text())
    assert "sglang" in report["versions"]
    steps = assert_is_transformers(report, model, text)
    exact, sparse = report["rows"]
    assert exact["sparse_queries"] == 0
    assert sparse["sparse_queries"] == sparse["eligible_queries"] == steps
    assert (sparse["counted_queries"], sparse["guarded_share"]) == (steps, 0)
