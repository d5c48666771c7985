"""Exact decode at 4k beside FlashAttention 3, for every batch size, so that no weak one hides."""

import argparse
from statistics import median

from nsa_backend._tools import bench
from nsa_backend._tools.harness import measure
from nsa_backend._tools.harness.baselines import find_baselines
from nsa_backend._tools.harness.cases import Case, K, decodes

BASELINE = "FLASH_ATTN_3"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=range(1, 257))
    baselines, ceilings, ratios = {BASELINE: find_baselines()[0][BASELINE]}, measure.ceilings(), {}
    for size in parser.parse_args().sizes:
        row = bench.run_row(Case(f"decode {size} x 4k", decodes(size, 4 * K)), baselines, ceilings)
        print(bench.format_row(row, [BASELINE]), flush=True)
        ratios[size] = row["microseconds"][BASELINE] / row["microseconds"][bench.OURS]
    worst = ", ".join(
        f"{ratios[size]:.2f}x at {size}" for size in sorted(ratios, key=ratios.__getitem__)[:8]
    )
    print(f"The median is {median(ratios.values()):.2f}x, and the worst are {worst}.")


if __name__ == "__main__":
    main()
