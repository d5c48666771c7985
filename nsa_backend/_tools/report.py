"""Run `doctor` and `bench`, and put their results in one file to send with a bug report.

The file also has the versions and the tuning table. It has no prompt, and no environment variable.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from nsa_backend._core.files import read_json
from nsa_backend._triton import tuning

from .doctor import versions
from .output import check_outputs, note, show, write_json

FORMAT_VERSION = 1
_LAST_LINES = 40  # of a failed command's errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("nsa-rocm-report.json"),
        metavar="FILE",
        help="where to write the report (default: %(default)s)",
    )


def _run_tool(*arguments: str) -> dict[str, Any]:
    """Run a subcommand in a process of its own, so that its crash is reported too."""
    note(f"Running {arguments[0]}, which takes some minutes")
    command = [sys.executable, "-m", "nsa_backend", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="backslashreplace")
    return {
        "exit_code": done.returncode,
        "output": done.stdout.splitlines(),
        "errors": done.stderr.splitlines()[-_LAST_LINES:] if done.returncode else [],
    }


def _without_home(value: Any) -> Any:
    """The same JSON with `~` for the home folder, whose name is often the user's."""
    if isinstance(value, dict):
        return {key: _without_home(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_home, value))
    return value.replace(f"{Path.home()}/", "~/") if isinstance(value, str) else value


def run(options: argparse.Namespace) -> int:
    """Exits with 1 if either command failed. The file is written all the same."""
    if options.json.is_dir() or not os.access(options.json.resolve().parent, os.W_OK):
        raise ValueError(f"cannot write {options.json}")
    check_outputs([options.json], [tuning.table_path()])
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "versions": versions() | {"Python": platform.python_version(), "Linux": platform.release()},
        "tuning_table": tuning.to_document(tuning.user_table()),
        "doctor": _run_tool("doctor"),
    }
    write_json(options.json, _without_home(report))  # in case the benchmark hangs the machine
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "bench.json")
        report["bench"] = _run_tool("bench", "--json", str(results))
        report["bench"]["results"] = read_json(results) if results.exists() else None
    write_json(options.json, _without_home(report))

    failed = [name for name in ("doctor", "bench") if report[name]["exit_code"]]
    show(f"{' and '.join(failed)} failed." if failed else "doctor and bench passed.")
    show(f"Wrote {options.json}")
    return int(bool(failed))
