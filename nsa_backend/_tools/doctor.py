"""Run every kernel, in every config, on the GPU at hand, and check it against PyTorch."""

import argparse
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from itertools import product
from typing import NamedTuple

import torch
import triton

from nsa_backend._methods.dsa import DsaConfig
from nsa_backend._methods.paths import runs_kernels
from nsa_backend._triton import tuning
from nsa_backend._triton.stages.dequantize import min_queries
from nsa_kernels.common.gpus import Gpu, gpu_of
from nsa_kernels.common.kernel_config import ConfigKey, Shape
from nsa_kernels.variants import PROMPT_END_LEN, VARIANTS

from .harness import offline, oracle
from .harness.cases import Case, Problem
from .harness.config_keys import case_for, cases_for, config_keys_of, shipped_config_keys
from .harness.ours import Ours
from .output import print_table, progress, show

_SAMPLES = 40  # of each request's queries
_UNCHECKED = "unite"  # which is for the caller's own blocks
_HELPERS = [name for name, row in VARIANTS.items() if not row.reads and name != _UNCHECKED]
"""The variants that need no case of their own, since they run in the cases of the loops."""


class Check(NamedTuple):
    case: Case
    key: ConfigKey  # whose config the report shows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="TEXT", help="checks whose name has TEXT")


def _checks(gpu: Gpu) -> Iterator[Check]:
    """A check for each shipped and each tuned config, and then some for options and hard inputs."""
    launches = [
        (key, dtype)
        for key, dtype in shipped_config_keys(gpu)
        if key.variant not in _HELPERS
        if key.shape.width == 128 or (dtype != "fp16" and not VARIANTS[key.variant].borrows)
    ]
    for key in tuning.tuned_configs(gpu):
        launches += product([key], ["fp8"] if key.shape.cache_bytes == 1 else ["bf16", "fp16"])
    for key, dtype in dict.fromkeys(launches):
        yield from (Check(case, key) for case in cases_for(key, dtype))
    key = config_keys_of(gpu, 128, "bf16", ("sparse_decode",))[0]
    drawing = case_for(key, "bf16")
    yield Check(replace(drawing, name="draw-softcap-alibi-sinks-bf16", logit_options=True), key)
    yield Check(replace(drawing, name="draw-sharp-heads-bf16", like_model=True), key)
    for dtype in "bf16", "fp16":
        key = config_keys_of(gpu, 128, dtype, ("prefill",))[0]
        mixed = replace(case_for(key, dtype), lengths=((1, 3000), (200, 900), (1, 1), (70, 70)))
        options = replace(mixed, window=500, logit_options=True, page_size=16)
        yield Check(replace(options, name=f"window-softcap-alibi-sinks-{dtype}"), key)
        yield Check(replace(mixed, name=f"large-logits-{dtype}", steepness=32), key)
        # Some programs then leave the range of their fixed shift, and run their tiles twice.
        yield Check(replace(mixed, name=f"borderline-logits-{dtype}", steepness=16), key)
        yield Check(replace(mixed, name=f"packed-{dtype}", packed=True, far=False), key)
    for key in config_keys_of(gpu, 512, "fp8", ("dsa",)):
        name = f"fp8_ds_mla-r{key.rows}"
        yield Check(replace(case_for(key, "fp8"), name=name, sparse=DsaConfig(packed=True)), key)
    odd = replace(mixed, name="odd-heads-fp16", heads=14, kv_heads=2, head_dim=192, v_head_dim=80)
    yield Check(odd, ConfigKey("prefill", Shape(256, 128, 2, 2)))


def _work(case: Case) -> Case:
    """A case without its name. Checks that differ only in their names share one run."""
    return replace(case, name="")


def _device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if not runs_kernels(torch.device("cpu")):
        raise ValueError("doctor needs a GPU, and PyTorch finds none")
    return torch.device("cpu")


def _shrunk(case: Case) -> Case:
    """A small float16 case for Triton's interpreter, which is slow and has no bfloat16."""
    longest = 12 if case.sparse or case.chosen else 40
    if getattr(case.sparse, "prefill", False):
        longest += PROMPT_END_LEN
    if case.fp8 and case.max_query_len >= (dequantized := min_queries(case.heads // case.kv_heads)):
        longest = dequantized
    draws = case.method.name == "sketch" and case.is_decode
    most = 3300 if draws else 1400  # in a shorter context, nearly every draw is certain
    lengths = tuple(
        (min(queries, longest), min(context, most)) for queries, context in case.lengths
    )
    heads, case = case.heads // case.kv_heads, replace(case, shared=min(case.shared, 1024))
    return replace(case, lengths=lengths, heads=heads, kv_heads=1, dtype=torch.float16, far=False)


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _verdict(case: Case, device: torch.device) -> tuple[bool, str]:
    try:
        ours = Ours(Problem(case, device))
        errors = oracle.stage_errors(ours, _SAMPLES, as_served=_has_graphs(device))
    except torch.OutOfMemoryError:
        raise ValueError("the checks need 4 GB of free GPU memory") from None
    except (RuntimeError, triton.TritonError) as error:
        return False, f"FAILED: {str(error).strip().splitlines()[-1]}"
    if wrong := oracle.wrong_stages(errors):
        return False, "WRONG " + ", ".join(f"{stage} ({errors[stage]:.2g})" for stage in wrong)
    return True, f"ok {errors['output']:.1e}"


def versions() -> dict[str, str]:
    found = {"torch": torch.__version__, "Triton": triton.__version__}
    for package in "nsa-rocm", "vllm", "sglang":
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    runtimes = {"ROCm": torch.version.hip, "CUDA": torch.version.cuda}
    return {name: str(number) for name, number in (found | runtimes).items() if number}


def _print_row(name: str, verdict: str, config: object) -> None:
    print_table([("", name, verdict, config)], columns=("<", "<32", "<10"))


def run(options: argparse.Namespace) -> int:
    """Run the checks and print the report. The exit status is 1 if any check fails."""
    start, device = time.monotonic(), _device()
    gpu = gpu_of(device)
    checks = [check for check in _checks(gpu) if options.only in check.case.name]
    if not checks:
        raise ValueError(f"no name contains {options.only!r}; they read like decode-h128-bf16-r16")
    works = list(dict.fromkeys(_work(case) for case, _ in checks))
    ready: Iterable[None] = [None] * len(works)
    if device.type == "cuda":
        ready = offline.precompile([offline.Job(gpu, work) for work in works])
    verdicts = {
        work: _verdict(work if device.type == "cuda" else _shrunk(work), device)
        for work, _ in progress("checked", zip(works, ready, strict=True), len(works))
    }
    results = [(case, key, *verdicts[_work(case)]) for case, key in checks]

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU"
    software = ", ".join(map(" ".join, versions().items()))
    show(f"{name}: {gpu.arch}, {gpu.units} units\n{software}\nWith {tuning.describe(gpu)}:")
    for case, key, _, text in results:
        origin = " (tuned)" if key in tuning.tuned_configs(gpu) else ""
        _print_row(case.name, text, f"{tuning.config_for(gpu, key)}{origin}")
    for key in config_keys_of(gpu, 128, "bf16", _HELPERS):
        _print_row(f"{key.variant}, within those", "", tuning.config_for(gpu, key))
    failures, seconds = sum(not passed for _, _, passed, _ in results), time.monotonic() - start
    if _has_graphs(device):
        print("Each check ran eagerly, as a replayed call and as a graph.")
    if failures:
        print(f"FAIL: {failures} of {len(results)} checks. Do not serve with this set-up.")
    else:
        print(f"PASS: all {len(results)} checks agree with the reference, in {seconds:.0f} s.")
    return int(failures > 0)
