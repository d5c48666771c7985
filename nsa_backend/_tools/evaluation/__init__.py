"""Measure what sparse attention does to a model's answers, and recommend a budget or share."""

import argparse

from nsa_backend._tools.output import note, show
from nsa_backend._tools.runs import signals_as_interrupts

from .documents import measure_documents
from .lossless import confirm_lossless
from .options import add_arguments
from .plan import PLOT, make_plan
from .report import Report
from .setting import LOSSLESS
from .traffic import compare_requests

__all__ = ["add_arguments", "run"]


@signals_as_interrupts()
def run(options: argparse.Namespace) -> int:
    """Run the command. Return 0 whether or not a setting holds, and 1 if the baseline failed."""
    report = Report(plan := make_plan(options))
    measure = compare_requests if plan.requests else measure_documents
    try:
        summary = (confirm_lossless if LOSSLESS in options.sparse else measure)(plan, report)
        report.finish()
        show("\n".join([summary, *(f"FAILED {error}" for error in report.errors)]))
        if report.rows:
            from .plot import draw  # matplotlib is optional

            draw(list(report.rows.values()), options.model, options.output / PLOT)
    finally:
        if report.file.exists():
            note(f"The results are in {options.output}")
    return int(bool(report.errors))
