"""The files that a server reads, which a tool must therefore not write to."""

from collections.abc import Iterator, Sequence
from os.path import isdir
from pathlib import Path

from nsa_backend._triton.tuning import table_path

_MODEL_FILES = "*config.json", "*.index.json", "*token*.json", "vocab.json", "params.json"


def served_files(model: str, arguments: Sequence[str]) -> Iterator[Path | None]:
    """The tuning table, whatever the arguments name, and a model's files in any folder of those."""
    yield table_path()
    for word in model, *arguments:
        path = Path(word.partition("=")[2] if word.startswith("-") else word)
        yield path
        if isdir(path):
            yield from (file for pattern in _MODEL_FILES for file in path.glob(pattern))
