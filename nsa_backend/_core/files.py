"""Read back a JSON file that one of the tools wrote."""

import json
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 16 << 20


def read_json(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_JSON_BYTES + 1)
    if len(data) > MAX_JSON_BYTES:
        raise ValueError(f"it is over the limit of {MAX_JSON_BYTES >> 20} MiB")
    return json.loads(data)  # unlike msgspec, json takes a BOM and UTF-16
