"""How every tool prints text and tables, shows its progress and writes files."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

T = TypeVar("T")

PLAIN_PLOT: Any = {"text.parse_math": False, "text.usetex": False}
"""The settings under which matplotlib takes a `$` in the user's text as a letter."""

# Control codes, line separators, overrides of the writing direction, and lone surrogates.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object) -> str:
    """One line of text, with escapes in the place of whatever a terminal would act on."""
    return _NOT_TEXT.sub(lambda match: ascii(match[0])[1:-1], str(value))


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def format_table(rows: Iterable[Sequence[object]], columns: Sequence[str] = ()) -> str:
    """Lay out rows in columns, two spaces apart. A header is just the first row.

    `columns` gives the leading columns an alignment and, optionally, a least width: "<", ">12".
    The rest are aligned left. With widths, a table that is printed row by row still lines up.
    """
    table = Table(box=None, show_header=False, pad_edge=False)
    for spec in columns:
        table.add_column(
            justify="right" if spec[0] == ">" else "left", min_width=int(spec[1:] or 0)
        )
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    lines = Console(width=sys.maxsize, force_terminal=False).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def print_table(rows: Iterable[Sequence[object]], columns: Sequence[str] = ()) -> None:
    """Print `format_table` on stdout, and flush it."""
    print(format_table(rows, columns), flush=True)


def show(text: str) -> None:
    """Print results that may quote the user's text."""
    print(plain_lines(text), flush=True)


def note(message: str) -> None:
    """Tell the user what is happening. It goes to stderr, so that stdout holds only results."""
    print(plain_lines(message), file=sys.stderr, flush=True)


def progress(task: str, items: Iterable[T], total: int) -> Iterator[T]:
    """Yield `items`, with a progress bar on a terminal, or a line for each quarter in a log."""
    if sys.stderr.isatty():
        yield from tqdm(items, desc=plain(task), total=total)
        return
    for done, item in enumerate(items, 1):
        if 4 * done // total > 4 * (done - 1) // total:
            note(f"{task}: {done} of {total}")
        yield item


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path | None]) -> None:
    """Refuse to write to a file that is also read, under any name or through any link."""
    files = [file for file in inputs if file is not None and os.path.isfile(file)]
    for output in filter(os.path.isfile, outputs):
        if file := next(filter(output.samefile, files), None):
            raise ValueError(
                f"writing {output} would overwrite the input {file}: rename one of them"
            )


def write_json(path: Path, document: object, **options: Any) -> None:
    """Write JSON atomically: even after a crash, a reader finds the old file or the new, whole.

    A symbolic link is followed, not replaced. `options` are those of `json.dumps`.
    """
    text = json.dumps(document, indent=2, **options) + "\n"
    if path.exists() and not path.is_file():  # such as /dev/null, which must not be replaced
        path.write_text(text)
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".nsa-rocm-") as folder:
        with (draft := Path(folder, path.name)).open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
