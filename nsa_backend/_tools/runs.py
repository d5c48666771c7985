"""How `eval` and `throughput` go through their servers, and write what they measure."""

import signal
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from .engines import Server, ServerError
from .output import note, write_json

FORMAT_VERSION = 1
_Name = TypeVar("_Name")
_Server = TypeVar("_Server", bound=Server)


def measure_each(
    names: Collection[_Name],
    start: Callable[[_Name], _Server],
    measure: Callable[[_Name, _Server], None],
    on_failure: Callable[[_Name, Exception], None],
) -> None:
    """Start a server for each name in turn, measure on it, and stop it.

    If a server fails or sends nonsense, the run goes on to the next, unless `on_failure` raises.
    """
    for number, name in enumerate(names, 1):
        server = start(name)
        note(f"[{number}/{len(names)}] {name}: starting a server, which logs to {server.log}")
        try:
            with server:
                measure(name, server)
        except (ServerError, ValueError) as error:
            on_failure(name, error)


def write_report(file: Path, keys: Mapping[str, object]) -> None:
    """Replace a file of results atomically. An object among them is written as its attributes."""
    write_json(file, {"format_version": FORMAT_VERSION, **keys}, default=vars, allow_nan=False)


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, so that a run stops its servers in order."""
    with ExitStack() as stack:
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
                usual = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, usual)
        yield
