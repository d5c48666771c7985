"""The names, arguments, defaults, commands and entry points that the manual gives its users."""

import argparse
import importlib
import inspect
import json
import re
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

from .released import command, released
from .test_docs import ROOT

pytestmark = pytest.mark.usefixtures("scratch_folder")

API_PAGE = (ROOT / "docs/api.md").read_text()
SIGNATURES = dict(re.findall(r"^\| `(\w+)\((.*?)\)` \|", API_PAGE, re.MULTILINE))


# Names and arguments


@pytest.mark.parametrize("name", sorted({*nsa_backend.__all__, *SIGNATURES}))
def test_each_public_name_takes_the_arguments_that_the_manual_shows(name):
    shown = SIGNATURES[name].removesuffix(", ...").replace("*", "").split(", ")
    parameters = inspect.signature(getattr(nsa_backend, name)).parameters
    assert list(parameters)[: len(shown)] == shown
    for other in list(parameters.values())[len(shown) :]:
        assert other.default is not other.empty or other.kind is other.VAR_KEYWORD


def test_the_configs_have_the_manuals_defaults():
    assert nsa_backend.SparseConfig() == nsa_backend.SparseConfig(None, 64, 256, 8192, False, None)
    assert nsa_backend.NSAConfig() == nsa_backend.NSAConfig(64, 16, 512, False)


@pytest.mark.parametrize(
    "arguments",
    [(), (4096, 64, 256, 8192, True, 8192), (4096, 1024, 2048), (384, 64, 256, 0, True, 512)],
)
def test_a_config_can_be_copied_and_saved(arguments):
    """Its fields are plain values, which survive a copy and a trip through JSON."""
    config = nsa_backend.SparseConfig(*arguments)
    assert astuple(config)[: len(arguments)] == arguments
    assert replace(config, exact_below=0).budget == config.budget
    assert nsa_backend.SparseConfig(**json.loads(json.dumps(asdict(config)))) == config


def test_an_unset_budget_makes_room_for_a_large_sink_and_local():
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
        found.update(_flags(parser, "nsa_backend"))
        sys.exit()

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", describe):
        command()
    return found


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
