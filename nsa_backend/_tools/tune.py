"""Time launch configs for one model on the GPU at hand, and keep the best in the tuning table."""

import argparse
import os
import statistics
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import triton

from nsa_backend._methods.mla import MlaConfig
from nsa_backend._methods.sketch import SparseConfig
from nsa_backend._triton import tuning
from nsa_backend._triton.stages.dequantize import min_queries
from nsa_kernels.common.gpus import Gpu, gpu_of, overriding
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, Shape
from nsa_kernels.configs import shipped
from nsa_kernels.variants import VARIANTS

from .harness import candidates, measure, offline, oracle
from .harness.cases import Case, K, Problem, decodes
from .harness.model import add_serving_arguments, attention_cases
from .harness.ours import Ours
from .output import progress, show, write_json

_LEAST_GAIN = 1.02  # below this, noise could be the cause
_FINALISTS = 2

Workloads = dict[ConfigKey, list[Case]]
"""The key of each launch that a model can make, and the cases to time that launch on."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="as for `vllm serve`; no weights are read")
    add_serving_arguments(parser)
    parser.add_argument(
        "--only",
        choices=tuning.TUNED_VARIANTS,
        metavar="VARIANT",
        help=f"tune one kind of launch: {', '.join(tuning.TUNED_VARIANTS)}",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: the table that the backend loads"
    )


def workloads(gpu: Gpu, base: Case, queries: int) -> Workloads:
    """What to time for a model, whose requests each have `queries` queries in a decode step."""
    if base.method.name in ("mla", "dsa"):
        return _latent_workloads(gpu, base, queries)
    dims = base.head_dim, base.v_head_dim or base.head_dim
    shape = shipped.shape_of(dims, query_bytes=2, cache_bytes=1 if base.fp8 else 2)
    method, found = base.method.name, {}
    runs = {True: (decodes(16, 32 * K + 3), decodes(1, 128 * K + 3)), False: (((2 * K, 32 * K),),)}
    for name, short in product(sorted(tuning.TUNED_VARIANTS), runs):
        launched = VARIANTS[name].trained and method in VARIANTS[name].methods
        if launched and (name != "window" or base.sparse.window):
            key = ConfigKey(name, shape, shipped.trained_rows(name, short))
            found[key] = [replace(base, lengths=lengths) for lengths in runs[short]]
    if not base.method.inputs:  # a model that feeds its method gates, say, cannot run dense
        found |= _dense_workloads(gpu, base, shape, queries)
    return found


def _latent_workloads(gpu: Gpu, base: Case, queries: int) -> Workloads:
    """One form of latent attention. Its keys are those of the launches that its cases make."""
    if base.sparse != MlaConfig(absorbed=False):
        cases = [replace(base, lengths=decodes(count, 32 * K + 3, queries)) for count in (1, 16)]
        cases.append(replace(base, lengths=decodes(32, 33 * K + 3, queries), shared=32 * K))
    else:
        cases = [replace(base, lengths=(run,)) for run in ((4 * K, 4 * K), (K + 3, 16 * K))]
    found: Workloads = {}
    for case in cases:
        for key in {launch.key for launch in offline.launches_of(offline.Job(gpu, case))}:
            if VARIANTS[key.variant].tuned and (key.variant == "mla_shared") == bool(case.shared):
                found.setdefault(key, []).append(case)
    return found


def _dense_workloads(gpu: Gpu, base: Case, shape: Shape, queries: int) -> Workloads:
    """Exact attention, and selection by sketches where the head size allows it."""
    group = base.heads // base.kv_heads
    long, short = decodes(8, 32 * K + 3, queries), decodes(64, 2 * K + 3, queries)

    def workload(variant: str, sparse: Any, *batches: Any) -> tuple[ConfigKey, list[Case]]:
        cases = [replace(base, sparse=sparse, lengths=lengths) for lengths in batches]
        rows = shipped.rows_holding(gpu, variant, shape, queries * group)
        return ConfigKey(variant, shape, rows), cases

    chunks = ((4 * K, 4 * K),), ((K + 3, 16 * K),)
    found = [workload("prefill", None, *chunks), workload("decode", None, long, short)]
    if base.fp8 and base.window is None:  # only runs too short for a copy read the cache itself
        least = min_queries(group)
        found[0] = workload("prefill", None, ((least - 1, 4 * K),) * 8, ((least - 1, 16 * K),))
        found.append(workload("widened", None, chunks[0], ((max(least, K) + 3, 16 * K),)))
    if base.window is None:
        key, (case,) = workload("shared", None, decodes(32, 33 * K + 3, queries))
        found.append((key, [replace(case, shared=32 * K)]))
    if base.head_dim % 8 == 0:
        lone, chunk = decodes(1, 128 * K + 3, queries), ((2 * K, 48 * K),)
        # How many tokens are drawn, and so which loop matters, depends on the spread of attention.
        drawing = replace(base, sparse=SparseConfig(), like_model=True)
        key = ConfigKey("sparse_decode", shape, shipped.DRAW_ROWS)
        found.append((key, [replace(drawing, lengths=lengths) for lengths in (long, lone)]))
        for variant in "sparse_prefill", "prompt_scan":
            key, (case,) = workload(variant, SparseConfig(prefill=True), chunk)
            found.append((key, [replace(case, like_model=True)]))
    return dict(found)


def is_right(key: ConfigKey, config: KernelConfig, work: Sequence[Ours]) -> bool:
    """Whether a config compiles, fits the GPU and agrees with the reference."""
    try:
        with overriding(configs={key: config}):
            return not any(oracle.wrong_stages(oracle.stage_errors(ours)) for ours in work)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (RuntimeError, triton.TritonError):
        return False


def _microseconds(
    key: ConfigKey, configs: Sequence[KernelConfig], work: Sequence[Ours]
) -> dict[KernelConfig, float]:
    """Each config's time, as the geometric mean over the work."""

    def call(ours: Ours, out: torch.Tensor, config: KernelConfig) -> None:
        with overriding(configs={key: config}):
            ours(out)

    times = []
    for ours in work:
        out = ours.problem.new_output()
        calls = {str(config): partial(call, ours, out, config) for config in configs}
        times.append(measure.median_microseconds(calls, rounds=15))
    return {
        config: statistics.geometric_mean(row[str(config)] for row in times) for config in configs
    }


def best_config(gpu: Gpu, key: ConfigKey, work: Sequence[Ours]) -> KernelConfig:
    """Find the fastest right config: tile sizes first, then the finalists' layouts and splits."""
    default, right = shipped.shipped_config(gpu, key), dict[KernelConfig, bool]()

    def race(configs: list[KernelConfig]) -> dict[KernelConfig, float]:
        new = [config for config in dict.fromkeys(configs) if config not in right]
        jobs = [offline.Job(gpu, work[0].problem.case, configs={key: config}) for config in new]
        ready = zip(new, offline.precompile(jobs), strict=True)
        for config, _ in progress(f"{key.variant} configs checked", ready, len(new)):
            right[config] = is_right(key, config, work)
        if not right[default]:
            raise ValueError(f"the shipped {key.variant} config fails here: run `nsa-rocm doctor`")
        return _microseconds(key, list(filter(right.get, dict.fromkeys(configs))), work)

    times = race([default, *candidates.shapes(gpu, key)])
    finalists = sorted(times, key=times.__getitem__)[:_FINALISTS]
    varied = [new for config in finalists for new in candidates.variations(gpu, config)]
    times = race([default, *finalists, *varied])
    best = min(times, key=times.__getitem__)
    gain, dropped = times[default] / times[best], len(right) - sum(right.values())
    best, gain = (best, gain) if gain >= _LEAST_GAIN else (default, 1)
    print(
        f"{key.variant}: {best}, {gain:.2f}x the shipped config's speed "
        f"({len(right)} tried, {dropped} dropped as wrong or too large)",
        flush=True,
    )
    return best


def _checked_path(options: argparse.Namespace) -> Path:
    if (path := options.output or tuning.table_path()) is None:
        raise ValueError(f"{tuning.VARIABLE} is empty, which means no table: give --output")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {path}")
    _stored(path)
    return path


def _stored(path: Path) -> tuning.Table:
    return tuning.read(path) if path.exists() else {}


def write_table(path: Path, table: tuning.Table) -> None:
    write_json(path, tuning.to_document(table))


def store(path: Path, gpu: Gpu, chosen: Mapping[ConfigKey, KernelConfig]) -> None:
    """Update the table. A shipped config gets no entry, as that would shadow a later release's."""
    table, setup = _stored(path), tuning.setup_of(gpu)
    for key, config in chosen.items():
        if config == shipped.shipped_config(gpu, key):
            table.pop((setup, key), None)
        else:
            table[setup, key] = config
    write_table(path, table)


def run(options: argparse.Namespace) -> int:
    path, bases = _checked_path(options), attention_cases(options)
    if not torch.cuda.is_available():
        raise ValueError("tune needs a GPU, and PyTorch finds none")
    device = torch.device("cuda", torch.cuda.current_device())
    gpu, chosen = gpu_of(device), {}
    if not path.exists():  # the variable may name it, and then every launch looks for it
        path.parent.mkdir(parents=True, exist_ok=True)
        write_table(path, {})
    shapes = ", ".join(f"{base.heads}/{base.kv_heads} heads of {base.head_dim}" for base in bases)
    print(f"{torch.cuda.get_device_name()}: {shapes}")
    queries = 1 + options.speculative_tokens
    for key, cases in ChainMap(*(workloads(gpu, base, queries) for base in bases)).items():
        if options.only in (None, key.variant):
            work = [Ours(Problem(case, device)) for case in cases]
            chosen[key] = best_config(gpu, key, work)
            del work
    if not chosen:
        raise ValueError(f"{options.model} makes no {options.only} launch")
    store(path, gpu, chosen)
    show(f"Wrote {path}")
    return 0
