"""The stored sample of each file format still opens, and today's files have all of its keys.

Release 0.1.0 wrote the samples, with made-up times. If a test fails, leave them alone.
"""

import json
import math
import os
import shutil
from collections import defaultdict
from contextlib import nullcontext, redirect_stdout
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from nsa_backend._tools.tune import write_table
from nsa_backend._triton import tuning

from . import fake_vllm
from .released import RELEASED, command, released, save_model

pytestmark = pytest.mark.usefixtures("scratch_folder")


def use_fake_vllm(monkeypatch):
    """New processes import the fake. This one, if it imports vLLM, still gets the real one."""
    for module in fake_vllm.MODULES:
        file = Path("fake", "vllm", f"{module}.py")
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(fake_vllm.__file__, file)
    Path("fake/vllm/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(Path("fake").resolve()), prepend=os.pathsep)


def write_eval(monkeypatch):
    use_fake_vllm(monkeypatch)
    save_model()
    Path("text.txt").write_text(" ".join(f"This is sentence {n}." for n in range(2000)))
    options = "--lengths 2048 --budgets 1024 --documents 5 --questions 8 --tasks one_key --steps 2"
    options += " --text text.txt --encoding utf-8 -- --dtype=float32"
    assert command("eval", "model", *options.split()) == 0
    return {"eval": Path("nsa-rocm-eval/results.json")}


def write_throughput(monkeypatch):
    use_fake_vllm(monkeypatch)
    save_model()
    monkeypatch.setenv("NSA_ROCM", '{"budget": 2048}')
    options = "--backends TRITON_ATTN exact decode --points 1k:1,8:2 -- --seed=1"
    assert command("throughput", "model", *options.split()) == 0
    return {"throughput": Path("nsa-rocm-throughput.json")}


class CudaOnCpu(torch.overrides.TorchFunctionMode):
    """Puts new CUDA tensors on the CPU. The huge ones, which are only timed, get no memory."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if str(options.get("device")).startswith("cuda"):
            sizes = [size for size in arguments if isinstance(size, int)]
            options["device"] = "meta" if math.prod(sizes) > 1 << 26 else "cpu"
        return function(*arguments, **options)


def write_bench(monkeypatch):
    """On a fake GPU, where every call takes a millisecond and no baseline is installed."""
    event = SimpleNamespace(record=lambda: None, elapsed_time=lambda end: 1.0)
    cuda = {
        "is_available": lambda: True,
        "get_device_name": lambda *_: "made-up GPU",
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: None),
        "graph": nullcontext,
        "Event": lambda **_: event,
        "synchronize": lambda: None,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch, "Generator", lambda device: torch.default_generator),
        mock.patch.object(EntryPoint, "load", side_effect=ImportError("not installed")),
        CudaOnCpu(),
    ):
        assert command("bench", "--only", "decode 1 x 8k") == 0
    return {"bench": Path("nsa-rocm-bench.json")}


def write_inspect(monkeypatch):
    name = "decode-h128-bf16-r16"
    with open("inspect.json", "w") as output, redirect_stdout(output):
        assert command("inspect", "--arch=gfx942", "--only", name, "--json", "--dump=code") == 0
    files = {file.name for file in Path("code").iterdir()}
    assert files >= {f"gfx942-{name}.{suffix}" for suffix in ("s", "hsaco", "json")}
    return {"inspect": Path("inspect.json"), "inspect-dump": Path(f"code/gfx942-{name}.json")}


def types_by_path(document):
    """The types found at each path of a JSON document. The items of a list share a path."""
    found = defaultdict(set)

    def visit(value, path):
        found[path].add(type(value).__name__)
        # The keys of these are data: what the compiler made, or the baselines that there are.
        by_name = path.endswith((".loads", ".matrix_opcodes", ".missing_peers"))
        if isinstance(value, dict) and not by_name:
            for key, item in value.items():
                visit(item, f"{path}.{key}")
        elif isinstance(value, dict | list):
            for item in value.values() if by_name else value:
                visit(item, f"{path}[]")

    visit(document, "")
    return found


@pytest.mark.parametrize(
    "write",
    [
        write_eval,
        write_throughput,
        write_bench,
        pytest.param(write_inspect, marks=pytest.mark.compiles),
    ],
)
def test_every_key_is_still_written_with_its_type(write, monkeypatch):
    for name, file in write(monkeypatch).items():
        sample, today = released(name), json.loads(file.read_text())
        before, now = types_by_path(sample), types_by_path(today)
        assert {path: now[path] for path in before} == dict(before)
        assert today["format_version"] == sample["format_version"]


def test_a_released_throughput_report_is_redrawn(capsys):
    shutil.copy(RELEASED / "throughput.json", "saved.json")
    assert command("throughput", "--redraw", "saved.json") == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["1k:8:2", "decode", "500.00", "1.00x", "125.00", "1.00x", "8.00", "1.00x", "0"] in rows
    assert Path("saved.png").read_bytes().startswith(b"\x89PNG")


def test_a_released_tuning_table_is_read_and_written_whole():
    """Not through the command, since `tune` cannot reach its writer without a GPU."""
    write_table(Path("table.json"), tuning.read(RELEASED / "tuning.json"))
    sample, today = released("tuning"), json.loads(Path("table.json").read_text())
    assert today["format_version"] == sample["format_version"]
    assert types_by_path(today).items() >= types_by_path(sample).items()

    def released_fields(entry):
        like = sample["entries"][0]
        fields = [entry[key] for key in like if key != "tile"]
        return fields + [entry["tile"][key] for key in like["tile"]]

    assert sorted(map(released_fields, today["entries"])) == sorted(
        map(released_fields, sample["entries"])
    )
