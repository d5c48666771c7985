"""Compile the shipped configs, or a model's launches, for AMD and check the code. Needs no GPU."""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel

from nsa_kernels.common.gpus import KNOWN_GPUS, Gpu
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.configs.shipped import AMD_TARGETS
from nsa_kernels.variants import OPTIONS

from .amd import assembly, rules
from .amd.assembly import Code
from .harness import offline
from .harness.config_keys import (
    EVERY_OPTION,
    cases_for,
    launch_for,
    name_of,
    options_for,
    shipped_config_keys,
)
from .harness.latent_layers import LatentLayer, latent_launches
from .harness.launches import RecordedLaunch
from .harness.layers import ServedLayer, serving_launches
from .harness.model import add_serving_arguments, refuse_serving_arguments, served_layers
from .output import print_table, progress, write_json

FORMAT_VERSION = 1

Subjects = dict[str, list[RecordedLaunch]]
"""What to compile, by the name of its row."""

_COLUMNS = (
    *("launch", "registers", "spills", "LDS", "waves", "loop", "loads", "matrix opcodes"),
    *("LDS layouts", "conflicts", "config"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", choices=AMD_TARGETS, required=True)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--model", help="compile what serving this model launches")
    what.add_argument(
        "--options",
        nargs="+",
        metavar="SET",
        help="compile the configs with each set, such as none or window+sinks, of: "
        f"{', '.join(OPTIONS)}",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose name contains TEXT")
    parser.add_argument(
        "--dump", type=Path, metavar="DIR", help="write assembly, code objects and argument lists"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in the place of the table")
    serving = parser.add_argument_group("with --model, as for `vllm serve`")
    add_serving_arguments(serving)
    serving.add_argument("--block-size", type=int, metavar="N")
    serving.add_argument("--max-model-len", type=int, metavar="N")
    serving.add_argument("--language-model-only", action="store_true")


def _config_subjects(gpu: Gpu, option_sets: list[str] | None, only: str) -> Subjects:
    """Each shipped config with each set of options: by default, none and all."""
    sets = [[] if text == "none" else text.split("+") for text in option_sets or ()]
    sets = sets or [[], list(EVERY_OPTION)]
    if unknown := [name for names in sets for name in names if name not in OPTIONS]:
        raise ValueError(f"{unknown[0]!r} is not one of the options {', '.join(OPTIONS)}")
    subjects = {}
    for names, (key, dtype) in product(sets, shipped_config_keys(gpu)):
        options = options_for(key, names)
        if names and not options:
            continue
        if not option_sets and options and dtype == "fp16":  # bf16 makes the longer code
            continue
        for case in cases_for(key, dtype):
            if only in (name := "+".join([case.name, *options])):
                subjects[name] = [launch_for(gpu, key, dtype, options, case=case)]
    return subjects


def _model_subjects(gpu: Gpu, layers: list[ServedLayer], only: str) -> Subjects:
    subjects: Subjects = {}
    for layer in layers:
        dtype = "fp8" if layer.fp8 else "fp16" if layer.dtype == torch.float16 else "bf16"
        if isinstance(layer, LatentLayer):
            launches = latent_launches(gpu, layer)
        else:
            launches = serving_launches(gpu, layer)
        for launch in launches:
            if only in (name := name_of(launch.key, dtype, options_for(launch.key, layer.options))):
                subjects.setdefault(name, []).append(launch)
    return subjects


def _dump(kernel: CompiledKernel, folder: Path, stem: str) -> None:
    listing = {
        "format_version": FORMAT_VERSION,
        "symbol": kernel.name,
        "threads": 64 * kernel.metadata.num_warps,
        "lds_bytes": kernel.metadata.shared,
        "arguments": assembly.arguments(kernel),
    }
    (folder / f"{stem}.s").write_text(kernel.asm["amdgcn"])
    (folder / f"{stem}.hsaco").write_bytes(kernel.asm["hsaco"])
    write_json(folder / f"{stem}.json", listing)


def _examine(
    dump: Path | None, subject: tuple[str, list[RecordedLaunch]]
) -> dict[str, tuple[RecordedLaunch, Code]]:
    """In a worker, compile a subject and read its code. Further kernels of one name get numbers."""
    name, launches = subject
    try:
        kernels = {offline.compile_launch(launch): launch for launch in launches}
    except (RuntimeError, triton.TritonError) as error:
        raise ValueError(f"{name} does not compile: {error}") from None
    found = {}
    for number, (kernel, launch) in enumerate(kernels.items(), 1):
        numbered = name if number == 1 else f"{name}.{number}"
        if dump is not None:
            _dump(kernel, dump, f"{launch.gpu.arch}-{numbered}")
        found[numbered] = launch, assembly.read(kernel, launch.gpu)
    return found


def _rows(subjects: Subjects, dump: Path | None) -> list[dict[str, Any]]:
    results = offline.in_workers(partial(_examine, dump), list(subjects.items()))
    found: dict[str, tuple[RecordedLaunch, Code]] = {}
    for some in progress("compiled", results, len(subjects)):
        found |= some
    codes, rows = {name: code for name, (_, code) in found.items()}, []
    for name, (launch, code) in found.items():
        plain_bf16 = "+" not in name and "-bf16" in name
        fp16 = codes.get(name.replace("-bf16", "-fp16")) if plain_bf16 else None
        rows.append(
            {"name": name, "kernel": launch.kernel, "config": launch.config._asdict()}
            | code._asdict()
            | {
                "loops": [loop._asdict() for loop in code.loops],
                "lds_cycles": code.lds_cycles and code.lds_cycles._asdict(),
                "faults": rules.faults(launch.gpu, launch.key, launch.config, code, fp16),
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
        KernelConfig(**row["config"]),
    )
    return [str(cell) or "-" for cell in cells]


def run(options: argparse.Namespace) -> int:
    """Compile and print the report. The exit status is 1 if any code has a fault."""
    gpu, layers = KNOWN_GPUS[options.arch], []
    if options.model is None:
        refuse_serving_arguments(options)
        subjects = _config_subjects(gpu, options.options, options.only)
    else:
        layers = served_layers(gpu, options)
        subjects = _model_subjects(gpu, layers, options.only)
    if not subjects:
        raise ValueError(f"no name contains {options.only!r}; they read like decode-h128-bf16-r16")
    if options.dump is not None:
        options.dump.mkdir(parents=True, exist_ok=True)
    rows = _rows(subjects, options.dump)
    if options.json:
        report = {"format_version": FORMAT_VERSION, "arch": gpu.arch, "triton": triton.__version__}
        if layers:
            report |= {"model": options.model, "layers": list(map(str, layers))}
        print(json.dumps(report | {"launches": rows}, indent=2))
    else:
        print(f"{gpu.arch}, Triton {triton.__version__}: compiled, and not run")
        for layer in layers:
            print(f"Layers with {layer}")
        print_table([_COLUMNS, *map(_cells, rows)])
        for row in rows:
            for fault in row["faults"]:
                print(f"FAULT: {row['name']} has {fault}")
    return int(any(row["faults"] for row in rows))
