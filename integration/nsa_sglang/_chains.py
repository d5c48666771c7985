"""Keep speculation's drafts to chains, which a causal mask verifies and which move no keys."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nsa_backend._serving import USE_ANOTHER

_ALGORITHMS = "NGRAM", "EAGLE", "EAGLE3", "NEXTN", "STANDALONE"


def check_speculation(arguments: Any) -> None:
    if (algorithm := arguments.speculative_algorithm) is None:
        return
    if algorithm.upper() not in _ALGORITHMS:
        raise ValueError(
            f"nsa_rocm supports --speculative-algorithm {', '.join(_ALGORITHMS)}, and not "
            f"{algorithm}: choose one of those, or {USE_ANOTHER}"
        )
    flag, branches = "--speculative-eagle-topk", arguments.speculative_eagle_topk
    if algorithm.upper() == "NGRAM":
        flag = "--speculative-ngram-max-bfs-breadth"
        branches = arguments.speculative_ngram_max_bfs_breadth
    if (branches or 1) > 1:
        raise ValueError(
            f"nsa_rocm verifies chains of drafts, and {flag} {branches} makes trees: give {flag} 1"
            + ("" if algorithm.upper() == "NGRAM" else ", with --speculative-num-steps")
        )


def longest_paths(draft: Callable[..., Any], worker: Any, *rest: Any) -> Any:
    """Let the n-gram worker draft, and keep each request's longest path.

    Its drafts are trees even at a breadth of 1: matches of different lengths branch, and the
    padding hangs from the root. Here the padding continues the chain, as a guess like any other.
    """
    (tokens, masks), width = draft(worker, *rest), worker.draft_token_num
    chains, trees = np.zeros_like(tokens).reshape(-1, width), masks.reshape(-1, width, width)
    for chain, nodes, ancestors in zip(chains, tokens.reshape(-1, width), trees, strict=True):
        path = nodes[ancestors[ancestors.sum(1).argmax()] != 0]
        chain[: len(path)] = path
    return chains.ravel(), np.tril(np.ones_like(trees)).ravel()
