"""Plot KL against speed-up at the same budgets, for sparse decode and for sparse prefill.

    python studies/tradeoff.py RESULTS PICTURE

RESULTS is the file that `draws.py --json` wrote, with a setting for each budget. Each is timed as
a row of `nsa-rocm bench`, beside FlashAttention 3: a step of 16 requests, or one whole prompt.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nsa_backend import SparseConfig
from nsa_backend._serving import ServerConfig
from nsa_backend._tools import bench
from nsa_backend._tools.harness import measure
from nsa_backend._tools.harness.baselines import find_baselines
from nsa_backend._tools.harness.cases import Case, decodes

REQUESTS, CHUNK, BASELINE = 16, 8192, "FLASH_ATTN_3"


def config_of(setting: str) -> SparseConfig:
    return ServerConfig.load({"sparse": "decode"} | json.loads(setting), None).method.config


def speed_up(length: int, setting: str) -> float:
    sparse, prompt = config_of(setting), -(-length // CHUNK) * CHUNK
    lengths = ((prompt, prompt),) if sparse.prefill else decodes(REQUESTS, length)
    case = Case(setting, lengths, sparse=sparse, like_model=True, chunk=CHUNK * sparse.prefill)
    row = bench.run_row(case, {BASELINE: find_baselines()[0][BASELINE]}, measure.ceilings())
    print(bench.format_row(row, [BASELINE]), flush=True)
    return row["microseconds"][BASELINE] / row["microseconds"][bench.OURS]  # a wrong one has none


def draw_panel(axes: Axes, report: Mapping[str, Any], speeds: Mapping[str, float]) -> None:
    settings = sorted(speeds, key=speeds.__getitem__)
    for kind, rows in report["results"].items():
        kls = [rows[setting]["KL"] for setting in settings]
        (line,) = axes.plot([speeds[setting] for setting in settings], kls, "o-", label=kind)
        floor = {"color": line.get_color(), "lw": 1, "ls": ":", "label": f"{kind}, rounding alone"}
        axes.axhline(rows["floor"]["KL"], **floor)
    for setting in settings:
        config = config_of(setting)
        top = max(rows[setting]["KL"] for rows in report["results"].values())
        label = str((config._prefill_rule or config._decode_rule).budget)
        label = "default" if config == SparseConfig(prefill=config.prefill) else label
        axes.annotate(label, (speeds[setting], top), (2, 7), textcoords="offset points", ha="right")
    axes.set(xlim=(1, 1.1 * max(speeds.values())), yscale="log", ylim=(4e-4, 0.5))
    axes.spines[["top", "right"]].set_visible(False)


def draw(report: Mapping[str, Any], speeds: Mapping[str, float], title: str) -> Figure:
    """A panel for each mode that `speeds` has."""
    modes: dict[str, dict[str, float]] = {}
    for setting, speed in speeds.items():
        name = "Prefill, with sparse decode after it" if config_of(setting).prefill else "Decode"
        modes.setdefault(name, {})[setting] = speed
    figure = Figure((2.5 + 5 * len(modes), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(modes), squeeze=False, sharey=True)
    for axes, (name, own) in zip(panels, modes.items(), strict=True):
        draw_panel(axes, report, own)
        axes.set_title(name, size=11)
    panels[0].set(ylabel="KL from exact, nats a token")
    panels[0].legend(frameon=False, loc="upper left")
    figure.supxlabel("Speed of attention, as a multiple of FlashAttention 3's", size=10)
    figure.suptitle(title, size=11)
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
