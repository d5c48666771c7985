"""The text that prompts are made of: the user's file, or Python's own language reference."""

import codecs
import io
import json
import re
import unicodedata
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from .engines.server import ModelOptions
from .limits import MAX_FILE_SIZE, check_limit
from .output import note

Tokenizer = Any  # from transformers, which is imported only when one is loaded
_LETTERS_IN_A_TOKEN = 8  # which is more than prose has

codecs.register_error("nsa_rocm.nul", lambda error: ("\0", error.end))


def load_tokenizer(model: str, loading: ModelOptions) -> Tokenizer:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(
        loading.tokenizer or model,
        revision=loading.tokenizer_revision or loading.revision,
        trust_remote_code=loading.trust_remote_code,
    )


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def encode_parts(tokenizer: Tokenizer, text: str, parts: int, size: int) -> list[int]:
    """Tokenise a short text whole. Of a long one, take `size` tokens from each of its `parts`.

    A tokenizer takes about a hundred times its text in memory.
    """
    letters, stride = size * _LETTERS_IN_A_TOKEN, len(text) // parts
    if stride <= letters:
        return encode(tokenizer, text)
    tokens: list[int] = []
    for start in range(0, parts * stride, stride):
        own: list[int] = []
        for piece in range(start, start + stride, letters):
            own += encode(tokenizer, text[piece : min(piece + letters, start + stride)])
            if len(own) >= size:
                break
        tokens += own[:size]
    return tokens


def opening(tokenizer: Tokenizer) -> list[int]:
    """The token that this model's texts begin with, if it has one."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


@cache
def paragraphs() -> tuple[str, ...]:
    """The reference's paragraphs, a line each, without headings, tables, grammar or code."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    lines = (" ".join(block.split()) for block in blocks if "::=" not in block)
    prose = (line for line in lines if len(line) > 80 and line[0].isupper() and line[-1] == ".")
    return tuple(dict.fromkeys(line + "\n" for line in prose))


class Text(NamedTuple):
    content: str  # with "\n" for line ends, composed accents and no byte-order mark
    encoding: str


def open_text(file: Path, encoding: str | None) -> io.TextIOWrapper:
    """Open a file or a pipe, by default as Unicode. Bytes that do not decode are read as NUL."""
    data = file.open("rb")
    try:
        return io.TextIOWrapper(data, encoding or json.detect_encoding(data.peek()), "nsa_rocm.nul")
    except LookupError:
        data.close()
        raise ValueError(f"cannot read {file}: unknown encoding {encoding!r}") from None


def check_decoded(what: object, text: str, encoding: str) -> None:
    if "\0" in text:
        raise ValueError(
            f"{what} is not {encoding}. If it is text, give --encoding, such as cp1252"
        )


def read_text(file: Path, encoding: str | None = None) -> Text:
    check_limit(f"the size of {file}", file.stat().st_size, MAX_FILE_SIZE)
    with open_text(file, encoding) as stream:
        content = stream.read(MAX_FILE_SIZE + 1)
    check_limit(f"the size of {file}", len(content), MAX_FILE_SIZE)  # a pipe's is known only now
    check_decoded(file, content, stream.encoding)
    content = unicodedata.normalize("NFC", content.removeprefix("\ufeff")).strip()
    return Text(content, stream.encoding)


def read_and_preview(file: Path | None, encoding: str | None) -> Text | None:
    """Read the file of --text, if any, and show a piece in which a wrong encoding would be seen."""
    if file is None:
        if encoding is not None:
            raise ValueError("--encoding is for the file of --text, and there is none")
        return None
    text = read_text(file, encoding)
    odd = match.start() if (match := re.search(r"[^\x00-\x7f]", text.content)) else 0
    sample = " ".join(text.content[max(0, odd - 20) : odd + 50].split())
    advice = "" if encoding else " If that is garbled, give --encoding."
    note(f'Read {file} as {text.encoding}: "{sample}".{advice}')
    return text
