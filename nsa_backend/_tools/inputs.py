"""What `eval` and `throughput` check of their model and environment before any server starts."""

import json
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from os.path import isdir
from pathlib import Path
from typing import Any

from nsa_backend._triton.tuning import table_path

from .engines.server import ModelOptions

_MODEL_FILES = "*config.json", "*.index.json", "*token*.json", "vocab.json", "params.json"


def require(extra: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise ValueError(f"this command needs {package}: install nsa-rocm[{extra}]")


def other_settings(text: str, source: str, varied: Sequence[str]) -> dict[str, Any]:
    """Read the settings that the user gives every server. The command sets the `varied` keys."""
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f'{source} takes an object such as {{"local": 512}}, not {text}')
    if keys := [key for key in varied if key in settings]:
        raise ValueError(f"this command sets {keys[0]!r} itself: take it out of {source}")
    return settings


def served_files(model: str, arguments: Sequence[str]) -> Iterator[Path | None]:
    """The files that a server may read, and that a tool must therefore not overwrite."""
    yield table_path()
    for word in model, *arguments:
        path = Path(word.partition("=")[2] if word.startswith("-") else word)
        yield path
        if isdir(path):
            yield from (file for pattern in _MODEL_FILES for file in path.glob(pattern))


def length_limit(config: Any, loading: ModelOptions) -> int | None:
    """The longest request that a model takes, or None if only the engine can work that out."""
    if loading.max_model_len is not None:
        return int(loading.max_model_len) if loading.max_model_len.isdecimal() else None
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if loading.hf_overrides or kind not in ("default", "llama3"):
        return None
    return getattr(config, "max_position_embeddings", None)
