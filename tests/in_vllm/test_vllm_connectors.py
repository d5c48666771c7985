"""Which KV connectors go with summaries, and how their peers are told apart, with no server."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import zmq
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.moriio import moriio_common, moriio_connector
from vllm.v1.kv_offload.file_mapper import FileMapper

from in_vllm.test_vllm_adapter import DENSE, MINICPM, vllm_config
from nsa_backend._serving import ServerConfig, describe_pages, provenance
from nsa_vllm import _connectors
from nsa_vllm._support import check_server

ALLOWED = {"NixlConnector", "NixlPullConnector", "NixlPushConnector", "MoRIIOConnector"}
ALLOWED |= {"OffloadingConnector", "SimpleCPUOffloadConnector"}
TIERED = {"spec_name": "TieringOffloadingSpec"}


def check_connector(mode, name, **extra):
    transfer = SimpleNamespace(kv_connector=name, kv_connector_extra_config=extra)
    check_server(vllm_config(transfer), ServerConfig.load({"sparse": mode}, None))


@pytest.mark.parametrize("name", sorted(KVConnectorFactory._registry.keys() - {"MultiConnector"}))
def test_every_connector_is_allowed_when_exact_and_some_when_sparse(name):
    within = {"connectors": [{"kv_connector": "NixlConnector"}, {"kv_connector": name}]}
    for outer, extra in (name, {}), ("MultiConnector", within):
        check_connector("off", outer, **extra)
        if name in ALLOWED:
            check_connector("decode", outer, **extra)
        else:
            with pytest.raises(ValueError, match=f"{name} is not known to give each page back"):
                check_connector("decode", outer, **extra)


@pytest.mark.parametrize(
    ("name", "extra", "cause"),
    [
        ("OffloadingConnector", {"canonical_layout": True}, "canonical_layout"),
        ("OffloadingConnector", {"spec_name": "MySpec"}, "MySpec"),
        ("OffloadingConnector", TIERED | {"secondary_tiers": [{"type": "kvcr"}]}, "kvcr"),
        ("NixlConnector", {"enforce_handshake_compat": False}, "enforce_handshake_compat"),
    ],
)
def test_options_that_would_mix_pages_up_are_refused(name, extra, cause):
    check_connector("decode", "OffloadingConnector", **TIERED, secondary_tiers=[{"type": "fs"}])
    with pytest.raises(ValueError, match=f"{name} with {cause} "):
        check_connector("decode", name, **extra)


def label(page_size=64, checkpoint=DENSE, **settings):
    return describe_pages(ServerConfig.load(settings, None).for_checkpoint(checkpoint), page_size)


def test_whatever_changes_a_page_changes_its_label():
    changes = [{}, {"budget": 2048}, {"budget_share": 0.1}, {"sink": 0}, {"local": 64}]
    changes += [{"exact_below": 0}, {"exact_layers": 1}, {"page_size": 128}]
    labels = [label(sparse=mode, **change) for mode in ("decode", "all") for change in changes]
    labels += [label(), label(sparse="lossless"), label(checkpoint=MINICPM)]
    labels += [label(sparse="all", prefill_budget=4096)]
    assert len(set(labels)) == len(labels)


def test_the_labels_that_stored_pages_are_named_by():
    """Exact and lossless pages keep their labels. Top-k wrote "(approximate)", and must miss."""
    start = "nsa_rocm pages, version 1: 64 tokens, sketch summaries, "
    assert label() is None
    for size in {}, {"budget": 4096}, {"budget_share": 0.0625}:
        assert label(sparse="lossless", **size) == f"{start}exact attention"
        assert "(approximate, drawn)" in label(sparse="all", **size)
    assert label(sparse="decode") == (
        f"{start}sparse decode (approximate, drawn) at contexts of 8192 tokens or more: "
        "budget 1536, sink 64, local 256; from layer 2; rules of version 2"
    )


@pytest.mark.parametrize("mode", ["lossless", "decode", "all"])
def test_a_new_rule_changes_the_label_of_approximate_pages(monkeypatch, mode):
    before = label(sparse=mode)
    monkeypatch.setattr(provenance, "RULES_VERSION", provenance.RULES_VERSION + 1)
    assert (label(sparse=mode) == before) == (mode == "lossless")


def test_the_tiers_name_their_files_by_the_label(monkeypatch):
    """A lossless server's folder has the name that it has had since pages were first stored."""
    model = make_dataclass("Model", ["name", "dtype"])("model", "float32")
    parts = dict(model=model, groups=[], canonical_layout=False, replicated_layout=False)
    parts |= dict(cache=mock.Mock(), parallel=mock.Mock())
    offload, folders = make_dataclass("Offload", parts)(**parts), []
    monkeypatch.setattr(
        FileMapper, "_compute_base_path", lambda _, __, fields: fields["model_name"]
    )
    monkeypatch.setattr(_connectors, "label_of", lambda label: label)
    for each in None, label(sparse="lossless"), "budget 256", "budget 320":
        spec = SimpleNamespace(config=_connectors.label_offload(lambda _: offload, each))
        folders.append(FileMapper.from_offloading_spec("root", spec).base_path)
    assert folders[:2] == ["model", "model_nsa-rocm-dee96b7252e62c7b"] and len(set(folders)) == 4


def mori_worker(monkeypatch, label):
    """Sets this process up as a server with that label, and gives what it would advertise."""
    monkeypatch.setattr(_connectors, "label_of", lambda _: label)
    metadata = moriio_common.MoRIIOAgentMetadata
    worker = mock.MagicMock(backend_name="NSA_ROCM", dcp_size=1, cp_kv_cache_interleave_size=1)
    worker.vllm_config.parallel_config.tensor_parallel_size = 1
    monkeypatch.setattr(_connectors, "current_config", lambda: worker.vllm_config)
    if label:
        metadata = _connectors.checking_mori_label(metadata)
        _connectors.label_mori_worker(mock.Mock(), worker, {})
    monkeypatch.setattr(moriio_connector, "MoRIIOAgentMetadata", metadata)
    return worker, moriio_connector.MoRIIOAgentMetadata(
        "engine", b"", [0], num_blocks=1, block_len=1, attn_backend_name=worker.backend_name
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "error"),
    [
        ("budget 256", "budget 256", None),
        (
            "budget 256",
            "budget 320",
            "pages are .'budget 320; tensor parallel 1'., and this server's are .'budget 256",
        ),
        ("budget 256", None, "pages are NSA_ROCM, and"),
        (None, "budget 256", "Expected `str`, got `array` - at `..attn_backend_name`"),
    ],
)
def test_moris_handshake_takes_only_a_peer_with_the_same_label(monkeypatch, ours, theirs, error):
    """vLLM's own handshake, with a stand-in for the peer. The transfer itself needs RDMA."""
    _, advertised = mori_worker(monkeypatch, theirs)
    worker, _ = mori_worker(monkeypatch, ours)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as peer, ThreadPoolExecutor() as pool:
        port = peer.bind_to_random_port("tcp://127.0.0.1")
        shake = moriio_connector.MoRIIOConnectorWorker._moriio_handshake
        done = pool.submit(shake, worker, "127.0.0.1", port, 1, "engine", remote_tp_rank=0)
        assert peer.poll(20_000)
        caller, _ = peer.recv_multipart()
        for message in advertised, {}:
            peer.send_multipart((caller, b"", msgspec.msgpack.encode(message)))
        if error is None:
            assert done.result()
        else:
            with pytest.raises(Exception, match=error):
                done.result()
    assert worker.moriio_wrapper.register_remote_engine.called == (error is None)
