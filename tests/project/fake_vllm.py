"""Stands in for vLLM in the processes that `eval` and `throughput` start. Its times are made up.

A copy of this file serves as each of `MODULES`. A token is a byte, so the server can read a
document and answer the question that ends it.
"""

import json
import math
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

MODULES = (
    "entrypoints/cli/main",
    "entrypoints/cli/launch",
    "benchmarks/datasets",
    "benchmarks/lib",
    "benchmarks/serve",
    "platforms",
    "utils/gc_utils",
)

TaskType = SimpleNamespace(GENERATION="generation")
endpoint_request_func = SimpleNamespace(StreamedResponseHandler=object)
current_platform = SimpleNamespace(get_device_name=lambda: "made-up GPU")


def freeze_gc_heap():
    pass


def SampleRequest(prompt, prompt_len, output_len):
    return prompt_len, output_len


async def benchmark(input_requests, **_):
    inputs, outputs = zip(*input_requests, strict=True)
    return {
        "failed": 0,
        "errors": [""] * len(inputs),
        "input_lens": inputs,
        "output_lens": outputs,
        "ttfts": [0.5] * len(inputs),
        "itls": [[0.125] * (count - 1) for count in outputs],
        "output_throughput": 8.0,
    }


def _answer(prompt):
    """The code that the prompt's question asks for, as tokens."""
    text = bytes(prompt).decode("latin-1")
    subject = re.search(r"\nAnswer: (The .* is)$", text)
    return list(re.search(rf"{subject[1]}( \d+\.)", text)[1].encode()) if subject else []


class Handler(BaseHTTPRequestHandler):
    sparse_queries, lock = 0, threading.Lock()

    def do_GET(self):
        metrics = 'vllm:num_preemptions_total{engine="0"} 0.0\n'
        self._send(metrics if self.path == "/metrics" else json.dumps({"data": [{"id": "model"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/collective_rpc":
            names = "sparse_queries", "eligible_queries", "sparse_heads"
            self._send(json.dumps({"results": [dict.fromkeys(names, Handler.sparse_queries)]}))
        else:
            self._send(json.dumps(self._generate(body["token_ids"], body["sampling_params"])))

    def _generate(self, prompt, sampling):
        count = sampling["max_tokens"]
        tokens = sampling.get("trace_decode_token_ids") or (_answer(prompt) + [32] * count)[:count]
        if any('"decode"' in argument for argument in sys.argv):
            with self.lock:
                Handler.sparse_queries += count - 1
        steps = [{"top_logprobs": [{"token_id": 0, "logprob": math.log(0.9)}]}] * count
        return {
            "choices": [{"token_ids": tokens, "logprobs": {"content": steps}}],
            "usage": {"prompt_tokens_details": {"cached_tokens": 0}},
        }

    def _send(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


def main():
    ThreadingHTTPServer.request_queue_size = 64
    port = int(sys.argv[sys.argv.index("--port") + 1])
    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    main()
