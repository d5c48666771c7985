"""Build each query block's indices as the union of the blocks that the caller gave its queries."""

import torch
import triton
import triton.language as tl

from nsa_kernels.common.addressing import Context, Rows, row_pointers, rows
from nsa_kernels.common.block_indices import BlockIndices, append_blocks, list_id_of
from nsa_kernels.common.kernel_config import KernelConfig
from nsa_kernels.common.launch import launch
from nsa_kernels.common.work_list import WorkList, load_item

from .topk import query_block_of

_BLOCKS_PER_STEP = 2048


@triton.jit(do_not_specialize=["count"])
def unite_kernel(
    indices: BlockIndices,
    given: Rows,
    count: int,
    context: Context,
    work: WorkList,
    STEP: tl.constexpr,
) -> None:
    """One program writes the union for one query block and KV head.

    The indices `given` [tokens, kv_heads, count] are only compared, never used as addresses, so one
    that is out of range or in the future is ignored.
    """
    item, kv_head = load_item(work.items, tl.program_id(0)), tl.program_id(1)
    if (tl.program_id(0) >= tl.load(work.counts)) | (item.list_index < 0):
        return

    token, position = query_block_of(item, kv_head, context, indices.query_block)
    own, given_at = position // context.block, row_pointers(given, token, kv_head, 1)
    list_id, blocks = list_id_of(item, kv_head, context), tl.max(own) + 1
    list_end = list_id * indices.capacity
    for first in range(0, blocks, STEP):
        block = first + tl.arange(0, STEP)
        selected = tl.zeros([indices.query_block, STEP], tl.int1)
        for nth in range(count):
            selected |= tl.load(given_at + nth * given.dim_stride) == block[None, :]
        selected &= block[None, :] <= own[:, None]
        is_own = (block >= tl.min(own)) & (block < blocks)
        list_end = append_blocks(indices, context, item, list_end, block, selected, is_own)
    tl.store(indices.dropped + list_id, blocks - (list_end - list_id * indices.capacity))


def union(
    indices: BlockIndices,
    given: torch.Tensor,
    context: Context,
    work: WorkList,
    config: KernelConfig,
) -> None:
    grid = len(work.items), context.k.heads.value
    step = _BLOCKS_PER_STEP // indices.query_block.value
    launch(unite_kernel, grid, config, indices, rows(given), given.shape[2], context, work, step)
