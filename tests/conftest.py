import json
import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch

from support.examples import arguments_for

os.environ["NSA_ROCM_TUNING"] = ""  # the shipped configs, whatever this machine has tuned
SPAWN = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # what `vllm serve` does by default
SGLANG_ANYWHERE = ["--grammar-backend=none", "--sampling-backend=pytorch"]
SGLANG_ON_CPU = ["--device=cpu", "--dtype=float32"]
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    torch.set_num_threads(1)  # each core has a test of its own
    os.environ["TRITON_INTERPRET"] = "1"  # must precede the import of Triton
    from support import interpreter

    interpreter.speed_up()

from support import forked  # noqa: E402  # it imports Triton


@dataclass(frozen=True)
class Path:
    """One way to run the library."""

    name: str
    device: str
    dtype: torch.dtype

    @property
    def on_gpu(self):
        return self.device == "cuda"

    def size(self, small, real):
        """The interpreter is slow, so only a GPU gets real sizes."""
        return real if self.on_gpu else small


TORCH = Path("torch", "cpu", torch.float32)
INTERPRETER = Path("interpreter", "cpu", torch.float16)
GPU_PATHS = [Path("gpu-bf16", "cuda", torch.bfloat16), Path("gpu-fp16", "cuda", torch.float16)]


def _param(path):
    return pytest.param(path, id=path.name, marks=[pytest.mark.gpu] if path.on_gpu else [])


def _enter(path, monkeypatch):
    if path is INTERPRETER and HAS_GPU:
        pytest.skip("a process with a GPU compiles the kernels and cannot interpret them")
    monkeypatch.setenv("NSA_ROCM_INTERPRET", "1" if path is INTERPRETER else "0")
    return path


@pytest.fixture(params=[_param(p) for p in [TORCH, INTERPRETER, *GPU_PATHS]])
def path(request, monkeypatch):
    """Every path."""
    return _enter(request.param, monkeypatch)


@pytest.fixture(params=[_param(p) for p in [INTERPRETER, *GPU_PATHS]])
def kernels(request, monkeypatch):
    """The paths that run Triton kernels."""
    return _enter(request.param, monkeypatch)


@pytest.fixture(params=[_param(p) for p in [TORCH, *GPU_PATHS[:1]]])
def quick(request, monkeypatch):
    """The paths that are quick enough for many calls, or for long contexts."""
    return _enter(request.param, monkeypatch)


@pytest.fixture(params=[_param(p) for p in GPU_PATHS[:1]])
def gpu(request):
    return request.param


@pytest.fixture
def launch_server(tmp_path):
    """Starts servers, each with a log of its own. They all stop when the test ends."""
    with ExitStack() as stack:

        def launch(kind, model, arguments, env, wait):
            log = tmp_path / f"server-{len(list(tmp_path.glob('*.log')))}.log"
            server = kind(str(model), arguments, log, env)
            stack.callback(server.stop)
            return server.__enter__() if wait else server

        yield launch


def _choosing_backend(engine, model, arguments, backend, example):
    """The model and the arguments of `serve`, which `example` passes on if there is one."""
    if not example:
        return model, [*arguments, f"--attention-backend={backend}"]
    command, model, *arguments = arguments_for(engine, example, model, *arguments)
    assert command == "serve"
    return model, arguments


@pytest.fixture
def serve(launch_server):
    """Starts `vllm serve` and waits for it.

    On a CPU it is forked, unless `env` has a variable that needs a fresh process, as `SPAWN` does.
    With `example`, the arguments go through that script of serving_examples/.
    """
    from nsa_backend._tools.engines import VllmServer

    usual = {"OMP_NUM_THREADS": "1", **SPAWN} if HAS_GPU else forked.ENV

    def start(
        model, *arguments, settings=None, backend="nsa_rocm", env=None, wait=True, example=None
    ):
        model, arguments = _choosing_backend("vllm", model, arguments, backend, example)
        if settings is not None:
            arguments += ["--additional-config", json.dumps({"nsa_rocm": settings})]
        env = env or {}
        fresh = HAS_GPU or not env.keys() <= forked.READ_AFTER_IMPORT
        kind = VllmServer if fresh else forked.VllmServer
        return launch_server(kind, model, arguments, usual | env, wait)

    return start


@pytest.fixture
def serve_sglang(launch_server):
    """The same for `sglang serve`. With `example`, it starts in new processes, like a user's."""
    from nsa_backend._tools.engines import SglangServer

    def start(
        model, *arguments, settings=None, backend="nsa_rocm", env=None, wait=True, example=None
    ):
        env = {"NSA_ROCM": json.dumps(settings or {}), "OMP_NUM_THREADS": "1", **(env or {})}
        arguments = [*arguments, *SGLANG_ANYWHERE, *([] if HAS_GPU else SGLANG_ON_CPU)]
        model, arguments = _choosing_backend("sglang", model, arguments, backend, example)
        if example:
            env["TRITON_INTERPRET"] = "0"
        kind = SglangServer if HAS_GPU or example else forked.SglangServer
        return launch_server(kind, model, arguments, env, wait)

    return start


@pytest.fixture
def altered_kernels(tmp_path, monkeypatch):
    """Edits a copy of the kernels' source, which new processes then import."""
    import nsa_kernels

    shutil.copytree(*nsa_kernels.__path__, tmp_path / "nsa_kernels")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def alter(name, old, new):
        file = tmp_path / "nsa_kernels" / name
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new))

    return alter


def _mark_cost(item):
    """Add the markers that follow from a test's fixtures, for `./run test-fast` to leave out."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    interpreted = any(value is INTERPRETER for value in parameters)
    if {"serve", "serve_sglang"} & set(item.fixturenames):
        item.add_marker(pytest.mark.engine)
    if item.get_closest_marker("gpu"):
        item.add_marker(pytest.mark.compiles)
    if interpreted and item.get_closest_marker("slow_in_interpreter"):
        item.add_marker(pytest.mark.slow)


def pytest_configure(config):
    """The interpreter warns when the draw scans a block with no sketch, which it ignores."""
    config.addinivalue_line("filterwarnings", "ignore:All-NaN slice:RuntimeWarning")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        _mark_cost(item)
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if HAS_GPU and item.get_closest_marker("host"):
            item.add_marker(
                pytest.mark.skip(reason="serves on the CPU, so needs a machine with no GPU")
            )
