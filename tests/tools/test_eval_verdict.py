"""How `nsa-rocm eval` gets from trials to intervals, verdicts and advice."""

import math
import random

import pytest

from nsa_backend._tools.engines.server import Counts
from nsa_backend._tools.evaluation import intervals
from nsa_backend._tools.evaluation.divergence import Prediction
from nsa_backend._tools.evaluation.rows import Row
from nsa_backend._tools.evaluation.setting import Setting, group_by_work, sparse_settings
from nsa_backend._tools.evaluation.tables import format_results
from nsa_backend._tools.evaluation.trial import Answer, Phase, Trial
from nsa_backend._tools.evaluation.verdict import Advice, judge, recommend

SELECTED = Phase(Counts(100, 100, 400), 100)


def bounds(estimate):
    return pytest.approx((estimate.low, estimate.high), abs=1e-3)


def test_intervals_have_their_textbook_values():
    assert bounds(intervals.proportion([[1] * 8 + [0] * 2] * 10)) == (0.711, 0.867)
    assert bounds(intervals.paired_change([[0] * 10] * 10)) == (-0.027, 0.027)
    assert bounds(intervals.positive_mean([[4], [5], [6]])) == (2.516, 7.484)
    assert bounds(intervals.positive_mean([[9]] * 5 + [[10]] + [[11]] * 5)) == (9.328, 10.672)
    assert intervals.positive_mean([[1, 2]]) == intervals.Estimate(1.5, 0, None)


def test_intervals_cover_the_truth_when_documents_fail_together():
    draw, covered = random.Random(0), 0
    for _ in range(400):
        chances = [draw.uniform(0, 0.6) for _ in range(6)]
        losses = [[-(draw.random() < chance) for _ in range(24)] for chance in chances]
        estimate = intervals.paired_change(losses)
        covered += estimate.low < -0.3 < estimate.high
    assert covered > 0.93 * 400


def test_eligible_queries_are_those_over_the_budget_of_their_path():
    prompt, decode = range(64, 2043), range(2043, 2053)
    assert Setting().eligible(prompt, decode) == 0
    assert Setting("decode", 1024).eligible(prompt, decode) == 10
    assert Setting("decode", share=1 / 8).eligible(range(1531), range(1531, 1541)) == 5
    assert Setting("all", share=1 / 8).eligible(prompt, decode) == 10
    both = Setting("all", 2048, {"prefill_budget": 1024})
    assert both.eligible(prompt, decode) == 5 + (2043 - 128) - (1024 + 256)
    assert both.eligible(range(1984, 2043), decode) == 5  # a question, after a cached document


def test_settings_with_the_same_budgets_share_a_server():
    def groups(modes, longest):
        settings = sparse_settings(modes, [1536, 4096], "{}", [1 / 32, 1 / 16, 1 / 4])
        found = group_by_work([Setting(), *settings], longest)
        return {
            str(served): set(map(str, group)) - {str(served)} for served, group in found.items()
        }

    assert groups(["decode"], {16384: 16514}) == {
        "exact": set(),
        "decode-1536": {"decode-1/32", "decode-1/16"},
        "decode-4096": set(),
        "decode-1/4": set(),  # which grows past 4096 with each token
    }
    assert groups(["decode"], {16384: 16514, 32768: 32898})["decode-1536"] == {"decode-1/32"}
    assert groups(["decode"], {16384: 16514, 32768: 32898})["decode-1/16"] == set()
    assert groups(["decode", "all"], {16384: 16514})["all-1536"] == {"all-1/32", "all-1/16"}


def test_prefill_has_the_swept_budget_unless_it_is_given():
    common = {"budget": 512, "exact_below": 0}
    swept, share = sparse_settings(["all"], [512], "{}", [0.1])
    assert swept.server_settings == {"sparse": "all", **common, "prefill_budget": 512}
    assert share.server_settings == {"sparse": "all", "budget_share": 0.1, "exact_below": 0}
    decode, fixed = sparse_settings(["decode", "all"], [512], '{"prefill_budget": 1024}')
    assert decode.server_settings == {"sparse": "decode", **common}
    assert fixed.server_settings == {"sparse": "all", **common, "prefill_budget": 1024}


def row(size=1024, length=8192, lost=(0,) * 8, known=20, shifts=(0.02,) * 8, phases=(SELECTED,)):
    """Exact answers `known` of 24 on each document. A shift of 0.1 is a KL of 0.02."""

    def trial(correct, shift):
        prediction = Prediction.of({0: math.log(0.5 + shift), 1: math.log(0.5 - shift)})
        answers = [Answer("one_key", 0.5, "1", "1", n < correct) for n in range(24)]
        return Trial(answers, [prediction], phases)

    trials = [trial(known - loss, shift) for loss, shift in zip(lost, shifts, strict=False)]
    setting = Setting("decode", size) if size > 1 else Setting("decode", share=size)
    return Row(setting, length, trials, [trial(known, 0)] * len(trials))


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "holds"),
        ({"lost": [1] * 8}, "holds"),
        ({"lost": [1] * 7 + [2]}, "fails: loses"),
        ({"lost": [0] * 7 + [8]}, "unclear: the intervals"),
        ({"shifts": [0.08] * 8}, "fails: KL"),
        ({"shifts": [0] * 7 + [0.18]}, "unclear: the intervals"),
        ({"lost": [0] * 4}, "unclear: needs 5 documents"),
        ({"known": 4}, "unclear: needs 40 questions"),
        ({"phases": [Phase(Counts(900, 990, 3600), 950), SELECTED]}, "holds"),  # chunk ends
        ({"phases": [Phase(Counts(), 0), SELECTED]}, "holds"),  # an exact prompt
        ({"phases": [Phase(Counts(90, 90, 360), 100)]}, "unclear: selection did not run"),
        ({"phases": [Phase(Counts(), 100)]}, "unclear: selection did not run"),
        ({"phases": [Phase(Counts(), 0)]}, "unclear: selection did not run"),
        ({"phases": [Phase(Counts(0, 100, 0), 100)]}, "unclear: nothing selected"),
        # Drafts are counted too, so those that drew can outnumber the eligible queries.
        ({"phases": [Phase(Counts(150, 150, 600, 50), 100)]}, "unclear: requests shared"),
        (
            {"phases": [Phase(Counts(9900, 9999, 9900), 9600), Phase(Counts(), 100)]},
            "unclear: selection did not run",  # in decode, whatever the prompt did
        ),
    ],
)
def test_the_verdict_on_a_budget(change, verdict):
    assert str(judge(row(**change))).startswith(verdict)


def advice(*rows):
    return recommend(rows)["decode"]


def advice_lines(rows):
    return [line for line in format_results(rows).splitlines() if line.startswith("For ")]


def test_the_recommendation_holds_at_every_length_with_no_failure_above_it():
    bad, thin = {"lost": [5] * 8}, {"known": 4}
    assert advice(row(512, **bad), row(1024), row(2048)) == Advice(1024, None, False)
    assert advice(row(512), row(512, 16384, **thin), row(1024)).budget == 1024
    assert advice(row(512), row(1024, **bad), row(2048)).budget == 2048
    assert advice(row(512, **thin), row(1024, **bad)).budget is None


@pytest.mark.parametrize(
    ("length", "failing", "expected", "words"),
    [
        (65536, [], (1 / 32, False), "use a budget_share of 0.03125 (1/32)."),
        (65536, [1 / 16], (1 / 8, False), "use a budget_share of 0.125 (1/8)."),
        (65536, [1 / 8], (None, False), "no share is shown to hold."),
        (24576, [], (1 / 32, True), "the floor of 1536 tokens holds, so no share is needed"),
        (24576, [1 / 32, 1 / 16], (1 / 8, False), "use a budget_share of 0.125 (1/8)."),
    ],
)
def test_a_share_under_the_floor_is_not_what_held(length, failing, expected, words):
    shares = 1 / 32, 1 / 16, 1 / 8
    rows = [row(share, length, lost=[5 * (share in failing)] * 8) for share in shares]
    assert [each.budget for each in rows] == [max(1536, length * share) for share in shares]
    assert advice(*rows) == Advice(None, *expected)
    assert advice_lines(rows)[0].startswith(f'For "decode", {words}')


def test_what_decode_read_is_reported():
    counts = Counts(100, 100, 400, decode_keys=4000, decode_skipped_keys=3750)
    measured = row(phases=[Phase(Counts(), 0), Phase(counts, 100)])
    assert measured.read_share == 1 / 16
    assert "6.2%" in format_results([measured]).split()


def test_the_share_that_prefill_read_is_reported():
    counts = Counts(100, 100, 400, prefill_keys=800, prefill_skipped_keys=700)
    measured = row(phases=[Phase(counts, 100), SELECTED])
    assert measured.prefill_read_share == 1 / 8
    measured.prefill_budget = 1024
    assert "12.5%" in format_results([measured]).split()


def test_all_at_the_default_budget_has_the_default_of_prefill_too():
    (setting,) = sparse_settings(["all"], [1536], "{}")
    assert setting.budgets_at(45000) == [1536, 16384] and setting.budgets_at(1 << 18)[1] == 87360
    measured = row(1536)
    measured.sparse, measured.settings = setting.mode, setting.server_settings
    measured.prefill_read_share = 0.3
    assert advice_lines([measured]) == ['For "all", use the default budgets.']


@pytest.mark.parametrize("read", [None, 1.0])
def test_all_is_recommended_only_once_a_prompt_has_selected(read):
    short, long = row(), row(length=65536)
    short.sparse, short.prefill_read_share = "all", read
    long.sparse, long.prefill_read_share = "all", 0.3
    assert str(judge(short)) == "holds: but only decode selected" and str(judge(long)) == "holds"
    assert recommend([short])["all"].budget is None
    assert recommend([short, long])["all"].budget == 1024


def test_text_that_repeats_can_fail_a_setting_but_not_pass_it():
    good, bad = row(), row(shifts=[0.08] * 8)
    good.text_repeats = bad.text_repeats = True
    assert str(judge(good)).startswith("unclear: the built-in prose repeats")
    assert judge(bad).outcome == "fails"


@pytest.mark.parametrize(("given", "prefill"), [("{}", 1024), ('{"prefill_budget": 2048}', 2048)])
def test_the_advice_names_every_budget_that_was_measured(given, prefill):
    rows = []
    for setting in sparse_settings(["decode", "all"], [512, 1024], given):
        rows.append(each := row(setting.budget, lost=[5 * (setting.budget == 512)] * 8))
        each.sparse, each.settings = setting.mode, setting.server_settings
        each.prefill_read_share = 0.3
    assert advice_lines(rows) == [
        'For "decode", use a budget of 1024.',
        f'For "all", use a budget of 1024 and a prefill_budget of {prefill}.',
    ]
