"""Today's families in the lossless mode, with their draft heads. On a GPU they run in graphs."""

import json

import pytest

from in_vllm.test_serve_lossless import counts
from support.families import IN_VLLM, SELECTION, serve_in_float32
from support.models import assert_greedy, complete, prompts
from support.shipped import SHIPPED

pytestmark = pytest.mark.sweep

ARGUMENTS = [*IN_VLLM, "--skip-tokenizer-init", "--language-model-only", "--enable-prefix-caching"]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h", "gemma4", "gpt_oss"])
def test_the_model_is_exact_and_every_pass_of_its_head_draws(serve, tmp_path, family):
    """Gemma 4's head has no cache, and draws from the summaries in the model's."""
    model, head = SHIPPED[family](tmp_path)
    arguments = *ARGUMENTS, f"--speculative-config={json.dumps(head)}"
    settings = {"sparse": "lossless", **SELECTION}
    server = serve_in_float32(serve, tmp_path, *arguments, settings=settings)
    before = counts(server)
    for _ in "computed", "cached":
        assert_greedy(model, complete(server, prompts(440), 8))
    assert server.metric("vllm:prefix_cache_hits_total") > 0
    drafted, accepted, selected = counts(server) - before
    # After a round of n drafts, the head makes a pass of n + 1 queries, and n - 1 passes of one.
    assert accepted > 0 and selected >= 2 * drafted
    (stats,) = server.post("/collective_rpc", {"method": "nsa_rocm_stats"})["results"]
    assert stats["sparse_layers"] == 1 and stats["decode_skipped_keys"] > 0
