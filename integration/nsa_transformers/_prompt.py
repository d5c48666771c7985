"""Where the prompt of the running `generate` ends, since only the tokens after it are generated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class _Prompt:
    end: int | None = None  # in keys, padding included
    is_being_read: bool = False


_prompt: ContextVar[_Prompt | None] = ContextVar("nsa_rocm_prompt", default=None)


def generated_among(queries: int, keys: int) -> int | None:
    """How many of a step's last queries are past the prompt, or None if `generate` has not said."""
    if (prompt := _prompt.get()) is None:
        return None
    if prompt.is_being_read:  # a model may put tokens of its own before it, so the keys are counted
        prompt.end = keys
    return None if prompt.end is None else min(max(keys - prompt.end, 0), queries)


@contextmanager
def _continuing(prompt: _Prompt) -> Iterator[None]:
    token = _prompt.set(prompt)
    try:
        yield
    finally:
        _prompt.reset(token)


def with_a_prompt(generate: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Give each call its own prompt, since an assistant model's runs inside its target's."""
    with _continuing(_Prompt()):
        return generate(*given, **named)


def with_the_negative_prompt(
    predict: Callable[..., Any], guidance: Any, *given: Any, **named: Any
) -> Any:
    """Guidance runs the model on a second text. Its first pass reads that text's own prompt."""
    prompt = vars(guidance).setdefault("nsa_rocm_prompt", _Prompt())
    prompt.is_being_read = prompt.end is None
    with _continuing(prompt):
        return predict(guidance, *given, **named)


def reading_the_prompt(prefill: Callable[..., Any], *given: Any, **named: Any) -> Any:
    prompt = _prompt.get() or _Prompt()
    prompt.is_being_read = True
    try:
        return prefill(*given, **named)
    finally:
        prompt.is_being_read = False


def after_the_prompt(
    decode: Callable[..., Any], model: Any, input_ids: torch.Tensor, *given: Any, **named: Any
) -> Any:
    """Assisted decoding has no prefill: its first step holds the prompt and the first drafts."""
    if (prompt := _prompt.get()) is not None:
        wholes = () if model.config.is_encoder_decoder else ("attention_mask", "inputs_embeds")
        lengths = [named[name].shape[1] for name in wholes if named.get(name) is not None]
        prompt.end = max([input_ids.shape[1], *lengths])
    return decode(model, input_ids, *given, **named)
