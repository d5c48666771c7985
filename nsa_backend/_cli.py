"""The `nsa-rocm` command. Its help and its version import no tool, and so no PyTorch."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from ._tools.output import note, plain_lines

_TOOLS = {  # the module in `_tools`, and what it is for
    "doctor": ("doctor", "check the kernels' results on this machine"),
    "tune": ("tune", "time the kernel configs on this GPU, and keep the fastest"),
    "bench": ("bench", "time the kernels beside baselines"),
    "report": ("report", "put the results of doctor and bench in one file, to send to us"),
    "throughput": ("throughput", "time a served model on each backend"),
    "eval": ("evaluation", "measure what sparse attention does to a model's answers"),
    "inspect": ("inspection", "compile the kernels for AMD, and read their code"),
}
_NEED_NO_TOOL = {"-h", "--help", "--version"}


class _Parser(argparse.ArgumentParser):
    """A parser whose messages show the user's text as text."""

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        super().exit(status, message and plain_lines(message))


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _Parser(prog="nsa-rocm", description="Tools of the nsa_rocm backend.")
    parser.add_argument("--version", action="version", version=version("nsa-rocm"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, purpose) in _TOOLS.items():
        command = commands.add_parser(name, help=purpose)
        if not _NEED_NO_TOOL.intersection(arguments[:1]):
            tool = import_module(f"nsa_backend._tools.{module}")
            command.description = tool.__doc__
            tool.add_arguments(command)
            command.set_defaults(run=tool.run)

    options = parser.parse_args(arguments)
    from ._tools.engines import ServerError

    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the user's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return options.run(options)
    except (ValueError, OSError, ServerError) as error:
        parser.exit(2, f"nsa-rocm: {error}\n")
    except KeyboardInterrupt:
        note("nsa-rocm: interrupted")
        return 130
