"""MLA and DSA in a real vLLM engine, as gfx942 or gfx950 code in the emulator."""

import pytest
import torch

from amd.test_emulated_engine import ARGUMENTS
from in_vllm.test_serve_gpu import assert_within_rounding, expected, forced, logprobs
from support import deepseek
from support.emulator.device import TARGETS, working_variants
from support.emulator.engine import arguments_for, runs_of
from support.models import complete, prompts

pytestmark = [pytest.mark.engine, pytest.mark.host, pytest.mark.compiles, pytest.mark.sweep]


def batches():
    """A lone token, prompts of both of MLA's forms beside decodes, and a prefix hit."""
    lone, short, long = prompts(1, 17, 70)
    return [lone], [short, long], [long[:66] + short]


def assert_nothing_compiled(server, variants):
    runs = runs_of(server)
    assert working_variants(runs["serving"]) >= variants
    ready = {run.hash for run in runs["profiling"] + runs["warm-up"]}
    assert [run.launch.key for run in runs["serving"] if run.hash not in ready] == []


@pytest.mark.parametrize("arch", TARGETS)
def test_mla_gives_the_models_logprobs_and_compiles_nothing(serve, tmp_path, arch):
    model = deepseek.latent_checkpoint(tmp_path, "deepseek_v3", dtype=torch.bfloat16)
    server = serve(tmp_path, "--dtype=bfloat16", *ARGUMENTS, *arguments_for(arch))
    completions = [each for batch in batches() for each in forced(server, batch)]
    assert_nothing_compiled(server, {"write", "mla", "mla_prefill"})

    in_bf16, truth = expected(model, completions), expected(model.float(), completions)
    assert_within_rounding(logprobs(completions), in_bf16, truth, most=truth.std() / 10)


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("kind", ["deepseek_v32", "hy_v4"])
def test_dsa_gives_the_models_logprobs_and_compiles_nothing(serve, tmp_path, kind, arch):
    """In float32, since in 16 bits a top-k that is tipped by rounding would hide smaller errors."""
    model = deepseek.round_indexer(deepseek.latent_checkpoint(tmp_path, kind))
    server = serve(tmp_path, "--dtype=float32", *ARGUMENTS, *arguments_for(arch))
    completions = [each for batch in batches() for each in complete(server, batch, 3)]
    assert_nothing_compiled(server, {"write", "index_write", "index_score", "token_topk", "dsa"})
    deepseek.assert_greedy_but_for_fp8(model, completions)
