"""KV connectors on a server whose pages hold summaries. Its imports are light.

A page must come back whole, and only to a server that would have written the same bytes. So each
connector that leaves the server gets a *label* of the page's contents, in the place where it
already tells caches apart. The connectors that have no such place, or cut pages up, are refused.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ._names import is_chosen

_NIXL = "NixlConnector", "NixlPullConnector", "NixlPushConnector"
_MORI, _OFFLOAD = "MoRIIOConnector", "OffloadingConnector"
_SPECS = "CPUOffloadingSpec", "FSOffloadingSpec", "TieringOffloadingSpec"
_TIERS = "fs", "obj", "p2p"  # those that name their data through vLLM's `FileMapper`
_WITHIN_THE_SERVER = "SimpleCPUOffloadConnector"  # even its file on disk ends with the process
_FEATURES = dict.fromkeys(_NIXL, "nixl") | {_OFFLOAD: "offload", _MORI: "mori"}

_label: str | None = None
"""Of the engine whose connector was made last in this process, if its pages hold summaries."""
_mori_name: object = None
"""What this process tells its MoRI-IO peers of its pages."""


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


def features_of(transfer: Any) -> set[str]:
    """The rows of `PATCHES` that vLLM's `KVTransferConfig` needs, if pages hold summaries."""
    if transfer is None or transfer.kv_connector is None:
        return set()
    parts = _connectors(transfer.kv_connector, transfer.kv_connector_extra_config)
    return {"connector", *(_FEATURES[name] for name, _ in parts if name in _FEATURES)}


def note_label(
    create: Callable[..., Any], factory: type, config: Any, *rest: Any, **more: Any
) -> Any:
    """The scheduler and each worker make a connector of their own, so all of them call this."""
    global _label
    _label = label_of(config)
    return create(factory, config, *rest, **more)


def label_of(vllm_config: Any) -> str | None:
    from nsa_backend._serving import describe_pages

    from ._settings import served_model, settings_for

    if not is_chosen(vllm_config):
        return None
    settings = settings_for(served_model(vllm_config), vllm_config.additional_config)
    return describe_pages(settings, vllm_config.cache_config.block_size)


def label_nixl_hash(compute: Callable[..., str], *arguments: Any, **options: Any) -> str:
    """NIXL's peers compare a hash, and print both if they differ. So its error names the settings.

    Between different tensor-parallel sizes it moves whole heads, each with its own summaries.
    """
    return compute(*arguments, **options) + (f" ({_label})" if _label else "")


def label_files(init: Callable[..., None], mapper: Any, **options: Any) -> None:
    """Other settings get another folder, so they miss. Peers compare the same fields."""
    if _label:
        digest = hashlib.sha256(_label.encode()).hexdigest()[:16]
        options["model_name"] += f"_nsa-rocm-{digest}"
    init(mapper, **options)


def label_mori_worker(register_caches: Callable[..., None], worker: Any, *rest: Any) -> None:
    """MoRI-IO's peers compare nothing, and one without this backend cannot be told to.

    So a worker gives a list for its `backend_name`, which such a peer then fails to decode.
    """
    global _mori_name
    ranks = worker.vllm_config.parallel_config.tensor_parallel_size
    if _label:
        worker.backend_name = [f"{_label}; tensor parallel {ranks}"]
    _mori_name = worker.backend_name
    register_caches(worker, *rest)


def checking_mori_label(metadata_class: type) -> type:
    """The class that MoRI-IO decodes a peer's handshake into, with a check of its label."""
    from vllm.distributed.kv_transfer.kv_connector.v1.moriio.moriio_common import (
        HandshakeRefusedError,
    )

    class Labelled(metadata_class):
        attn_backend_name: Any

        def __post_init__(self) -> None:
            if (theirs := self.attn_backend_name) != _mori_name:
                raise HandshakeRefusedError(
                    f"the peer's pages are {theirs}, and this server's are {_mori_name}: "
                    "give both the same nsa_rocm settings"
                )

    return Labelled
