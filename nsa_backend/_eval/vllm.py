"""All that the evaluation knows of vLLM: its arguments, and one of its routes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from .._server import VllmServer
from .._settings import SETTINGS_KEY
from .divergence import TOP, Prediction
from .engine import OUR_BACKEND, Engine, Loading, Reply


class Vllm(Engine):
    package = "vllm"
    _loading_flags: ClassVar = {name: "--" + name.replace("_", "-") for name in Loading._fields}
    _reserved_flags = "--additional-config", "--max-logprobs"

    @classmethod
    def _launch(
        cls,
        model: str,
        arguments: list[str],
        settings: Mapping[str, object],
        longest: int,
        log: Path,
    ) -> VllmServer:
        ours = [f"--max-logprobs={TOP}", "--enable-trace-replay", "--enable-prompt-tokens-details"]
        ours += ["--additional-config", json.dumps({SETTINGS_KEY: settings})]
        if cls.read_arguments(arguments).max_model_len is None:
            ours.append(f"--max-model-len={longest}")
        return VllmServer(model, [OUR_BACKEND, *ours, *arguments], log)

    def _ask(self, prompt: list[int], count: int, forced: list[int] | None) -> Reply:
        sampling: dict[str, object] = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
        if forced:
            sampling |= {"trace_decode_token_ids": forced, "logprobs": self._top}
        reply = self._post(
            "/inference/v1/generate", {"token_ids": prompt, "sampling_params": sampling}
        )
        (choice,) = reply["choices"]
        predictions = [
            Prediction.of({entry["token_id"]: entry["logprob"] for entry in step["top_logprobs"]})
            for step in (choice["logprobs"]["content"] if forced else [])
        ]
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Reply(len(prompt), cached, choice["token_ids"], predictions)
