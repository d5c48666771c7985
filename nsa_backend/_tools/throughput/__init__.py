"""Serve a model with each backend in turn, and time it against context and concurrency."""

import argparse
import os
import time
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from nsa_backend._tools.engines import ENGINES, ServerError, VllmServer
from nsa_backend._tools.engines.server import signals_as_interrupts
from nsa_backend._tools.engines.vllm import StandbyServer
from nsa_backend._tools.inputs import served_files
from nsa_backend._tools.output import check_outputs, note, show

from . import served
from .load import LoadGenerator, measure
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


class _Run:
    """Measures a sweep, and saves each result as it comes. What fails does not stop the rest."""

    def __init__(self, sweep: Sweep, path: Path) -> None:
        self.report = Report(
            sweep.model, sweep.arguments, sweep.backends, device="", versions={}, rows=[], errors=[]
        )
        self.report.complete, self.report.env = False, sweep.env
        self._sweep, self._path, self._began = sweep, path, time.monotonic()
        self._logs = path.with_name(f"{path.stem}-logs")

    @property
    def outputs(self) -> list[Path]:
        logs = [self._logs / f"{name}.log" for name in ("load", *self._sweep.backends)]
        return [self._path, _plot_path(self._path), *logs]

    def measure(self) -> None:
        sweep = self._sweep
        self._logs.mkdir(exist_ok=True)
        with ExitStack() as stack:
            load = LoadGenerator(sweep.prompts, self._logs / "load.log")
            stack.callback(load.close)
            servers = {}  # they all do their imports together, while the first one starts
            for name, settings in sweep.backends.items():
                log, backend = self._logs / f"{name}.log", settings or name
                servers[name] = StandbyServer(sweep.model, sweep.arguments, log, sweep.env, backend)
                stack.callback(servers[name].stop)
            for backend, server in servers.items():
                try:
                    self._measure_backend(load, backend, server)
                except ServerError as error:
                    self._fail(f"{backend}: {error}")
        if not self.report.device:
            raise ServerError("no server started")
        self.report.complete = True
        self.report.write(self._path)

    def _measure_backend(self, load: LoadGenerator, backend: str, server: VllmServer) -> None:
        sweep, report, log = self._sweep, self.report, server.log
        self._announce(backend, f"starting its server, which logs to {log}")
        with server:
            report.device, report.versions = load.machine["device"], load.machine["versions"]
            for number, point in enumerate(sweep.points, 1):
                self._announce(backend, f"{point}, point {number} of {len(sweep.points)}")
                try:
                    figures = measure(load, server, point)
                except ServerError as error:
                    hint = f" (see {log})"
                    self._fail(f"{backend} at {point}: {str(error).removesuffix(hint)}{hint}")
                else:
                    report.rows.append({"backend": backend, **asdict(point), **figures})
                    report.write(self._path)

    def _announce(self, backend: str, step: str) -> None:
        names, seconds = list(self._sweep.backends), time.monotonic() - self._began
        place = f"{backend}, backend {names.index(backend) + 1} of {len(names)}"
        note(f"{seconds:5.0f} s  {place}: {step}")

    def _fail(self, error: str) -> None:
        note(f"FAILED {error}")
        self.report.errors.append(error)
        if self.report.device:  # until a server starts, the results of an earlier run stay
            self.report.write(self._path)


def _plot_path(results: Path) -> Path:
    return results.with_suffix(".png")


def _show(report: Report, path: Path) -> None:
    from .plot import draw  # matplotlib is optional

    show(report.format_table())
    draw(report, _plot_path(path))
    show(f"The results are in {path}, and the plot is {_plot_path(path)}")


def _require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise ValueError(f"throughput needs {package}, from the extra nsa-rocm[{extra}]")


def run(options: argparse.Namespace) -> int:
    """Run the command. Return 1 if anything failed, and 130 if the sweep was interrupted."""
    if options.served:
        others = options.points, options.redraw, options.text, options.encoding
        if options.model not in ENGINES or any(others):
            raise ValueError(
                f"--served takes only {' or '.join(ENGINES)}, --backends, and options after --"
            )
        return served.compare(ENGINES[options.model], options.backends or [], options.vllm or [])

    _require("matplotlib", "tools")
    if options.redraw:
        report = Report.read(saved := Path(options.model))
        check_outputs([_plot_path(saved)], [saved])
        _show(report, saved)
        return 0

    _require("vllm", "vllm")
    path = options.json
    if path.suffix != ".json" or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: --json takes a .json file in a folder that exists")
    choices = options.backends, options.points, options.vllm or [], options.text, options.encoding
    job = _Run(plan_sweep(options.model, *choices), path)
    check_outputs(job.outputs, [options.text, *served_files(options.model, options.vllm or [])])
    job.report.text = options.text and str(options.text)
    try:
        with signals_as_interrupts():
            job.measure()
    except KeyboardInterrupt:
        note("Interrupted")
        return 130
    finally:
        if job.report.rows:
            _show(job.report, path)
    return int(bool(job.report.errors))
