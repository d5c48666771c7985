import json
import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch

from examples import arguments_for

os.environ["NSA_ROCM_TUNING"] = ""  # the shipped configs, whatever this machine has tuned
SPAWN = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # what `vllm serve` does by default
SGLANG_ANYWHERE = ["--grammar-backend=none", "--sampling-backend=pytorch"]
SGLANG_ON_CPU = ["--device=cpu", "--dtype=float32"]
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    torch.set_num_threads(1)  # each core has a test of its own
    os.environ["TRITON_INTERPRET"] = "1"  # must precede the import of Triton
    import interpreter

    interpreter.speed_up()

import forked  # noqa: E402  # it imports Triton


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


@pytest.fixture(params=[_param(p) for p in GPU_PATHS[:1]])
def gpu(request):
    return request.param


@pytest.fixture
def serve(tmp_path):
    """Starts `vllm serve` and waits for it. Every server stops when the test ends.

    On a CPU it is forked, unless `env` has a variable that needs a fresh process, as `SPAWN` does.
    With `example`, the arguments go through that script of serving_examples/.
    """
    from nsa_backend._server import VllmServer

    usual = {"OMP_NUM_THREADS": "1", **SPAWN} if HAS_GPU else forked.ENV

    with ExitStack() as stack:

        def start(
            model, *arguments, settings=None, backend="nsa_rocm", env=None, wait=True, example=None
        ):
            if example:
                command, model, *arguments = arguments_for("vllm", example, model, *arguments)
                assert command == "serve"
            else:
                arguments = [*arguments, f"--attention-backend={backend}"]
            if settings is not None:
                arguments += ["--additional-config", json.dumps({"nsa_rocm": settings})]
            log = tmp_path / f"server-{len(list(tmp_path.glob('*.log')))}.log"
            env = env or {}
            fresh = HAS_GPU or not env.keys() <= forked.READ_AFTER_IMPORT
            server = (VllmServer if fresh else forked.VllmServer)(
                str(model), arguments, log, usual | env
            )
            stack.callback(server.stop)
            return server.__enter__() if wait else server

        yield start


@pytest.fixture
def serve_sglang(tmp_path):
    """The same for `sglang serve`. With `example`, it starts in new processes, like a user's."""
    from nsa_backend._server import SglangServer

    with ExitStack() as stack:

        def start(
            model, *arguments, settings=None, backend="nsa_rocm", env=None, wait=True, example=None
        ):
            env = {"NSA_ROCM": json.dumps(settings or {}), "OMP_NUM_THREADS": "1", **(env or {})}
            arguments = [*arguments, *SGLANG_ANYWHERE, *([] if HAS_GPU else SGLANG_ON_CPU)]
            if example:
                command, model, *arguments = arguments_for("sglang", example, model, *arguments)
                assert command == "serve"
                env["TRITON_INTERPRET"] = "0"
            else:
                arguments.append(f"--attention-backend={backend}")
            log = tmp_path / f"server-{len(list(tmp_path.glob('*.log')))}.log"
            kind = SglangServer if HAS_GPU or example else forked.SglangServer
            stack.callback((server := kind(str(model), arguments, log, env)).stop)
            return server.__enter__() if wait else server

        yield start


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


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if HAS_GPU and item.get_closest_marker("host"):
            item.add_marker(
                pytest.mark.skip(reason="serves on the CPU, so needs a machine with no GPU")
            )
