"""A replayed call through Triton's own launcher for HIP, on a mock runtime that runs nothing."""

import ctypes
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton

from nsa_backend import PagedKVCache, paged_attention
from nsa_backend._api import checks
from nsa_backend._core.overlap import extent
from nsa_backend._methods import paths
from nsa_backend._tools.harness.offline import in_workers
from nsa_backend._triton import replay
from nsa_kernels.common import gpus, launch

pytestmark = pytest.mark.compiles

STREAM = 0x77
RUNTIME = """
#include <string.h>
void *on_launch;
static int nothing() { return 0; }
static int same_address(void **found, int attribute, void *given) { *found = given; return 0; }
int hipDriverGetVersion(int *version) { *version = 70000000; return 0; }
int hipGetProcAddress(const char *name, void **function) {
    *function = strcmp(name, "hipModuleLaunchKernel") ? nothing : on_launch;
    if (!strcmp(name, "hipPointerGetAttribute")) *function = same_address;
    return 0;
}
"""
_Launch = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    *[ctypes.c_uint] * 7,
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_void_p),
)


class Runtime:
    """Becomes this process's GPU. Each of `launches` is its settings, and then its arguments."""

    def __init__(self, library):
        from triton.backends.amd.driver import HIPDriver

        self.launches, self._sizes, self._callback = [], {}, _Launch(self._launch)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch")
        slot.value = ctypes.cast(self._callback, ctypes.c_void_p).value
        os.environ["TRITON_LIBHIP_PATH"] = library
        driver = HIPDriver()
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: STREAM
        facts = {"arch": "gfx942", "warpSize": 64, "max_shared_mem": 64 << 10}
        driver.utils.get_device_properties = lambda device: facts
        driver.utils.load_binary = lambda *_: (1, len(self._sizes) + 1, 0, 0, 1024)
        triton.runtime.driver.set_active(driver)
        triton.knobs.runtime.kernel_load_end_hook.add(self._loaded)

    def _loaded(self, module, function, name, files, digest):
        assembly = Path(files[f"{name}.amdgcn"]).read_text()
        sizes = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(?!hidden)\w", assembly)
        self._sizes[function] = list(map(int, sizes))

    def _launch(self, function, *rest):
        *settings, pointers = rest
        values = [
            ctypes.string_at(pointers[n], size) for n, size in enumerate(self._sizes[function])
        ]
        self.launches.append(((function, *settings), values))
        return 0


def _launches_of_calls(library):
    """Those of a replayed call and of the same call afresh, and how many Triton dispatched."""
    runtime, dispatch = Runtime(library), launch.call_triton
    gpus._find = lambda device: gpus.KNOWN_GPUS["gfx942"]
    paths.compiles_kernels, checks.check_batch_values = lambda device: True, lambda *_: 1

    def tensors():
        cache = PagedKVCache.allocate(4, 64, 8, 128, device="cpu")
        q, out = (torch.zeros(1, 32, 128, dtype=cache.dtype) for _ in range(2))
        lengths = (torch.zeros(shape, dtype=torch.int32) for shape in [(1, 16), 2, 1])
        return out, q, cache, *lengths

    def call(out, q, cache, *lengths):
        """Each pointer into a tensor of the call stays as it is, and any other becomes None."""
        runtime.launches.clear()
        paged_attention(q, cache, *lengths, max_query_len=1, out=out)
        given = [range(*extent(each)) for each in (out, q, cache.k, cache.v, *lengths)]

        def known(value):
            number = int.from_bytes(value, "little")
            is_temporary = len(value) == 8 and number and not any(number in each for each in given)
            return None if is_temporary else number

        return [(settings, list(map(known, values))) for settings, values in runtime.launches]

    first, second = tensors(), tensors()
    with mock.patch.object(replay, "_eager_stream", lambda device: STREAM):
        call(*first), call(*first)
        with mock.patch.object(launch, "call_triton", wraps=dispatch) as dispatched:
            replayed = call(*second)
    return replayed, call(*second), dispatched.call_count, second[1].data_ptr()


def test_the_runtime_gets_the_launches_that_triton_would_make(tmp_path):
    library = str(tmp_path / "libamdhip64.so")
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=RUNTIME, text=True, check=True)
    ((replayed, afresh, dispatched, q),) = in_workers(_launches_of_calls, [library])
    assert replayed == afresh and len(afresh) == 3 and dispatched == 0
    assert all(settings[-1] == STREAM for settings, _ in replayed) and q in replayed[1][1]
