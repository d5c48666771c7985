"""The options of `eval`, and the checks that need neither the model nor a server."""

import argparse
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from nsa_backend._serving.settings import SETTINGS_VARIABLE
from nsa_backend._tools import limits
from nsa_backend._tools.engines import ENGINES
from nsa_backend._tools.limits import check_limit

from .setting import BUDGETS, LOSSLESS, MODES, SHARES, format_share
from .similar_lines import SIMILAR_LINES
from .tasks import DEPTHS, MAX_QUESTIONS, TASKS

_DEFAULTS: dict[str, Any] = {"questions": 24, "tasks": [*TASKS], "depths": [*DEPTHS]}
_FOR_QUESTIONS = tuple(_DEFAULTS)
_DEFAULTS |= {"lengths": [16384], "documents": 8, "text": None, "seed": 0, "turns": None}
_FOR_DOCUMENTS = tuple(_DEFAULTS)
_DEFAULTS |= {"requests": 64, "replay": False, "prompts": None, "baseline": None}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _share(text: str) -> float:
    part, slash, whole = text.partition("/")
    with suppress(ValueError, ZeroDivisionError):
        if math.isfinite(share := float(part) / float(whole if slash else 1)):
            return share
    raise argparse.ArgumentTypeError(f"expected a share such as 1/16 or 0.05, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(name: str, meaning: str, **more: Any) -> None:
        default = more.setdefault("default", _DEFAULTS.get(name[2:]))
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        parser.add_argument(name, help=meaning + f" (default: {shown})" * bool(default), **more)

    count: dict[str, Any] = {"type": _count, "metavar": "N"}
    file: dict[str, Any] = {"type": Path, "metavar": "FILE"}
    parser.add_argument("model", metavar="MODEL", help="a name or a folder, as for the engine")
    option("--engine", "(default: the first that is installed)", choices=ENGINES)
    option("--sparse", "modes to compare with exact", default=["decode"], nargs="+", choices=MODES)
    shares = "values of budget_share to try. Given alone, this or --budgets leaves out the other "
    shares += f"(default: {' '.join(map(format_share, SHARES))})"
    option("--shares", shares, nargs="+", type=_share, metavar="SHARE")
    option("--budgets", "values of budget to try", default=BUDGETS, nargs="+", **count)
    option("--settings", "the backend's other settings", default="{}", metavar="JSON")
    option("--lengths", "tokens in a document", nargs="+", **count)
    option("--documents", "at each length", **count)
    option("--questions", f"on each document, at most {MAX_QUESTIONS}", **count)
    kinds = f"kinds of question, or {SIMILAR_LINES} alone"
    option("--tasks", kinds, nargs="+", choices=[*TASKS, SIMILAR_LINES], metavar="TASK")
    option("--depths", "where answers lie", nargs=2, type=float, metavar=("FROM", "TO"))
    option("--steps", "decode steps on each passage, for KL", default=128, **count)
    option("--text", "for KL (default: built-in prose)", **file)
    option("--turns", "send each passage of --text as a conversation of so many turns", **count)
    option("--prompts", "your own requests, in the place of documents", **file)
    option("--replay", "send each chat of --prompts turn by turn", action="store_true")
    option("--requests", "to measure, of those in --prompts", **count)
    option("--encoding", "of either file, if it is not Unicode", metavar="NAME")
    option("--baseline", "to compare with exact as well", metavar="BACKEND")
    option("--seed", "of the documents and passages (default: 0)", type=int, metavar="N")
    folder = Path("nsa-rocm-eval")
    option("--output", "for results and logs", default=folder, type=Path, metavar="FOLDER")
    rest = parser.add_argument(
        "engine_arguments", nargs="+", default=[], metavar="-- ARGUMENT", help="for every server"
    )
    rest.required = False  # with nargs="*", Python 3.11 would end the list right after MODEL


def _refuse(options: argparse.Namespace, names: tuple[str, ...], when: str) -> None:
    for name in names:
        if getattr(options, name) != _DEFAULTS[name]:
            raise ValueError(f"--{name} has no use {when}: leave it out")


def _check_documents(options: argparse.Namespace) -> None:
    lengths, count = set(options.lengths), options.documents
    check_limit("the longest of --lengths", max(lengths), limits.MAX_LENGTH)
    check_limit("the number of --lengths", len(lengths), limits.MAX_LENGTHS)
    check_limit("--documents", count, limits.MAX_DOCUMENTS)
    tokens, passages = count * sum(lengths), count * len(lengths) * (options.turns or 1)
    check_limit("--documents times the sum of --lengths", tokens, limits.MAX_DOCUMENT_TOKENS)
    check_limit("--steps, over the whole run,", options.steps * passages, limits.MAX_STEPS)
    if SIMILAR_LINES in options.tasks and len(set(options.tasks)) > 1:
        raise ValueError(f"{SIMILAR_LINES} fills a whole document: run it alone")


def _check_turns(options: argparse.Namespace) -> None:
    _refuse(options, _FOR_QUESTIONS, "with --turns")
    if not options.text or len(set(options.lengths)) > 1:
        raise ValueError("--turns needs --text, and one of --lengths for a conversation to grow to")
    if (added := options.lengths[0] // options.turns) <= options.steps:
        raise ValueError(
            f"a turn adds {added} tokens, which must be more than its reply of {options.steps}: "
            "lower --turns or --steps"
        )
    tokens = options.documents * options.turns * options.lengths[0] // 2
    check_limit("the sum of the prompts of all turns", tokens, limits.MAX_TURN_TOKENS)


def check_options(options: argparse.Namespace, engine: str) -> None:
    if os.environ.get(SETTINGS_VARIABLE, "").strip():
        raise ValueError(f"unset {SETTINGS_VARIABLE}, and give its other keys in --settings")
    if LOSSLESS in options.sparse:
        if engine != "vllm":
            raise ValueError("--sparse lossless needs vLLM")
        if set(options.sparse) != {LOSSLESS}:
            raise ValueError("--sparse lossless is confirmed, and not measured: run it alone")
        _refuse(options, ("prompts", "turns", "baseline"), "with --sparse lossless")
    if options.prompts:
        _refuse(options, _FOR_DOCUMENTS, "with --prompts")
    else:
        _refuse(options, ("requests", "replay"), "without --prompts")
        _check_documents(options)
    if options.turns:
        _check_turns(options)
