"""Every Python example in the manual runs, as it stands."""

import pytest
import torch

from .test_docs import PAGES, ROOT, python_examples

# These quote parts of tests, which `test_docs.py` and the emulator's tests stand for.
EXCERPTS = "docs/code-map.md", "docs/testing.md"
WITH_REAL_WEIGHTS = "docs/transformers.md"


def examples():
    for page in (str(page.relative_to(ROOT)) for page in PAGES):
        if page not in (*EXCERPTS, WITH_REAL_WEIGHTS):
            for nth, example in enumerate(python_examples(page), 1):
                yield pytest.param(example, id=f"{page}-{nth}")


def run(example):
    exec(example, names := {})
    return names


@pytest.mark.parametrize("example", list(examples()))
def test_an_example_runs(example):
    assert run(example).get("out", torch.zeros(())).isfinite().all()


@pytest.mark.slow
def test_the_example_of_transformers_continues_its_prompts():
    (example,) = python_examples(WITH_REAL_WEIGHTS)
    capital, counting = run(example)["texts"]
    assert "France is Paris" in capital and "six, seven, eight" in counting
