"""The benchmark's own checks and reports. No test here times anything."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from nsa_backend import NSAConfig, SparseConfig
from nsa_backend._cli import main
from nsa_backend._reference import draws as reference
from nsa_backend._reference.request import requests_of
from nsa_backend._tools import bench
from nsa_backend._tools.harness import baselines, oracle, roofline
from nsa_backend._tools.harness.cases import Case, Problem
from nsa_backend._tools.harness.draws import share_read
from nsa_backend._tools.harness.ours import Ours
from support import oracle_trained
from support.fake_graphs import FakeGpu


@pytest.fixture
def fake_gpu(monkeypatch):
    return FakeGpu(monkeypatch)


def test_the_output_check_tells_right_from_wrong():
    problem = Problem(
        Case("", ((20, 90), (1, 70)), 4, 2, 32, dtype=torch.float32), torch.device("cpu")
    )
    out = torch.empty_like(problem.q)
    Ours(problem)(out)
    assert oracle.attention_error(problem, out) < 1e-5
    out[-1, 0] *= 1.1
    assert oracle.attention_error(problem, out) > oracle.TOLERANCE
    out[1, 0, 0] = torch.nan  # in a query that is not sampled
    assert not oracle.attention_error(problem, out) <= 1


def test_the_output_check_knows_nsa():
    case = Case("", ((20, 190), (1, 9)), 4, 2, 32, NSAConfig(16, 4, 8), dtype=torch.float32)
    problem = Problem(case, torch.device("cpu"))
    Ours(problem)(out := problem.new_output())
    first, second = (
        oracle_trained.chosen(oracle_trained.scores(q, k, case.sparse), case.sparse)
        for q, k in zip(problem.q.split([20, 1]), keys_of(problem), strict=True)
    )
    kept = torch.cat([first, torch.nn.functional.pad(second, (0, 11))])
    blocks = torch.where(kept, torch.arange(12), -1)
    assert oracle.attention_error(problem, out, blocks) < 1e-5
    assert oracle.attention_error(problem, out, blocks[..., 1:]) > oracle.TOLERANCE


def keys_of(problem):
    for request, (_, context) in enumerate(problem.case.lengths):
        yield problem.k.flatten(0, 1)[problem.slots(request, torch.arange(context))]


def test_operations_count_causal_pairs():
    assert Case("", ((2, 3), (1, 10)), heads=1, head_dim=1).operations == 4 * (2 + 3 + 10)


def test_the_floor_is_the_longer_of_bytes_and_products():
    case = Case("", ((1, 1000),), heads=4, kv_heads=2, head_dim=32)
    moved, products = (1000 * 2 + 4) * 64 * 2, 1000 * 4 * 64 * 2
    assert roofline.microseconds(case, roofline.Ceilings(1e6, 1e9)) == pytest.approx(moved)
    assert roofline.microseconds(case, roofline.Ceilings(1e9, 1e6)) == pytest.approx(products)


def test_the_floor_of_a_sparse_call_counts_what_it_attends_to():
    sparse = Case("", ((1, 65536),), 1, 1, 128, SparseConfig())
    assert roofline.cache_bytes(sparse, drawn=1 / 16) == 4096 * 512 + 1024 * (18 * 128 + 4)
    assert roofline.operations(sparse, drawn=1 / 16) == 4096 * 512
    assert roofline.cache_bytes(sparse, drawn=1) == 65536 * 512
    nsa = Case("", ((1, 65536),), 1, 1, 128, NSAConfig(64, 16, 512))
    assert roofline.operations(nsa) == (1024 + 16 * 64 + 512) * 512


@pytest.mark.parametrize(("context", "of_smollm3"), [(63 * 1024, 0.041), (127 * 1024, 0.028)])
def test_a_group_of_four_reads_the_share_that_a_real_model_does(context, of_smollm3):
    case = Case("", ((8, context),), 4, 1, 128, SparseConfig(), like_model=True)
    ours = Ours(problem := Problem(case, torch.device("cpu")))
    (request,) = requests_of(ours.batch, ours.layer, ours.view, problem.score_mod)
    last, k, draws = torch.tensor([context - 1]), request.read_run(0, context)[0], {}
    for nth, q in enumerate(problem.q.split(1)):  # each as if it were the last
        chances = reference.token_chances(request, q, last, k, case.sparse._decode_rule)
        draws[nth] = reference.times_counted(chances, context - 1, most_rarity=14)
    assert share_read(draws) == pytest.approx(of_smollm3, rel=0.1)


def test_a_wrong_baseline_gets_no_ratio():
    times = {"nsa_rocm": 10.0, "right": 25.0}
    row = {"name": "row", "floor_microseconds": 9.0, "microseconds": times, "share_read": 0.031}
    row["relative_error"] = {"nsa_rocm": 0.0, "right": 0.0, "wrong": None}
    line = bench.format_row(row, ["right", "wrong", "not for this row"])
    assert " ".join(line.split()) == "row 3.1% 9.0 10.0 90% 25.0 2.50x WRONG - - -"


def test_a_prompt_takes_the_sum_of_its_chunks_unless_one_is_wrong():
    rest = {"name": "row", "memory_limit_microseconds": 1, "exact_operations": 5}
    rest |= {"floor_microseconds": 2, "failures": {}}
    first = {"microseconds": {"a": 1, "b": 2}, "relative_error": {"a": 0.002, "b": 0.0}, **rest}
    second = {"microseconds": {"a": 3}, "relative_error": {"a": 0.001, "b": None}, **rest}
    row = bench.total([first, second])
    assert (row["microseconds"], row["relative_error"]) == ({"a": 4}, {"a": 0.002, "b": None})
    assert row["floor_microseconds"] == 4
    failed = {**rest, "microseconds": {"a": 3}, "relative_error": {"a": 0}, "failures": {"b": "no"}}
    row = bench.total([first, failed])
    assert (row["microseconds"], row["failures"]) == ({"a": 4}, {"b": "no"})


def run_case(**contenders):
    case = Case("row", ((1, 70),), 4, 2, 32, dtype=torch.float32)
    ceilings = roofline.Ceilings(1e9, 1e9)
    return bench._run_case(Problem(case, torch.device("cpu")), contenders, ceilings)


def test_a_graph_that_writes_nothing_gets_no_time(fake_gpu):
    def only_eager(problem):
        return lambda out: fake_gpu.capturing or Ours(problem)(out)

    row = run_case(right=Ours, only_eager=only_eager)
    assert row["microseconds"].keys() == {"nsa_rocm", "right"}
    assert row["relative_error"]["only_eager"] is None


def test_a_baseline_that_fails_is_a_row_with_its_reason(fake_gpu):
    def not_in_a_graph(problem):
        return lambda out: {False: Ours(problem)}[fake_gpu.capturing](out)

    row = run_case(
        unprepared=lambda problem: 1 / 0,
        raising=lambda problem: lambda out: out.no_such_thing,
        not_in_a_graph=not_in_a_graph,
        right=Ours,
    )
    assert row["microseconds"].keys() == row["relative_error"].keys() == {"nsa_rocm", "right"}
    line, *reasons = bench.format_row(row, ["unprepared", "right"]).splitlines()
    assert line.split()[5:] == ["FAILED", "-", "1000.0", "1.00x"]
    assert reasons[0] == "  unprepared failed: ZeroDivisionError: division by zero"
    assert "no_such_thing" in reasons[1] and "KeyError" in reasons[2]


def test_a_baseline_that_breaks_the_gpu_is_named(fake_gpu, monkeypatch):
    def stray(problem):
        monkeypatch.setattr(torch.cuda, "synchronize", mock.Mock(side_effect=RuntimeError("fault")))

    with pytest.raises(ValueError, match=r"stray left the GPU unusable.*--peers"):
        run_case(stray=stray)


@pytest.mark.parametrize(("seconds", "calls"), [(1e-4, 53), (0.1, 6), (3, 2)])
def test_a_slow_baseline_gets_fewer_rounds(fake_gpu, seconds, calls):
    """The calls are an eager one, a first replay, and the rounds."""
    made = []

    def slow(problem):
        def run(out):
            made.append(fake_gpu.capturing)
            fake_gpu.spend(seconds * 1.01 - fake_gpu.REPLAY_SECONDS)
            ours(out)

        ours = Ours(problem)
        return run

    assert run_case(slow=slow)["microseconds"]["slow"] == pytest.approx(seconds * 1.01e6)
    assert made.count(False) == calls


def test_a_stored_row_still_prints():
    (row,) = json.loads((Path(__file__).parents[1] / "data/released/bench.json").read_text())[
        "rows"
    ]
    assert bench.format_row(row, []).split()[-2:] == ["1000.0", "1%"]


@pytest.mark.host
def test_missing_baselines_are_named():
    found, missing = baselines.find_baselines()
    assert found.keys() == {"TRITON_ATTN", "TRITON_MLA", "TRITON_DSA", "ROCM_ATTN_TRITON"}
    for_amd = {"ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"}
    assert missing.keys() == for_amd | {
        "FLASH_ATTN_3",
        "FLASH_ATTN_3_FP8",
        "FLASH_LINEAR_ATTENTION",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param([], "needs a GPU", marks=pytest.mark.host),
        (["--only", "nothing"], "The rows are: prefill 8k; "),
        (["--page-size", "16"], "multiple of 64"),
        (["--json", "no/such/folder.json"], "cannot write"),
    ],
)
def test_errors_come_before_any_work(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_a_run_writes_its_json(gpu, tmp_path):
    assert main(["bench", "--only", "decode 1 x 8k", "--json", str(tmp_path / "out.json")]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["format_version"] == 1
    (row,) = report["rows"]
    assert row["microseconds"].keys() == row["relative_error"].keys() >= {"nsa_rocm"}
    assert not row["failures"]


def test_a_prompts_first_query_which_sees_only_the_sink_is_checked():
    prompt = next(case for case in bench.CASES if case.chunk)
    problem = Problem(replace(prompt, lengths=((64, 64),)), torch.device("cpu"))
    Ours(problem)(out := problem.new_output())
    assert not out[0].any() and oracle.attention_error(problem, out) <= oracle.TOLERANCE
    out[0] = 1e-6
    assert oracle.attention_error(problem, out) > oracle.TOLERANCE
