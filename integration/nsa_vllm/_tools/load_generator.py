"""The load generator of `vllm bench serve`, in a process that is imported once for many runs.

The command itself would make its prompts with a tokenizer. These are token ids, and need none.
"""

import asyncio
import json
import math
import sys
import time
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any, ClassVar

from vllm.benchmarks.datasets import SampleRequest
from vllm.benchmarks.lib import endpoint_request_func
from vllm.benchmarks.serve import TaskType, benchmark
from vllm.platforms import current_platform
from vllm.utils.gc_utils import freeze_gc_heap

_COUNT_TOKENS = {"include_usage": True, "continuous_usage_stats": True}


class _Response(endpoint_request_func.StreamedResponseHandler):
    """Notes how many tokens have come with each message, since one message may hold several."""

    progress: ClassVar[list[list[tuple[float, int]]]] = []  # for each request

    def __init__(self) -> None:
        super().__init__()
        self._messages: list[tuple[float, int]] = []
        self.progress.append(self._messages)

    def add_chunk(self, chunk: bytes) -> list[str]:
        messages = super().add_chunk(chunk)
        for message in messages:
            if message.startswith("data: {") and (data := json.loads(message[5:])).get("choices"):
                self._messages.append((time.perf_counter(), data["usage"]["completion_tokens"]))
        return messages


async def _run(
    url: str, headers: dict[str, str], model: str, prompts: list[list[int]], point: dict[str, Any]
) -> dict[str, Any]:
    requests = [SampleRequest(prompt, len(prompt), point["output_tokens"]) for prompt in prompts]
    _Response.progress.clear()
    result = await benchmark(
        task_type=TaskType.GENERATION,
        endpoint_type="vllm",
        api_url=f"{url}/v1/completions",
        base_url=url,
        model_id=model,
        model_name=model,
        tokenizer=None,
        input_requests=requests,
        logprobs=None,
        request_rate=math.inf,
        burstiness=1.0,
        disable_tqdm=True,
        num_warmups=0,
        profile=False,
        selected_percentile_metrics=[],
        selected_percentiles=[],
        ignore_eos=True,
        goodput_config_dict={},
        max_concurrency=point["concurrency"],
        lora_modules=None,
        extra_headers=headers,
        extra_body={"temperature": point["temperature"], "stream_options": _COUNT_TOKENS},
        ready_check_timeout_sec=0,
    )
    return result | {"progress": _Response.progress}


def main(tool: Connection) -> None:
    """Describe the machine to the tool, and then run each load that it sends, until killed."""
    versions = {name: version(name) for name in ("nsa-rocm", "vllm", "torch")}
    tool.send({"device": current_platform.get_device_name(), "versions": versions})
    endpoint_request_func.StreamedResponseHandler = _Response
    freeze_gc_heap()
    while True:
        tool.send(asyncio.run(_run(*tool.recv())))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
