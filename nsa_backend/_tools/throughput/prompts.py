"""The prompts of a point: random tokens, or passages of the user's text."""

import random
from collections.abc import Callable, Sequence

from nsa_backend._tools.text import Tokenizer, encode_parts, opening

from .points import Point

Prompts = Callable[[Point], list[list[int]]]


def random_prompts(vocabulary: int, point: Point) -> list[list[int]]:
    draw, tokens = random.Random(str(point)), range(vocabulary)
    return [draw.choices(tokens, k=point.input_tokens) for _ in range(point.requests)]


def passages_of(text: str, tokenizer: Tokenizer, points: Sequence[Point]) -> Prompts:
    """Spread each point's prompts evenly over the text. They overlap if it is short."""
    most, first = (
        max(points, key=lambda each: each.input_tokens * each.requests),
        opening(tokenizer),
    )
    tokens = encode_parts(tokenizer, text, most.requests, 2 * most.input_tokens)
    for point in points:
        if (needed := point.input_tokens + point.requests) > len(tokens):
            raise ValueError(
                f"the text has {len(tokens)} tokens, and the prompts of {point} need {needed}"
            )

    def passages(point: Point) -> list[list[int]]:
        size = point.input_tokens - len(first)
        step = (len(tokens) - size) // point.requests
        return [first + tokens[nth * step : nth * step + size] for nth in range(point.requests)]

    return passages
