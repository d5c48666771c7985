"""Tiny dense models with draft heads that are often right, in the files that vLLM reads.

Each head is the model's first layer, or its MLP, fed the embeddings alone. The second layer, which
a head cannot foresee, adds little. Each function returns the model and its `--speculative-config`.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from support.models import draftable

DRAFTS = 3


def _predictable(folder, kind, **config):
    model = draftable(folder, kind, **config)
    model.model.layers[1].mlp.down_proj.weight.data *= 0.1
    model.save_pretrained(folder)
    return model, model.model.layers[0].state_dict(), model.config.hidden_size


def _save_head(folder, method, weights, model, **changes):
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    config = model.config.to_dict() | {"num_hidden_layers": 1} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return {"method": method, "model": str(folder), "num_speculative_tokens": DRAFTS}


def with_mtp(folder):
    """MiMo is Qwen2 with such a head in its checkpoint. Embeddings have norms near 1."""
    model, layer, size = _predictable(folder, "qwen2", num_nextn_predict_layers=1)
    head = {f"{name}_layernorm.weight": torch.ones(size) for name in ("token", "hidden", "final")}
    head["input_proj.weight"] = torch.eye(size, 2 * size).roll(size, 1) * size**-0.5
    weights = {f"model.mtp_layers.0.{name}": weight for name, weight in (head | layer).items()}
    save_file(load_file(folder / "model.safetensors") | weights, folder / "model.safetensors")
    config = model.config.to_dict() | {"architectures": ["MiMoForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    return model, {"method": "mtp", "num_speculative_tokens": DRAFTS}


def with_eagle(folder):
    """This head has no input norm, so its projections scale the embeddings."""
    model, layer, size = _predictable(folder, "llama")
    weights = {f"layers.0.{name}": layer[name] for name in layer if "input_layernorm" not in name}
    for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
        weights[name] = weights[name] * size**0.5
    weights["fc.weight"] = torch.eye(size, 2 * size)
    return model, _save_head(folder / "head", "eagle", weights, model)


def with_eagle3(folder):
    """Only attention can bring this head an embedding, so each token attends to itself."""
    model, layer, size = _predictable(folder, "llama")
    for each in model.model.layers:  # so it cannot foresee the model's attention either
        each.self_attn.o_proj.weight.data *= 0.1
    model.save_pretrained(folder)
    embeddings = torch.eye(size, 2 * size)
    for_queries = embeddings.view(2, -1, 2 * size).repeat_interleave(2, 0).flatten(0, 1)
    layer |= {
        "hidden_norm.weight": torch.ones(size),
        "self_attn.q_proj.weight": 3 * for_queries,
        "self_attn.k_proj.weight": embeddings,
        "self_attn.v_proj.weight": embeddings.clone(),
        "self_attn.o_proj.weight": for_queries[:, :size].T.contiguous() * size**-0.5 / 2,
    }
    weights = {f"layers.0.{name}": weight for name, weight in layer.items()}
    weights |= {"fc.weight": torch.zeros(size, size), "norm.weight": torch.ones(size)}
    inputs = {"eagle_aux_hidden_state_layer_ids": [1], "num_aux_hidden_states": 1}
    inputs["draft_vocab_size"] = model.config.vocab_size
    return model, _save_head(folder / "head", "eagle3", weights, model, **inputs)


HEADS = {"mtp": with_mtp, "eagle": with_eagle, "eagle3": with_eagle3}
