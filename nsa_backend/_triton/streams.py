"""A second stream within a CUDA graph, for launches that do not depend on each other."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from nsa_kernels.common.gpus import gpu_of


@functools.cache
def _side_stream(device: torch.device, nth: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def fork(
    device: torch.device, wanted: bool = True, nth: int = 0
) -> Iterator[AbstractContextManager]:
    """Yield a context whose kernels run on a second stream, if a CUDA graph is being captured.

    An eager step waits on Python and not on the GPU, so it keeps to one stream. So does an AMD GPU,
    since HIP splits a graph at each fork. A fork within another needs another `nth`.
    """
    in_graph = wanted and device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if not in_graph or gpu_of(device).is_amd:
        yield nullcontext()
        return
    main, side = torch.cuda.current_stream(device), _side_stream(device, nth)
    side.wait_stream(main)
    yield torch.cuda.stream(side)
    main.wait_stream(side)
