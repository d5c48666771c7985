"""Have a server turn the user's requests into tokens, and choose those to measure."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nsa_backend._tools.engines import RefusedError, Server
from nsa_backend._tools.limits import MAX_TURN_TOKENS, check_limit

from .conversations import Turn, answered_turns


class Entry(NamedTuple):
    """One request of the user's file, before a server has rendered it."""

    line: int
    name: str | float | None  # its `custom_id`
    body: str  # as JSON, which takes less memory than its objects
    max_tokens: int | None
    turn_ends: Sequence[int] = ()  # if it is to be replayed, the messages in each turn's prompt

    def new_tokens(self, steps: int) -> int:
        return min(self.max_tokens or steps, steps)


class Request(NamedTuple):
    """One request as tokens. Only a conversation has several turns."""

    line: int | None  # None for a conversation that was made of --text
    name: str | float | None
    turns: list[Turn]


@dataclass
class Requests:
    """The requests to measure, and the lines of those that were passed over on the way."""

    usable: list[Request] = field(default_factory=list)
    too_short: list[int] = field(default_factory=list)  # to select under any setting
    too_long: list[int] = field(default_factory=list)  # for the model


class Wanted(NamedTuple):
    requests: int
    new_tokens: int  # at most
    shortest: int  # the context at which some setting selects
    end_tokens: frozenset[int] = frozenset()


def _prompts(server: Server, entry: Entry, room: int) -> list[list[int]] | None:
    """The prompt of each turn, or None if one has more than `room` tokens."""
    whole, prompts = json.loads(entry.body) | {"max_tokens": 1}, []
    turns = [whole | {"messages": whole["messages"][:end]} for end in entry.turn_ends]
    for body in turns or [whole]:
        tokens = [] if body.get("prompt") in ("", []) else server.render(body)
        if tokens is None or len(tokens) > room:
            return None
        prompts.append(tokens)
    return prompts


def render_requests(
    server: Server, file: Path, entries: Iterable[Entry], wanted: Wanted
) -> Requests:
    """Render the entries of `file`, as far as the last one that is needed."""
    found, longest, held = Requests(), server.max_length(), 0
    for entry in entries:
        new_tokens = entry.new_tokens(wanted.new_tokens)
        try:
            prompts = _prompts(server, entry, longest - new_tokens)
        except RefusedError as error:
            problem = f"the server refuses it: {error.reason:.1000}"
            raise ValueError(f"{file}, line {entry.line}: {problem}") from None
        if prompts is None:
            found.too_long.append(entry.line)
        elif not prompts[-1] or len(prompts[-1]) + new_tokens <= wanted.shortest:
            found.too_short.append(entry.line)
        else:
            earlier = answered_turns(prompts, new_tokens, wanted.end_tokens)
            turns = [*earlier, Turn(prompts[-1], new_tokens)]
            found.usable.append(Request(entry.line, entry.name, turns))
            held += sum(len(turn.tokens) for turn in earlier)
            check_limit("the sum of the prompts of all turns", held, MAX_TURN_TOKENS)
        if len(found.usable) == wanted.requests:
            break
    if not found.usable:
        raise ValueError(
            f"{file} has no request to measure: {len(found.too_short)} are too short to select, "
            f"which takes {wanted.shortest} tokens, and {len(found.too_long)} are too long for "
            "the model"
        )
    return found
