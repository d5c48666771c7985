"""Read the user's own requests from JSONL: prompts, chat messages or OpenAI's batch format.

This checks what needs no server. What a request's prompt is, only the server can say.
"""

import json
import math
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from nsa_backend._tools.limits import (
    MAX_FILE_SIZE,
    MAX_LINE_SIZE,
    MAX_LINES,
    MAX_PROMPTS_IN_A_LINE,
    check_limit,
)
from nsa_backend._tools.output import note
from nsa_backend._tools.text import ENCODING_ADVICE, open_text

from .conversations import turn_ends

_NOT_JSONL = (
    "the file must have one whole request on each line, and this is {}. Convert it with `jq -c {}`"
)
_ARRAY = _NOT_JSONL.format("a JSON array", "'.[]'")
_SPREAD = _NOT_JSONL.format("the start of one that has several", ".")
_MEDIA = re.compile("image|audio|video|file|embeds")
_CHOSEN_BY_EVAL = {"model", "stream", "stream_options"}
_CHOSEN_BY_EVAL |= {"min_tokens", "max_tokens", "max_completion_tokens"}


class Entry(NamedTuple):
    """One prompt of the file, before a server has rendered it."""

    line: int
    name: str | float | None  # its `custom_id`
    body: str  # as JSON, which takes less memory than its objects
    max_tokens: int | None


def _lines(file: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers, as far as the limits go."""
    number = size = 0
    with open_text(file, encoding) as stream:
        try:
            for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_SIZE + 1), ""), 1):
                if number > MAX_LINES or (size := size + len(line)) > MAX_FILE_SIZE:
                    note(
                        f"Read the first {number - 1} lines of {file}: the rest is over the limit."
                    )
                    return
                if len(line) > MAX_LINE_SIZE:
                    problem = f"it is over the limit of {MAX_LINE_SIZE} characters"
                    raise ValueError(f"{file}, line {number}: {problem}")
                if text := line.lstrip("\ufeff").strip():
                    yield number, text
        except UnicodeDecodeError as error:  # which comes for a whole buffer of lines
            number += 1 + error.object.count(b"\n", 0, error.start)
            problem = f"it is not {stream.encoding}. {ENCODING_ADVICE}"
            raise ValueError(f"{file}, line {number}: {problem}") from None


@cache
def _adapters() -> tuple[Any, Any]:
    """Readers of a count and of prompts. Both engines read those with pydantic, and bring it."""
    from pydantic import Field, TypeAdapter

    prompts = list[int] | list[list[int]] | str | list[str]
    return TypeAdapter(Annotated[int, Field(ge=1)]), TypeAdapter(prompts)


def _max_tokens(body: dict[str, Any]) -> int | None:
    for key in "max_completion_tokens", "max_tokens":
        if (most := body.get(key)) is not None:
            try:
                return _adapters()[0].validate_python(most)
            except ValueError:
                problem = f"{key} must be a whole number of 1 or more, not {most!r:.40}"
                raise ValueError(problem) from None
    return None


def _prompts(given: object, vocabulary: int) -> list[str | list[int]]:
    """The prompts of a completion request, which may have several."""
    try:
        found = _adapters()[1].validate_python(given)
    except ValueError:
        raise ValueError(
            '"prompt" must be a string, a list of token ids, or a list of those'
        ) from None
    is_one = isinstance(found, str) or not found or isinstance(found[0], int)
    prompts = [found] if is_one else found
    for ids in (prompt for prompt in prompts if isinstance(prompt, list)):
        if not all(0 <= token < vocabulary for token in ids):
            raise ValueError(f"this model's token ids are from 0 to {vocabulary - 1}")
    check_limit("the number of its prompts", len(prompts), MAX_PROMPTS_IN_A_LINE)
    return prompts


def _is_missing(value: object) -> bool:
    """A table that is saved as JSONL has null, or NaN, in the columns that a row lacks."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value


def _check_messages(messages: object) -> None:
    """Refuse media here, since a server would fetch them."""
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError('"messages" must be a list of objects, each with a role')
    for content in (message.get("content") for message in messages):
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict):  # with no type, a part is known by its keys
                kinds = [str(part.get("type")), *(key for key in part if part[key] is not None)]
                if kind := next(filter(_MEDIA.search, kinds), None):
                    raise ValueError(f"only text can be evaluated, and a message has {kind:.40}")


def _decode(text: str) -> dict[str, Any]:
    """The line's object. A bare string is a prompt, and a bare list of messages is a chat."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if text == "{":
            raise ValueError(_SPREAD) from None
        if text.startswith("[") and error.pos == len(text):
            raise ValueError(_ARRAY) from None
        raise ValueError(f"it is not valid JSON: {error.msg}, at column {error.colno}") from None
    if isinstance(value, list):
        if not any(map(_is_message, value)):
            raise ValueError(_ARRAY)
        return {"messages": value}
    return value if isinstance(value, dict) else {"prompt": value}


def _parse(number: int, text: str, vocabulary: int, by_turn: bool) -> list[Entry]:
    request = _decode(text)
    name, body = request.pop("custom_id", None), request.get("body", request)
    if isinstance(name, list | dict) or (isinstance(name, float) and not math.isfinite(name)):
        raise ValueError(f"custom_id must be a string or a finite number, not {name!r:.40}")
    if not isinstance(body, dict):
        raise ValueError('"body" must be an object')
    body = {key: value for key, value in body.items() if not _is_missing(value)}
    if ("prompt" in body) == ("messages" in body):
        raise ValueError('expected either "prompt" or "messages"')
    most = _max_tokens(body)
    body = {key: value for key, value in body.items() if key not in _CHOSEN_BY_EVAL}
    if "messages" in body:
        _check_messages(body["messages"])
        bodies = [body]
    else:
        bodies = [body | {"prompt": prompt} for prompt in _prompts(body["prompt"], vocabulary)]
    if by_turn and not turn_ends(body.get("messages", [])):
        raise ValueError('a conversation needs "messages", with one from the user')
    encode = partial(json.dumps, ensure_ascii=False, allow_nan=False)
    return [Entry(number, name, encode(each), most) for each in bodies]


def read_entries(
    file: Path, encoding: str | None, vocabulary: int, by_turn: bool = False
) -> list[Entry]:
    """Read the file once, so that it may be a pipe, and check every line."""
    entries = []
    for number, text in _lines(file, encoding):
        try:
            entries += _parse(number, text, vocabulary, by_turn)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}, line {number}: {error}") from None
    if not entries:
        raise ValueError(f"{file} has no requests")
    return entries
