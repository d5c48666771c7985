"""Each family of docs/models.md that SGLang serves on this backend."""

import pytest
import torch
import transformers

from nsa_backend import SparseConfig
from support.families import FAMILIES, SELECTION, SETTINGS, assert_exact_and_sparse
from support.models import TINY, assert_greedy, complete, make_sparse, prompts, randomise

pytestmark = [pytest.mark.engine, pytest.mark.host, pytest.mark.sweep]


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind != "gemma4_text"])
def test_a_family(serve_sglang, tmp_path, kind):
    assert_exact_and_sparse(serve_sglang, tmp_path, kind, "--max-total-tokens=4096")


@torch.no_grad()
def save_gemma4(folder):
    """With a vision tower, as it ships."""
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, head_dim=16)
    vision |= dict(num_attention_heads=2, num_key_value_heads=2, position_embedding_size=64)
    text = TINY | FAMILIES["gemma4_text"]
    config = transformers.Gemma4Config(text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    randomise(model)
    for layer in model.model.language_model.layers:  # or noise would draw every token
        layer.self_attn.q_norm.weight /= 4
    model.save_pretrained(folder)
    return model.eval()


def test_gemma4(serve_sglang, tmp_path):
    """Its global layers have wider heads, and the last reads the cache of the other."""
    model = save_gemma4(tmp_path)
    arguments = "--max-total-tokens=4096", "--skip-tokenizer-init", "--language-model-only"
    server = serve_sglang(tmp_path, *arguments, settings=SETTINGS)
    *short, long = complete(server, prompts(200, 5, 440), 6)
    assert_greedy(model, short)
    assert server.sparse_queries() == 5
    make_sparse(model, SparseConfig(**SELECTION), 440, layers=[1, 3])
    # SGLang counts this model's positions from 1, which turns the keys and so changes their sketch.
    assert_greedy(model, [long], position_ids=torch.arange(1, 440 + 6)[None])
