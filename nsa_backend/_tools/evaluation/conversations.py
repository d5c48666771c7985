"""Split a conversation into its turns, which `eval` sends one after another as an agent would.

Each turn finds the earlier ones in the prefix cache. So it attends to keys and values that sparse
attention computed turn by turn, and an error can build up.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from .tasks import Document


class Turn(NamedTuple):
    """One prompt. Without a recorded reply, the exact server writes up to `new_tokens`."""

    tokens: list[int]
    new_tokens: int
    reply: list[int] | None = None


def turn_ends(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The number of messages in each turn's prompt. A turn ends where the assistant is next."""
    roles = [message["role"] for message in messages]
    return [
        end
        for end, (role, following) in enumerate(pairwise([*roles, "assistant"]), 1)
        if role != "assistant" and following == "assistant" and "user" in roles[:end]
    ]


def until_end(tokens: list[int], end_tokens: Collection[int]) -> list[int]:
    """Cut a reply after its first end-of-text token."""
    ends = (count for count, token in enumerate(tokens, 1) if token in end_tokens)
    return tokens[: next(ends, None)]


def answered_turns(
    prompts: Sequence[list[int]], steps: int, end_tokens: Collection[int] = ()
) -> list[Turn]:
    """Make a turn of each prompt but the last. Its reply is how the next prompt continues it.

    A chat template may rewrite the earlier messages, and the next prompt is then no continuation.
    """
    turns = []
    for prompt, following in pairwise(prompts):
        added = following[len(prompt) :] if following[: len(prompt)] == prompt else []
        turns.append(Turn(prompt, steps, until_end(added[:steps], end_tokens) or None))
    return turns


def passage_as_turns(passage: Document, count: int) -> list[Turn]:
    """Reveal a passage in `count` equal parts. Each reply is the text that comes next."""
    tokens = passage.tokens
    prompts = [tokens[: len(tokens) * turn // count] for turn in range(1, count + 1)]
    return answered_turns([*prompts, tokens + passage.sequel], len(passage.sequel))
