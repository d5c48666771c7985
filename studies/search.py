"""Choose the launch configs for gfx942 and gfx950 from their compiled code, and write the table.

    python studies/search.py DIR... [--only PATTERN...] [--keep]

Each DIR holds an older Triton: `pip install --no-deps --target DIR triton==3.6.0`. Candidates are
ranked on the installed Triton. The best that keeps the rules on all of them, in every dtype that it
serves, with no option and with every option, is chosen. With --keep, only the rows whose config
no longer does so are searched.
"""

import argparse
import csv
import multiprocessing
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.resources import files
from itertools import product
from multiprocessing.pool import Pool
from typing import NamedTuple

from nsa_backend._tools.amd import assembly, rules
from nsa_backend._tools.amd.assembly import Code
from nsa_backend._tools.harness import candidates, offline
from nsa_backend._tools.harness.cases import Case
from nsa_backend._tools.harness.config_keys import (
    EVERY_OPTION,
    cases_for,
    launch_for,
    options_for,
    shipped_config_keys,
)
from nsa_kernels.common.gpus import KNOWN_GPUS, Gpu
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig
from nsa_kernels.configs import shipped
from nsa_kernels.variants import VARIANTS

_MOST_PER_UNIT = 8


class Use(NamedTuple):
    """One of the launches that share a row of the table."""

    key: ConfigKey
    dtype: str
    nth: int  # of the key's cases

    def case(self) -> Case:
        return cases_for(self.key, self.dtype)[self.nth]


def compile_one(gpu: Gpu, use: Use, config: KernelConfig, loaded: bool) -> Code | None:
    options = options_for(use.key, EVERY_OPTION) if loaded else ()
    launch = launch_for(gpu, use.key, use.dtype, options, config, use.case())
    try:
        kernel = offline.compile_launch(launch)
    except RuntimeError:  # the compiler gave up
        return None
    return assembly.read(kernel, gpu)


def cost(key: ConfigKey, config: KernelConfig, code: Code) -> tuple[float, ...]:
    """Issue slots for each query and key, where a cycle lost to a bank conflict counts as one.

    Reading a 16-bit cache for a few rows waits on memory, so there loads in flight come first.
    """
    if not code.loops:
        return -min(code.waves_per_simd, 4), code.registers
    least, modelled = code.lds_cycles or (0, 0)
    conflicts = (modelled - least) / len(code.loops) / code.loops[0].instructions
    if key.variant == "sparse_decode":  # a step of every scan gives each wave the same work
        return -min(code.waves_per_simd, 2), rules.scans(code)[0].instructions * (1 + conflicts)
    slots = rules.instructions_per_pair(config, code) * (1 + conflicts)
    attends = VARIANTS[key.variant].reads != "sketches"
    if attends and not rules.is_tall(key) and key.shape.cache_bytes == 2:
        return -min(code.waves_per_simd, 4) * (2 if code.lds_buffers else 1), slots
    return -min(code.waves_per_simd, 2), slots


def least_waves(key: ConfigKey, code: Code) -> int:
    """The waves per SIMD that hide memory's latency. The widest heads leave room for only one.

    So may the draw, which holds the registers of two loops.
    """
    if key.shape.width > 256 or key.variant == "sparse_decode":
        return 1
    return 2 if code.lds_buffers or rules.is_tall(key) else 4


def acceptable(
    gpu: Gpu, key: ConfigKey, config: KernelConfig, code: Code | None, fp16: Code | None
) -> bool:
    if code is None or rules.faults(gpu, key, config, code, fp16):
        return False
    as_asked = assembly.waves_for(code.registers) >= config.waves  # or it was eased, not to spill
    as_asked |= key.variant == "sparse_decode"  # its row serves several kernels
    return as_asked and code.waves_per_simd >= least_waves(key, code)


class Search:
    def __init__(self, gpu: Gpu, pools: list[Pool], keep: bool) -> None:
        self.gpu, self.pools, self.keep = gpu, pools, keep
        self.codes: dict[tuple[Pool, Use, KernelConfig, bool], Code | None] = {}

    def code(self, pool: Pool, use: Use, config: KernelConfig, loaded: bool = False) -> Code | None:
        """A config's compiled code, in a layer with every option if `loaded`."""
        if (job := (pool, use, config, loaded)) not in self.codes:
            self.codes[job] = pool.apply(compile_one, (self.gpu, *job[1:]))
        return self.codes[job]

    def ranked(self, use: Use, configs: list[KernelConfig]) -> list[KernelConfig]:
        codes = {config: self.code(self.pools[0], use, config) for config in configs}
        costs = {
            config: cost(use.key, config, code)
            for config, code in codes.items()
            if code and acceptable(self.gpu, use.key, config, code, None)
        }
        return sorted(costs, key=costs.__getitem__)

    def programs(self, uses: list[Use], config: KernelConfig) -> int:
        """The fewest programs that fit a unit, or 0 if the config breaks a rule somewhere."""
        fewest = config.per_unit if uses[0].key.variant == "sparse_decode" else _MOST_PER_UNIT
        for pool, use in product(reversed(self.pools), uses):
            code, in_fp16 = self.code(pool, use, config), use._replace(dtype="fp16")
            fp16 = self.code(pool, in_fp16, config) if use.dtype == "bf16" else None
            if code is None or not acceptable(self.gpu, use.key, config, code, fp16):
                return 0
            if use.key.variant != "sparse_decode":
                fewest = min(fewest, int(code.waves_per_simd * 4 / config.warps))
            code = self.code(pool, use, config, loaded=True)
            if code is None or rules.faults(self.gpu, use.key, config, code):
                return 0
        return fewest

    def in_order(self, use: Use) -> Iterator[KernelConfig]:
        """The configs to try, best first: by their tile sizes, and then by their layouts."""
        if self.keep:
            yield shipped.shipped_config(self.gpu, use.key)
        shapes = candidates.shapes(self.gpu, use.key)
        for shape in dict.fromkeys(self.ranked(use, shapes) + shapes):
            yield from self.ranked(use, candidates.layouts(self.gpu, shape))

    def choose(self, uses: list[Use]) -> KernelConfig | None:
        """Choose a row's config. The draw is ranked in plain decode, if the row serves that."""
        first = [use for use in uses if (use.key, use.dtype) == (uses[0].key, uses[0].dtype)]
        for config in self.in_order(min(first, key=lambda use: use.case().max_query_len)):
            if programs := self.programs(uses, config):
                return config._replace(per_unit=programs if config.per_unit else 0)
        return None


def write_table(table: dict[tuple[str, shipped.TableKey], KernelConfig]) -> None:
    with open(str(files("nsa_kernels.configs") / shipped.AMD_TABLE), "w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        fields = [name for name in KernelConfig._fields if name != "max_registers"]
        writer.writerow(["arch", "variant", "head", "bytes", "for_rows", *fields])
        for (arch, row), config in sorted(table.items()):
            cells = config._asdict() | {"peel": int(config.peel)}
            writer.writerow([arch, *row, *map(cells.get, fields)])


def search_target(
    arch: str, older_tritons: list[str], only: list[str], keep: bool
) -> dict[shipped.TableKey, KernelConfig | None]:
    """Search one target, in new workers: Triton 3.6 keeps the fp8 casts of its first target."""
    gpu, rows, chosen = KNOWN_GPUS[arch], defaultdict(list), {}
    for key, dtype in shipped_config_keys(gpu):
        cases = range(len(cases_for(key, dtype)))
        rows[shipped.table_key(key)] += [Use(key, dtype, nth) for nth in cases]
    names = {row: f"{arch}-{uses[0].case().name}" for row, uses in rows.items()}
    wanted = [row for row in rows if any(re.search(pattern, names[row]) for pattern in only)]

    cores, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with ExitStack() as stack, ThreadPoolExecutor(cores) as threads:
        pools = [stack.enter_context(context.Pool(cores))]
        for folder in older_tritons:
            sys.path.insert(0, folder)  # which new workers inherit
            pools.append(stack.enter_context(context.Pool(cores)))
            sys.path.pop(0)
        configs = threads.map(Search(gpu, pools, keep).choose, [rows[row] for row in wanted])
        for row, config in zip(wanted, configs, strict=True):
            print(f"{names[row]}:", config or "no candidate passes", flush=True)
            chosen[row] = config
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("older_tritons", nargs="+", metavar="DIR")
    parser.add_argument("--only", nargs="+", default=[""], help="configs whose name matches one")
    parser.add_argument("--keep", action="store_true", help="keep each config that still qualifies")
    options = parser.parse_args()
    arguments = options.older_tritons, options.only, options.keep
    found = {
        (arch, row): config
        for arch in shipped.AMD_TARGETS
        for row, config in search_target(arch, *arguments).items()
    }
    write_table(shipped.amd_table() | {at: config for at, config in found.items() if config})
    return int(None in found.values())


if __name__ == "__main__":
    sys.exit(main())
