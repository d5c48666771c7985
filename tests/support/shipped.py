"""Today's families as they are served: tiny checkpoints, with the draft head that each ships.

Each function returns the model and its `--speculative-config`, or None if it has no head. Layer 1
is the one that attends to the whole context. A head sees only a token's embedding, and the
model's layers add little to that, so its drafts are often right.
"""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import qwen3_5
from support.families import FAMILIES
from support.models import TINY, checkpoint, randomise

_SIZE = TINY["hidden_size"]
_EMBEDDING_ALONE = torch.eye(_SIZE, 2 * _SIZE)
MTP = {"method": "mtp", "num_speculative_tokens": 2}


@torch.no_grad()
def _predictable(folder, kind, **config):
    model = checkpoint(folder, kind, **config)
    model.get_input_embeddings().weight.normal_()
    for name, weight in model.named_parameters():
        if "down_proj" in name or "out_proj" in name:
            weight *= 0.25
    model.save_pretrained(folder)
    return model


def qwen3_5_moe(folder):
    return qwen3_5.checkpoint(folder, "qwen3_5_moe"), MTP


def minimax_m2(folder):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "scoring_func": "sigmoid"}
    experts["use_routing_bias"] = True
    return checkpoint(folder, "minimax_m2", rotary_dim=TINY["head_dim"], **experts), None


def nemotron_h(folder):
    layers = {"layers_block_type": ["linear_attention", "full_attention", "moe"]}
    layers |= {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}
    layers |= {"mtp_layers_block_type": ["full_attention"]}
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
    experts = {"n_routed_experts": 4, "moe_intermediate_size": 64, "routed_scaling_factor": 2.5}
    experts["moe_shared_expert_intermediate_size"] = 64
    model = _predictable(folder, "nemotron_h", **layers, **mamba, **experts)
    head = {name: weight.clone() for name, weight in model.model.layers[1].state_dict().items()}
    head |= {f"{norm}.weight": torch.ones(_SIZE) for norm in ("enorm", "hnorm", "final_layernorm")}
    head["eh_proj.weight"] = _EMBEDDING_ALONE
    file = folder / "model.safetensors"
    head = {f"mtp.layers.0.{name}": weight for name, weight in head.items()}
    save_file(load_file(file) | head, file)
    return model, MTP


@torch.no_grad()
def gemma4(folder):
    """Its head has no cache, and reads the model's. It guesses that a token will be repeated."""
    text = FAMILIES["gemma3_text"] | {"global_head_dim": 128}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    model = checkpoint(folder, "gemma4_text", **text)
    for layer in model.model.layers:  # with no scale on its logits, noise would draw every token
        layer.self_attn.q_norm.weight /= 4
    model.save_pretrained(folder)
    config = transformers.Gemma4AssistantConfig(text_config=TINY | text, backbone_hidden_size=_SIZE)
    head = transformers.AutoModelForCausalLM.from_config(config)
    randomise(head)
    head.pre_projection.weight.copy_(10 * _EMBEDDING_ALONE)
    head.get_input_embeddings().weight.copy_(model.get_input_embeddings().weight)
    head.save_pretrained(folder / "head")
    return model, MTP | {"model": str(folder / "head")}


@torch.no_grad()
def gpt_oss(folder):
    """EAGLE 3. Only attention can bring this head an embedding, so each token attends to itself."""
    model = _predictable(folder, "gpt_oss", **FAMILIES["gpt_oss"] | {"num_local_experts": 4})
    sizes = TINY | {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes)
    layer = transformers.LlamaModel(config).layers[0].state_dict()
    layer |= {f"self_attn.{part}_proj.weight": _EMBEDDING_ALONE.clone() for part in "qkv"}
    layer |= {"self_attn.o_proj.weight": torch.eye(_SIZE), "hidden_norm.weight": torch.ones(_SIZE)}
    weights = {f"layers.0.{name}": weight for name, weight in layer.items()}
    weights |= {"fc.weight": torch.zeros(_SIZE, _SIZE), "norm.weight": torch.ones(_SIZE)}
    inputs = {"eagle_aux_hidden_state_layer_ids": [1], "num_aux_hidden_states": 1}
    (head := folder / "head").mkdir()
    save_file(weights, head / "model.safetensors")
    (head / "config.json").write_text(json.dumps(config.to_dict() | inputs))
    return model, MTP | {"method": "eagle3", "model": str(head)}


SHIPPED = {each.__name__: each for each in (qwen3_5_moe, minimax_m2, nemotron_h, gemma4, gpt_oss)}
