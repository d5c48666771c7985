"""What release 0.1.0 (commit 6356a86) gave its users is still there. Only additions are allowed.

The release's own code wrote the files in data/released/, through the `describe_*` and `write_*`
functions here and in test_released_formats.py. Their times are made up. If a test fails, mend the
code and leave the files alone.

The tests use the command and the public imports, and fake only what lies outside the project:
vLLM's processes and the GPU. So they pass on the release too, and survive a move of private code.
"""

import argparse
import importlib
import inspect
import json
import sys
import tomllib
from dataclasses import asdict, astuple, replace
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import nsa_backend
from nsa_vllm.stats import WorkerStats

from .released import released, run_module

pytestmark = pytest.mark.usefixtures("scratch_folder")

COMMANDS = "nsa_backend", "nsa_backend._tools.served"  # each is run with `python -m`


# Names and arguments


def _parameters(function):
    """Each parameter as "name kind default", with no default if it is required."""
    return [
        f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" {p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def describe_api():
    """The parameters of each public function, class and method. An attribute has None."""
    found = {}
    for name in nsa_backend.__all__:
        found[name] = _parameters(getattr(nsa_backend, name))
    cache = nsa_backend.PagedKVCache.allocate(1, 64, 1, 32)
    for instance in cache, nsa_backend.SparseConfig(), nsa_backend.NSAConfig(), WorkerStats():
        for name in dir(instance):
            if not name.startswith("_"):
                member = getattr(instance, name)
                parameters = _parameters(member) if inspect.isroutine(member) else None
                found[f"{type(instance).__name__}.{name}"] = parameters
    return found


# The one change on purpose: a budget that is left unset follows the context, and is None.
NEW_DEFAULTS = {
    ("SparseConfig", f"{name} POSITIONAL_OR_KEYWORD {size}"): f"{name} POSITIONAL_OR_KEYWORD None"
    for name, size in [("budget", 4096), ("prefill_budget", 8192)]
}


@pytest.mark.parametrize(("name", "before"), released("api").items(), ids=released("api"))
def test_public_names_and_arguments(name, before):
    now = describe_api()[name]
    if before is None:
        assert now is None
        return
    before = [NEW_DEFAULTS.get((name, parameter), parameter) for parameter in before]
    assert [parameter for parameter in now if parameter in before] == before
    positional = [parameter for parameter in before if "POSITIONAL" in parameter]
    assert now[: len(positional)] == positional
    required = [parameter for parameter in now if len(parameter.split()) == 2]
    assert set(required) <= set(before)


@pytest.mark.parametrize(
    "arguments",
    [(), (4096, 64, 256, 8192, True, 8192), (4096, 1024, 2048), (384, 64, 256, 0, True, 512)],
)
def test_a_released_program_can_still_make_and_use_its_config(arguments):
    """Its fields are plain values, which survive a copy and a trip through JSON."""
    config = nsa_backend.SparseConfig(*arguments)
    assert astuple(config)[: len(arguments)] == arguments
    assert replace(config, exact_below=0).budget == config.budget
    assert nsa_backend.SparseConfig(**json.loads(json.dumps(asdict(config)))) == config


def test_sizes_that_fitted_the_released_default_budget_still_fit():
    assert nsa_backend.SparseConfig(sink=1024, local=3000).local == 3000


def test_worker_stats_keep_their_keys():
    worker, compilation = WorkerStats(), SimpleNamespace(static_forward_context={})
    worker.vllm_config = SimpleNamespace(compilation_config=compilation)
    assert worker.nsa_rocm_stats().items() >= {"sparse_layers": 0, "sparse_queries": 0}.items()


# Commands and flags


def _flags(parser, name):
    """Yields each command's name, and its flags. A positional argument goes by its number."""
    flags, positions = {}, iter(range(len(parser._actions)))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                yield from _flags(subparser, f"{name} {word}")
            continue
        for flag in action.option_strings or [f"argument {next(positions)}"]:
            flags[flag] = {
                "nargs": action.nargs,
                "required": action.required,
                "default": json.loads(json.dumps(action.default, default=str)),
                "choices": None if action.choices is None else list(action.choices),
            }
    yield name, flags


def describe_commands():
    found = {}

    def describe(parser, *_):
        found.update(_flags(parser, module))
        sys.exit()

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", describe):
        for module in COMMANDS:
            run_module(module)
    return found


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", released("commands"))
def test_commands_and_flags(name):
    now = describe_commands()[name]
    for flag, before in released("commands")[name].items():
        today = now.pop(flag)
        if before["choices"] and today["choices"]:
            assert set(before.pop("choices")) <= set(today.pop("choices")), flag
        assert today == before, flag
    assert not [flag for flag, added in now.items() if added["required"]]


# Entry points


@pytest.mark.parametrize(
    ("group", "name"),
    [
        ("console_scripts", "nsa-rocm"),
        ("vllm.general_plugins", "nsa_rocm"),
        ("vllm.platform_plugins", "nsa_rocm_host"),
        ("sglang.srt.plugins", "nsa_rocm"),
        ("nsa_rocm.peers", "FLASH_ATTN_3"),
        ("nsa_rocm.peers", "TRITON_ATTN"),
        ("nsa_rocm.peers", "ROCM_AITER_UNIFIED_ATTN"),
        ("nsa_rocm.peers", "FLASH_LINEAR_ATTENTION"),
    ],
)
def test_entry_points(group, name):
    """They are read from pyproject.toml, since those of an editable install can be stale."""
    file = Path(nsa_backend.__file__).parents[1] / "pyproject.toml"
    project = tomllib.loads(file.read_text())["project"]
    groups = project["entry-points"] | {"console_scripts": project["scripts"]}
    entry = EntryPoint(name, groups[group][name], group)
    if group.startswith("sglang"):  # which has an environment of its own
        assert importlib.util.find_spec(entry.module)
    else:
        assert callable(entry.load())
