"""Plot sparse decode's KL against its speed-up, at the same budgets.

    python studies/tradeoff.py RESULTS PICTURE

RESULTS is the file that `draws.py --json` wrote, with a setting for each budget. Each is timed as
in `nsa-rocm bench`, beside FlashAttention 3.
"""

import argparse
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from nsa_backend import SparseConfig
from nsa_backend._tools.harness import measure, oracle
from nsa_backend._tools.harness.baselines import find_baselines
from nsa_backend._tools.harness.cases import Case, Problem, decodes
from nsa_backend._tools.harness.draws import share_read
from nsa_backend._tools.harness.ours import Ours

REQUESTS, BASELINE, DEFAULT = 16, "FLASH_ATTN_3", "{}"


def speed_up(length: int, setting: str) -> float:
    sparse = SparseConfig(**json.loads(setting))
    case = Case("", decodes(REQUESTS, length), sparse=sparse, like_model=True)
    problem = Problem(case, torch.device("cuda", 0))
    ours, theirs, out = Ours(problem), find_baselines()[0][BASELINE](problem), problem.new_output()
    draws = ours.selected_blocks()
    for run, counted in (ours, draws), (theirs, None):
        run(out.fill_(torch.nan))
        if not (error := oracle.attention_error(problem, out, counted)) <= oracle.TOLERANCE:
            raise RuntimeError(f"an output at {setting} is wrong, by {error:.2g}")
    calls = {"ours": partial(ours, out), "theirs": partial(theirs, out)}
    times = measure.median_microseconds(calls, rounds=31)
    ratio = times["theirs"] / times["ours"]
    print(setting, f"reads {share_read(draws):.1%}", f"{ratio:.2f}x", sep=" | ", flush=True)
    return ratio


def draw(report: Mapping[str, Any], speeds: Mapping[str, float], title: str) -> Figure:
    figure = Figure((7.5, 4.2), layout="constrained")
    axes, settings = figure.subplots(), sorted(speeds, key=speeds.__getitem__)
    for kind, rows in report["results"].items():
        kls = [rows[setting]["KL"] for setting in settings]
        (line,) = axes.plot([speeds[setting] for setting in settings], kls, "o-", label=kind)
        floor = {"color": line.get_color(), "lw": 1, "ls": ":", "label": f"{kind}, rounding alone"}
        axes.axhline(rows["floor"]["KL"], **floor)
    for setting in settings:
        top = max(rows[setting]["KL"] for rows in report["results"].values())
        budget = SparseConfig(**json.loads(setting))._rule.budget
        label = f"default, {budget}" if setting == DEFAULT else str(budget)
        axes.annotate(label, (speeds[setting], top), (2, 7), textcoords="offset points", ha="right")
    axes.set(xlim=(1, 1.1 * max(speeds.values())), ylim=(0, 1.15 * axes.get_ylim()[1]))
    axes.set(xlabel="Speed of decode attention, as a multiple of FlashAttention 3's")
    axes.set(ylabel="KL from exact, nats a token")
    axes.set_title(title, size=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    report = json.loads(options.results.read_bytes())
    length, rows = report["length"], next(iter(report["results"].values()))
    speeds = {setting: speed_up(length, setting) for setting in rows if setting != "floor"}
    gpu = torch.cuda.get_device_name()
    title = f"{Path(report['model']).name} at {length:,} tokens, by budget, timed on an {gpu}"
    draw(report, speeds, title).savefig(options.picture, dpi=130)


if __name__ == "__main__":
    main()
