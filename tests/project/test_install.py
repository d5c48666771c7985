"""What pip would install: a wheel built from the sdist, against the source tree."""

import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / "nsa_backend", *ROOT.glob("kernels/nsa_*"), *ROOT.glob("integration/nsa_*")]
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")


def build(kind, source, into):
    code = f"from setuptools import build_meta; build_meta.build_{kind}({str(into)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=source, check=True)
    (archive,) = into.iterdir()
    return archive


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The unpacked wheel. It is built from a copy, since setuptools reuses what it left before."""
    folder = tmp_path_factory.mktemp("install")
    shutil.copytree(ROOT, folder / "tree", symlinks=True, ignore=NOT_SOURCE)
    shutil.unpack_archive(build("sdist", folder / "tree", folder / "sdist"), folder / "unpacked")
    (source,) = (folder / "unpacked").iterdir()
    with zipfile.ZipFile(build("wheel", source, folder / "wheel")) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def files(packages):
    return {
        path.relative_to(package.parent): path.read_bytes()
        for package in packages
        for path in [package, *package.rglob("*")]
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }


def test_the_wheel_holds_the_packages_and_nothing_else(site):
    installed = files(path for path in site.iterdir() if path.suffix != ".dist-info")
    assert {
        Path("nsa_backend/py.typed"),
        Path("nsa_kernels/configs/amd_configs.csv"),
    } <= installed.keys()
    assert installed == files(PACKAGES)


def test_the_wheel_requires_only_small_libraries(site):
    """Or pip could replace an engine's ROCm build of PyTorch with one for CUDA."""
    requirements = PathDistribution(*site.glob("*.dist-info")).requires
    always = {re.match(r"[\w-]+", line)[0] for line in requirements if "extra ==" not in line}
    assert always == {"msgspec", "prometheus-client", "requests", "rich", "tqdm"}


def test_each_entry_point_names_a_function_in_the_wheel(site):
    points = PathDistribution(*site.glob("*.dist-info")).entry_points
    assert {"console_scripts", "vllm.general_plugins", "sglang.srt.plugins"} <= points.groups
    for point in points:
        source = site.joinpath(*point.module.split(".")).with_suffix(".py").read_text()
        assert f"\ndef {point.attr}(" in source, point
