"""Serve a model with each backend in turn, and time it against context and concurrency."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

from nsa_backend._tools.engines import ENGINES, ServerError, VllmServer
from nsa_backend._tools.engines.vllm import StandbyServer
from nsa_backend._tools.inputs import require, served_files
from nsa_backend._tools.output import check_outputs, note, show
from nsa_backend._tools.runs import measure_each, signals_as_interrupts

from . import served
from .load import LoadGenerator, time_point
from .points import SYNTAX
from .report import Report
from .sweep import DEFAULT_BASELINE, DEFAULT_POINTS, MODES, Sweep, plan_sweep

_USAGE = """%(prog)s MODEL [options] [-- VLLM_OPTION ...]
       %(prog)s --redraw FILE
       %(prog)s --served ENGINE [--backends NAME ...] [-- ENGINE_OPTION ...]"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.add_argument("model", metavar="MODEL", help="a name or folder, as for `vllm serve`")
    parser.add_argument("--redraw", action="store_true", help="show and plot the results in FILE")
    parser.add_argument(
        "--served", action="store_true", help="time decode of six 64k requests, in vllm or sglang"
    )
    parser.add_argument(
        "--backends",
        nargs="+",
        metavar="NAME",
        help="this backend's modes, and any of vLLM's own. Ratios are to the first (default: those "
        f"of {DEFAULT_BASELINE} {' '.join(MODES)} that can run the model, and lossless only with "
        "--text)",
    )
    parser.add_argument(
        "--points",
        nargs="+",
        metavar="POINT",
        help=f"{SYNTAX} (default: those of {DEFAULT_POINTS} that fit the model)",
    )
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="for the prompts (default: random tokens)"
    )
    parser.add_argument("--encoding", metavar="NAME", help="of that file, if it is not Unicode")
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("nsa-rocm-throughput.json"),
        metavar="FILE",
        help="where to write the results, with the plot and logs beside it (default: %(default)s)",
    )
    # With nargs="*", argparse would match it, empty, straight after MODEL.
    rest = parser.add_argument("vllm", nargs="+", metavar="VLLM_OPTION", help="for every server")
    rest.required = False


def _measure(sweep: Sweep, report: Report, path: Path, logs: dict[str, Path]) -> None:
    """Time every point on every backend, and save each result as it comes."""

    def fail(what: str, error: Exception) -> None:
        report.fail(what, error)
        if report.device:  # until a server starts, the results of an earlier run stay
            report.write(path)

    def measure(backend: str, server: VllmServer) -> None:
        report.device, report.versions = load.machine["device"], load.machine["versions"]
        for number, point in enumerate(sweep.points, 1):
            note(f"{backend}: {point}, point {number} of {len(sweep.points)}")
            try:
                report.rows.append(time_point(load, backend, server, point))
                report.write(path)
            except ServerError as error:
                fail(f"{backend} at {point}", error)

    logs["load"].parent.mkdir(exist_ok=True)
    with ExitStack() as stack:
        load = LoadGenerator(sweep.prompts, logs["load"])
        stack.callback(load.close)
        servers = {}  # they all do their imports together, while the first one starts
        for name, settings in sweep.backends.items():
            arguments = sweep.model, sweep.arguments, logs[name], sweep.env, settings or name
            servers[name] = StandbyServer(*arguments)
            stack.callback(servers[name].stop)
        measure_each(servers, servers.__getitem__, measure, fail)
    if not report.device:
        raise ServerError("no server started")
    report.complete = True
    report.write(path)


def _show(report: Report, path: Path) -> None:
    from .plot import draw  # matplotlib is optional

    show(report.format_table())
    draw(report, plot := path.with_suffix(".png"))
    show(f"The results are in {path}, and the plot is {plot}")


def _run_sweep(options: argparse.Namespace) -> int:
    require("vllm", "vllm")
    path, arguments = options.json, options.vllm or []
    if path.suffix != ".json" or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: --json takes a .json file in a folder that exists")
    choices = options.backends, options.points, arguments, options.text, options.encoding
    sweep = plan_sweep(options.model, *choices)
    folder = path.with_name(f"{path.stem}-logs")
    logs = {name: folder / f"{name}.log" for name in ("load", *sweep.backends)}
    inputs = options.text, *served_files(options.model, arguments)
    check_outputs([path, path.with_suffix(".png"), *logs.values()], inputs)
    report = Report(sweep.model, sweep.arguments, sweep.backends, env=sweep.env, complete=False)
    report.text = options.text and str(options.text)
    try:
        _measure(sweep, report, path, logs)
    finally:
        if report.rows:
            _show(report, path)
    return int(bool(report.errors))


@signals_as_interrupts()
def run(options: argparse.Namespace) -> int:
    """Run the command. Return 1 if any server or point failed."""
    if options.served:
        others = options.points, options.redraw, options.text, options.encoding
        if options.model not in ENGINES or any(others):
            raise ValueError(
                f"--served takes only {' or '.join(ENGINES)}, --backends, and options after --"
            )
        return served.compare(ENGINES[options.model], options.backends or [], options.vllm or [])
    require("tools", "matplotlib")
    if not options.redraw:
        return _run_sweep(options)
    report = Report.read(saved := Path(options.model))
    check_outputs([saved.with_suffix(".png")], [saved])
    _show(report, saved)
    return 0
