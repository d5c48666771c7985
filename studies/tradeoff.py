"""Plot sparse decode's KL against its speed-up, at the same settings.

    python studies/tradeoff.py RESULTS PICTURE

RESULTS is the file of `nsa-rocm eval`. Each budget of its longest length is timed on the model's
own heads, beside FlashAttention 3.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from nsa_backend import SparseConfig
from nsa_backend._tools.evaluation.setting import format_share
from nsa_backend._tools.evaluation.verdict import MAX_KL
from nsa_backend._tools.harness import measure, oracle
from nsa_backend._tools.harness.baselines import find_baselines
from nsa_backend._tools.harness.cases import Case, Problem, decodes
from nsa_backend._tools.harness.model import read_text_config
from nsa_backend._tools.harness.ours import Ours

REQUESTS, BASELINE = 48, "FLASH_ATTN_3"
Row = Mapping[str, Any]


def speed_up(config: Any, length: int, budget: int) -> float:
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    shape = heads, config.num_key_value_heads, head_dim
    case = Case("", decodes(REQUESTS, length), *shape, SparseConfig(budget))
    problem = Problem(case, torch.device("cuda", 0))
    ours, theirs, out = Ours(problem), find_baselines()[0][BASELINE](problem), problem.new_output()
    for run in ours, theirs:
        run(out.fill_(torch.nan))
        error = oracle.attention_error(
            problem, out, ours.selected_blocks() if run is ours else None
        )
        if not error <= oracle.TOLERANCE:
            raise RuntimeError(f"an output at a budget of {budget} is wrong, by {error:.2g}")
    calls = {"ours": partial(ours, out), "theirs": partial(theirs, out)}
    times = measure.median_microseconds(calls, rounds=31)
    return times["theirs"] / times["ours"]


def draw(rows: Sequence[Row], speed_ups: Sequence[float], subject: str, picture: Path) -> None:
    figure = Figure((7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(speed_ups, [row["kl"]["value"] for row in rows], "o-", color="#0072b2")
    for row, speed in zip(rows, speed_ups, strict=True):
        kl, share = row["kl"], row["budget_share"]
        label = f"{row['budget']} tokens" + (f" ({format_share(share)})" if share else "")
        axes.vlines(speed, kl["low"], kl["high"], color="#0072b2")
        if row["budget"] == SparseConfig()._rule.topk_at(row["length"]) * 64:
            axes.plot(speed, kl["value"], "*", ms=18, color="#d55e00")
            label = f"The default: {label}"
        axes.annotate(label, (speed, kl["high"]), (-4, 2), textcoords="offset points", ha="right")
    axes.axhline(MAX_KL, color="black", lw=1, ls=":", label="The limit of eval")
    axes.set(xlim=(1, 1.1 * max(speed_ups)), ylabel="KL from exact, nats a token")
    axes.set(xlabel="Speed of decode attention, as a multiple of FlashAttention 3's")
    axes.set_ylim(0, 1.2 * max(MAX_KL, *(row["kl"]["high"] for row in rows)))
    axes.set_title(subject, size=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(picture, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    report = json.loads(options.results.read_bytes())
    length = max(row["length"] for row in report["rows"])
    ran = (row for row in report["rows"] if row["length"] == length and not row["same_as"])
    rows = sorted((row for row in ran if row["sparse"] == "decode"), key=lambda row: row["budget"])
    config = read_text_config(report["model"], False)
    speed_ups = [speed_up(config, length, row["budget"]) for row in rows]
    for row, speed in zip(rows, speed_ups, strict=True):
        print(row["budget"], f"{speed:.2f}x", f"{row['kl']['value']:.4f}", sep=" | ")
    subject = f"{Path(report['model']).name}, {REQUESTS} requests of {length:,} tokens"
    draw(rows, speed_ups, f"{subject}, timed on an {torch.cuda.get_device_name()}", options.picture)


if __name__ == "__main__":
    main()
