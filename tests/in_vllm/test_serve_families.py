"""The older families of docs/models.md in vLLM. Gemma 4 has tests of its own."""

import pytest

from support.families import FAMILIES, assert_exact_and_sparse

pytestmark = [pytest.mark.engine, pytest.mark.host, pytest.mark.sweep]


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind != "gemma4_text"])
def test_a_family(serve, tmp_path, kind):
    arguments = "--max-model-len=640", "--kv-cache-memory-bytes=64M"
    assert_exact_and_sparse(serve, tmp_path, kind, *arguments)
