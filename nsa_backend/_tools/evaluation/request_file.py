"""Read the user's own requests from JSONL: prompts, chat messages or OpenAI's batch format.

This checks what needs no server. What a request's prompt is, only the server can say.
"""

import json
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError

from nsa_backend._tools import limits
from nsa_backend._tools.output import note
from nsa_backend._tools.text import check_decoded, open_text

from .conversations import turn_ends
from .rendering import Entry

_NOT_JSONL = (
    "each line must be one whole request. Convert indented JSON with `jq -c .`, and a JSON array "
    "with `jq -c '.[]'`"
)
_MEDIA = re.compile("image|audio|video|file|embeds")
_CHOSEN_BY_EVAL = {"model", "stream", "stream_options"}
_CHOSEN_BY_EVAL |= {"min_tokens", "max_tokens", "max_completion_tokens"}
_COUNT = Field(None, description="a whole number of 1 or more")


class _Message(BaseModel):
    role: str
    content: Any = None


class _Request(BaseModel):
    """The keys that `eval` reads. Both engines read them with pydantic too, so `"12"` is 12."""

    custom_id: str | int | FiniteFloat | None = Field(description="a string or a finite number")
    prompt: list[int] | list[list[int]] | str | list[str] | None = Field(
        None, description="a string, a list of token ids, or a list of those"
    )
    messages: list[_Message] | None = Field(
        None, min_length=1, description="a list of objects, each with a role"
    )
    max_tokens: PositiveInt | None = _COUNT
    max_completion_tokens: PositiveInt | None = _COUNT


def _decode(text: str) -> tuple[_Request, dict[str, Any]]:
    """The keys of a line that `eval` reads, and the body to send to the server."""
    try:
        line = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error.msg}), and {_NOT_JSONL}") from None
    if not isinstance(line, dict):
        raise ValueError(f"it is not an object, and {_NOT_JSONL}")
    name, body = line.pop("custom_id", None), line.get("body", line)
    if not isinstance(body, dict):
        raise ValueError('"body" must be an object')
    body = {key: value for key, value in body.items() if not _is_missing(value)}
    try:
        request = _Request.model_validate(body | {"custom_id": name})
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise ValueError(f"{key} must be {_Request.model_fields[key].description}") from None
    return request, {key: value for key, value in body.items() if key not in _CHOSEN_BY_EVAL}


def _is_missing(value: object) -> bool:
    """A table that is saved as JSONL has null, or NaN, in the columns that a row lacks."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _prompts(given: Any, vocabulary: int) -> list[str | list[int]]:
    """The prompts of a completion request, which may have several."""
    prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    for ids in (prompt for prompt in prompts if isinstance(prompt, list)):
        if not all(0 <= token < vocabulary for token in ids):
            raise ValueError(f"this model's token ids are from 0 to {vocabulary - 1}")
    limits.check_limit("the number of its prompts", len(prompts), limits.MAX_PROMPTS_IN_A_LINE)
    return prompts


def _refuse_media(messages: list[_Message]) -> None:
    """Refuse images and the like here, since a server would fetch them."""
    for message in messages:
        for part in message.content if isinstance(message.content, list) else ():
            if isinstance(part, dict):  # with no type, a part is known by its keys
                kinds = [str(part.get("type")), *(key for key in part if part[key] is not None)]
                if kind := next(filter(_MEDIA.search, kinds), None):
                    raise ValueError(f"only text can be evaluated, and a message has {kind:.40}")


def _parse(number: int, text: str, vocabulary: int, by_turn: bool) -> list[Entry]:
    request, body = _decode(text)
    if (request.prompt is None) == (request.messages is None):
        raise ValueError('expected either "prompt" or "messages"')
    if request.messages:
        _refuse_media(request.messages)
        bodies = [body]
    else:
        bodies = [body | {"prompt": prompt} for prompt in _prompts(request.prompt, vocabulary)]
    ends = turn_ends(body.get("messages", [])) if by_turn else []
    if by_turn and not ends:
        raise ValueError('a conversation needs "messages", with one from the user')
    most = request.max_completion_tokens or request.max_tokens
    encode = partial(json.dumps, ensure_ascii=False, allow_nan=False)
    return [Entry(number, request.custom_id, encode(each), most, ends) for each in bodies]


def read_entries(
    file: Path, encoding: str | None, vocabulary: int, by_turn: bool = False
) -> list[Entry]:
    """Read the file once, so that it may be a pipe, and check every line up to the limits."""
    entries, size = [], 0
    with open_text(file, encoding) as stream:
        lines = iter(partial(stream.readline, limits.MAX_LINE_SIZE + 1), "")
        for number, line in enumerate(lines, 1):
            if number > limits.MAX_LINES or (size := size + len(line)) > limits.MAX_FILE_SIZE:
                note(f"Read the first {number - 1} lines of {file}: the rest is over the limit.")
                break
            try:
                limits.check_limit("its length", len(line), limits.MAX_LINE_SIZE)
                check_decoded("it", line, stream.encoding)
                if text := line.lstrip("\ufeff").strip():
                    entries += _parse(number, text, vocabulary, by_turn)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{file}, line {number}: {error}") from None
    if not entries:
        raise ValueError(f"{file} has no requests")
    return entries
