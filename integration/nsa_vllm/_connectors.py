"""KV connectors on a server whose pages hold summaries.

A page must come back whole, and only to a server that would have written the same bytes. So each
connector that leaves the server gets a *label* of the page's contents, in the place where it
already tells caches apart. The connectors that have no such place, or cut pages up, are refused.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from nsa_backend._serving import describe_pages

from ._names import is_chosen
from ._settings import current_config, settings_of

_NIXL = "NixlConnector", "NixlPullConnector", "NixlPushConnector"
_MORI, _OFFLOAD = "MoRIIOConnector", "OffloadingConnector"
_SPECS = "CPUOffloadingSpec", "FSOffloadingSpec", "TieringOffloadingSpec"
_TIERS = "fs", "obj", "p2p"  # those that name their data through vLLM's `FileMapper`
_WITHIN_THE_SERVER = "SimpleCPUOffloadConnector"  # even its file on disk ends with the process
_FEATURES = dict.fromkeys(_NIXL, "nixl") | {_OFFLOAD: "offload", _MORI: "mori"}


def _connectors(transfer: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The name and the options of each connector in vLLM's `KVTransferConfig`, if there is one."""
    if transfer is not None and transfer.kv_connector is not None:
        yield from _parts(transfer.kv_connector, transfer.kv_connector_extra_config)


def _parts(name: str, extra: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if name != "MultiConnector":
        yield name, extra
        return
    for part in extra.get("connectors", []):
        yield from _parts(part.get("kv_connector"), part.get("kv_connector_extra_config") or {})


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
    for name, extra in _connectors(transfer):
        if objection := _objection(name, extra):
            return f"{name} {objection}"
    return None


def features_of(transfer: Any) -> set[str]:
    """The rows of `PATCHES` that vLLM's `KVTransferConfig` needs, if pages hold summaries."""
    return {_FEATURES[name] for name, _ in _connectors(transfer) if name in _FEATURES}


def label_of(vllm_config: Any) -> str | None:
    """What a server's pages hold, or None if they are vLLM's own."""
    if not is_chosen(vllm_config):
        return None
    return describe_pages(settings_of(vllm_config), vllm_config.cache_config.block_size)


def label_nixl_hash(compute: Callable[..., str], config: Any, *rest: Any, **more: Any) -> str:
    """Add the label to the hash that NIXL's peers compare, and print if they differ.

    Tensor-parallel sizes may differ, since NIXL moves whole heads, each with its own summaries.
    """
    label = label_of(config)
    return compute(config, *rest, **more) + (f" ({label})" if label else "")


def label_offload(build: Callable[..., Any], config: Any, *rest: Any, **more: Any) -> Any:
    """Add the label's hash to the model's name, by which vLLM names offloaded pages."""
    offload = build(config, *rest, **more)
    if (label := label_of(config)) is None:
        return offload
    name = f"{offload.model.name}_nsa-rocm-{hashlib.sha256(label.encode()).hexdigest()[:16]}"
    return replace(offload, model=replace(offload.model, name=name))


def _mori_label(config: Any) -> list[str] | None:
    """The label in a list. A peer without this backend expects a string, and fails to decode it."""
    label, ranks = label_of(config), config.parallel_config.tensor_parallel_size
    return [f"{label}; tensor parallel {ranks}"] if label else None


def label_mori_worker(register_caches: Callable[..., None], worker: Any, *rest: Any) -> None:
    """Send the label as the backend's name in MoRI-IO's handshake, which has no other place."""
    worker.backend_name = _mori_label(worker.vllm_config) or worker.backend_name
    register_caches(worker, *rest)


def checking_mori_label(metadata_class: type) -> type:
    """The class that MoRI-IO decodes a peer's handshake into, with a check of its label."""
    from vllm.distributed.kv_transfer.kv_connector.v1.moriio.moriio_common import (
        HandshakeRefusedError,
    )

    class Labelled(metadata_class):
        attn_backend_name: Any

        def __post_init__(self) -> None:
            ours, theirs = _mori_label(current_config()), self.attn_backend_name
            if ours != (theirs if isinstance(theirs, list) else None):
                raise HandshakeRefusedError(
                    f"the peer's pages are {theirs}, and this server's are {ours}: "
                    "give both the same nsa_rocm settings"
                )

    return Labelled
