"""Read the user's own requests from JSONL: prompts, chat messages or OpenAI's batch format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError  # which comes with PyTorch


class Request(NamedTuple):
    line: int
    name: str | None  # its `custom_id`
    tokens: list[int]
    new_tokens: int  # at most


@dataclass
class Requests:
    """The requests to measure, and the lines of those that were passed over on the way."""

    usable: list[Request] = field(default_factory=list)
    too_short: list[int] = field(default_factory=list)  # to select under any setting
    too_long: list[int] = field(default_factory=list)  # for the model


class Limits(NamedTuple):
    requests: int
    new_tokens: int
    shortest: int  # the context at which some setting selects
    longest: int | None  # the model's, if it is known
    vocabulary: int


def _lines(file: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Bad bytes come as surrogates."""
    with file.open("rb") as start:
        encoding = encoding or json.detect_encoding(start.read(4))
    try:
        with file.open(encoding=encoding, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if text := line.lstrip("\ufeff").strip():
                    yield number, text
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"cannot read {file} as {encoding}: {error}") from None


def _as_served(message: Any) -> dict[str, Any]:
    """A message as an engine gives it to a chat template: plain text, and parsed tool calls."""
    if not (isinstance(message, dict) and "role" in message):
        raise ValueError("each message must be an object with a role")
    if isinstance(content := message.get("content") or "", list):
        if other := {part["type"] for part in content} - {"text"}:
            raise ValueError(f"only text can be evaluated, and a message has {other.pop()}")
        content = "\n".join(part["text"] for part in content)
    for call in message.get("tool_calls") or ():
        if isinstance(arguments := call["function"].get("arguments"), str):
            call["function"]["arguments"] = json.loads(arguments or "{}")
    return message | {"content": content}


def _tokens(body: dict[str, Any], tokenizer: Any, vocabulary: int) -> list[int]:
    if ("prompt" in body) == ("messages" in body):
        raise ValueError('expected either "prompt" or "messages"')
    if "messages" in body:
        if tokenizer.chat_template is None:
            raise ValueError('the model has no chat template, so give a "prompt"')
        continues = bool(body.get("continue_final_message"))
        text = tokenizer.apply_chat_template(
            [_as_served(message) for message in body["messages"]],
            tools=body.get("tools"),
            add_generation_prompt=body.get("add_generation_prompt", not continues),
            continue_final_message=continues,
            tokenize=False,
            **body.get("chat_template_kwargs") or {},
        )
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if isinstance(prompt := body["prompt"], str):
        return tokenizer.encode(prompt, verbose=False)
    if not all(type(token) is int and 0 <= token < vocabulary for token in prompt):
        raise ValueError('"prompt" must be one string, or one list of this model\'s token ids')
    return list(prompt)


def _parse(number: int, text: str, tokenizer: Any, limits: Limits) -> Request:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError("it is not Unicode: give --encoding, such as cp1252") from None
    entry = json.loads(text)
    if not isinstance(entry, dict):
        entry = {"prompt" if isinstance(entry, str) else "messages": entry}
    body = entry.get("body", entry)
    most = body.get("max_completion_tokens") or body.get("max_tokens") or limits.new_tokens
    if type(most) is not int or most < 1:
        raise ValueError(f"max_tokens must be a whole number of 1 or more, not {most!r}")
    tokens = _tokens(body, tokenizer, limits.vocabulary)
    return Request(number, entry.get("custom_id"), tokens, min(most, limits.new_tokens))


def read_requests(file: Path, encoding: str | None, tokenizer: Any, limits: Limits) -> Requests:
    """Read as far as the last request that is needed."""
    found = Requests()
    for number, text in _lines(file, encoding):
        try:
            request = _parse(number, text, tokenizer, limits)
        except json.JSONDecodeError as error:
            raise ValueError(f"{file}, line {number}: it is not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError, TemplateError) as error:
            raise ValueError(f"{file}, line {number}: {error}") from None
        except (TypeError, LookupError, AttributeError) as error:
            problem = f"it is not shaped like one of OpenAI's requests ({error!r})"
            raise ValueError(f"{file}, line {number}: {problem}") from None
        length = len(request.tokens) + request.new_tokens
        if limits.longest is not None and length > limits.longest:
            found.too_long.append(number)
        elif length <= limits.shortest or not request.tokens:
            found.too_short.append(number)
        else:
            found.usable.append(request)
        if len(found.usable) == limits.requests:
            break
    if not found.usable:
        raise ValueError(
            f"{file} has no request to measure: {len(found.too_short)} are too short to select, "
            f"which takes {limits.shortest} tokens, and {len(found.too_long)} are too long for "
            "the model"
        )
    return found
