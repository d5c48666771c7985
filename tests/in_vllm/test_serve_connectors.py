"""Pages with summaries travel between real servers, and only between those that agree."""

import json
import time

import pytest
from vllm.utils.network_utils import get_open_port

from in_vllm.test_serve_features import SELECTION, SPARSE
from nsa_backend import SparseConfig
from nsa_backend._tools.engines import ServerError
from support.models import assert_greedy, checkpoint, complete, draftable, make_sparse, prompts

pytestmark = [pytest.mark.engine, pytest.mark.host]

ARGUMENTS = ["--dtype=float32", "--skip-tokenizer-init", "--kv-cache-memory-bytes=16M"]
ARGUMENTS += ["--max-model-len=1024"]
LENGTH = 700  # ends inside a page, which the second server then completes
LOADED = "vllm:external_prefix_cache_hits_total"


def connector(name, role, **extra):
    config = {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}
    return f"--kv-transfer-config={json.dumps(config | {'kv_buffer_device': 'cpu'})}"


@pytest.fixture
def serve_with_nixl(serve, tmp_path, monkeypatch):
    for name, value in ("UCX_TLS", "tcp,self"), ("UCX_NET_DEVICES", "lo"):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")

    def start(role, settings, *more):
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(get_open_port()))
        return serve(
            tmp_path, *ARGUMENTS, connector("NixlConnector", role), *more, settings=settings
        )

    return start


def hand_over(prefill, decode, prompt, new_tokens):
    """As the proxy of a disaggregated deployment does."""
    body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    ticket = prefill.post("/v1/completions", body)["kv_transfer_params"]
    return complete(decode, [prompt], new_tokens, kv_transfer_params=ticket)


def test_nixl_hands_a_request_over(serve_with_nixl, tmp_path):
    """The second server has two ranks, so each takes one head of every page."""
    model, (prompt, other) = checkpoint(tmp_path, "qwen3"), prompts(LENGTH, LENGTH)
    prefill = serve_with_nixl("kv_producer", SPARSE)
    decode = serve_with_nixl("kv_consumer", SPARSE, "--tensor-parallel-size=2")
    handed = hand_over(prefill, decode, prompt, 9)
    assert decode.metric(LOADED) >= LENGTH - 1 and decode.sparse_queries() == 8
    assert handed[0].tokens == complete(prefill, [prompt], 9)[0].tokens
    make_sparse(model, SparseConfig(**SELECTION), LENGTH)
    assert_greedy(model, handed)
    decode.stop()

    for settings in SPARSE | {"budget": 320}, {}:
        stranger = serve_with_nixl("kv_consumer", settings)
        with pytest.raises(ServerError):
            hand_over(prefill, stranger, other, 2)
        log = stranger.log.read_text()
        assert "compatibility hash mismatch" in log and "more: budget 256, sink 64" in log
        stranger.stop()


def test_nixl_in_the_lossless_mode(serve_with_nixl, tmp_path):
    """Its keys and values are exact, so the servers' budgets need not agree."""
    model, lossless = draftable(tmp_path, "qwen3"), {"sparse": "lossless", **SELECTION}
    prefill = serve_with_nixl("kv_producer", lossless | {"budget": 320})
    decode = serve_with_nixl("kv_consumer", lossless)
    assert_greedy(model, hand_over(prefill, decode, *prompts(LENGTH), 16))
    assert decode.metric(LOADED) >= LENGTH - 1
    assert decode.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_a_restart_finds_its_pages_on_disk_and_other_settings_miss(serve, tmp_path):
    model, folder, batch = checkpoint(tmp_path, "qwen3"), tmp_path / "pages", prompts(LENGTH)
    files = {"fs_backend": "HostFiles", "fs_backend_module_path": "support.host_files"}
    offload = connector(
        "OffloadingConnector",
        "kv_both",
        spec_name="FSOffloadingSpec",
        root_dir=str(folder),
        **files,
    )

    def run(settings, folders):
        server = serve(tmp_path, *ARGUMENTS, offload, settings=settings)
        completions, deadline = complete(server, batch, 9), time.monotonic() + 30
        while len(list(folder.rglob("*.bin"))) < folders * (LENGTH // 64):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        loaded = server.metric(LOADED)
        server.stop()
        return completions, loaded

    exact, loaded_by_exact = run({}, folders=1)
    assert_greedy(model, exact)
    first, loaded_at_first = run(SPARSE, folders=2)
    again, loaded_again = run(SPARSE, folders=2)
    _, loaded_by_other = run(SPARSE | {"budget": 320}, folders=3)
    assert (loaded_by_exact, loaded_at_first, loaded_again, loaded_by_other) == (0, 0, 640, 0)
    make_sparse(model, SparseConfig(**SELECTION), LENGTH)
    assert_greedy(model, first + again)
