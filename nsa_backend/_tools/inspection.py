"""Compile every shipped config for an AMD GPU, and report what its code costs. Needs no GPU."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import triton

from nsa_kernels.configs import AMD_TARGETS, shipped_tile
from nsa_kernels.gpus import KNOWN_GPUS, Gpu
from nsa_kernels.tiles import Need, Tile

from . import assembly, offline, rules
from .assembly import Code
from .needs import case_for, name_of, shipped_needs
from .progress import progress

FORMAT_VERSION = 1
_COLUMNS = (
    *("launch", "registers", "spills", "LDS", "waves", "loop", "loads", "matrix opcodes"),
    *("LDS layouts", "conflicts", "config"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", choices=AMD_TARGETS, required=True)
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose name contains TEXT")
    parser.add_argument(
        "--dump", type=Path, metavar="DIR", help="write assembly, code objects and argument lists"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in the place of the table")


def _examine(gpu: Gpu, dump: Path | None, launch: tuple[Need, str]) -> tuple[str, Code]:
    need, name = launch[0], name_of(*launch)
    job = offline.Job(gpu, case_for(*launch), need.role, {need: shipped_tile(gpu, need)})
    (kernel,) = offline.compile_job(job)
    if dump is not None:
        listing = {
            "format_version": FORMAT_VERSION,
            "symbol": kernel.name,
            "threads": 64 * kernel.metadata.num_warps,
            "lds_bytes": kernel.metadata.shared,
            "arguments": assembly.arguments(kernel),
        }
        (dump / f"{gpu.arch}-{name}.s").write_text(kernel.asm["amdgcn"])
        (dump / f"{gpu.arch}-{name}.hsaco").write_bytes(kernel.asm["hsaco"])
        (dump / f"{gpu.arch}-{name}.json").write_text(json.dumps(listing, indent=2) + "\n")
    return kernel.name, assembly.read(kernel, gpu)


def _rows(gpu: Gpu, launches: list[tuple[Need, str]], dump: Path | None) -> list[dict[str, Any]]:
    results = offline.in_workers(partial(_examine, gpu, dump), launches)
    found = dict(zip(launches, progress("compiled", results, len(launches)), strict=True))
    codes, rows = {launch: code for launch, (_, code) in found.items()}, []
    for (need, dtype), (kernel, code) in found.items():
        tile, fp16 = shipped_tile(gpu, need), codes.get((need, "fp16")) if dtype == "bf16" else None
        rows.append(
            {"name": name_of(need, dtype), "kernel": kernel, "config": tile._asdict()}
            | code._asdict()
            | {
                "loops": [loop._asdict() for loop in code.loops],
                "lds_cycles": code.lds_cycles and code.lds_cycles._asdict(),
                "faults": rules.faults(gpu, need, tile, code, fp16),
            }
        )
    return rows


def _cells(row: dict[str, Any]) -> list[str]:
    main, cycles = (row["loops"] or [{}])[0], row["lds_cycles"]
    opcodes = main.get("matrix_opcodes", {})
    if cycles is None:
        conflicts = "unknown"
    else:
        conflicts = f"{cycles['modelled'] / cycles['least']:.2f}x" if cycles["least"] else ""
    cells = (
        *(row["name"], row["registers"], row["spills"], row["lds_bytes"]),
        f"{row['waves_per_simd']:g}",
        "/".join(str(loop["instructions"]) for loop in row["loops"]),
        " ".join(f"{count}x{size}B" for size, count in main.get("loads", {}).items()),
        " ".join(f"{count}x{name.removeprefix('v_mfma_')}" for name, count in opcodes.items()),
        "+".join(row["lds_layouts"]),
        conflicts,
        Tile(**row["config"]),
    )
    return [str(cell) or "-" for cell in cells]


def _print_table(rows: list[dict[str, Any]]) -> None:
    lines = [_COLUMNS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    for row in rows:
        for fault in row["faults"]:
            print(f"FAULT: {row['name']} has {fault}")


def run(options: argparse.Namespace) -> int:
    """Exits with 1 if any code has a fault."""
    gpu = KNOWN_GPUS[options.arch]
    launches = [launch for launch in shipped_needs(gpu) if options.only in name_of(*launch)]
    if not launches:
        raise ValueError(f"no name contains {options.only!r}; they read like decode-h128-bf16-r16")
    if options.dump is not None:
        options.dump.mkdir(parents=True, exist_ok=True)
    rows = _rows(gpu, launches, options.dump)
    if options.json:
        report = {"format_version": FORMAT_VERSION, "arch": gpu.arch, "triton": triton.__version__}
        print(json.dumps(report | {"launches": rows}, indent=2))
    else:
        print(f"{gpu.arch}, Triton {triton.__version__}: compiled, and not run")
        _print_table(rows)
    return int(any(row["faults"] for row in rows))
