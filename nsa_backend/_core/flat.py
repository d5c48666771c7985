"""Tensors as places in their storages, which is how a cache passes through `torch.compile`.

K, V and summaries often interleave in one pool, with different dtypes, and PyTorch cannot trace a
write to such views. It can trace one to the pool's bytes.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from .dtypes import FLOAT_DTYPES, FP8_DTYPES

_DTYPES = (torch.int8, *FLOAT_DTYPES, *FP8_DTYPES)

_bytes_by_storage: WeakValueDictionary[tuple[int, int], torch.Tensor] = WeakValueDictionary()
"""The layers of one pool share a tensor, so that a graph has no two inputs that alias."""


class Flat(NamedTuple):
    storages: list[torch.Tensor]  # each is uint8, and whole
    places: list[int]  # of each tensor: its storage, dtype, offset, axes, sizes and strides


def flatten(tensors: Sequence[torch.Tensor]) -> Flat:
    storages: dict[tuple[int, int], torch.Tensor] = {}
    places: list[int] = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        key = storage._cdata, storage.nbytes()
        if (whole := _bytes_by_storage.get(key)) is None:
            whole = _bytes_by_storage[key] = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
        storages[key] = whole
        places += list(storages).index(key), _DTYPES.index(tensor.dtype)
        places += int(tensor.storage_offset()), tensor.ndim, *tensor.shape, *tensor.stride()
    return Flat(list(storages.values()), places)


def unflatten(flat: Flat) -> Iterator[torch.Tensor]:
    """The tensors again, as views of the given storages, which may be copies."""
    numbers = iter(flat.places)
    for index in numbers:
        kind, offset, axes = islice(numbers, 3)
        whole, dtype = flat.storages[index], _DTYPES[kind]
        typed = whole[: len(whole) - len(whole) % dtype.itemsize].view(dtype)
        sizes, strides = list(islice(numbers, axes)), list(islice(numbers, axes))
        yield typed.as_strided(sizes, strides, typed.storage_offset() + offset)
