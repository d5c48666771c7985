"""The prompts of a point: random tokens, or passages of the user's text."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from nsa_backend._tools.engines.server import ModelOptions
from nsa_backend._tools.text import encode_parts, load_tokenizer, opening, read_and_preview

from .points import Point


class RandomPrompts(NamedTuple):
    vocabulary: int

    def of(self, point: Point) -> list[list[int]]:
        draw, tokens = random.Random(str(point)), range(self.vocabulary)
        return [draw.choices(tokens, k=point.input_tokens) for _ in range(point.requests)]


class Passages(NamedTuple):
    """A point's passages are spread evenly over the text. They overlap if it is short."""

    first: list[int]  # which the model's texts begin with
    tokens: list[int]

    @classmethod
    def read(
        cls,
        file: Path,
        encoding: str | None,
        model: str,
        loading: ModelOptions,
        points: Sequence[Point],
    ) -> Self:
        text, tokenizer = read_and_preview(file, encoding), load_tokenizer(model, loading)
        most = max(points, key=lambda point: point.input_tokens * point.requests)
        tokens = encode_parts(tokenizer, text.content, most.requests, 2 * most.input_tokens)
        for point in points:
            if (needed := point.input_tokens + point.requests) > len(tokens):
                raise ValueError(
                    f"the text has {len(tokens)} tokens, and the different prompts of "
                    f"{point} need {needed}"
                )
        return cls(opening(tokenizer), tokens)

    def of(self, point: Point) -> list[list[int]]:
        size = point.input_tokens - len(self.first)
        step = (len(self.tokens) - size) // point.requests
        starts = (nth * step for nth in range(point.requests))
        return [self.first + self.tokens[start : start + size] for start in starts]
