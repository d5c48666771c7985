"""Compare each setting with exact attention on made-up documents: their questions, and KL."""

from nsa_backend._tools.engines import Server
from nsa_backend._tools.output import note
from nsa_backend._tools.runs import measure_each

from .plan import Plan
from .report import Report
from .rows import Row
from .setting import EXACT, Setting
from .tables import format_results
from .trial import Trial, run_trial


def measure_documents(plan: Plan, report: Report) -> str:
    """Run every document under every setting, and return the tables."""
    exact: dict[int, list[Trial]] = {}  # by length

    def measure(served: Setting, server: Server) -> None:
        for length, documents in plan.documents.items():
            trials = exact.setdefault(length, []) if served == EXACT else []
            for document in documents:
                trials.append(run_trial(server, plan, served, document))
                for setting in plan.runs[served]:
                    row = Row(
                        setting, length, trials, exact[length], served, length in plan.repeating
                    )
                    report.rows[setting, length] = row
                report.save()
                done = f"{len(trials)} of {len(documents)} documents"
                note(f"{served} at {length}: {done}, {row.correct}/{row.questions} correct")

    measure_each(plan.runs, plan.start, measure, report.fail)
    return format_results(list(report.rows.values()))
