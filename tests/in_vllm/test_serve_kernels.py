"""The Triton kernels inside the engine, in the interpreter, on 2-layer models."""

import pytest

from nsa_backend import SparseConfig
from support.models import assert_greedy, checkpoint, complete, make_sparse, prompts

pytestmark = [pytest.mark.engine, pytest.mark.host]

ARGUMENTS = ["--dtype=float32", "--skip-tokenizer-init", "--max-num-batched-tokens=128"]
ARGUMENTS += ["--max-model-len=1024", "--num-gpu-blocks-override=64"]
INTERPRET = {"NSA_ROCM_INTERPRET": "1"}


def test_exact(serve, tmp_path):
    model = checkpoint(tmp_path, "qwen3")
    server = serve(tmp_path, *ARGUMENTS, env=INTERPRET)
    assert "Triton's interpreter" in server.log.read_text()
    long, short = prompts(200, 5)
    assert_greedy(model, complete(server, [short, long], 5))
    assert_greedy(model, complete(server, [long[:150] + short], 3))
    assert server.metric("vllm:prefix_cache_hits_total") == 128


def test_sparse(serve, tmp_path):
    """Generation crosses the end of a block, and the second request hits the first's pages."""
    model = checkpoint(tmp_path, "llama")
    selection = {"budget": 256, "local": 2, "exact_below": 0}
    settings = {"sparse": "decode", "exact_layers": 0, **selection}
    server = serve(tmp_path, *ARGUMENTS, settings=settings, env=INTERPRET)
    batch = prompts(445)
    cold, warm = complete(server, batch, 8), complete(server, batch, 8)
    assert server.sparse_queries() == 14
    with pytest.raises(AssertionError):
        assert_greedy(model, cold)
    make_sparse(model, SparseConfig(**selection), 445)
    assert_greedy(model, cold + warm)


def test_sparse_prefill(serve, tmp_path):
    """The second chunk selects but for its end. The prompt's last token is a third, and exact."""
    model = checkpoint(tmp_path, "qwen3", num_key_value_heads=1)
    selection = {"budget": 256, "prefill_budget": 64, "local": 2, "exact_below": 0}
    settings = {"sparse": "all", "exact_layers": 0, **selection}
    arguments = *ARGUMENTS, "--max-num-batched-tokens=384"
    server = serve(tmp_path, *arguments, settings=settings, env=INTERPRET)
    completions = complete(server, prompts(769), 3)
    assert server.sparse_queries() == 256 + 2
    make_sparse(model, SparseConfig(**selection), 769)
    with pytest.raises(AssertionError):
        assert_greedy(model, completions)
    make_sparse(model, SparseConfig(**selection, prefill=True), 769, chunk=384)
    assert_greedy(model, completions)


def test_a_damaged_tuning_table_stops_start_up(serve, tmp_path):
    checkpoint(tmp_path, "qwen3")
    (table := tmp_path / "tuning.json").write_text('{"format_version": 1, "entr')
    with pytest.raises(RuntimeError, match=f"cannot use the tuning table {table}"):
        serve(tmp_path, *ARGUMENTS, env=INTERPRET | {"NSA_ROCM_TUNING": str(table)})


def test_a_bad_setting_stops_start_up(serve, tmp_path):
    checkpoint(tmp_path, "qwen3")
    with pytest.raises(RuntimeError, match=r"field `bugdet`\. The keys are sparse, budget"):
        serve(tmp_path, *ARGUMENTS, settings={"bugdet": 4096})
