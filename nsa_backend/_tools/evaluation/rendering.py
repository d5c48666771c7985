"""Have a server turn the user's requests into tokens, and choose those to measure."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nsa_backend._tools.engines import RefusedError, Server

from .request_file import Entry


class Request(NamedTuple):
    line: int
    name: str | float | None  # its `custom_id`
    tokens: list[int]
    new_tokens: int  # at most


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


def _tokens(server: Server, file: Path, entry: Entry) -> list[int] | None:
    body = json.loads(entry.body)
    if body.get("prompt") in ("", []):
        return []
    try:
        return server.render(body | {"max_tokens": 1})
    except RefusedError as error:
        problem = f"the server refuses it: {error.reason:.1000}"
        raise ValueError(f"{file}, line {entry.line}: {problem}") from None


def render_requests(
    server: Server, file: Path, entries: Iterable[Entry], wanted: Wanted
) -> Requests:
    """Render the entries of `file`, as far as the last one that is needed."""
    found, longest = Requests(), server.max_length()
    for entry in entries:
        tokens = _tokens(server, file, entry)
        new_tokens = min(entry.max_tokens or wanted.new_tokens, wanted.new_tokens)
        if tokens is None or len(tokens) + new_tokens > longest:
            found.too_long.append(entry.line)
        elif not tokens or len(tokens) + new_tokens <= wanted.shortest:
            found.too_short.append(entry.line)
        else:
            found.usable.append(Request(entry.line, entry.name, tokens, new_tokens))
        if len(found.usable) == wanted.requests:
            break
    if not found.usable:
        raise ValueError(
            f"{file} has no request to measure: {len(found.too_short)} are too short to select, "
            f"which takes {wanted.shortest} tokens, and {len(found.too_long)} are too long for "
            "the model"
        )
    return found
