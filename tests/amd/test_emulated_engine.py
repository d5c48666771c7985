"""A real vLLM engine, whose attention runs as gfx942 or gfx950 code in the emulator."""

import pytest
import torch

from amd.test_emulated_methods import SPARSE_DECODE
from in_vllm.test_serve_gpu import assert_within_rounding, distance, expected, forced, logprobs
from support.emulator.device import TARGETS, working_variants
from support.emulator.engine import arguments_for, runs_of
from support.models import assert_greedy, checkpoint, complete, prompts

pytestmark = [pytest.mark.engine, pytest.mark.host, pytest.mark.compiles]

ARGUMENTS = ["--skip-tokenizer-init", "--max-model-len=1024"]
ARGUMENTS += ["--max-num-batched-tokens=256", "--max-num-seqs=4"]


def each_target(in_sweep):
    """Outside the sweep, each target runs one of the two tests."""
    sweep = {in_sweep: [pytest.mark.sweep]}
    targets = [pytest.param(arch, marks=sweep.get(arch, [])) for arch in TARGETS]
    return pytest.mark.parametrize("arch", targets)


def cache_sizes(runs):
    """The sizes of the storage that each write to the cache was given."""
    writes = [run.launch for run in runs if run.launch.key.variant == "write"]
    return {launch.arguments[0].base.storage_bytes for launch in writes}


def check_phases(server, arch, variants):
    """The server profiled under 2 GiB, and served over it with `variants` and no new compiling."""
    runs = runs_of(server)
    assert {run.launch.gpu.arch for phase in runs.values() for run in phase} == {arch}
    assert max(cache_sizes(runs["profiling"])) < 2 << 30 < min(cache_sizes(runs["serving"]))
    assert working_variants(runs["profiling"]) & {"decode", "sparse_decode"}
    assert working_variants(runs["serving"]) >= variants
    ready = {run.hash for run in runs["profiling"] + runs["warm-up"]}
    assert [run.launch for run in runs["serving"] if run.hash not in ready] == []


@each_target(in_sweep="gfx950")
def test_exact_gives_the_logprobs_of_transformers(serve, tmp_path, arch):
    """In bfloat16. The long prompt takes two chunks, and the last request hits its pages."""
    model = checkpoint(tmp_path, "qwen3", torch.bfloat16)
    server = serve(tmp_path, "--dtype=bfloat16", *ARGUMENTS, *arguments_for(arch))
    batch = prompts(400, 1, 65)
    completions = forced(server, batch) + forced(server, [batch[0][:300] + batch[2]])
    assert server.metric("vllm:prefix_cache_hits_total") >= 256
    check_phases(server, arch, {"write", "plan", "prefill", "decode", "merge"})

    in_bf16, truth = expected(model, completions), expected(model.float(), completions)
    assert_within_rounding(logprobs(completions), in_bf16, truth, most=truth.std() / 10)


@pytest.mark.sweep
@pytest.mark.parametrize("arch", TARGETS)
def test_an_fp8_cache_gives_the_logprobs_of_the_pytorch_path(serve, tmp_path, arch):
    """A short prompt reads the cache in place. Both chunks of the long one read a copy."""
    model = checkpoint(tmp_path, "qwen3", torch.bfloat16, num_key_value_heads=1)
    sizes = "--max-model-len=2048", "--max-num-batched-tokens=576"
    arguments = *ARGUMENTS, *sizes, "--dtype=bfloat16", "--kv-cache-dtype=fp8_e5m2"
    short, long, other = prompts(100, 1100, 65)
    completions = []
    for options in ["--num-gpu-blocks-override=256"], arguments_for(arch):
        server = serve(tmp_path, *arguments, *options)
        completions.append(forced(server, [short]) + forced(server, [other, long]))
    check_phases(server, arch, {"prefill", "place", "dequantize", "widened", "decode"})

    in_pytorch, ours = map(logprobs, completions)
    truth = expected(model.float(), completions[0])
    assert_within_rounding(ours, in_pytorch, truth, most=truth.std() / 3)
    assert distance(ours, in_pytorch) < distance(in_pytorch, truth) / 2


@each_target(in_sweep="gfx942")
def test_sparse_decode_gives_the_logprobs_of_the_pytorch_path(serve, tmp_path, arch):
    """In float32, since in 16 bits a draw that is tipped by rounding would hide smaller errors.

    The first request crosses the end of a block. With this seed, no token's chance is so near a
    power of two that the two paths draw differently.
    """
    model = checkpoint(tmp_path, "llama")
    selection = {"budget": 256, "local": 2, "exact_below": 0}
    settings = {"sparse": "decode", "exact_layers": 0, **selection}
    batch, completions = prompts(634, 400, seed=1), []
    for options in ["--num-gpu-blocks-override=64"], arguments_for(arch):
        server = serve(tmp_path, "--dtype=float32", *ARGUMENTS, *options, settings=settings)
        before = server.sparse_queries()
        completions.append(complete(server, batch, 12))
        assert server.sparse_queries() - before == 2 * 11
    check_phases(server, arch, SPARSE_DECODE | {"prefill"})

    in_pytorch, ours = completions
    assert [each.tokens for each in ours] == [each.tokens for each in in_pytorch]
    torch.testing.assert_close(logprobs(ours), logprobs(in_pytorch), atol=1e-3, rtol=0)
    with pytest.raises(AssertionError):  # selecting makes a difference
        assert_greedy(model, ours)
