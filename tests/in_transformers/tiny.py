"""Any architecture of transformers, shrunk from its default config, and inputs for it."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from support.models import prompts, randomise

_TASKS = (  # the first that has an architecture gives its class
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
)
CLASSES = {kind: name for task in reversed(_TASKS) for kind, name in task.items()}

_MOST_WEIGHTS, _MOST_PIXELS = 70_000_000, 384
_SIZES = {
    512: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size",
    128: "hidden_size d_model n_embd n_embed embed_dim emb_dim dim embedding_size hidden_dim "
    "word_embed_proj_dim out_hidden_size",
    64: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size",
    32: "head_dim d_kv d_head kv_channels q_lora_rank kv_lora_rank attention_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim",
    16: "sliding_window mamba_d_state mamba_chunk_size hidden_size_per_layer_input rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads "
    "decoder_attention_heads num_key_value_heads n_kv_heads num_kv_heads mamba_n_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads linear_num_heads",
    2: "num_experts_per_tok num_experts_per_token "
    "moe_topk moe_k top_k_experts encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups",
    0: "num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = "num_hidden_layers", "num_layers", "n_layer", "n_layers"
_HEAD_SIZES = "head_dim", "d_kv", "d_head", "kv_channels", "attention_head_dim"
_DERIVED = "out_features", "out_indices", "stage_names"  # from the depth
_KV_HEADS = "num_key_value_heads", "n_kv_heads", "num_kv_heads"
_HEADS = "num_attention_heads", "num_heads"

_MAMBA = {"mamba_d_head": 64, "mamba_n_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2, 3, 3],
        "partial_rotary_factor": 0.5,
    }
}
_CHANGES = {  # for the configs whose defaults do not run, or that no rule can shrink
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "chameleon": {"vocabulary_map": {"<image>": 300}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "esm": {"vocab_size": 512, "pad_token_id": 0},
    "esmc": {"vocab_size": 512},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 256},
    "glm4v_moe_text": _MROPE,
    "glm4v_text": _MROPE,
    "glm_image_text": _MROPE,
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "ministral": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 128},
}


def _shrunk(config, own_heads):
    """The arguments of a small config. With `own_heads`, it has two heads of its own size."""
    given = {name: value for name, value in config.to_dict().items() if name[0] != "_"}
    given = {name: value for name, value in given.items() if name not in _DERIVED}
    small = dict(given)
    for name, value in given.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            small[name] = _shrunk(part, own_heads)
        elif name in _SIZES and type(value) is int and not (own_heads and name in _HEAD_SIZES):
            small[name] = min(value, _SIZES[name])
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            small[name] = _token(name, value)
    heads = next((name for name in _HEADS if type(given.get(name)) is int), None)
    if heads and own_heads and type(given.get("hidden_size")) is int:
        small |= {heads: 2, "hidden_size": 2 * (given["hidden_size"] // given[heads])}
    for name in (name for name in _KV_HEADS if heads and type(given.get(name)) is int):
        small[name] = small[heads] // (2 if given[name] < given[heads] else 1) or 1
    if type(given.get("image_size")) is int and type(given.get("patch_size")) is int:
        small["image_size"] = min(given["image_size"], max(16 * given["patch_size"], 224))
    for depth in (name for name in _DEPTHS if type(given.get(name)) is int):
        lists = {
            name: value
            for name, value in given.items()
            if isinstance(value, list) and len(value) == given[depth] > 4
        }
        kept = _one_of_each_kind(lists, given[depth])
        small |= {name: [value[at] for at in kept] for name, value in lists.items()}
        small[depth] = len(kept)
        if isinstance(own := given.get("per_layer_config"), dict):
            by_depth = {int(at): value for at, value in own.items()}
            small["per_layer_config"] = {
                n: by_depth[at] for n, at in enumerate(kept) if at in by_depth
            }
    return small | _CHANGES.get(config.model_type, {})


def _token(name, value):
    """A special token's number, inside the vocabulary and outside the prompts."""
    if name == "pad_token_id":
        return value if value in (0, 1, 2) else 0
    return value if type(value) is int and value < 3 else 256 + sum(name.encode()) % 256


def _one_of_each_kind(lists, depth):
    """The first two layers, and the first of each other kind that the config lists."""
    kinds = [values for values in lists.values() if len(set(map(str, values))) <= 4]
    firsts = {values.index(value) for values in kinds for value in values}
    return sorted(firsts | set(range(min(depth, 2))))


def configs(kind):
    """Ways to shrink an architecture, as functions that give a new config."""
    # By name, since flash-linear-attention puts classes of its own in `CONFIG_MAPPING`.
    kind_of_config = getattr(transformers, auto.CONFIG_MAPPING_NAMES[kind])
    for own_heads in False, True:
        yield lambda own=own_heads: kind_of_config.from_dict(_shrunk(kind_of_config(), own))


def build(kind, config, attention):
    """The model, with the same random weights whichever its attention."""
    name = CLASSES[kind]
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config()
    if model_class.can_generate() and hasattr(config, "is_decoder"):
        config.is_decoder = not config.is_encoder_decoder
    if attention == "eager":
        with torch.device("meta"):
            size = model_class._from_config(config, attn_implementation=attention).num_parameters()
        if size > _MOST_WEIGHTS:
            raise ValueError(f"it still has {size} weights")
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation=attention, dtype=torch.float32)
    randomise(model)
    return model.eval()


def inputs_for(model):
    """Two rows of what the model reads. Of text, one is padded, and both pass the windows."""
    torch.manual_seed(0)
    config, takes = model.config, inspect.signature(model.forward).parameters
    main, inputs = model.main_input_name, {}
    if main == "input_ids" or ("input_ids" in takes and not config.is_encoder_decoder):
        ids = torch.tensor(prompts(24, 24)) % 250 + 3
        mask = torch.ones_like(ids)
        decodes = model.can_generate() and not config.is_encoder_decoder
        mask[1, slice(5) if decodes else slice(-5, None)] = 0
        inputs = {"input_ids": ids, "attention_mask": mask}
    vision = getattr(config, "vision_config", None)
    if main == "pixel_values" or (vision and "pixel_values" in takes and not model.can_generate()):
        size = getattr(vision or config, "image_size", None) or 64
        sides = (size, size) if isinstance(size, int) else size
        if max(sides) > _MOST_PIXELS:
            raise ValueError(f"its images are still of {sides}")
        inputs["pixel_values"] = torch.randn(2, getattr(config, "num_channels", 3), *sides)
    elif main == "input_values":
        inputs[main] = torch.randn(2, 4000)
    elif main == "input_features" and not inputs:
        frames = 2 * getattr(config, "max_source_positions", 32)
        inputs[main] = torch.randn(2, getattr(config, "num_mel_bins", 80), frames)
    return inputs
