"""The lossless mode with images, M-RoPE and LoRA, in a real server on the CPU.

The output cannot show a fault in the drafts, but the acceptance does. Within the budget a draft is
exact, so if it has the right position, embedding and adapter, it is always accepted.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import transformers

from in_vllm import test_serve_images as gemma4
from in_vllm.test_serve_host import save_adapter
from in_vllm.test_serve_lossless import LOSSLESS, WITH_TOKENIZER, counts
from support import qwen3_5
from support.images import ask, random_image
from support.models import TINY, assert_greedy, complete, prompts, randomise

pytestmark = [pytest.mark.engine, pytest.mark.host]

ARGUMENTS = [*WITH_TOKENIZER, "--chat-template-content-format=openai"]
ARGUMENTS += ['--limit-mm-per-prompt={"image": 1, "video": 0, "audio": 0}']
NEW = 9  # the first token, and two rounds


@contextmanager
def accepting_every_draft(server):
    before = counts(server)
    yield
    drafted, accepted, _ = counts(server) - before
    assert accepted == drafted >= 2 * LOSSLESS["drafts"]


def save_qwen3_vl(folder):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    text = TINY | {"vocab_size": len(qwen3_5.WORDS)}
    text["rope_parameters"] = rope | {"mrope_interleaved": True}
    vision = dict(depth=2, hidden_size=64, intermediate_size=64, num_heads=2)
    vision |= dict(num_position_embeddings=16, deepstack_visual_indexes=[0])
    config = transformers.Qwen3VLConfig(
        text_config=text,
        vision_config=vision | {"out_hidden_size": TINY["hidden_size"]},
        **{f"{name}_token_id": qwen3_5.WORDS.index(mark) for name, mark in qwen3_5.MARKS.items()},
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    randomise(model)
    model.save_pretrained(folder)
    return model.eval()


def assert_greedy_on_image(model, completion, inputs):
    """`inputs` are the processor's, for the prompt."""
    assert completion.prompt == inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]
    inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, NEW - 1))
    assert_greedy(model, [completion], **inputs)


def test_drafts_have_their_requests_positions_and_adapters(serve, tmp_path):
    model, processor = save_qwen3_vl(tmp_path), qwen3_5.save_processor(tmp_path)
    changes = save_adapter(tmp_path / "adapter", model)
    lora = "--enable-lora", f"--lora-modules=tuned={tmp_path / 'adapter'}"
    server = serve(tmp_path, *ARGUMENTS, *lora, settings=LOSSLESS)
    image, text = random_image(192, 128), "Look. "

    with accepting_every_draft(server), ThreadPoolExecutor() as pool:  # they share their steps
        tuned = pool.submit(complete, server, prompts(70, 5), 2 * NEW, model="tuned")
        plain = pool.submit(complete, server, prompts(30), 2 * NEW)
        seeing = ask(server, text, image, text, max_tokens=NEW)
    inputs = processor(images=image, text=text + qwen3_5.IMAGE + text, return_tensors="pt")
    assert_greedy_on_image(model, seeing, dict(inputs))
    assert_greedy(model, plain.result())

    assert server.sparse_queries() == 0
    selecting = complete(server, prompts(440), 5, model="tuned")
    assert server.sparse_queries() > 0
    for module, change in changes.items():
        module.weight.data += change
    assert_greedy(model, tuned.result() + selecting)


@pytest.mark.sweep
def test_drafts_follow_an_image_whose_tokens_see_each_other(serve, tmp_path):
    model, processor = gemma4.save_gemma4(tmp_path), gemma4.save_processor(tmp_path)
    server = serve(tmp_path, *ARGUMENTS, settings=LOSSLESS)
    image, text = random_image(384, 384), " ".join(gemma4.WORDS[20:25])
    with accepting_every_draft(server):
        seeing = ask(server, text, image, text, max_tokens=NEW)
    inputs = processor(images=image, text=text + gemma4.MARKS["image"] + text, return_tensors="pt")
    names = "input_ids", "attention_mask", "pixel_values", "image_position_ids", "mm_token_type_ids"
    assert_greedy_on_image(model, seeing, {name: inputs[name] for name in names})
    words = [max(token, 20) for token in prompts(440)[0]]  # the first tokens mark images and audio
    assert_greedy(model, complete(server, [words], 5))
    assert server.sparse_queries() > 0
