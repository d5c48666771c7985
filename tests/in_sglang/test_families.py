"""Each family of docs/models.md that SGLang serves on this backend."""

import pytest

from support.families import FAMILIES, assert_exact_and_sparse

pytestmark = [pytest.mark.engine, pytest.mark.host, pytest.mark.sweep]


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind != "gemma4_text"])
def test_a_family(serve_sglang, tmp_path, kind):
    assert_exact_and_sparse(serve_sglang, tmp_path, kind, "--max-total-tokens=4096")
