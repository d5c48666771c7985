"""MTP and EAGLE heads in a real server on the CPU: exact, with sparse decode, and lossless."""

import json
import re

import pytest

from nsa_backend import SparseConfig
from nsa_backend._tools.engines.server import ServerError
from support.draft_heads import HEADS
from support.families import SELECTION
from support.metrics import settled
from support.models import assert_greedy, complete, make_sparse, prompts
from support.ties import assert_greedy_but_for_ties

pytestmark = [pytest.mark.engine, pytest.mark.host]

ARGUMENTS = ["--dtype=float32", "--skip-tokenizer-init", "--max-num-batched-tokens=128"]
ARGUMENTS += ["--max-model-len=640", "--max-num-seqs=4", "--kv-cache-memory-bytes=64M"]
SPARSE = {"sparse": "decode", "exact_layers": 0, **SELECTION}
LOSSLESS = {"sparse": "lossless", **SELECTION}
LONG, NEW = 440, 16  # the drafts complete a block


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def serve_with(serve, folder, head, settings):
    model, speculation = HEADS[head](folder)
    option = f"--speculative-config={json.dumps(speculation)}"
    return model, serve(folder, *ARGUMENTS, option, settings=settings)


@pytest.mark.parametrize(
    ("head", "mode"),
    [("mtp", "exact"), ("mtp", "sparse"), sweep("eagle", "exact"), sweep("eagle", "sparse")],
)
def test_greedy_output_is_that_without_the_head(serve, tmp_path, head, mode):
    model, server = serve_with(serve, tmp_path, head, SPARSE if mode == "sparse" else None)
    short, long = complete(server, prompts(60, LONG), NEW)
    drafted, accepted = server.draft_counts()
    assert drafted > accepted > NEW / 4
    assert_greedy(model, [short])
    if mode == "exact":
        assert_greedy(model, [long])
        return
    (stats,) = server.post("/collective_rpc", {"method": "nsa_rocm_stats"})["results"]
    assert stats["sparse_layers"] == 2 and stats["sparse_queries"] >= NEW - 1  # not the head
    make_sparse(model, SparseConfig(**SELECTION), LONG)
    assert_greedy_but_for_ties(model, [long])


@pytest.mark.parametrize("head", ["mtp", sweep("eagle"), sweep("eagle3")])
def test_in_the_lossless_mode_the_head_alone_draws(serve, tmp_path, head):
    """The first prompt ends in a chunk as short as a verify step, and is a prompt all the same."""
    model, server = serve_with(serve, tmp_path, head, LOSSLESS)
    batch = prompts(3 * 128 + 2, LONG)
    completions = [complete(server, [prompt], NEW)[0] for prompt in batch]
    assert_greedy(model, completions)
    drafted, accepted = server.draft_counts()
    assert drafted > accepted > NEW / 4

    (stats,) = server.post("/collective_rpc", {"method": "nsa_rocm_stats"})["results"]
    assert stats["sparse_layers"] == 1 and stats["decode_skipped_keys"] > 0
    # After a round of n drafts, the head makes a pass of n + 1 queries, and n - 1 passes of one.
    assert stats["sparse_queries"] >= 2 * drafted
    found = settled(server, lambda found: found["sparse_queries_total"] >= stats["sparse_queries"])
    assert found["sparse_queries_total"] >= stats["sparse_queries"]
    assert found["exact_queries_total prompt"] == sum(map(len, batch))

    log = server.log.read_text()
    assert re.search(r"runs exact attention \(lossless\); the .* head's drafts use sparse", log)
    assert re.search(r"selects in the draft head alone: \S*layers\.2\.\S*\n", log)
    # A token takes 512 bytes in each head of three layers, and 20 more in the head's alone.
    assert "summaries cost 13 of every 1000 tokens" in log
    (tokens,) = re.findall(r"KV cache size: ([\d,]+) tokens", log)
    assert int(tokens.replace(",", "")) > 64e6 / (2 * 3 * (512 + 20))

    make_sparse(model, SparseConfig(**SELECTION), LONG)
    with pytest.raises(AssertionError):  # so the output shows that the model did not draw
        assert_greedy(model, completions[1:])


@pytest.mark.sweep
def test_a_head_that_cannot_select_stops_start_up(serve, tmp_path):
    with pytest.raises(ServerError, match="does not work with this MTP head, each of whose"):
        serve_with(serve, tmp_path, "mtp", LOSSLESS | {"exact_layers": 1})
