"""Seeded random checkpoints of the kinds that were trained sparse, with their reference models."""

import json

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from support import oracle_trained
from support.models import TINY, checkpoint, randomise


def naive_nsa(q, k, v, gates, config, scale):
    """The output and the blocks [length, kv_heads, count] of flash-linear-attention's naive ops.

    Its own pooling and window need a GPU, so PyTorch's stand in.
    """
    from fla.ops.nsa import naive

    size, q, k, v = config.block_size, q[None], k[None], v[None]
    k_means, v_means = (torch.stack([x.mean(1) for x in y.split(size, 1)], 1) for y in (k, v))
    blocks = naive.naive_nsa_topk(q, k_means, config.block_count, size, scale)
    out = gates[..., 0, None] * naive.naive_nsa_compression(q, k_means, v_means, size, scale)[0]
    out += gates[..., 1, None] * naive.naive_nsa_selection(q, k, v, blocks, size, scale)
    if config.window:
        band = torch.ones(len(gates), len(gates), dtype=torch.bool).tril().triu(1 - config.window)
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        window = F.scaled_dot_product_attention(*by_head, band, scale=scale, enable_gqa=True)
        out += gates[..., 2, None] * window.transpose(1, 2)
    return out[0], blocks[0]


def _sizes(rule):
    return dict(block_size=rule.block_size, block_counts=rule.block_count, window_size=rule.window)


def fla_checkpoint(folder, monkeypatch, rule, **config):
    """flash-linear-attention's own model, saved by it, with its GPU ops swapped for naive ones.

    The model attends by its attribute `rule`, as do the others here.
    """
    from fla.models.nsa import NSAConfig, NSAForCausalLM
    from fla.modules.rotary.ops import rotary_embedding_ref

    def attention(q, k, v, g_cmp, g_slc, g_swa, **_):
        gates = torch.stack([g_cmp[0], g_slc[0], g_swa[0]], -1)
        return naive_nsa(q[0], k[0], v[0], gates, model.rule, q.shape[3] ** -0.5)[0][None]

    def rotary(x, cos, sin, interleaved, **_):
        return rotary_embedding_ref(x, cos[: x.shape[1]], sin[: x.shape[1]], interleaved)

    def swiglu(gate, up, weight, bias):
        return F.linear(F.silu(gate) * up, weight, bias)

    monkeypatch.setattr("fla.layers.nsa.parallel_nsa", attention)
    monkeypatch.setattr("fla.modules.rotary.ops.rotary_embedding", rotary)
    monkeypatch.setattr("fla.modules.mlp.swiglu_linear", swiglu)
    torch.manual_seed(0)
    small = {"vocab_size": TINY["vocab_size"], "num_hidden_layers": 2, "fuse_norm": False}
    model = NSAForCausalLM(NSAConfig(**small | _sizes(rule) | config))
    randomise(model)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # biases and norms
                weight.add_(torch.randn_like(weight), alpha=0.2)
    model.save_pretrained(folder)
    model.rule = rule
    return model.eval()


def _use_oracle(model, rule, attend):
    """`attend` takes the attention module, and q, k and v as the oracle does."""

    def attention(module, query, key, value, mask, **_):
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        return attend(module, q, k, v).to(q.dtype)[None], None

    transformers.AttentionInterface.register(name := f"oracle_{id(model)}", attention)
    model.config._attn_implementation, model.rule = name, rule
    return model.float()


def minicpm_checkpoint(folder, rule, dtype=torch.float32, **config):
    """With its three scales at 1, MiniCPM is Llama, whose config needs no remote code."""
    model = checkpoint(folder, "llama", dtype, **config)
    saved = json.loads((folder / "config.json").read_text())
    saved |= {
        "architectures": ["MiniCPMForCausalLM"],
        "scale_emb": 1,
        "scale_depth": saved["num_hidden_layers"] ** 0.5,
        "dim_model_base": saved["hidden_size"],
        "sparse_config": dict(kernel_size=32, kernel_stride=16, block_size=64, use_nope=False),
    }
    for name in "topk", "init_blocks", "window_size", "dense_len":
        saved["sparse_config"][name] = getattr(rule, name)
    (folder / "config.json").write_text(json.dumps(saved))
    return _use_oracle(model, rule, lambda _, *qkv: oracle_trained.infllm(*qkv, model.rule))


_NSA_NAMES = {
    "embed_tokens": "embeddings",
    "self_attn": "attn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "mlp_norm",
}


def _gated_llama(folder, rule, dtype, **config):
    model = checkpoint(folder, "llama", dtype, **config)
    llama = model.config

    def keep_gates(module, _, inputs):
        module.gates = module.g_proj(inputs["hidden_states"][0]).sigmoid().unflatten(1, (-1, 3))

    for layer in model.model.layers:
        gating = torch.nn.Linear(llama.hidden_size, 3 * llama.num_attention_heads, bias=False)
        randomise(gating)
        layer.self_attn.g_proj = gating.to(dtype)
        layer.self_attn.register_forward_pre_hook(keep_gates, with_kwargs=True)
    return model, {name: getattr(llama, name) for name in TINY} | _sizes(rule)


def _with_nsa_oracle(model, rule):
    return _use_oracle(
        model, rule, lambda module, *qkv: oracle_trained.nsa(*qkv, module.gates, model.rule)
    )


def nsa_checkpoint(folder, rule, dtype=torch.float32, **config):
    """A Llama with gates, in flash-linear-attention's format, for hosts without that package."""
    model, saved = _gated_llama(folder, rule, dtype, **config)
    weights = {
        ".".join(_NSA_NAMES.get(part, part) for part in name.split(".")): weight
        for name, weight in model.state_dict().items()
    }
    save_file(weights, folder / "model.safetensors")
    saved["num_heads"] = saved.pop("num_attention_heads")
    saved["num_kv_heads"] = saved.pop("num_key_value_heads")
    saved |= {"model_type": "nsa", "architectures": ["NSAForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(saved))
    return _with_nsa_oracle(model, rule)


def llama_nsa_checkpoint(folder, rule, **config):
    """The same in the form of zen-E/NSA-1B, with remote code that must not run."""
    old_style = {"rope_theta": 500000.0, "rms_norm_eps": 1e-3}
    config |= old_style | {"tie_word_embeddings": True}
    model, saved = _gated_llama(folder, rule, torch.float32, **config)
    model.save_pretrained(folder)
    remote = {"AutoConfig": "remote.LlamaNSAConfig", "AutoModelForCausalLM": "remote.Model"}
    saved |= old_style | {"auto_map": remote, "hidden_act": "silu", "torch_dtype": "bfloat16"}
    saved |= {"model_type": "llama-nsa", "architectures": ["LlamaNSAForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(saved))
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    return _with_nsa_oracle(model, rule)
