"""KV connectors on a server whose pages hold summaries. Its imports are light.

A page must come back whole, and only to a server that would have written the same bytes. So each
connector that leaves the server gets a *label* of the page's contents, in the place where it
already tells caches apart. The connectors that have no such place, or cut pages up, are refused.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from ._hooks import around
from ._names import is_ours

_NIXL = "NixlConnector", "NixlPullConnector", "NixlPushConnector"
_MORI, _OFFLOAD = "MoRIIOConnector", "OffloadingConnector"
_SPECS = "CPUOffloadingSpec", "FSOffloadingSpec", "TieringOffloadingSpec"
_TIERS = "fs", "obj", "p2p"  # those that name their data through vLLM's `FileMapper`
_WITHIN_THE_SERVER = "SimpleCPUOffloadConnector"  # even its file on disk ends with the process

_label: str | None = None
"""Of the engine whose connector was made last in this process, if its pages hold summaries."""


def _connectors(name: str, extra: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if name != "MultiConnector":
        yield name, extra
        return
    for part in extra.get("connectors", []):
        yield from _connectors(
            part.get("kv_connector"), part.get("kv_connector_extra_config") or {}
        )


def _objection(name: str, extra: Mapping[str, Any]) -> str | None:
    """Why a connector cannot carry pages with summaries, or None if it can."""
    if name in _NIXL and not extra.get("enforce_handshake_compat", True):
        return "with enforce_handshake_compat off would take pages from a server of any settings"
    if name == _OFFLOAD:
        if extra.get("canonical_layout"):
            return "with canonical_layout would rearrange each page by token"
        stores = [(extra.get("spec_name", _SPECS[0]), _SPECS)]
        stores += [(tier.get("type"), _TIERS) for tier in extra.get("secondary_tiers", [])]
        if unknown := [store for store, known in stores if store not in known]:
            return f"with {unknown[0]} would keep pages under names that ignore these settings"
    elif name not in (*_NIXL, _MORI, _WITHIN_THE_SERVER):
        return "is not known to give each page back whole, to a server with the same settings"
    return None


def refusal(transfer: Any) -> str | None:
    """Why vLLM's `KVTransferConfig` cannot go with summaries, or None if it can."""
    if transfer is not None and transfer.kv_connector is not None:
        for name, extra in _connectors(transfer.kv_connector, transfer.kv_connector_extra_config):
            if objection := _objection(name, extra):
                return f"{name} {objection}"
    return None


@cache
def join() -> None:
    """The scheduler and each worker make a connector of their own, so all of them call this."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    around(KVConnectorFactory, "create_connector", _create)


def _create(create: Callable[..., Any], config: Any, *rest: Any, **options: Any) -> Any:
    global _label
    _label, transfer = label_of(config), config.kv_transfer_config
    for name, _ in _connectors(transfer.kv_connector, transfer.kv_connector_extra_config):
        if _label and name in _NIXL:
            _label_nixl()
        elif _label and name == _OFFLOAD:
            _label_files()
        elif _label and name == _MORI:
            _label_mori(f"{_label}; tensor parallel {config.parallel_config.tensor_parallel_size}")
    return create(config, *rest, **options)


def label_of(vllm_config: Any) -> str | None:
    from nsa_backend._serving import describe_pages

    from ._settings import served_model, settings_for

    if not is_ours(vllm_config.attention_config.backend):
        return None
    settings = settings_for(served_model(vllm_config), vllm_config.additional_config)
    return describe_pages(settings, vllm_config.cache_config.block_size)


@cache
def _label_nixl() -> None:
    """NIXL's peers compare a hash, and print both if they differ. So its error names the settings.

    Between different tensor-parallel sizes it moves whole heads, each with its own summaries.
    """
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    def labelled(compute: Callable[..., str], *arguments: Any, **options: Any) -> str:
        return compute(*arguments, **options) + (f" ({_label})" if _label else "")

    around(base_worker, "compute_nixl_compatibility_hash", labelled)


@cache
def _label_files() -> None:
    """Other settings get another folder, so they miss. Peers compare the same fields."""
    from vllm.v1.kv_offload.file_mapper import FileMapper

    def labelled(init: Callable[..., None], mapper: Any, **options: Any) -> None:
        if _label:
            digest = hashlib.sha256(_label.encode()).hexdigest()[:16]
            options["model_name"] += f"_nsa-rocm-{digest}"
        init(mapper, **options)

    around(FileMapper, "__init__", labelled)


def _label_mori(label: str) -> None:
    """MoRI-IO's peers compare nothing, and one without this backend cannot be told to.

    So a worker gives a list for its `backend_name`, which such a peer then fails to decode.
    """
    from vllm.distributed.kv_transfer.kv_connector.v1.moriio import moriio_common, moriio_connector

    # vLLM 0.34 has only the base class.
    refused = getattr(moriio_common, "HandshakeRefusedError", moriio_common.HandshakeError)

    class Labelled(moriio_common.MoRIIOAgentMetadata):
        attn_backend_name: Any

        def __post_init__(self) -> None:
            if (theirs := self.attn_backend_name) != [label]:
                raise refused(
                    f"the peer's pages are {theirs}, and this server's are {[label]}: "
                    "give both the same nsa_rocm settings"
                )

    def register(register_caches: Callable[..., None], worker: Any, *rest: Any) -> None:
        worker.backend_name = [label]
        register_caches(worker, *rest)

    moriio_connector.MoRIIOAgentMetadata = Labelled
    around(moriio_connector.MoRIIOConnectorWorker, "register_kv_caches", register)
