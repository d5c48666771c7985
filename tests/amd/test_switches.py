"""Triton's switches: ours reach our kernels alone, and a Triton that ignores one is refused."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from nsa_backend._serving import ServerConfig, start_up_lines
from nsa_backend._tools.harness import offline
from nsa_backend._tools.harness.launches import Pointer
from nsa_kernels.common import switches
from nsa_kernels.common.gpus import KNOWN_GPUS
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import call_triton

pytestmark = pytest.mark.compiles

GPU, SMALL = KNOWN_GPUS["gfx950"], Pointer(torch.float32, 0, 1 << 10)
LANDMARKS = {  # each is renamed in the output of this stage
    "amdgpu-waves-per-eu": "make_llir",
    "amdgpu-flat-work-group-size": "make_llir",
    "private_segment_fixed_size": "make_amdgcn",
    "s_barrier": "make_amdgcn",
}


def in_worker(function, argument):
    (result,) = offline.in_workers(function, [argument])
    return result


def _scale(numbers, FACTOR: tl.constexpr):
    offsets = tl.arange(0, 256)
    tl.store(numbers + offsets, tl.load(numbers + offsets) * FACTOR + 1)


def compile_scale(*arguments, **options):
    return triton.jit(_scale).run(*arguments, grid=(1,), warmup=True, **options)


def _compile_side_by_side(cache):
    """Two of our launches overlap, with the first ending first, and so does another kernel's."""
    os.environ["TRITON_CACHE_DIR"] = cache
    offline.target(GPU)

    def observe(*arguments, **options):
        code, knobs = compile_scale(*arguments, **options).asm["amdgcn"], triton.knobs
        hooked = knobs.runtime.add_stages_inspection_hook is not None
        return "buffer_load" in code, hooked, knobs.amd.use_async_copy

    def held(inside, go, *arguments, **options):
        inside.set()
        assert go.wait(120)
        return observe(*arguments, **options)

    seen, waiting = {}, {}
    with ThreadPoolExecutor(2) as threads:
        for factor, lds in enumerate(["direct", "swizzled"], 2):
            inside, go = threading.Event(), threading.Event()
            call = partial(held, inside, go), KernelConfig(lds=lds), (SMALL, factor)
            waiting[lds] = go, threads.submit(call_triton, *call)
            assert inside.wait(120)
        seen["another, meanwhile"] = observe(SMALL, 4)
        for lds, (go, launch) in waiting.items():
            go.set()
            seen[lds] = launch.result()
    return seen | {"another, later": observe(SMALL, 5)}


def test_each_thread_compiles_with_its_own_switches(tmp_path):
    assert in_worker(_compile_side_by_side, str(tmp_path)) == {
        "direct": (False, True, True),
        "swizzled": (False, True, False),
        "another, meanwhile": (True, False, None),
        "another, later": (True, False, None),
    }


def _set_as_others_do(_):
    offline.target(GPU)
    amd, runtime, seen = triton.knobs.amd, triton.knobs.runtime, []
    with amd.scope(), runtime.scope():
        amd.use_async_copy, runtime.add_stages_inspection_hook = True, print
        seen.append((amd.use_async_copy, runtime.add_stages_inspection_hook))
    return [*seen, (amd.use_async_copy, runtime.add_stages_inspection_hook)]


def test_other_code_can_still_set_the_switches():
    assert in_worker(_set_as_others_do, None) == [(True, print), (None, None)]


def _fuses_when_the_default_is_off(arch):
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "0"
    offline.target(KNOWN_GPUS[arch])
    kernels = call_triton(compile_scale, KernelConfig(), (SMALL, 3)), compile_scale(SMALL, 3)
    return [kernel.metadata.enable_fp_fusion for kernel in kernels]


@pytest.mark.parametrize("arch", ["gfx942", "sm90"])
def test_we_fuse_multiply_and_add_whatever_the_default(arch):
    assert in_worker(_fuses_when_the_default_is_off, arch) == [True, False]


@contextmanager
def _removed(name):
    kind = type(getattr(triton.knobs, switches.SWITCHES[name][0]))
    with mock.patch.object(kind, name):
        delattr(kind, name)
        yield


@contextmanager
def _ignored(name):
    """The compiler's modules get knobs on which this one is stuck at its default."""
    from triton.backends.amd import compiler as backend
    from triton.compiler import compiler

    group = switches.SWITCHES[name][0]
    real = getattr(triton.knobs, group)

    class Stuck:
        def __getattr__(self, other):
            return getattr(real, other)

    setattr(Stuck, name, getattr(real, name))
    knobs = SimpleNamespace(**vars(triton.knobs) | {group: Stuck()})
    with (
        mock.patch.object(backend, "knobs", knobs),
        mock.patch.object(compiler, "knobs", knobs),
    ):
        yield


def _renamed(landmark):
    from triton.backends.amd.compiler import HIPBackend

    stage = getattr(HIPBackend, LANDMARKS[landmark])

    def renaming(*arguments):
        text = stage(*arguments)
        if landmark == "s_barrier":  # it must still assemble, and so must the next
            return text.replace("\ts_barrier", "\ts_nop 0")
        if landmark == "private_segment_fixed_size":
            return text.replace(f".{landmark}:", f"'.{landmark}':")
        return text.replace(landmark, "renamed")

    return mock.patch.object(HIPBackend, LANDMARKS[landmark], staticmethod(renaming))


def _start_up():
    """The error of a server's start-up on an MI350, or None."""
    switches._prepare_for.cache_clear()
    card = SimpleNamespace(gcnArchName="gfx950:sramecc+:xnack-", multi_processor_count=256)
    limits = SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 160 << 10})
    with (
        mock.patch.object(torch.version, "hip", "7.0"),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device: card),
        mock.patch.object(torch, "empty", lambda size, device: SimpleNamespace(device=device)),
        mock.patch.object(triton.runtime.driver.active, "utils", limits, create=True),
    ):
        try:
            start_up_lines(ServerConfig.load({}, None), torch.device("cuda", 0))
        except ValueError as error:
            return str(error)
    return None


def _refusals(cache):
    os.environ["TRITON_CACHE_DIR"] = cache
    offline.target(GPU)  # which leaves the probe in Triton's cache
    found = {}
    for take_away, names in (
        (_removed, switches.SWITCHES),
        (_ignored, switches.SWITCHES),
        (_renamed, LANDMARKS),
    ):
        for name in names:
            with take_away(name):
                found[take_away.__name__, name] = _start_up()
    return found, _start_up()


def test_start_up_stops_with_the_name_of_whatever_triton_lacks(tmp_path):
    refusals, whole = in_worker(_refusals, str(tmp_path))
    assert whole is None
    assert len(refusals) == 2 * len(switches.SWITCHES) + len(LANDMARKS)
    assert {how: said for how, said in refusals.items() if how[1] not in (said or "")} == {}
