"""Tiny checkpoints with latent attention, and transformers' indexer with DSA's rounding."""

import json
import re
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from support.models import TINY, checkpoint, reference_logprobs

TOPK = 32
_noise = 0.0
SIZES = dict(kv_lora_rank=64, q_lora_rank=96, qk_nope_head_dim=128, qk_rope_head_dim=64)
SIZES |= dict(v_head_dim=128, num_key_value_heads=4)
EXPERTS = dict(n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1)
EXPERTS |= dict(moe_intermediate_size=64, first_k_dense_replace=2)  # so no layer has them
EXPERTS |= dict(topk_method="noaux_tc", scoring_func="sigmoid")
INDEXER = dict(index_topk=TOPK, index_n_heads=16, index_head_dim=128)
# DeepSeek-V3's attention, as one of 8 ranks has it.
REAL = dict(kv_lora_rank=512, q_lora_rank=1536, num_attention_heads=16, num_key_value_heads=16)
REAL |= dict(hidden_size=1024, max_position_embeddings=8192, dtype=torch.bfloat16)
KDA = dict(num_heads=2, head_dim=64, short_conv_kernel_size=4)
KDA |= dict(kda_layers=[1, 3], full_attn_layers=[2])
AS_SHIPPED = {
    "glm4_moe_lite": dict(mlp_layer_types=["dense", "sparse"], first_k_dense_replace=1),
    "glm_moe_dsa": dict(indexer_rope_interleave=True, index_topk_pattern="FS"),  # a shared top-k
    "hy_v4": dict(indexer_types=["full", "shared"], mlp_layer_types=["dense", "dense"])
    | dict(qk_nope_head_dim=192, v_head_dim=256, rms_norm_eps=1e-6),
    "kimi_linear": dict(linear_attn_config=KDA, num_hidden_layers=3, mla_use_nope=True)
    | dict(q_lora_rank=None),
}
# transformers reads the published names of these weights, and does not write them back.
PUBLISHED_NAMES = {
    "hy_v4": {
        r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre",
        r"hc_pre\.hc_head": "hc_head",
        r"mlp\.linear_gate": "mlp.gate_proj",
    },
    "kimi_linear": {r"block_sparse_moe\.(\w+_proj)": r"mlp.\1"},
}
MTP = {"method": "mtp", "num_speculative_tokens": 2}


def latent_checkpoint(folder, kind, **config):
    indexer = INDEXER if kind in ("deepseek_v32", "glm_moe_dsa", "hy_v4") else {}
    config = SIZES | EXPERTS | indexer | AS_SHIPPED.get(kind, {}) | config
    model = checkpoint(folder, kind, **config)
    _use_published_names(folder, kind)
    return model


def _use_published_names(folder, kind):
    if renamings := PUBLISHED_NAMES.get(kind):
        weights = load_file(file := folder / "model.safetensors")
        for saved, published in renamings.items():
            weights = {re.sub(saved, published, name): each for name, each in weights.items()}
        save_file(weights, file)


@torch.no_grad()
def with_mtp(folder, kind):
    """The head is the first layer, fed the embeddings alone. The second layer adds little."""
    model, size = latent_checkpoint(folder, kind, first_k_dense_replace=3), TINY["hidden_size"]
    model.get_input_embeddings().weight.normal_()
    for part in model.model.layers[1].mlp.down_proj, model.model.layers[1].self_attn.o_proj:
        part.weight *= 0.25
    model.save_pretrained(folder)
    _use_published_names(folder, kind)
    weights, first = load_file(file := folder / "model.safetensors"), "model.layers.0."
    head = {n.removeprefix(first): w.clone() for n, w in weights.items() if n.startswith(first)}
    if kind == "hy_v4":  # whose head has no hyper-connections
        head = {name: weight for name, weight in head.items() if not name.startswith("hc_")}
        head["final_layernorm.weight"] = torch.ones(size)
    else:
        head["shared_head.norm.weight"] = torch.ones(size)
        head["embed_tokens.weight"] = model.get_input_embeddings().weight.clone()
        head["shared_head.head.weight"] = model.lm_head.weight.clone()
    head |= {f"{norm}.weight": torch.ones(size) for norm in ("enorm", "hnorm")}
    head["eh_proj.weight"] = torch.eye(size, 2 * size)
    save_file(weights | {f"model.layers.2.{n}": w for n, w in head.items()}, file)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return model


def in_fp8(x):
    x = x * (1 + _noise * torch.randn_like(x))
    scale = (x.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


class _RoundingProducts(torch.overrides.TorchFunctionMode):
    """Rounds both factors of q . k, which is the indexer's product over 128 channels."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.matmul and arguments[0].shape[-1] == INDEXER["index_head_dim"]:
            arguments = in_fp8(arguments[0]), in_fp8(arguments[1].mT).mT
        return function(*arguments, **options or {})


def round_indexer(model):
    """DSA scores in fp8, and transformers leaves that out."""
    for layer in model.model.layers:
        if (indexer := getattr(layer.self_attn, "indexer", None)) is not None:

            def forward(*arguments, own=indexer.forward, **options):
                with _RoundingProducts():
                    return own(*arguments, **options)

            indexer.forward = forward
    return model


def assert_greedy_but_for_fp8(model, completions, tolerance=1e-3):
    """Each token and logprob is the model's, as it is or with noise of the size of float32's.

    Such noise can tip the rounding of the indexer's query or key, and so change the top-k.
    """
    torch.manual_seed(0)
    for completion in completions:
        tokens, logprobs = torch.tensor(completion.tokens), torch.tensor(completion.logprobs)
        matched = torch.zeros(len(tokens), dtype=torch.bool)
        for noise in 0.0, *[1e-5] * 24:
            with mock.patch(f"{__name__}._noise", noise):
                best = reference_logprobs(model, completion).max(-1)
            matched |= (best.indices == tokens) & ((best.values - logprobs).abs() <= tolerance)
            if matched.all():
                break
        assert matched.all()
