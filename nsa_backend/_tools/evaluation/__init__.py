"""Measure what sparse attention does to a model's answers, and recommend a budget or share."""

import argparse
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from nsa_backend._tools.engines import ENGINES, ServerError
from nsa_backend._tools.engines.server import signals_as_interrupts
from nsa_backend._tools.inputs import served_files
from nsa_backend._tools.output import check_outputs, note, show

from . import plot
from .divergence import TOP
from .lossless import confirm, format_confirmations
from .plan import DOCUMENTS, LENGTHS, QUESTIONS, REQUESTS, Plan, make_plan
from .report import Report, check_folder, format_results
from .setting import BUDGETS, EXACT, LOSSLESS, MODES, SHARES, Setting, format_share
from .similar_lines import SIMILAR_LINES
from .tasks import DEPTHS, MAX_QUESTIONS, TASKS
from .traffic import RENDER_LOG, Comparison, compare, format_comparisons, with_requests
from .trial import Trial, run_trial

Trials = dict[int, list[Trial]]  # by length
_PLOT = "accuracy.png"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _share(text: str) -> float:
    part, slash, whole = text.partition("/")
    with suppress(ValueError, ZeroDivisionError):
        if math.isfinite(share := float(part) / float(whole if slash else 1)):
            return share
    raise argparse.ArgumentTypeError(f"expected a share such as 1/16 or 0.05, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(name: str, default: object, meaning: str, **more: Any) -> None:
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        parser.add_argument(name, default=default, help=f"{meaning} (default: {shown})", **more)

    count: dict[str, Any] = {"type": _count, "metavar": "N"}
    parser.add_argument("model", metavar="MODEL", help="a name or a folder, as for the engine")
    parser.add_argument("--engine", choices=ENGINES, help="(default: the first that is installed)")
    option("--sparse", ["decode"], "modes to compare with exact", nargs="+", choices=MODES)
    parser.add_argument(
        "--shares",
        nargs="+",
        type=_share,
        metavar="SHARE",
        help="values of budget_share to try. Given alone, this or --budgets leaves out the other "
        f"(default: {' '.join(map(format_share, SHARES))})",
    )
    option("--budgets", BUDGETS, "values of budget to try", nargs="+", **count)
    option("--settings", "{}", "the backend's other settings, such as local", metavar="JSON")
    option("--lengths", LENGTHS, "tokens in a document", nargs="+", **count)
    option("--documents", DOCUMENTS, "at each length", **count)
    option("--questions", QUESTIONS, f"on each document, at most {MAX_QUESTIONS}", **count)
    kinds = f"kinds of question, or {SIMILAR_LINES} alone"
    option("--tasks", [*TASKS], kinds, nargs="+", choices=[*TASKS, SIMILAR_LINES], metavar="TASK")
    option(
        "--depths", list(DEPTHS), "where answers lie", nargs=2, type=float, metavar=("FROM", "TO")
    )
    option("--steps", 128, "decode steps on each passage, for KL", **count)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="for KL (default: built-in prose)"
    )
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="your own requests, in the place of documents"
    )
    meaning = "send each chat of --prompts turn by turn, on the prefix cache"
    parser.add_argument("--replay", action="store_true", help=meaning)
    meaning = "send each passage of --text as a conversation of so many turns"
    parser.add_argument("--turns", help=meaning, **count)
    option("--requests", REQUESTS, "to measure, of those in --prompts", **count)
    parser.add_argument("--encoding", metavar="NAME", help="of either file, if it is not Unicode")
    parser.add_argument("--baseline", metavar="BACKEND", help="to compare with exact as well")
    option("--seed", 0, "of the documents and passages", type=int, metavar="N")
    option("--output", Path("nsa-rocm-eval"), "for results and logs", type=Path, metavar="FOLDER")
    meaning = "for the engine's serve"
    rest = parser.add_argument(
        "engine_arguments", nargs="+", default=[], metavar="-- ARGUMENT", help=meaning
    )
    rest.required = False  # with nargs="*", Python 3.11 would end the list right after MODEL


def _measure(
    options: argparse.Namespace, plan: Plan, report: Report, setting: Setting, exact: Trials | None
) -> Trials:
    """Run every document under one setting, on a server of its own. `exact` is the baseline."""
    name = f"[{list(plan.runs).index(setting) + 1}/{len(plan.runs)}] {setting}"
    log = options.output / setting.log_name
    note(f"{name}: starting a server, which logs to {log}")
    arguments = options.model, options.engine_arguments, log, setting.server_backend
    trials: Trials = {length: [] for length in plan.documents}
    # The server stops first, which frees the threads that wait for it.
    with (
        ThreadPoolExecutor(setting.concurrency) as pool,
        ENGINES[plan.engine].for_eval(*arguments, plan.longest, TOP) as server,
    ):
        for length, documents in plan.documents.items():
            began = time.monotonic()
            for done, document in enumerate(documents, 1):
                trials[length].append(run_trial(server, pool, plan, setting, document))
                row = report.update(setting, length, trials[length], (exact or trials)[length])
                count = f"{done} of {len(documents)} documents in {time.monotonic() - began:.0f} s"
                score = f"{row['correct']}/{row['questions']} correct"
                note(f"{name} at {length}: {count}, {score}")
    return trials


def _measure_all(options: argparse.Namespace, plan: Plan, report: Report) -> None:
    exact = _measure(options, plan, report, EXACT, None)
    for setting in list(plan.runs)[1:]:
        _measure(options, plan, report, setting, exact)
    report.finish()
    show(format_results(report.rows))
    plot.draw(report.rows, options.model, picture := options.output / _PLOT)
    show(f"Wrote {report.file} and {picture}")


def _confirm_all(options: argparse.Namespace, plan: Plan, report: Report) -> None:
    confirmations = []
    for confirmation in confirm(options, plan):
        confirmations.append(confirmation)
        report.record(LOSSLESS, confirmations, complete=False)
    report.record(LOSSLESS, confirmations, complete=True)
    show(f"{format_confirmations(confirmations)}\nWrote {report.file}")


def _compare_all(options: argparse.Namespace, plan: Plan, report: Report) -> None:
    requests = plan.requests
    assert requests is not None
    comparisons: list[Comparison] = []
    results = {
        "file": str(options.prompts or options.text),
        "too_short": requests.too_short,
        "too_long": requests.too_long,
        "comparisons": comparisons,
    }
    for comparison in compare(options, plan):
        comparisons.append(comparison)
        report.record("prompts", results, complete=False)
    report.record("prompts", results, complete=True)
    show(f"{format_comparisons(comparisons, requests)}\nWrote {report.file}")


def _check_outputs(options: argparse.Namespace, plan: Plan) -> None:
    names = _PLOT, RENDER_LOG, *(setting.log_name for setting in plan.compared)
    inputs = options.text, options.prompts, *served_files(options.model, options.engine_arguments)
    check_outputs((options.output / name for name in names), inputs)


def run(options: argparse.Namespace) -> int:
    """Run the command. Return 0 whether or not a setting holds, and 130 if it is interrupted."""
    check_folder(options.output)
    plan = make_plan(options)
    _check_outputs(options, plan)
    options.output.mkdir(parents=True, exist_ok=True)
    measure = _compare_all if options.prompts or options.turns else _measure_all
    try:
        with signals_as_interrupts():
            plan = with_requests(options, plan) if options.prompts else plan
            report = Report(options, plan)
            (_confirm_all if LOSSLESS in options.sparse else measure)(options, plan, report)
    except (KeyboardInterrupt, ServerError) as error:
        results = options.output / Report.NAME
        kept = f"\nThe results so far are in {results}" if results.exists() else ""
        note(f"nsa-rocm: {str(error) or 'interrupted'}{kept}")
        return 2 if isinstance(error, ServerError) else 130
    return 0
