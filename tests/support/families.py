"""The model families of docs/models.md, as tiny random checkpoints, and one check for a server."""

import torch

from nsa_backend import SparseConfig
from support.mixed_load import PROBE_ENV
from support.models import TINY, assert_greedy, checkpoint, complete, make_sparse, prompts

SELECTION = {"budget": 256, "local": 2, "exact_below": 0}
SETTINGS = {"sparse": "decode", "exact_layers": 1, **SELECTION}
IN_VLLM = ["--max-model-len=640", "--max-num-batched-tokens=128", "--max-num-seqs=4"]
IN_VLLM += ["--kv-cache-memory-bytes=64M", "--gpu-memory-utilization=0.05"]

_WIDE = {"hidden_size": 256}  # for the models that derive their head size, and ignore `head_dim`
_WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _WINDOWS | {"tie_word_embeddings": True}
_EXPERTS = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
_SMALL_EXPERTS = _EXPERTS | {"moe_intermediate_size": 64}
_SHARED_CACHES = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": _WINDOWS["layer_types"] * 2,
    "global_head_dim": 128,
    "vocab_size_per_layer_input": TINY["vocab_size"],
    "hidden_size_per_layer_input": 16,
}
FAMILIES = {
    "llama": {},
    "qwen2": _WIDE,
    "qwen2_moe": _WIDE | _SMALL_EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3": {},
    "qwen3_moe": _SMALL_EXPERTS,
    "mistral": {"sliding_window": None},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "hidden_act": "gelu_pytorch_tanh"},
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA | _SHARED_CACHES,
    "gpt_oss": _WINDOWS | _EXPERTS | {"swiglu_limit": 7.0},
    "phi3": _WIDE,
    "granite": _WIDE | {"attention_multiplier": 0.1},
    "glm4": {},
}


def serve_in_float32(serve, folder, *arguments, **options):
    """On a GPU, the Triton kernel of vLLM's experts would multiply float32 as TF32."""
    env = {}
    if torch.cuda.is_available():
        env = PROBE_ENV | {"TRITON_F32_DEFAULT": "ieee"}
        arguments = *arguments, "--worker-extension-cls=support.float32_worker.InFloat32"
    return serve(folder, "--dtype=float32", *arguments, env=env, **options)


def assert_exact_and_sparse(serve, folder, kind, *arguments):
    """The short requests are exact, and the long one selects in the second layer."""
    model = checkpoint(folder, kind, **FAMILIES[kind])
    server = serve(
        folder, "--skip-tokenizer-init", "--dtype=float32", *arguments, settings=SETTINGS
    )
    *short, long = complete(server, prompts(200, 5, 440), 6)
    assert_greedy(model, short)
    assert server.sparse_queries() == 5
    make_sparse(model, SparseConfig(**SELECTION), 440, layers=[1])
    assert_greedy(model, [long])
