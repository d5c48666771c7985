"""Compile kernels with no GPU, exactly as real launches would, on every core."""

import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from nsa_kernels.common import switches
from nsa_kernels.common.gpus import Gpu, overriding
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig
from nsa_kernels.common.launch import call_triton

from .cases import Case, Problem
from .launches import RecordedLaunch, recording
from .ours import Ours

_MOST_WORKERS = 32


class Job(NamedTuple):
    """A case whose kernels are to be compiled for a GPU."""

    gpu: Gpu
    case: Case
    variant: str | None = None  # compile only this variant, of those that the case launches
    configs: Mapping[ConfigKey, KernelConfig] = {}  # in the place of the usual ones


class _Driver:
    """All that Triton asks of a GPU before it compiles."""

    def __init__(self, gpu: Gpu) -> None:
        self._arch = gpu.arch
        if gpu.is_amd:
            self._target = GPUTarget("hip", gpu.arch, 64)
        else:
            self._target = GPUTarget("cuda", int(gpu.arch.removeprefix("sm")), 32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> str:
        """The architecture, so that Triton keeps each target's compiled kernels apart."""
        return self._arch

    def get_current_stream(self, device: str) -> int:
        return 0


def target(gpu: Gpu) -> None:
    """In a worker, make Triton compile for this GPU."""
    triton.runtime.driver.set_active(_Driver(gpu))
    switches.prepare()


def compile_launch(launch: RecordedLaunch) -> CompiledKernel:
    """In a worker, compile a launch into Triton's cache on disk, where real launches look."""
    kernel = getattr(importlib.import_module(launch.module), launch.kernel)
    target(launch.gpu)
    return call_triton(partial(kernel.run, grid=(1,), warmup=True), launch.config, launch.arguments)


def launches_of(job: Job) -> list[RecordedLaunch]:
    """Record a job's launches. Only a real call shows Triton's alignments and unit strides."""
    with recording(job.gpu) as launches, overriding(configs=job.configs):
        problem = Problem(job.case, torch.device("meta"))
        Ours(problem)(problem.new_output())
    return [launch for launch in launches if job.variant in (None, launch.key.variant)]


def compile_job(job: Job) -> list[CompiledKernel]:
    """In a worker, compile each distinct kernel that a job launches."""
    return list(dict.fromkeys(map(compile_launch, launches_of(job))))


def in_workers(function: Callable[[Any], Any], jobs: Sequence[Any]) -> Iterator[Any]:
    """Each job's result, in order, from processes whose Triton is not the interpreter."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    count = max(1, min(len(os.sched_getaffinity(0)), len(jobs), _MOST_WORKERS))
    pool, before = ProcessPoolExecutor(count, context), os.environ.copy()
    try:
        os.environ.update(TRITON_INTERPRET="0", NSA_ROCM_INTERPRET="0")
        try:
            results = pool.map(function, jobs)
        finally:
            os.environ.clear()
            os.environ.update(before)
        yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def _precompile(job: Job) -> None:
    with suppress(Exception):  # the real launch fails alike, and its caller reports that
        compile_job(job)


def precompile(jobs: Sequence[Job]) -> Iterator[None]:
    """Compile jobs in workers, and yield as each job's kernels become ready to launch."""
    return in_workers(_precompile, jobs)
