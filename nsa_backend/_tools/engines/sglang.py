"""All that the tools know of `sglang serve`: its arguments, routes and counters.

SGLang cannot be told which tokens to generate, and reports logprobs only after a logit processor.
So ours, in `nsa_sglang._tools.follow`, sets every logit to the model's logprob, and the wanted
token's to `RAISED`. That token then wins, and the model's own logprobs can be worked back.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from requests import Response

from nsa_backend._serving.settings import SETTINGS_KEY

from .server import GREEDY, ON_ROCM, Backend, Counts, Reply, Server

RAISED = 1.0

# A pickle that only names the class, as SGLang's `to_str` would make it after a long import.
_FOLLOW = json.dumps({"callable": b"cnsa_sglang._tools.follow\nFollow\n.".hex()})


def before_raising(logprobs: Mapping[int, float], raised: int) -> dict[int, float]:
    """Recover the model's logprobs. Raising a token of p made the total e^RAISED + 1 - p."""
    log_total = RAISED - logprobs[raised]
    own = {token: logprob + log_total for token, logprob in logprobs.items() if token != raised}
    # That difference is good to about 1e-6, so an unlikely token is left among the unlisted.
    if (probability := math.exp(RAISED) + 1 - math.exp(log_total)) > 1e-4:
        own[raised] = math.log(probability)
    return own


class SglangServer(Server):
    baseline = "aiter" if ON_ROCM else "triton"
    _module = "sglang.cli.main"
    _env: ClassVar = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    _model_flags: ClassVar = {
        "tokenizer": "--tokenizer-path",
        "revision": "--revision",
        "trust_remote_code": "--trust-remote-code",
        "max_model_len": "--context-length",
        "hf_overrides": "--json-model-override-args",
    }
    _eval_flags = "--prefill-attention-backend", "--decode-attention-backend"

    @classmethod
    def for_eval(
        cls, model: str, arguments: list[str], log: Path, backend: Backend, longest: int, top: int
    ) -> Self:
        return cls(model, ["--enable-custom-logit-processor", *arguments], log, backend=backend)

    def render(self, body: Mapping[str, Any]) -> list[int]:
        if isinstance(prompt := body.get("prompt"), list):
            return prompt
        # This route would act on these keys, and the routes that generate ignore them.
        ignored = "add_generation_prompt", "add_special_tokens"
        return self.post("/tokenize", {k: v for k, v in body.items() if k not in ignored})["tokens"]

    @staticmethod
    def capacity_arguments(requests: int, length: int) -> list[str]:
        memory = "--mem-fraction-static=0.92", "--cuda-graph-backend-prefill=disabled"
        return [f"--max-running-requests={requests}", *memory]

    def _generate(
        self, prompt: list[int], count: int, forced: list[int] | None = None, top: int = 0
    ) -> Reply:
        sampling: dict[str, object] = {"max_new_tokens": count, **GREEDY}
        body: dict[str, object] = {"input_ids": prompt, "sampling_params": sampling}
        if forced:
            sampling["custom_params"] = {"tokens": forced, "raised": RAISED}
            body["custom_logit_processor"] = _FOLLOW
            body |= {"return_logprob": True, "top_logprobs_num": top}
        reply = self.post("/generate", body, timeout=None)
        tokens, facts = reply["output_ids"], reply["meta_info"]
        logprobs = [
            before_raising({entry: logprob for logprob, entry, _ in listed}, tokens[step])
            for step, listed in enumerate(facts["output_top_logprobs"] if forced else [])
        ]
        return Reply(len(prompt), facts["cached_tokens"], tokens, logprobs)

    def stream(self, prompt: list[int], count: int) -> Response:
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": count, **GREEDY}}
        return self.request("/generate", body | {"stream": True}, stream=True)

    def counts(self) -> Counts:
        replicas = self.post("/server_info", None)["internal_states"]
        return Counts.total(Counts.of(replica.get(SETTINGS_KEY, {})) for replica in replicas)
