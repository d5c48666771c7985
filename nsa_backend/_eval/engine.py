"""All that the evaluation knows of vLLM: its arguments, and one of its routes."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from .._server import Server, ServerError
from .._settings import SETTINGS_KEY
from .divergence import TOP, Prediction

PACKAGE = "vllm"
_RESERVED = ("--additional-config", "--attention-backend", "--host", "--port", "--max-logprobs")


class Loading(NamedTuple):
    """What the server's arguments say about reading the model."""

    tokenizer: str | None
    revision: str | None
    tokenizer_revision: str | None
    trust_remote_code: bool
    max_model_len: str | None
    hf_overrides: str | None


def read_arguments(arguments: Sequence[str]) -> Loading:
    parser = argparse.ArgumentParser("nsa-rocm eval ... --", add_help=False, allow_abbrev=False)
    for name in Loading._fields:
        action = "store_true" if name == "trust_remote_code" else "store"
        parser.add_argument("--" + name.replace("_", "-"), "--" + name, action=action)
    known, others = parser.parse_known_args(arguments)
    for argument in others:
        if (name := argument.replace("_", "-").split("=")[0].split(".")[0]) in _RESERVED:
            raise ValueError(f"the evaluation sets {name} itself: leave it out")
    return Loading(**vars(known))


class Reply(NamedTuple):
    tokens: list[int]
    predictions: list[Prediction]  # for each of the tokens, if they were forced
    prompt_positions: range  # those that were computed, and not found in the prefix cache
    decode_positions: range  # of the queries that decode steps ran


class Engine:
    def __init__(self, server: Server, vocabulary: int) -> None:
        self._server, self._top = server, min(TOP, vocabulary)

    def generate(self, prompt: list[int], count: int) -> Reply:
        """Greedily."""
        return self._ask(prompt, count)

    def force(self, prompt: list[int], tokens: list[int]) -> Reply:
        """Generate these tokens, one a step, whatever the model predicts."""
        reply = self._ask(prompt, len(tokens), trace_decode_token_ids=tokens, logprobs=self._top)
        if reply.tokens != tokens:
            raise ServerError(f"the server did not follow the text (see {self._server.log})")
        return reply

    def sparse_queries(self) -> int:
        return self._server.sparse_queries()

    def _ask(self, prompt: list[int], count: int, **more: object) -> Reply:
        sampling = {"max_tokens": count, "temperature": 0, "ignore_eos": True, **more}
        reply = self._post({"token_ids": prompt, "sampling_params": sampling})
        (choice,) = reply["choices"]
        predictions = [
            Prediction.of({entry["token_id"]: entry["logprob"] for entry in step["top_logprobs"]})
            for step in (choice["logprobs"]["content"] if more else [])
        ]
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        end, tokens = len(prompt), choice["token_ids"]
        return Reply(tokens, predictions, range(cached, end), range(end, end + len(tokens) - 1))

    def _post(self, body: object) -> Any:
        """With no time limit, unlike `Server.post`: on a CPU one long prompt can outlast any."""
        headers, log = {"Content-Type": "application/json"}, self._server.log
        try:
            with closing(HTTPConnection(self._server.url.removeprefix("http://"))) as connection:
                connection.request("POST", "/inference/v1/generate", json.dumps(body), headers)
                response = connection.getresponse()
                content = response.read().decode()
        except (OSError, HTTPException) as error:
            raise ServerError(f"the server stopped answering: {error} (see {log})") from None
        if response.status != 200:
            raise ServerError(f"the server refused a request: {content} (see {log})")
        return json.loads(content)


@contextmanager
def start(
    model: str,
    arguments: Sequence[str],
    settings: Mapping[str, object],
    longest: int,
    vocabulary: int,
    log: Path,
) -> Iterator[Engine]:
    """A server for requests of up to `longest` tokens."""
    ours = ["--attention-backend=nsa_rocm", f"--max-logprobs={TOP}", "--enable-trace-replay"]
    ours += ["--enable-prompt-tokens-details"]
    ours += ["--additional-config", json.dumps({SETTINGS_KEY: settings})]
    if read_arguments(arguments).max_model_len is None:
        ours.append(f"--max-model-len={longest}")
    with Server(model, [*ours, *arguments], log) as server:
        yield Engine(server, vocabulary)
