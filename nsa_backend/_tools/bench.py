"""Time the kernels beside baselines, in one run."""

import argparse
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import triton

from nsa_backend._methods.dsa import DsaConfig
from nsa_backend._methods.infllm import InfLLMConfig
from nsa_backend._methods.mla import MlaConfig
from nsa_backend._methods.nsa import NSAConfig
from nsa_backend._methods.sketch import SparseConfig
from nsa_backend._triton.tuning import table_path

from .harness import measure, oracle, roofline
from .harness.baselines import Baseline, find_baselines, reason_of
from .harness.cases import Case, K, Problem, decodes
from .harness.draws import share_read
from .harness.ours import Ours
from .output import check_outputs, format_table, show, write_json

FORMAT_VERSION = 1
OURS = "nsa_rocm"
_SECONDS_OF_ROUNDS = 0.5  # for one contender and call, so that a slow one gets fewer rounds
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_sparse = partial(Case, sparse=SparseConfig(), like_model=True)
_prompt = partial(Case, sparse=SparseConfig(prefill=True), like_model=True, chunk=8 * K)
_nsa = partial(Case, heads=128, sparse=NSAConfig())
_minicpm = partial(Case, kv_heads=2, sparse=InfLLMConfig())
_mla = partial(Case, heads=16, kv_heads=1, head_dim=576, v_head_dim=512, sparse=MlaConfig())
_expanded = partial(_mla, kv_heads=16, head_dim=192, v_head_dim=128, sparse=MlaConfig(False))
_dsa = partial(_mla, sparse=DsaConfig())

CASES = (
    Case("prefill 8k", ((8 * K, 8 * K),)),
    Case("prefill 2k over 30k", ((2 * K, 32 * K),)),
    Case("prefill 8k, 16/8 heads of 256", ((8 * K, 8 * K),), heads=16, head_dim=256),
    Case("prefill 16k, window 4k", ((16 * K, 16 * K),), window=4 * K),
    Case("prefill 8k, logits past 40", ((8 * K, 8 * K),), steepness=32),
    Case("prefill 4k over 28k", ((4 * K, 32 * K),)),
    Case("prefill 4k over 28k, our cache in fp8", ((4 * K, 32 * K),), fp8=True),
    Case("prefill 4k over 12k, 64/8 heads of 64", ((4 * K, 16 * K),), heads=64, head_dim=64),
    Case("prefill 32 x 256", ((256, 256),) * 32),
    Case("mixed 992 over 20k with 31 x 12k", (*decodes(31, 12 * K), (992, 20 * K + 992))),
    Case("decode 1 x 8k", decodes(1, 8 * K)),
    Case("decode 1 x 128k", decodes(1, 128 * K)),
    Case("decode 8 x 64k", decodes(8, 64 * K)),
    Case("decode 31 x 12k", decodes(31, 12 * K)),
    Case("decode 64 x 4k", decodes(64, 4 * K)),
    Case("decode 80 x 4k", decodes(80, 4 * K)),
    Case("decode 128k among 63 x 1k", decodes(31, K) + decodes(1, 128 * K) + decodes(32, K)),
    Case("decode 16 x 8196, 32/32 heads", decodes(16, 8196), kv_heads=32),
    Case("decode 8 x 64k, our cache in fp8", decodes(8, 64 * K), fp8=True),
    Case("decode 32 x 1k after a shared 32k", decodes(32, 33 * K), shared=32 * K),
    Case("verify 32 x 1k after a shared 32k", decodes(32, 33 * K, queries=4), shared=32 * K),
    Case("verify 8 x 64k, 4 tokens", decodes(8, 64 * K, queries=4)),
    Case("verify 8 x 64k, 16 tokens", decodes(8, 64 * K, queries=16)),
    Case("verify 16 x 64k, 16/2 heads of 256", decodes(16, 64 * K, queries=4), 16, 2, 256),
    Case("verify 16 x 64k, 64/4 heads", decodes(16, 64 * K, queries=4), 64, 4),
    Case("6 turns of 48 over 48k", decodes(6, 48 * K, queries=48)),
    _sparse("sparse 1 x 128k", decodes(1, 128 * K)),
    _sparse("sparse 8 x 64k", decodes(8, 64 * K)),
    _sparse("sparse 16 x 128k", decodes(16, 128 * K)),
    _sparse("sparse 16 x 128k, 16/2 heads of 256", decodes(16, 128 * K), 16, 2, 256),
    _sparse("sparse 16 x 128k, 64/4 heads", decodes(16, 128 * K), 64, 4),
    _sparse("sparse 16 x 128k, our cache in fp8", decodes(16, 128 * K), fp8=True),
    _sparse("sparse 8 x 128k, 8/1 heads", decodes(8, 128 * K), 8, 1),
    _sparse("sparse verify 16 x 128k, 4 tokens", decodes(16, 128 * K, queries=4)),
    Case("decode 32 x 1k after a shared 64k", decodes(32, 65 * K), shared=64 * K),
    _sparse("sparse 32 x 1k after a shared 64k", decodes(32, 65 * K), shared=64 * K),
    *(_prompt(f"sparse prefill {n}k, in chunks of 8k", ((n * K, n * K),)) for n in (32, 64, 128)),
    *(
        _prompt(f"sparse prefill {n}k, 16/2 heads of 256", ((n * K, n * K),), 16, 2, 256)
        for n in (64, 128)
    ),
    # The row that comes first is the one that flash-linear-attention tunes itself on.
    *(_nsa(f"NSA prefill {n}k", ((n * K, n * K),)) for n in (64, 16, 4, 1)),
    _nsa("NSA prefill 8k over 248k", ((8 * K, 256 * K),)),
    *(_nsa(f"NSA decode 16 x {n}k", decodes(16, n * K)) for n in (1, 4, 16, 64)),
    *(_nsa(f"NSA decode {n} x 256k", decodes(n, 256 * K)) for n in (1, 4)),
    _minicpm("InfLLM-V2 prefill 8k over 120k", ((8 * K, 128 * K),)),
    _minicpm("InfLLM-V2 decode 16 x 128k", decodes(16, 128 * K)),
    *(_mla(f"MLA decode 16 x 32k, {n} heads", decodes(16, 32 * K), heads=n) for n in (16, 64, 128)),
    _mla("MLA decode 1 x 128k", decodes(1, 128 * K)),
    _mla("MLA decode 16 x 32k, our cache in fp8", decodes(16, 32 * K), fp8=True),
    _mla("MLA verify 16 x 32k, 4 tokens", decodes(16, 32 * K, queries=4)),
    _mla("MLA decode 32 x 1k after a shared 32k", decodes(32, 33 * K), shared=32 * K),
    _expanded("MLA prefill 8k", ((8 * K, 8 * K),)),
    _dsa("DSA decode 16 x 128k", decodes(16, 128 * K)),
    _dsa("DSA prefill 8k over 120k", ((8 * K, 128 * K),)),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose name contains TEXT")
    parser.add_argument(
        "--peers", nargs="+", metavar="NAME", help="default: all that are installed"
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16")
    parser.add_argument("--page-size", type=int, choices=(16, 32, 64, 128, 256), default=64)
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("nsa-rocm-bench.json"),
        metavar="FILE",
        help="where to write the results (default: %(default)s)",
    )


@contextmanager
def _noting_failure(name: str, failures: dict[str, str]) -> Iterator[None]:
    """Turn a baseline's error into its reason in `failures`. Ours end the command."""
    try:
        yield
        torch.cuda.synchronize()
    except Exception as error:  # another package's code, which may raise anything
        if name == OURS:
            raise
        failures[name] = reason_of(error)
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            raise ValueError(
                f"{name} left the GPU unusable, so leave it out with --peers. {failures[name]}"
            ) from error


def _run_case(
    problem: Problem, baselines: Mapping[str, Baseline], ceilings: roofline.Ceilings
) -> dict[str, Any]:
    """Check what the timed replays wrote. A contender whose output is wrong gets no time."""
    case = problem.case
    runs, outputs, graphs, failures = {}, {}, {}, dict[str, str]()
    for name, prepare in {OURS: Ours, **baselines}.items():
        with _noting_failure(name, failures):
            is_mla = case.method.name in ("mla", "dsa")
            if is_mla and name != OURS and not getattr(prepare, "has_mla", False):
                continue
            if (run := prepare(problem)) is not None:
                runs[name], outputs[name] = run, problem.new_output()
                graphs[name] = measure.capture(partial(run, outputs[name]), outputs[name])

    rounds = 51 if case.is_decode else 15 if case.operations < 5e13 else 5
    graphs = {name: graph for name, graph in graphs.items() if name not in failures}
    times, errors = measure.time_graphs(graphs, rounds, _SECONDS_OF_ROUNDS), {}
    drawn, right = None, []
    for name in graphs:
        with _noting_failure(name, failures):
            blocks = oracle.selection_of(runs[name])
            errors[name] = oracle.attention_error(problem, outputs[name], blocks)
            if errors[name] <= getattr(runs[name], "tolerance", oracle.TOLERANCE):
                right.append(name)
            if isinstance(blocks, dict):
                drawn = share_read(blocks)
    return {
        "name": case.name,
        "microseconds": {name: times[name] for name in right},
        "relative_error": {
            name: error if math.isfinite(error) else None for name, error in errors.items()
        },
        "failures": failures,
        "memory_limit_microseconds": roofline.cache_bytes(case, drawn) / ceilings.bytes * 1e6,
        "floor_microseconds": roofline.microseconds(case, ceilings, drawn),
        "exact_operations": case.operations,
        "share_read": drawn,
    }


def run_row(
    case: Case, baselines: Mapping[str, Baseline], ceilings: roofline.Ceilings
) -> dict[str, Any]:
    """A prompt in chunks takes the sum of their times, and has the worst of their errors."""
    calls = [case]
    if case.chunk:
        ends = range(case.chunk, case.max_seq_len + 1, case.chunk)
        calls = [replace(case, lengths=((case.chunk, end),)) for end in ends]
    rows = [
        _run_case(Problem(call, torch.device("cuda", 0)), baselines, ceilings) for call in calls
    ]
    return total(rows)


def total(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    times, errors = {}, {}
    failures = {name: reason for row in rows for name, reason in row["failures"].items()}
    for name in rows[0]["relative_error"]:
        if name in failures:
            continue
        each = [row["relative_error"][name] for row in rows]
        errors[name] = None if None in each else max(each)
        if all(name in row["microseconds"] for row in rows):
            times[name] = sum(row["microseconds"][name] for row in rows)
    summed = "memory_limit_microseconds", "floor_microseconds", "exact_operations"
    sums = {key: sum(row[key] for row in rows) for key in summed}
    results: dict[str, Any] = {
        "microseconds": times,
        "relative_error": errors,
        "failures": failures,
    }
    if len(rows) > 1:  # the chunks of a prompt, each weighted by its keys
        read = sum((row.get("share_read") or 1) * row["exact_operations"] for row in rows)
        results["share_read"] = read / sums["exact_operations"]
    return {**rows[0], **results, **sums}


def _format_line(cells: Sequence[str], baselines: list[str]) -> str:
    """Rows print as they finish, so the columns have fixed widths."""
    times = [f">{max(len(name), 12) + 3}" for name in baselines]
    theirs = chain.from_iterable((time, ">6") for time in times)
    columns = "<37", ">6", ">8", ">11", ">5", *theirs
    return format_table([cells], columns)


def format_header(baselines: list[str]) -> str:
    theirs = chain.from_iterable((f"{name} µs", "ratio") for name in baselines)
    return _format_line(["work", "read", "floor µs", f"{OURS} µs", "share", *theirs], baselines)


def format_row(row: Mapping[str, Any], baselines: list[str]) -> str:
    """A ratio is the baseline's time over ours. The share is the roofline's time over ours.

    "Read" is the share of the keys that sparse attention drew. Each baseline that failed adds a
    line with its reason.
    """
    times, floor = row["microseconds"], row["floor_microseconds"]
    failures = row.get("failures", {})  # a stored row may have no such key
    text = {
        name: f"{times[name]:.1f}" if name in times else "WRONG" for name in row["relative_error"]
    }
    share = f"{floor / times[OURS]:.0%}" if OURS in times else "-"
    read = "-" if (drawn := row.get("share_read")) is None else f"{drawn:.1%}"
    cells = [row["name"], read, f"{floor:.1f}", text[OURS], share]
    for name in baselines:
        ratio = f"{times[name] / times[OURS]:.2f}x" if {name, OURS} <= times.keys() else "-"
        cells += "FAILED" if name in failures else text.get(name, "-"), ratio
    reasons = [f"  {name} failed: {reason}" for name, reason in failures.items()]
    return "\n".join([_format_line(cells, baselines), *reasons])


def _checked_cases(options: argparse.Namespace) -> list[Case]:
    chosen = partial(replace, dtype=_DTYPES[options.dtype], page_size=options.page_size)
    cases = [chosen(case) for case in CASES if options.only in case.name]
    if not cases:
        names = "; ".join(case.name for case in CASES)
        raise ValueError(f"no row's name contains {options.only!r}. The rows are: {names}")
    for case in cases:
        if (summary := case.method.summary) is not None:
            summary.check_shape(options.page_size, (case.head_dim, case.head_dim))
    if options.json.is_dir() or not os.access(options.json.resolve().parent, os.W_OK):
        raise ValueError(f"cannot write {options.json}")
    check_outputs([options.json], [table_path()])
    if not torch.cuda.is_available():
        raise ValueError("the benchmark needs a GPU, and PyTorch finds none")
    return cases


def _checked_baselines(options: argparse.Namespace) -> tuple[dict[str, Baseline], dict[str, str]]:
    baselines, missing = find_baselines()
    for name in options.peers or ():
        if name not in baselines:
            unknown = f"the baselines are {', '.join(sorted([*baselines, *missing]))}"
            raise ValueError(f"cannot run {name}: {missing.get(name, unknown)}")
    return {name: baselines[name] for name in options.peers or baselines}, missing


def run(options: argparse.Namespace) -> int:
    """Exits with 1 if any output is wrong. A baseline that fails leaves the status alone."""
    cases = _checked_cases(options)
    baselines, missing = _checked_baselines(options)
    ceilings = measure.ceilings()
    rows: list[dict[str, Any]] = []
    report = {
        "format_version": FORMAT_VERSION,
        "gpu": torch.cuda.get_device_name(),
        "versions": {
            "nsa-rocm": version("nsa-rocm"),
            "torch": torch.__version__,
            "triton": triton.__version__,
        },
        "dtype": options.dtype,
        "page_size": options.page_size,
        "memory_bytes_per_second": ceilings.bytes,
        "operations_per_second": ceilings.operations,
        "missing_peers": missing,
        "rows": rows,
    }
    rates = f"{ceilings.bytes / 1e12:.2f} TB/s and {ceilings.operations / 1e12:.0f} TFLOP/s"
    print(f"{report['gpu']}, {options.dtype}, at most {rates}")
    for name, reason in missing.items():
        print(f"{name} cannot run: {reason}")
    print(format_header(list(baselines)))
    for case in cases:
        rows.append(run_row(case, baselines, ceilings))
        torch.cuda.empty_cache()
        print(format_row(rows[-1], list(baselines)), flush=True)
        write_json(options.json, report)
    show(f"Wrote {options.json}")
    return int(any(len(row["microseconds"]) < len(row["relative_error"]) for row in rows))
