"""Imports an engine once, and then forks the engines that `forked.py` asks for."""

import gc
import multiprocessing
import os
import pkgutil
import sys
from multiprocessing import get_context, resource_tracker
from multiprocessing.connection import Connection

import torch

from support import interpreter


def import_vllm():
    import vllm.entrypoints.cli.benchmark.main
    import vllm.entrypoints.cli.launch
    import vllm.entrypoints.cli.preload
    import vllm.model_executor.layers.quantization.online.base
    import vllm.v1.engine.async_llm  # noqa: F401
    from vllm.model_executor.models import registry

    # vLLM inspects a model's class in a new process, only so as not to initialise a GPU.
    registry._run_in_subprocess = lambda function: function()
    # Merely counting GPUs marks a later fork as bad, and vLLM would then spawn its engine.
    torch.cuda._is_in_bad_fork = lambda: False


def import_sglang():
    import sglang.cli.serve
    import sglang.srt.entrypoints.http_server
    import sglang.srt.managers.scheduler
    import sglang.srt.models.registry  # noqa: F401

    multiprocessing.set_start_method = lambda *_, **__: None  # SGLang would spawn


def call(function, arguments, log, env, folder):
    os.setsid()
    os.chdir(folder)
    with open(log, "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(env)
    paths = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    added = [path for path in map(os.path.abspath, paths) if path not in sys.path]
    for module in pkgutil.iter_modules(added):
        assert module.name not in sys.modules, f"too late for PYTHONPATH to replace {module.name}"
    sys.path[:0] = added
    pkgutil.resolve_name(function)(*arguments)


def answer(tests):
    """Answers a job with its process's id, and an id with its exit code, until the tests end."""
    children = {}
    while True:
        try:
            request = tests.recv()
        except EOFError:
            return children.values()
        if isinstance(request, int):
            tests.send(children[request].exitcode)
        else:
            child = get_context("fork").Process(target=call, args=request)
            child.start()
            children[child.pid] = child
            tests.send(child.pid)


if __name__ == "__main__":
    {"vllm": import_vllm, "sglang": import_sglang}[sys.argv[2]]()
    interpreter.speed_up()
    resource_tracker.ensure_running()  # it frees the shared memory of engines that were killed
    gc.freeze()  # or each collection would walk, and so copy, all that was imported
    for child in answer(Connection(int(sys.argv[1]))):
        child.terminate()
