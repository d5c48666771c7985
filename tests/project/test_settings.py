"""The settings and variables of docs/configuration.md, as the commands and vLLM read them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from .released import command, released, save_model

pytestmark = pytest.mark.usefixtures("scratch_folder")


def refusal(capsys, *arguments):
    assert command(*arguments) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("budget", 2048, 2000),
        ("prefill_budget", 4096, 4000),
        ("sink", 0, -1),
        ("local", 1, 0),
        ("exact_below", 0, -1),
        ("exact_layers", 0, -1),
        ("force_current_only", True, 1),
    ],
)
def test_each_setting_is_read_from_the_variable(key, good, bad, monkeypatch, capsys):
    """Settings are checked before the model's length is, so a long point stops the run."""
    is_nsa = key == "force_current_only"
    save_model(model_type="nsa" if is_nsa else "llama")
    run = "throughput", "model", "--points=64k:1:1", "--backends", "trained" if is_nsa else "all"
    monkeypatch.setenv("NSA_ROCM", json.dumps({key: good}))
    assert "model takes 8192" in refusal(capsys, *run)
    monkeypatch.setenv("NSA_ROCM", json.dumps({key: bad}))
    assert key in refusal(capsys, *run)


def test_two_layers_are_exact_by_default(capsys):
    """The other sizes' defaults are those of `SparseConfig`."""
    save_model(num_hidden_layers=2)
    options = "--lengths=2048", "--budgets=1024", "--documents=1", "--questions=1"
    assert "exact_layers 2" in refusal(capsys, "eval", "model", *options)


PAGES_GROW = """
import json, os, sys, torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.v1.kv_cache_interface import AttentionSpec

config = EngineArgs("model", attention_backend="nsa_rocm").create_engine_config()
backend = config.attention_config.backend.get_class()
spec = AttentionSpec(block_size=64, num_kv_heads=32, head_size=128, dtype=torch.bfloat16)

def grows(flag, variable):
    config.additional_config, os.environ["NSA_ROCM"] = flag, variable
    with set_current_vllm_config(config):
        return backend.customize_spec(spec).page_size_bytes > spec.page_size_bytes

given = json.loads(sys.argv[1])
print(json.dumps([[grows({"nsa_rocm": s}, ""), grows({}, json.dumps(s))] for s in given]))
"""


def run_python(*arguments, **variables):
    """In a new process that sees no GPU, and none of this project's variables but those given."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("NSA_ROCM")}
    env.pop("TRITON_INTERPRET", None)
    env |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", **variables}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.host
def test_vllm_takes_each_mode_from_its_flag_or_the_variable():
    """A sparse mode shows as larger pages, which hold the summaries."""
    save_model(architectures=["LlamaForCausalLM"])
    settings = [{}, *({"sparse": mode} for mode in ("auto", "off", "decode", "all"))]
    private = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    output = run_python("-c", PAGES_GROW, json.dumps(settings), **private)
    assert json.loads(output.splitlines()[-1]) == [[False] * 2] * 3 + [[True] * 2] * 2


@pytest.mark.slow
def test_the_variables_choose_the_interpreter_and_the_tuning_table():
    """The sample has one entry for the interpreter, for heads that no shipped check has."""
    table = released("tuning")
    for entry in table["entries"]:
        entry["triton"] = ".".join(triton.__version__.split(".")[:2])
    Path("table.json").write_text(json.dumps(table))
    doctor = "-m", "nsa_backend", "doctor", "--only=decode-h32-bf16"
    output = run_python(*doctor, NSA_ROCM_INTERPRET="1", NSA_ROCM_TUNING="table.json")
    assert "1 tuned launch configs from table.json" in output
    assert "(tuned)" in output and "PASS" in output


def test_the_default_tuning_table_is_under_the_config_home(monkeypatch, capsys):
    """`tune` checks its table first, and names one that is damaged."""
    for folder in "xdg/nsa-rocm", "home/.config/nsa-rocm":
        Path(folder).mkdir(parents=True)
        Path(folder, "tuning.json").write_text("damaged")
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("xdg").resolve()))
    monkeypatch.setenv("NSA_ROCM_TUNING", "")
    assert "no table" in refusal(capsys, "tune", "model")
    monkeypatch.delenv("NSA_ROCM_TUNING")
    assert "xdg/nsa-rocm/tuning.json" in refusal(capsys, "tune", "model")
    monkeypatch.delenv("XDG_CONFIG_HOME")
    assert "home/.config/nsa-rocm/tuning.json" in refusal(capsys, "tune", "model")
