"""When the lossless mode drafts, on servers whose times and acceptance are made up."""

import pytest

from nsa_backend._serving import ServerConfig

LONG = {"a": 50_000, "b": 70_000}


def policy_for(**settings):
    return ServerConfig.load({"sparse": "lossless", **settings}, None).draft_policy()


def share_of_rounds(policy, contexts, tokens, round_time, steps=1024):
    """A plain step takes a time of 1. A round takes `round_time`, and gives `tokens`."""
    rounds = 0
    for _ in range(steps):
        drafted = policy.wants_drafts(contexts, timeable=True)
        policy.record_time(round_time if drafted else 1.0, drafted)
        if drafted:
            policy.record_tokens(tokens)
        rounds += drafted
    return rounds / steps


@pytest.mark.parametrize(("tokens", "round_time"), [(5.0, 2.0), (1.6, 1.5)])
def test_rounds_that_pay_are_nearly_all_the_steps(tokens, round_time):
    assert share_of_rounds(policy_for(), LONG, tokens, round_time) > 0.97


@pytest.mark.parametrize(("tokens", "round_time"), [(1.2, 2.0), (5.0, 5.5)])
def test_rounds_that_do_not_pay_are_only_tried_now_and_then(tokens, round_time):
    assert 0 < share_of_rounds(policy_for(), LONG, tokens, round_time) < 0.02


def test_short_contexts_never_draft():
    assert share_of_rounds(policy_for(), {"a": 1024, "b": 1280}, 6.0, 1.0) == 0
    assert share_of_rounds(policy_for(exact_below=60_001), LONG, 6.0, 1.0) == 0


def test_a_given_threshold_overrules_the_times_but_not_the_acceptance():
    assert share_of_rounds(policy_for(exact_below=0), {"a": 5}, 5.0, round_time=9.0) == 1
    assert share_of_rounds(policy_for(exact_below=0), {"a": 5}, 1.1, round_time=1.0) < 0.02


@pytest.mark.parametrize("later", [{"c": 50_000, "d": 70_000}, LONG | {"c": 60_000}])
def test_another_batch_is_measured_at_once(later):
    policy = policy_for()
    share_of_rounds(policy, LONG, 1.0, 2.0, steps=20)
    assert not policy.wants_drafts(LONG, timeable=True)
    assert share_of_rounds(policy, later, 5.0, 2.0, steps=40) > 0.8


def test_drafts_come_back_when_the_text_gets_easier():
    policy = policy_for()
    share_of_rounds(policy, LONG, 1.0, 2.0, steps=20)
    assert share_of_rounds(policy, LONG, 5.0, 2.0) > 0.7
