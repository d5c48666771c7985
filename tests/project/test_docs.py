"""The docs name things that exist, and the map of the code is whole."""

import re
from pathlib import Path

import pytest

from nsa_kernels.variants import VARIANTS
from support.families import FAMILIES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += [ROOT / "serving_examples/README.md"]
CODE = "nsa_backend", "kernels", "integration", "studies", "tests"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def python_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def anchors(page):
    """The anchors that GitHub makes from a page's headings."""
    text = page.read_text(errors="replace")  # it may be a picture
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings]


def map_rows():
    """What the map of the code says of each folder."""
    text = (ROOT / "docs/code-map.md").read_text()
    return dict(re.findall(r"^\| `(\S+)/` \| (.*) \|$", text, re.MULTILINE))


@pytest.mark.parametrize(("page", "folder"), [("models", "tests"), ("sglang", "tests/in_sglang")])
def test_each_feature_names_a_test(page, folder):
    table = (ROOT / f"docs/{page}.md").read_text().split("\n| Feature |")[1].split("\n\n")[0]
    rows = table.splitlines()[2:]
    assert rows
    for row in rows:
        module, name = re.search(r"`(\w+)::(\w+)` \|$", row).groups()
        assert f"def {name}(" in next((ROOT / folder).rglob(f"{module}.py")).read_text(), row


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        assert anchor in ["", *anchors(page.parent / (target or page.name))], (target, anchor)


@each_page
def test_paths_exist(page):
    """In backticks, in commands or anywhere else. A `*` must match something."""
    tops = "|".join([*CODE, "docs", "serving_examples", r"\.ci"])
    for path in re.findall(rf"(?<![\w./-])(?:{tops})/[\w./*-]*", page.read_text()):
        assert list(ROOT.glob(path.rstrip("./"))), path


@each_page
def test_files_named_without_their_folder_exist(page):
    files = {file.name for top in (*CODE, "serving_examples") for file in (ROOT / top).rglob("*")}
    assert set(re.findall(r"`(\w+\.(?:py|csv|sh))`", page.read_text())) <= files


def test_the_readme_lists_every_page():
    contents = (ROOT / "README.md").read_text().split("## The manual")[1]
    assert not [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in contents]


def test_the_map_has_a_line_for_each_folder_of_code():
    files = [file for top in CODE for file in (ROOT / top).rglob("*.py")]
    folders = {str(file.parent.relative_to(ROOT)) for file in files}
    assert folders - {"tests"} <= map_rows().keys()


def test_the_map_puts_each_file_in_its_own_folder():
    for folder, line in map_rows().items():
        for name in re.findall(r"`(\w+\.(?:py|csv))`", line):
            assert (ROOT / folder / name).is_file(), (folder, name)


def test_the_table_of_families_has_those_that_are_tested():
    text = (ROOT / "docs/models.md").read_text().split("## Features in vLLM")[0]
    listed = re.findall(r"^\| [^|]+ \| `(\w+)` \|", text, re.M)
    shipped = "qwen3_5", "qwen3_5_moe", "minimax_m2", "nemotron_h"
    latent = (
        "model_type",
        "deepseek_v3",
        "deepseek_v32",
        "glm4_moe_lite",
        "glm_moe_dsa",
        "hy_v4",
        "kimi_linear",
    )
    assert listed == ["model_type", *FAMILIES, *shipped, "minicpm", *latent]


def test_the_reference_names_every_variant():
    text = (ROOT / "docs/tools.md").read_text()
    assert not [name for name in VARIANTS if f"`{name}`" not in text]


def test_the_walk_through_quotes_the_code():
    files = "tests/methods/test_toy_method.py", "nsa_backend/_triton/plans.py"
    files += ("nsa_backend/_triton/stages/chunk_ends.py",)
    source = "".join((ROOT / file).read_text() for file in files)
    examples = python_examples("docs/code-map.md")
    assert examples
    for example in examples:
        assert example in source
