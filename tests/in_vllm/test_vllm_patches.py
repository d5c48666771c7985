"""A server that chose the backend stops without any patch that it needs, and no other does."""

import os
import re

import pytest
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor import Executor

from nsa_backend import _patching
from nsa_vllm._patches import ENTRIES, FOR_LAYERS_ON_THE_CPU, FOR_THE_CPU, PATCHES
from support import forked
from support.deepseek import latent_checkpoint
from support.draft_heads import with_mtp
from support.models import checkpoint
from support.patches import name_of, refusal_of, take_away

pytestmark = [pytest.mark.engine, pytest.mark.host]

SPARSE = {"sparse": "decode", "budget": 512, "exact_below": 0, "exact_layers": 0}


def through(connector, **extra):
    return {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": extra}


# The least that a user asks for to need each feature's patches: our settings, and a connector.
LATENT_KINDS = {"mla": "deepseek_v3", "dsa": "deepseek_v32"}  # each has a checkpoint of its own
LATENT_KINDS |= {"hy4": "hy_v4", "kimi_linear": "kimi_linear"}
NEEDED_BY = {
    "always": ({}, None),
    "selection": (SPARSE, None),
    "approximation": (SPARSE, None),
    "lossless": (SPARSE | {"sparse": "lossless"}, None),
    "head": (SPARSE | {"sparse": "lossless"}, None),  # and `start_without` adds a draft head
    **dict.fromkeys(LATENT_KINDS, ({}, None)),
    "offload": (SPARSE, through("OffloadingConnector", cpu_bytes_to_use=1 << 20)),
    "nixl": (SPARSE, through("NixlConnector")),
    "mori": (SPARSE, through("MoRIIOConnector")),
}
ROWS = [("always", patch) for patch in (*ENTRIES.values(), *FOR_THE_CPU)]
HAS_LAYER = {"KimiGatedDeltaNetAttention": "kimi_linear", "HYV4MLAAttention": "hy4"}
ROWS += [(HAS_LAYER[name], each) for name, rows in FOR_LAYERS_ON_THE_CPU.items() for each in rows]
ROWS += [(feature, patch) for (feature, _), patches in PATCHES.items() for patch in patches]


def start_engine(folder, settings=None, transfer=None, backend="nsa_rocm", create=None, **more):
    """The frontend, the core and the worker all start in this process."""
    arguments = EngineArgs(
        str(folder),
        attention_backend=backend,
        additional_config={"nsa_rocm": settings} if settings else {},
        kv_transfer_config=transfer and KVTransferConfig(**transfer),
        dtype="float32",
        skip_tokenizer_init=True,
        max_model_len=1024,
        kv_cache_memory_bytes=16 << 20,
        **more,
    )
    config = (create or EngineArgs.create_engine_config)(arguments)
    return LLMEngine(config, Executor.get_class(config), log_stats=False)


def start_without(folder, row):
    """If the target is the way to a config, the user has vLLM's new name for it."""
    (feature, patch), create = ROWS[row], EngineArgs.create_engine_config
    take_away(pytest.MonkeyPatch(), patch)
    is_gone = not hasattr(EngineArgs, "create_engine_config")
    more = {"speculative_config": with_mtp(folder)[1]} if feature == "head" else {}
    if kind := LATENT_KINDS.get(feature):
        latent_checkpoint(folder := folder / kind, kind)
    start_engine(folder, *NEEDED_BY[feature], create=create if is_gone else None, **more)


def start_untested(folder, backend):
    _patching.version = lambda _: "0.99.0"
    start_engine(folder, SPARSE, backend=backend)
    print("patched:", sorted(patch.target for patch in _patching._installed), flush=True)


def run(folder, function, *arguments, **variables):
    """The exit code and the log of a function above, in a process of its own."""
    checkpoint(folder, "qwen3")
    env = os.environ | variables
    process = forked.Process(f"{__name__}:{function}", (folder, *arguments), folder / "log", env)
    return process.wait(), (folder / "log").read_text()


@pytest.mark.parametrize("row", range(len(ROWS)), ids=[name_of(patch) for _, patch in ROWS])
def test_start_up_stops_without_the_target_of_a_patch(tmp_path, row):
    code, log = run(tmp_path, "start_without", row)
    assert code != 0 and re.search(refusal_of(ROWS[row][1]), log.splitlines()[-1]), log


def test_an_untested_release_is_refused_unless_allowed(tmp_path):
    code, log = run(tmp_path, "start_untested", "nsa_rocm")
    assert code != 0 and "set NSA_ROCM_ALLOW_UNTESTED=1" in log.splitlines()[-1]
    code, log = run(tmp_path, "start_untested", "nsa_rocm", NSA_ROCM_ALLOW_UNTESTED="1")
    assert code == 0 and "has not been tested with vLLM 0.99.0" in log


def test_another_backends_server_gets_only_the_entries_and_no_refusal(tmp_path):
    code, log = run(tmp_path, "start_untested", "TRITON_ATTN")
    assert code == 0, log
    expected = *ENTRIES.values(), *FOR_THE_CPU
    assert f"patched: {sorted(patch.target for patch in expected)}" in log
