"""The warnings and the fingerprint that vLLM's arguments get, before any model is loaded."""

import logging
from unittest import mock

import pytest
from vllm.entrypoints.serve.utils.fingerprint import build_system_fingerprint

from in_vllm.test_vllm_lossless import configure  # noqa: F401
from nsa_backend._serving import provenance

pytestmark = pytest.mark.host

TWICE = '{"nsa_rocm": {"sparse": "all", "sparse": "off"}}'


@pytest.mark.parametrize(
    ("arguments", "variable", "warning"),
    [
        ({"additional_config": {"nsa-rocm": {"sparse": "all"}}}, "", 'ignores "nsa-rocm"'),
        ({"additional_config": {"sparse": "all"}}, "", 'ignores "sparse"'),
        ({"additional_config": {"nsa_rocm": {"budget": 2048}}}, "", "ignores budget"),
        ({}, '{"sparse": "all", "sparse": "off"}', "last of 2 values of sparse"),
        ({"command": ["--additional-config", TWICE]}, "", "last of 2 values of sparse"),
        ({"command": [f"--additional-config={TWICE}"]}, "", "last of 2 values of sparse"),
        ({"attention_backend": "TRITON_ATTN"}, '{"sparse": "all"}', "without --attention-backend"),
        ({"attention_backend": "TRITON_ATTN"}, "{}", None),
        ({"additional_config": {"theirs": 1}}, '{"sparse": "decode"}', None),
    ],
)
def test_no_setting_is_ignored_in_silence(configure, monkeypatch, arguments, variable, warning):  # noqa: F811
    monkeypatch.setenv("NSA_ROCM", variable)
    monkeypatch.setattr("sys.argv", ["vllm", *arguments.pop("command", [])])
    with mock.patch.object(logging.getLogger("vllm.nsa_rocm"), "warning") as warn:
        configure(None, **arguments)
    lines = [call.args[-1] for call in warn.call_args_list if call.args[-1].startswith("nsa_rocm")]
    assert [warning in line for line in lines] == [True] * bool(warning)


@pytest.mark.parametrize("mode", ["off", "lossless", "decode", "all"])
def test_a_new_rule_changes_the_fingerprint_of_approximate_answers(configure, monkeypatch, mode):  # noqa: F811
    before = build_system_fingerprint(configure({"sparse": mode}))
    monkeypatch.setattr(provenance, "RULES_VERSION", provenance.RULES_VERSION + 1)
    after = build_system_fingerprint(configure({"sparse": mode}))
    assert "nohash" not in after and (before != after) == (mode in ("decode", "all"))
