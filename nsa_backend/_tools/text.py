"""The text that prompts are made of: the user's file, or Python's own language reference."""

import io
import json
import re
import unicodedata
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, Protocol

from .engines.server import ModelOptions
from .limits import MAX_FILE_SIZE
from .output import note

ENCODING_ADVICE = "If it is text, give --encoding, such as cp1252"
_LETTERS_IN_A_TOKEN = 8  # which is more than prose has


class Tokenizer(Protocol):
    """What is used of a transformers tokenizer."""

    bos_token_id: int | None
    eos_token_id: int | None

    def encode(
        self, text: str, add_special_tokens: bool = True, verbose: bool = True
    ) -> list[int]: ...

    def decode(self, token_ids: list[int]) -> str: ...

    def __len__(self) -> int: ...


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
    """The tokens of a short text, or `size` tokens from each of so many parts of a long one.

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

    def sample(self) -> str:
        """A short piece of the text in which a wrong encoding would show."""
        odd = match.start() if (match := re.search(r"[^\x00-\x7f]", self.content)) else 0
        return " ".join(self.content[max(0, odd - 20) : odd + 50].split())


def open_text(file: Path, encoding: str | None) -> io.TextIOWrapper:
    """Open a file or a pipe as text. Without `encoding`, it is Unicode by the rule of JSON."""
    data = file.open("rb")
    try:
        return io.TextIOWrapper(data, encoding or json.detect_encoding(data.peek()))
    except LookupError:
        data.close()
        raise ValueError(f"cannot read {file}: unknown encoding {encoding!r}") from None


def read_text(file: Path, encoding: str | None = None) -> Text:
    too_large = ValueError(f"{file} is over the limit of {MAX_FILE_SIZE >> 30} GiB: give a part")
    if file.stat().st_size > MAX_FILE_SIZE:
        raise too_large
    with open_text(file, encoding) as stream:
        try:
            content = stream.read(MAX_FILE_SIZE + 1)
        except UnicodeError as error:
            raise ValueError(
                f"cannot read {file} as {stream.encoding}: {error}. {ENCODING_ADVICE}"
            ) from None
    if len(content) > MAX_FILE_SIZE:  # a pipe has no size
        raise too_large
    if "\0" in content:
        raise ValueError(f"{file} has NUL characters in {stream.encoding}. {ENCODING_ADVICE}")
    content = unicodedata.normalize("NFC", content.removeprefix("\ufeff")).strip()
    return Text(content, stream.encoding)


def read_and_preview(file: Path, encoding: str | None) -> Text:
    """Read the file of `--text`, and show the user how it was decoded."""
    text = read_text(file, encoding)
    advice = "" if encoding else " If that is garbled, give --encoding."
    note(f'Read {file} as {text.encoding}: "{text.sample()}".{advice}')
    return text


def check_text_options(file: Path | None, encoding: str | None) -> None:
    if file is None and encoding is not None:
        raise ValueError("--encoding is for the file of --text, and there is none")
