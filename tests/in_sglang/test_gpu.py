"""`sglang serve` on a GPU, with decode graphs, on random weights."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from in_vllm.test_serve_gpu import SELECTION, SHAPE, SPARSE, assert_within_rounding
from nsa_backend import SparseConfig
from nsa_backend._tools.evaluation.divergence import Prediction
from support.models import Completion, checkpoint, make_sparse, prompts, reference_logprobs

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

# A fixed cache size lets several servers share the GPU.
ARGUMENTS = ["--skip-tokenizer-init", "--enable-custom-logit-processor", "--max-total-tokens=32768"]
ARGUMENTS += ["--chunked-prefill-size=2048", "--max-running-requests=8"]
(TEXT,) = prompts(24, seed=9)
OTHERS = torch.tensor([token not in TEXT for token in range(512)])


def follow(server, batch):
    """The replies, if every prompt goes on with `TEXT`. They run side by side."""
    with ThreadPoolExecutor(len(batch)) as pool:
        return list(pool.map(partial(server.force, tokens=TEXT, top=512), batch))


def logprobs(replies):
    """[prompts, steps, tokens], of the tokens that are not in `TEXT`."""
    predictions = [map(Prediction.of, reply.logprobs) for reply in replies]
    steps = [[step.logprobs[OTHERS[step.tokens]] for step in each] for each in predictions]
    return torch.stack([torch.stack(each) for each in steps])


def expected(model, batch):
    steps = [reference_logprobs(model, Completion(prompt, TEXT, [])) for prompt in batch]
    return torch.stack(steps)[..., OTHERS]


def assert_graphs_replayed(server):
    assert "cuda graph: True" in server.log.read_text().split("Decode batch", 1)[1]


@pytest.mark.parametrize(
    ("kind", "dtype", "arguments"),
    [
        ("llama", torch.bfloat16, []),
        ("qwen3", torch.float16, []),
        ("llama", torch.bfloat16, ["--kv-cache-dtype=fp8_e4m3"]),
    ],
    ids=["llama", "qwen3", "fp8"],
)
def test_logprobs_are_the_peers_within_rounding(serve_sglang, tmp_path, kind, dtype, arguments):
    model = checkpoint(tmp_path, kind, dtype, **SHAPE).float().cuda()
    start = partial(serve_sglang, tmp_path, *ARGUMENTS, *arguments, "--decode-log-interval=8")
    servers = [start(backend=name, wait=False) for name in ("nsa_rocm", "triton")]
    batch = prompts(5000, 1, 300, 2049, 64)  # 5 requests pad a graph
    hit = [batch[0][:4500] + batch[2]]
    runs = [follow(server.__enter__(), batch) + follow(server, hit) for server in servers]
    assert runs[0][-1].cached >= 4096
    assert_graphs_replayed(servers[0])

    ours, baseline, truth = logprobs(runs[0]), logprobs(runs[1]), expected(model, batch + hit)
    assert_within_rounding(ours, baseline, truth, most=truth.std() / 5)


def test_sparse_decode_under_graphs(serve_sglang, tmp_path):
    """In bf16, rounding would change so many draws as to hide the approximation."""
    model = checkpoint(tmp_path, "qwen3", torch.float16, **SHAPE).float()
    server = serve_sglang(tmp_path, *ARGUMENTS, "--decode-log-interval=8", settings=SPARSE)
    batch = prompts(2040)  # generating completes a block
    ours = logprobs(follow(server, batch))
    assert server.sparse_queries() == len(TEXT) - 1
    assert_graphs_replayed(server)

    exact = expected(model, batch)
    make_sparse(model, SparseConfig(**SELECTION), 2040)
    # A near-tie may go either way in 16 bits, so single steps can differ.
    assert (ours - expected(model, batch)).abs().median() < (ours - exact).abs().median() / 3
