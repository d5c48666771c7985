"""SGLang's hierarchical cache and disaggregation, on a machine with no GPU.

Their code runs as it is, but for the calls that need a GPU's memory: pinning, the copy kernel, and
the kind of memory that NIXL is told of.
"""

from support import forked


def _copy(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def command(*arguments):
    from sglang.srt.disaggregation.nixl import transport
    from sglang.srt.mem_cache.pool_host import common, mha

    common._cuda_host_register = lambda *_: None
    mha.transfer_kv_direct = _copy
    transport._mem_kind = lambda device: "DRAM"
    forked.command(*arguments)
