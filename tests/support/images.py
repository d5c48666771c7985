"""Chat requests that hold an image."""

import base64
import io

import numpy as np
from PIL import Image

from support.models import Completion


def random_image(width, height):
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)


def ask(server, before, image, after, **options):
    file = io.BytesIO()
    image.save(file, "png")
    picture = {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    content = [
        {"type": "text", "text": before},
        {"type": "image_url", "image_url": picture},
        {"type": "text", "text": after},
    ]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0}
    body |= {"ignore_eos": True, "logprobs": True, "return_token_ids": True}
    reply = server.post("/v1/chat/completions", body | options)
    (choice,) = reply["choices"]
    logprobs = [step["logprob"] for step in choice["logprobs"]["content"]]
    return Completion(reply["prompt_token_ids"], choice["token_ids"], logprobs)
