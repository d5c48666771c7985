"""The docs name things that exist, and their example runs."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_each_feature_names_a_test():
    lines = (ROOT / "docs/features.md").read_text().splitlines()
    rows = [line for line in lines if line.startswith("| ")][1:]
    assert rows
    for row in rows:
        module, name = re.search(r"`(\w+)::(\w+)` \|$", row).groups()
        assert f"def {name}(" in (ROOT / "tests" / f"{module}.py").read_text(), row


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for target, anchor in re.findall(r"\]\(([\w./]+)#?([\w-]*)\)", page.read_text()):
            text = (page.parent / target).read_text(errors="replace")  # or a picture
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            assert anchor in ["", *(line.lower().replace(" ", "-") for line in headings)], page


def test_the_api_examples_run():
    paged, plain = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    for example in paged, plain:
        exec(example, names := {})
        assert names["out"].isfinite().all()
