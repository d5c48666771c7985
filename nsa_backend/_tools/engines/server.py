"""Start an engine's server on 127.0.0.1, send it requests, and end it."""

import argparse
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import requests
import torch

from nsa_backend._serving.settings import SETTINGS_VARIABLE

PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
PRIVATE |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
ON_ROCM = torch.version.hip is not None
GREEDY = {"temperature": 0, "ignore_eos": True}
_TIMEOUT_SECONDS = 900
# A watchdog for a server. Its input ends when this process does, even by SIGKILL.
_KILL_GROUP_AT_END_OF_INPUT = 'read line; kill -s KILL -- "-$0"'

Settings = Mapping[str, Any]  # nsa_rocm's, as in NSA_ROCM
Backend = str | Settings  # one of the engine's own by its name, or nsa_rocm with these settings


class ServerError(RuntimeError):
    """A server did not start, stopped answering, or did not do what it was asked."""


class RefusedError(ServerError):
    """A server answered a request with an error."""

    def __init__(self, message: str, response: requests.Response) -> None:
        super().__init__(message)
        self.reason, self.parameter = response.text, None  # the server's own words, and their key
        with suppress(ValueError, LookupError, AttributeError, TypeError):
            facts = response.json().get("error") or response.json()
            self.reason, self.parameter = facts["message"], facts.get("param")


class ModelOptions(NamedTuple):
    """The options of `serve` that say how to load the model, under vLLM's names."""

    tokenizer: str | None = None
    revision: str | None = None
    tokenizer_revision: str | None = None
    trust_remote_code: bool = False
    max_model_len: str | None = None
    hf_overrides: str | None = None


class Reply(NamedTuple):
    """What a server generated for one prompt."""

    prompt_length: int
    cached: int  # the prompt's tokens that were found in the prefix cache
    tokens: list[int]
    logprobs: list[dict[int, float]]  # of the likeliest tokens at each step, if it was forced


class Counts(NamedTuple):
    """A server's counters of sparse attention, under the names that its workers report."""

    sparse_queries: int = 0  # that selected, in the layer that has fewest
    eligible_queries: int = 0  # those, and the ones that were kept exact on purpose
    sparse_heads: int = 0  # pairs of a query and a KV head, in all layers
    sharing_queries: int = 0  # which would have selected, but were exact through a shared prefix
    decode_keys: int = 0  # that generating queries see, over those layers and their KV heads
    decode_skipped_keys: int = 0
    prefill_keys: int = 0  # the same two, for prompt tokens
    prefill_skipped_keys: int = 0
    # The rest are vLLM's own metrics, which only `counts_and_metrics` reads.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0

    @classmethod
    def of(cls, stats: Mapping[str, int]) -> Self:
        return cls(*(stats.get(name, 0) for name in cls._fields))

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))

    def since(self, earlier: Self) -> Self:
        return type(self)(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def guarded_share(self) -> float | None:
        """A key of version 1 of the reports. No head is guarded, and None means none selected."""
        return 0.0 if self.sparse_heads else None

    @property
    def prefill_read_share(self) -> float | None:
        return 1 - self.prefill_skipped_keys / self.prefill_keys if self.prefill_keys else None

    @property
    def read_share(self) -> float | None:
        """The share of their keys that generating queries attended to, in the sparse layers."""
        return 1 - self.decode_skipped_keys / self.decode_keys if self.decode_keys else None


def refuse_flags(arguments: Sequence[str], reasons: Mapping[str, str]) -> None:
    """Refuse the flags in `reasons`, also as `--a_b=1`, as `--a-b.key` or abbreviated."""
    for given in (re.split("[=.]", argument)[0].replace("_", "-") for argument in arguments):
        for flag, reason in reasons.items():
            if len(given) > 2 and flag.startswith(given):
                raise ValueError(f"leave out {flag}: {reason}")


def read_flags(arguments: Sequence[str], flags: Mapping[str, str]) -> dict[str, Any]:
    """Find the values of some of an engine's flags. `flags` maps a key of the result to a flag."""
    parser = argparse.ArgumentParser("nsa-rocm ... --", add_help=False, allow_abbrev=False)
    for key, flag in flags.items():
        action = "store_true" if key == "trust_remote_code" else "store"
        parser.add_argument(*{flag, "--" + flag[2:].replace("-", "_")}, action=action, dest=key)
    undotted = [re.sub(r"^(--[\w-]+)\.", r"\1=", each) for each in arguments]  # vLLM's --flag.key
    return vars(parser.parse_known_args(undotted)[0])


class Server(ABC):
    """An engine's `serve` process, which starts as soon as this object is made.

    `with` waits until it answers, and stops it at the end. Without `backend`, `arguments` or the
    engine choose the attention backend.
    """

    baseline: ClassVar[str]  # the engine's own backend that speeds are compared with
    _python = sys.executable
    _module: ClassVar[str]  # which `python -m` runs as the engine's command
    _arguments: ClassVar[Sequence[str]] = ()  # for every server
    _env: ClassVar[Mapping[str, str]]  # likewise
    _model_flags: ClassVar[Mapping[str, str]]  # by the field of `ModelOptions` that each sets
    _eval_flags: ClassVar[Sequence[str]]  # which the user must leave to `for_eval`

    def __init__(
        self,
        model: str,
        arguments: Sequence[str],
        log: Path,
        env: Mapping[str, str] | None = None,
        backend: Backend | None = None,
        command: Sequence[str] = ("serve",),
    ) -> None:
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            port = unused.getsockname()[1]
        self.url, self.log, self._stopped = f"http://127.0.0.1:{port}", log, False
        arguments = [*command, model, *self._arguments, *arguments]
        env = {**os.environ, **PRIVATE, **self._env, **(env or {})}
        if backend is not None:
            name, settings = (backend, {}) if isinstance(backend, str) else ("nsa_rocm", backend)
            arguments.append(f"--attention-backend={name}")
            env[SETTINGS_VARIABLE] = json.dumps(settings)
        key = read_flags(arguments, {"key": "--api-key"})["key"] or env.get("VLLM_API_KEY")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._launch([*arguments, "--host", "127.0.0.1", "--port", str(port)], env)

    def _launch(self, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [self._python, "-m", self._module, *arguments],
                env=env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _KILL_GROUP_AT_END_OF_INPUT, str(self.process.pid)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        try:
            self._wait()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def _wait(self) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ServerError):
                return self.request("/health").close()
            time.sleep(0.2)
        lines = self.log.read_text(errors="replace").splitlines()
        causes = [line for line in lines if "Error: " in line and "WARNING" not in line]
        raise ServerError(
            "\n".join([f"the server did not start; {self.log} says:", *(causes[:3] or lines[-9:])])
        )

    def stop(self) -> None:
        """End the server, and then kill what is left of its process group."""
        if self._stopped:  # by now its id may be another's
            return
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self._watchdog.kill()
        self._watchdog.communicate()
        self.process.communicate()
        self._stopped = True

    def request(self, path: str, body: object = None, **options: Any) -> requests.Response:
        """POST `body` as JSON, or GET if there is none. `options` are those of requests."""
        method = "GET" if body is None else "POST"
        options.setdefault("timeout", _TIMEOUT_SECONDS)
        with requests.Session() as session:
            session.trust_env = False  # a proxy from the environment must not get local requests
            session.headers.update(self.headers)
            try:
                response = session.request(method, self.url + path, json=body, **options)
            except requests.RequestException as error:
                raise self._error(f"stopped answering: {error}") from None
        if not response.ok:
            problem = f"refused a request to {path}: {response.text} [{response.status_code}]"
            raise RefusedError(str(self._error(problem)), response)
        return response

    def post(self, path: str, body: object, **options: Any) -> Any:
        """Make a request, and decode the JSON of its response."""
        return self.request(path, body, **options).json()

    def _error(self, problem: str) -> ServerError:
        return ServerError(f"the server {problem} (see {self.log})")

    def max_length(self) -> int:
        """The most tokens that a request may have, prompt and output together."""
        return self.post("/v1/models", None)["data"][0]["max_model_len"]

    def generate(self, prompt: list[int], count: int) -> Reply:
        """Generate `count` tokens greedily."""
        if len((reply := self._generate(prompt, count)).tokens) != count:
            raise self._error("cut an answer short")
        return reply

    def force(self, prompt: list[int], tokens: list[int], top: int) -> Reply:
        """Decode `tokens` whatever the model predicts, and get its `top` logprobs at each step.

        This is teacher forcing, but through decode steps. It needs a server from `for_eval`.
        """
        if (reply := self._generate(prompt, len(tokens), tokens, top)).tokens != tokens:
            raise self._error("did not follow the text")
        return reply

    @classmethod
    def read_eval_arguments(cls, arguments: Sequence[str]) -> ModelOptions:
        """Read the user's arguments for `serve`, and refuse those that the evaluation sets."""
        ours = "--attention-backend", "--host", "--port", *cls._eval_flags
        refuse_flags(arguments, dict.fromkeys(ours, "the evaluation sets it"))
        return cls.model_options(arguments)

    @classmethod
    def model_options(cls, arguments: Sequence[str]) -> ModelOptions:
        return ModelOptions(**read_flags(arguments, cls._model_flags))

    @classmethod
    @abstractmethod
    def for_eval(
        cls, model: str, arguments: list[str], log: Path, backend: Backend, longest: int, top: int
    ) -> Self:
        """Start a server for requests of up to `longest` tokens. With `top`, it can `force`."""

    @classmethod
    def for_rendering(cls, model: str, arguments: list[str], log: Path) -> Self:
        """Start a server that can `render`."""
        return cls(model, arguments, log, backend={"sparse": "off"})

    @abstractmethod
    def render(self, body: Mapping[str, Any]) -> list[int] | None:
        """The prompt's tokens for one of OpenAI's requests, or None if it is found too long."""

    @staticmethod
    def env_for(baselines: Iterable[str]) -> dict[str, str]:
        """The variables that users set in order to run these backends of the engine's."""
        return {}

    @staticmethod
    @abstractmethod
    def capacity_arguments(requests: int, length: int) -> list[str]:
        """The arguments that give nearly all GPU memory to so many requests of that length."""

    @abstractmethod
    def _generate(
        self, prompt: list[int], count: int, forced: list[int] | None = None, top: int = 0
    ) -> Reply:
        """Send one request, with no time limit: on a CPU, a long prompt can outlast any."""

    @abstractmethod
    def stream(self, prompt: list[int], count: int) -> requests.Response:
        """Generate `count` tokens greedily, as server-sent events."""

    @abstractmethod
    def counts(self) -> Counts:
        """The counters' totals since start-up."""

    def sparse_queries(self) -> int:
        """How many queries have selected since start-up."""
        return self.counts().sparse_queries
