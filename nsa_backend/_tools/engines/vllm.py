"""All that the tools know of `vllm serve`: its arguments, routes and counters."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

from requests import Response

from nsa_backend._serving.settings import SETTINGS_KEY

from .server import (
    GREEDY,
    ON_ROCM,
    Backend,
    Counts,
    ModelOptions,
    RefusedError,
    Reply,
    Server,
    read_flags,
)

_USE_AITER = "VLLM_ROCM_USE_AITER"


class VllmServer(Server):
    baseline = "ROCM_ATTN" if ON_ROCM else "FLASH_ATTN"  # which vLLM chooses, unasked
    _module = "vllm.entrypoints.cli.main"
    _arguments = "--worker-extension-cls", "nsa_vllm.stats.WorkerStats"
    _env: ClassVar = {"VLLM_SERVER_DEV_MODE": "1"}  # which opens /collective_rpc
    _model_flags: ClassVar = {name: "--" + name.replace("_", "-") for name in ModelOptions._fields}
    _eval_flags = "--additional-config", "--max-logprobs"

    @classmethod
    def read_eval_arguments(cls, arguments: Sequence[str]) -> ModelOptions:
        """Also refuse a worker extension that lacks our counters, since vLLM takes only one."""
        name = read_flags(arguments, {"name": "--worker-extension-cls"})["name"]
        with suppress(ImportError, AttributeError):  # the server may find what this process cannot
            if name is not None and not hasattr(resolve_name(name), "nsa_rocm_stats"):
                raise ValueError(
                    "the evaluation sets --worker-extension-cls itself, to count sparse queries: "
                    f"leave it out, or derive {name} from nsa_vllm.stats.WorkerStats"
                )
        return super().read_eval_arguments(arguments)

    @classmethod
    def for_eval(
        cls, model: str, arguments: list[str], log: Path, backend: Backend, longest: int, top: int
    ) -> Self:
        ours = [f"--max-logprobs={top}", "--enable-trace-replay"] if top else []
        ours += ["--enable-scale-out", "--enable-prompt-tokens-details"]  # for `_generate`
        if not isinstance(backend, str):
            ours += ["--additional-config", json.dumps({SETTINGS_KEY: backend})]
        if cls.read_eval_arguments(arguments).max_model_len is None:
            ours.append(f"--max-model-len={longest}")
        return cls(model, [*ours, *arguments], log, backend=backend)

    @classmethod
    def for_rendering(cls, model: str, arguments: list[str], log: Path) -> Self:
        """Start vLLM's render server, which loads no weights."""
        return cls(model, arguments, log, command=("launch", "render"))

    def render(self, body: Mapping[str, Any]) -> list[int] | None:
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        try:  # the route refuses beam search, which changes no prompt
            reply = self.post(f"{route}/render", {**body, "use_beam_search": False})
        except RefusedError as error:
            if error.parameter in ("input_text", "input_tokens"):
                return None
            raise
        return (reply if "messages" in body else reply[0])["token_ids"]

    @staticmethod
    def env_for(baselines: Iterable[str]) -> dict[str, str]:
        """Turn AITER's kernels on if a baseline is AITER's. A value that the user set is kept."""
        if any(name.startswith("ROCM_AITER") for name in baselines) or _USE_AITER in os.environ:
            return {_USE_AITER: os.environ.get(_USE_AITER, "1")}
        return {}

    @staticmethod
    def capacity_arguments(requests: int, length: int) -> list[str]:
        sizes = f"--max-num-seqs={requests}", f"--max-model-len={length}"
        return [*sizes, "--gpu-memory-utilization=0.95"]

    def _generate(
        self, prompt: list[int], count: int, forced: list[int] | None = None, top: int = 0
    ) -> Reply:
        sampling: dict[str, object] = {"max_tokens": count, **GREEDY}
        if forced:
            sampling |= {"trace_decode_token_ids": forced, "logprobs": top}
        body = {"token_ids": prompt, "sampling_params": sampling}
        reply = self.post("/inference/v1/generate", body, timeout=None)
        (choice,) = reply["choices"]
        logprobs = [
            {entry["token_id"]: entry["logprob"] for entry in step["top_logprobs"]}
            for step in (choice["logprobs"]["content"] if forced else [])
        ]
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Reply(len(prompt), cached, choice["token_ids"], logprobs)

    def stream(self, prompt: list[int], count: int) -> Response:
        body = {"prompt": prompt, "max_tokens": count, "return_token_ids": True, **GREEDY}
        return self.request("/v1/completions", body | {"stream": True}, stream=True)

    def metric(self, name: str) -> float:
        """The sum of a Prometheus metric over its labels."""
        lines = self.request("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    def draft_counts(self) -> tuple[int, int]:
        """The draft tokens that have been verified, and those that were accepted."""
        name = "vllm:spec_decode_num_{}_tokens_total"
        return int(self.metric(name.format("draft"))), int(self.metric(name.format("accepted")))

    def counts(self) -> Counts:
        """Add up the workers' heads and keys, but not their queries, which they all see."""
        results = self.post("/collective_rpc", {"method": "nsa_rocm_stats"})["results"]
        workers = [Counts.of(stats) for stats in results]
        return Counts.total(workers)._replace(
            sparse_queries=max(worker.sparse_queries for worker in workers),
            eligible_queries=max(worker.eligible_queries for worker in workers),
            sharing_queries=max(worker.sharing_queries for worker in workers),
        )

    def counts_and_metrics(self) -> Counts:
        drafted, accepted = self.draft_counts()
        preemptions = int(self.metric("vllm:num_preemptions_total"))
        return self.counts()._replace(
            drafted_tokens=drafted, accepted_tokens=accepted, preemptions=preemptions
        )


class StandbyServer(VllmServer):
    """A server that imports vLLM when it is made, but leaves the GPU alone until `with`."""

    _module = "nsa_vllm._tools.standby"

    def __enter__(self) -> Self:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # it has died, and waiting for it will say why
            os.write(self.process.stdin.fileno(), b"\n")
        return super().__enter__()
