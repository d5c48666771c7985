"""Engines on the CPU, forked from a process that has imported vLLM, which is most of a start."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe

from nsa_backend import _server

ENV = {"OMP_NUM_THREADS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork", **_server.PRIVATE}
READ_AFTER_IMPORT = {"NSA_ROCM", "NSA_ROCM_INTERPRET", "NSA_ROCM_TUNING", "VLLM_KV_CACHE_LAYOUT"}
_BEFORE_ANY_TEST = os.environ.copy()


@cache
def _zygote():
    ours, theirs = Pipe()
    script = os.path.join(os.path.dirname(__file__), "zygote.py")
    with theirs:
        command = [sys.executable, script, str(theirs.fileno())]
        subprocess.Popen(command, env=_BEFORE_ANY_TEST | ENV, pass_fds=[theirs.fileno()])
    return ours


def _ask(request):
    _zygote().send(request)
    return _zygote().recv()


class Process:
    """Calls `module:function` in a process group of its own, with its output in `log`."""

    def __init__(self, function, arguments, log, env=os.environ):
        log.write_text("")
        self.pid = _ask((function, arguments, log, {**env, **ENV}, os.getcwd()))

    def poll(self):
        return _ask(self.pid)

    def wait(self):
        while (code := self.poll()) is None:
            time.sleep(0.05)
        return code


def vllm(*arguments):
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *arguments]
    main()


class Server(_server.Server):
    def _launch(self, arguments, env):
        self.process = Process("forked:vllm", arguments, self.log, env)

    def stop(self):
        if not self._stopped:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._stopped = True
