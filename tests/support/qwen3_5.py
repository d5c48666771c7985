"""A tiny Qwen3.5, as its checkpoints ship: gated DeltaNet, attention, images and an MTP head."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from support.models import TINY, randomise

MARKS = {
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
}
IMAGE = MARKS["vision_start"] + MARKS["image"] + MARKS["vision_end"]
# `prompts` draws any token but the first three, so the marks come after its vocabulary.
WORDS = ["<pad>", "<bos>", "<eos>", *sorted(ByteLevel.alphabet())]
WORDS += [f"w{index}" for index in range(len(WORDS), TINY["vocab_size"])]
WORDS += MARKS.values()
TEMPLATE = (
    "{% for part in messages[0].content %}"
    f"{{{{ part.text if part.type == 'text' else '{IMAGE}' }}}}"
    "{% endfor %}"
)
TEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
_VISION |= {"out_hidden_size": TINY["hidden_size"], "num_position_embeddings": 16}


def save_processor(folder):
    """Its tokenizer makes a token of each byte."""
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={word: at for at, word in enumerate(WORDS)},
        merges=[],
        unk_token="<pad>",
        extra_special_tokens={f"{name}_token": mark for name, mark in MARKS.items()},
        **{f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos")},
    )
    pixels = {"shortest_edge": 32 * 32, "longest_edge": 256 * 256}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16, size=pixels),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(),
        chat_template=TEMPLATE,
    )
    processor.save_pretrained(folder)
    return processor


def _mtp_head(model):
    """The model's attention layer, fed the embeddings alone. transformers has no MTP head."""
    size = TINY["hidden_size"]
    layer = model.model.language_model.layers[1].state_dict()
    head = {f"layers.0.{name}": weight.clone() for name, weight in layer.items()}
    head["fc.weight"] = torch.eye(size, 2 * size)
    for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        head[f"{norm}.weight"] = torch.zeros(size)  # Qwen3.5 adds 1 to these
    return {f"mtp.{name}": weight for name, weight in head.items()}


@torch.no_grad()
def checkpoint(folder, kind="qwen3_5"):
    """The first layer adds little, so the head, which cannot foresee it, is often right."""
    torch.manual_seed(0)
    text = TINY | TEXT | (EXPERTS if kind == "qwen3_5_moe" else {}) | {"vocab_size": len(WORDS)}
    marks = {f"{name}_token_id": WORDS.index(mark) for name, mark in MARKS.items()}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=_VISION, **marks
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    randomise(model)
    text_model = model.model.language_model
    text_model.embed_tokens.weight.normal_()
    first = text_model.layers[0]
    first.linear_attn.A_log.fill_(-4.0)  # it forgets slowly, so that a wrong state shows
    for name, weight in first.named_parameters():
        if "down_proj" in name or "out_proj" in name:
            weight *= 0.25
    model.save_pretrained(folder)
    save_processor(folder)
    file = folder / "model.safetensors"
    save_file(load_file(file) | _mtp_head(model), file, {"format": "pt"})
    return model.eval()
