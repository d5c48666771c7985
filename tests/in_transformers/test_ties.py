"""`support.ties` lets a tie go the other way, and lets nothing else through."""

import pytest

from nsa_backend import SparseConfig
from support import ties
from support.families import SELECTION
from support.models import Completion, checkpoint, make_sparse, prompts, reference_logprobs


def a_tie(decode):
    return ties._other_draws(decode)


def no_tie(decode):
    """Leaves out a token that is sure to be drawn."""
    least, _, most = decode.odds()
    sure = (least == most) & (decode.own > 1)
    return ((token, 0) for token in map(tuple, sure.nonzero().tolist()))


def drawn_otherwise(model, prompt, changes):
    """Two greedy tokens. The second's logprob is moved past the tolerance by one of `changes`."""
    first = reference_logprobs(model, Completion(prompt, [0], [])).argmax().item()
    usual = reference_logprobs(model, Completion(prompt, [first, 0], [])).max(-1)
    completion = Completion(prompt, usual.indices.tolist(), usual.values.tolist())
    oracle = ties._Oracle(model, completion)
    oracle.errors(2)
    for query, decode in oracle.decodes.items():
        for token, draw in changes(decode):
            oracle.settled = {query: decode.own.clone()}
            oracle.settled[query][token] = draw
            if oracle.errors(2)[1] > 1e-3:
                with oracle.drawing():
                    logprobs = reference_logprobs(model, completion).amax(-1)
                return completion._replace(logprobs=logprobs.tolist())
    raise AssertionError("no change moves this prompt's logprob")


def test_only_a_tie_may_be_drawn_otherwise(tmp_path):
    model, (prompt,) = checkpoint(tmp_path, "llama"), prompts(440)
    make_sparse(model, SparseConfig(**SELECTION), len(prompt))
    assert ties.assert_greedy_but_for_ties(model, [drawn_otherwise(model, prompt, a_tie)]) == 1
    with pytest.raises(AssertionError, match="no tie explains"):
        ties.assert_greedy_but_for_ties(model, [drawn_otherwise(model, prompt, no_tie)])
