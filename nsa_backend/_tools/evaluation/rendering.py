"""Have a server turn the user's requests into tokens, and choose those to measure."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nsa_backend._tools.engines import RefusedError, Server
from nsa_backend._tools.limits import MAX_TURN_TOKENS, check_limit

from .conversations import Turn, answered_turns, turn_ends
from .request_file import Entry


class Request(NamedTuple):
    line: int | None  # None for a conversation that was made of --text
    name: str | float | None  # its `custom_id`
    turns: list[Turn]  # only a conversation has several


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
    by_turn: bool = False  # whether each request is a conversation to replay
    end_tokens: frozenset[int] = frozenset()


def _tokens(server: Server, file: Path, line: int, body: dict[str, Any]) -> list[int] | None:
    if body.get("prompt") in ("", []):
        return []
    try:
        return server.render(body | {"max_tokens": 1})
    except RefusedError as error:
        problem = f"the server refuses it: {error.reason:.1000}"
        raise ValueError(f"{file}, line {line}: {problem}") from None


def _bodies(entry: Entry, by_turn: bool) -> list[dict[str, Any]]:
    """The request that a client would send at each turn."""
    body = json.loads(entry.body)
    if not by_turn:
        return [body]
    return [body | {"messages": body["messages"][:end]} for end in turn_ends(body["messages"])]


def render_requests(
    server: Server, file: Path, entries: Iterable[Entry], wanted: Wanted
) -> Requests:
    """Render the entries of `file`, as far as the last one that is needed."""
    found, longest, held = Requests(), server.max_length(), 0
    for entry in entries:
        prompts = []
        for body in _bodies(entry, wanted.by_turn):
            prompts.append(tokens := _tokens(server, file, entry.line, body))
            if tokens is None or len(tokens) > longest:
                break
        rendered = [prompt for prompt in prompts if prompt is not None]
        new_tokens = min(entry.max_tokens or wanted.new_tokens, wanted.new_tokens)
        if tokens is None or max(map(len, rendered)) + new_tokens > longest:
            found.too_long.append(entry.line)
        elif not tokens or len(tokens) + new_tokens <= wanted.shortest:
            found.too_short.append(entry.line)
        else:
            earlier = answered_turns(rendered, new_tokens, wanted.end_tokens)
            turns = [*earlier, Turn(tokens, new_tokens)]
            found.usable.append(Request(entry.line, entry.name, turns))
            held += sum(len(turn.tokens) for turn in earlier)
            check_limit("the sum of the prompts of all --requests", held, MAX_TURN_TOKENS)
        if len(found.usable) == wanted.requests:
            break
    if not found.usable:
        raise ValueError(
            f"{file} has no request to measure: {len(found.too_short)} are too short to select, "
            f"which takes {wanted.shortest} tokens, and {len(found.too_long)} are too long for "
            "the model"
        )
    return found
