"""The text that prompts are made of: the user's file, or Python's own language reference."""

import unicodedata
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, Protocol

from .engines.server import ModelOptions
from .output import note

_UNICODE = [
    "ascii",
    "utf_8",
    "utf_16",
    "utf_16_le",
    "utf_16_be",
    "utf_32",
    "utf_32_le",
    "utf_32_be",
]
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
        odd = next((at for at, letter in enumerate(self.content) if not letter.isascii()), 0)
        return " ".join(self.content[max(0, odd - 20) : odd + 50].split())


def read_text(file: Path, encoding: str | None = None) -> Text:
    """Read a text file. Without `encoding` it must be Unicode: a code page cannot be told."""
    from charset_normalizer import from_bytes

    data = file.read_bytes()
    if encoding is None:
        if (match := from_bytes(data, cp_isolation=_UNICODE).best()) is None:
            raise ValueError(
                f"{file} does not look like plain text in Unicode. If it is text, give "
                "--encoding, such as cp1252"
            )
        encoding = match.encoding
    try:
        content = data.decode(encoding)
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"cannot read {file} as {encoding}: {error}") from None
    if "\0" in content:
        raise ValueError(f"{file} is not plain text in {encoding}: it has NUL characters")
    content = content.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Text(unicodedata.normalize("NFC", content).strip(), encoding)


def read_text_aloud(file: Path, encoding: str | None) -> Text:
    """Read the file of `--text`, and show the user how it was decoded."""
    text = read_text(file, encoding)
    advice = "" if encoding else " If that is garbled, give --encoding."
    note(f'Read {file} as {text.encoding}: "{text.sample()}".{advice}')
    return text


def check_text_options(file: Path | None, encoding: str | None) -> None:
    if file is None and encoding is not None:
        raise ValueError("--encoding is for the file of --text, and there is none")
