"""The `nsa-rocm` command."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from ._tools import bench


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nsa-rocm", description="Tools of the nsa_rocm backend.")
    parser.add_argument("--version", action="version", version=version("nsa-rocm"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench_parser = commands.add_parser("bench", help="time the kernels beside their peers")
    bench.add_arguments(bench_parser)
    bench_parser.set_defaults(run=bench.run)

    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except ValueError as error:
        parser.exit(2, f"nsa-rocm: {error}\n")
