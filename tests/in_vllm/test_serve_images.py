"""A model whose image tokens attend in both directions, in a real server on the CPU."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from support.images import ask, random_image
from support.models import TINY, assert_greedy, randomise

pytestmark = [pytest.mark.engine, pytest.mark.host]

MARKS = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
MARKS |= {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
WORDS = ["<pad>", "<bos>", "<eos>", "<unk>", *MARKS.values(), "<|video|>"]
WORDS += [f"w{index}" for index in range(len(WORDS), TINY["vocab_size"])]
TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|image|>' }}"
    "{% endfor %}"
)
IMAGE_TOKENS = 70  # the fewest that Gemma 4's processor allows


def save_processor(folder):
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        extra_special_tokens={f"{name}_token": mark for name, mark in MARKS.items()},
        **{f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")},
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=IMAGE_TOKENS),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=TEMPLATE,
        image_seq_length=IMAGE_TOKENS,
    )
    processor.save_pretrained(folder)
    return processor


def save_gemma4(folder):
    """Both kinds of layer have one shape, so vLLM can give them one metadata object."""
    text = TINY | dict(num_hidden_layers=4, global_head_dim=64, tie_word_embeddings=True)
    text |= dict(layer_types=2 * ["sliding_attention", "full_attention"], sliding_window=40)
    text |= dict(use_bidirectional_attention="vision", hidden_size_per_layer_input=0)
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, head_dim=16)
    vision |= dict(num_attention_heads=2, num_key_value_heads=2, position_embedding_size=64)
    config = transformers.Gemma4Config(
        text_config=text,
        vision_config=vision | {"default_output_length": IMAGE_TOKENS},
        video_token_id=WORDS.index("<|video|>"),
        **{f"{name}_token_id": WORDS.index(MARKS[name]) for name in MARKS if name != "eoa"},
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    randomise(model)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    "arguments", [[], ["--disable-hybrid-kv-cache-manager"]], ids=["two-groups", "one-group"]
)
def test_gemma4_sees_an_image_both_ways_in_its_windowed_layers_alone(serve, tmp_path, arguments):
    """The second image lies across the end of the first chunk, which must then end before it."""
    model, processor = save_gemma4(tmp_path), save_processor(tmp_path)
    sizes = "--max-num-batched-tokens=128", "--max-model-len=256", "--kv-cache-memory-bytes=64M"
    images_only = '--limit-mm-per-prompt={"image": 1, "video": 0, "audio": 0}'
    in_order = "--chat-template-content-format=openai"
    server = serve(tmp_path, "--dtype=float32", *sizes, images_only, in_order, *arguments)
    image = random_image(384, 384)
    for words in WORDS[20:25], WORDS[100:200]:
        before, after = " ".join(words), " ".join(WORDS[30:33])
        completion = ask(server, before, image, after)
        inputs = processor(images=image, text=before + MARKS["image"] + after, return_tensors="pt")
        assert completion.prompt == inputs.input_ids[0].tolist()
        assert_greedy(
            model,
            [completion],
            pixel_values=inputs.pixel_values,
            image_position_ids=inputs.image_position_ids,
            mm_token_type_ids=torch.nn.functional.pad(inputs.mm_token_type_ids, (0, 3)),
        )
