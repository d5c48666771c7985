"""Finds what the installed vLLM sets on, or looks for on, a backend's metadata and `impl`.

Reading a missing attribute raises. Setting one, or probing with `hasattr` or `getattr`, does not,
so a release that adds such a use would be ignored in silence. Each use is accounted for here.
"""

import re
from dataclasses import fields
from pathlib import Path

import vllm

from nsa_vllm._metadata import NSARocmMetadata

OWNER = r"\b(?!\w*common_)(?:\w*attn_metadata|metadata|md|(?:\w+\.)*\w*impl)"
PROBED = re.compile(rf'(?:has|get|set)attr\(\s*{OWNER},\s*"(\w+)"')
ASSIGNED = re.compile(rf"{OWNER}\.(\w+) = ")
PLACES = "model_executor/models", "model_executor/layers/attention", "v1/worker", "v1/core"
PLACES += "distributed/kv_transfer", "compilation", "v1/attention/backends/utils.py"
USES_ATTENTION = re.compile(r"attn_metadata|\.impl\b")

HONOURED_BY_THE_IMPL = {"do_kv_cache_update", "sliding_window", "logits_soft_cap", "sinks"}
NEEDS_NOTHING = {
    # Other backends' forms of `mm_prefix_query_range_tensor`, which is cleared along with them.
    "mm_prefix_range",
    "mm_prefix_range_tensor",
    # Kept on the metadata by vLLM's wrappers, for their own use.
    "make_virtual_batches_block_table",
    "_attention_backend_variant",
    # Views that other backends must drop with the cache. Ours are held weakly.
    "_k_scale_cache",
    "_v_scale_cache",
    "_kv_view_cache",
    # On a connector's own metadata.
    "extra_async_saves",
    "pending_async_loads",
    "need_flush_before_forward",
    "delay_free_req_ids",
    "preempted_req_ids",
    # With fast prefill, Gemma 4 runs one layer through the `impl` of a layer that shares its cache.
    "forward",
    # For the layers that Nemotron's decision models give to a backend of their own.
    "packed",
}


def uses():
    root = Path(vllm.__file__).parent
    for place in map(root.joinpath, PLACES):
        for file in [place] if place.is_file() else place.rglob("*.py"):
            if "mla" not in file.name and USES_ATTENTION.search(text := file.read_text()):
                for name in PROBED.findall(text) + ASSIGNED.findall(text):
                    yield name, str(file.relative_to(root))


def test_every_attribute_that_vllm_sets_or_probes_is_accounted_for():
    found = dict(uses())
    assert "do_kv_cache_update" in found
    known = {field.name for field in fields(NSARocmMetadata)} | HONOURED_BY_THE_IMPL | NEEDS_NOTHING
    assert {name: file for name, file in found.items() if name not in known} == {}
