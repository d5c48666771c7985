"""What the CPU platform offers beyond attention, and what it refuses."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from nsa_backend import SparseConfig
from nsa_backend._tools.engines.server import ServerError
from support import forked
from support.families import FAMILIES, SELECTION, SETTINGS
from support.models import assert_greedy, checkpoint, complete, make_sparse, prompts

pytestmark = [pytest.mark.engine, pytest.mark.host]

ARGUMENTS = ["--dtype=float32", "--skip-tokenizer-init", "--max-num-batched-tokens=128"]
ARGUMENTS += ["--max-model-len=256", "--kv-cache-memory-bytes=64M"]
RANK, TARGETS = 8, ["q_proj", "v_proj", "down_proj"]


def save_adapter(folder, model):
    """Save a random LoRA adapter, and return what it adds to each of the model's weights."""
    factors, changes = {}, {}
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in TARGETS:
            down = torch.randn(RANK, module.in_features) * module.in_features**-0.5
            up = torch.randn(module.out_features, RANK) * 0.2
            for letter, factor in ("A", down), ("B", up):
                factors[f"base_model.model.{name}.lora_{letter}.weight"] = factor
            changes[module] = up @ down
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return changes


def test_a_lora_adapter_equals_its_merged_weights(serve, tmp_path):
    model = checkpoint(tmp_path, "qwen3")
    changes = save_adapter(tmp_path / "adapter", model)
    lora = "--enable-lora", f"--lora-modules=tuned={tmp_path / 'adapter'}"
    server = serve(tmp_path, *ARGUMENTS, *lora)
    tuned = complete(server, prompts(150, 5), 4, model="tuned")
    assert_greedy(model, complete(server, prompts(150, 5), 4))
    for module, change in changes.items():
        module.weight.data += change
    assert_greedy(model, tuned)


@pytest.mark.parametrize(
    ("kind", "config", "option", "message"),
    [
        (
            "qwen3_moe",
            dict(num_experts=4, num_experts_per_tok=2),
            "--enable-lora",
            r"mixture-of-experts layers \(with LoRA\) need vLLM's GPU kernels",
        ),
        (
            "lfm2",
            dict(layer_types=["conv", "full_attention"], conv_dim=128),
            "--dtype=float32",
            r"state-space layers \(ShortConv\) need vLLM's GPU kernels",
        ),
        (
            "falcon_h1",
            dict(mamba_d_ssm=256, mamba_n_heads=8, mamba_d_state=16),
            "--dtype=bfloat16",
            r"state-space layers \(MambaMixer2\) .* pass --dtype float32",
        ),
    ],
    ids=["experts", "state-space", "bfloat16"],
)
def test_layers_that_need_a_gpu_are_refused_by_name(serve, tmp_path, kind, config, option, message):
    checkpoint(tmp_path, kind, **config)
    with pytest.raises(ServerError, match=message):
        serve(tmp_path, *ARGUMENTS, option)


def test_experts_and_sinks_with_prefix_caching(serve, tmp_path):
    """gpt-oss. The long request selects, and finds the short one's first pages in the cache."""
    model = checkpoint(tmp_path, "gpt_oss", **FAMILIES["gpt_oss"] | {"num_local_experts": 4})
    server = serve(tmp_path, *ARGUMENTS, "--max-model-len=640", settings=SETTINGS)
    assert_greedy(model, complete(server, prompts(200, 5), 4))
    selecting = complete(server, prompts(440), 4)
    assert server.metric("vllm:prefix_cache_hits_total") == 192
    assert server.sparse_queries() == 3
    make_sparse(model, SparseConfig(**SELECTION), 440, layers=[1])
    assert_greedy(model, selecting)


TRITON_FIRST = """
import sys
from transformers import LlamaForCausalLM
from vllm import LLM

sizes = dict(max_model_len=256, kv_cache_memory_bytes=16 << 20)
llm = LLM(sys.argv[1], dtype="float32", skip_tokenizer_init=True, **sizes)
print("started")
"""


def test_a_program_that_imported_triton_first_is_told_what_to_set(tmp_path):
    checkpoint(tmp_path, "qwen3")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = sys.executable, "-c", TRITON_FIRST, tmp_path
    done = subprocess.run(command, env=env | forked.ENV, capture_output=True, text=True)
    assert "set TRITON_INTERPRET=1" in done.stdout + done.stderr and "started" not in done.stdout
