"""A server that chose the backend stops without any patch that it needs."""

import pytest

from nsa_backend._tools.engines import ServerError
from nsa_sglang._patches import PATCHES
from support import forked
from support.models import checkpoint
from support.patches import name_of, refusal_of, take_away

pytestmark = [pytest.mark.engine, pytest.mark.host]

SPARSE = {"sparse": "decode", "budget": 512, "exact_below": 0, "exact_layers": 0}
CHAIN = "--speculative-num-draft-tokens=3", "--speculative-num-steps=2"
N_GRAMS = "--speculative-algorithm=NGRAM", "--speculative-ngram-max-bfs-breadth=1"
DRAFT = "--speculative-algorithm=STANDALONE", "--speculative-eagle-topk=1"

# The least that a user asks for to need each feature's patches: our settings, and SGLang's.
NEEDED_BY = {
    "always": ({}, []),
    "approximation": (SPARSE, []),
    "summaries": (SPARSE, []),
    "metrics": (SPARSE, ["--enable-metrics"]),
    "n-grams": ({}, [*N_GRAMS, *CHAIN]),
    "draft model": ({}, [*DRAFT, *CHAIN, "--speculative-draft-model-path={model}"]),
}
ROWS = [(feature, patch) for feature, patches in PATCHES.items() for patch in patches]


def serve_without(row, *command):
    take_away(pytest.MonkeyPatch(), ROWS[row][1])
    forked.command(*command)


@pytest.mark.parametrize("row", range(len(ROWS)), ids=[name_of(patch) for _, patch in ROWS])
def test_start_up_stops_without_the_target_of_a_patch(serve_sglang, tmp_path, monkeypatch, row):
    start = forked.Process

    def without_the_target(_, command, *rest):
        return start("in_sglang.test_patches:serve_without", [row, *command], *rest)

    monkeypatch.setattr(forked, "Process", without_the_target)
    feature, patch = ROWS[row]
    settings, arguments = NEEDED_BY[feature]
    checkpoint(tmp_path, "qwen3")
    arguments = [word.format(model=tmp_path) for word in arguments]
    sizes = "--skip-tokenizer-init", "--max-total-tokens=1024"
    with pytest.raises(ServerError, match=refusal_of(patch)):
        serve_sglang(tmp_path, *sizes, *arguments, settings=settings)
