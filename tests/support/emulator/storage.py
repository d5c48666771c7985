"""Global memory and LDS. Every access is checked against their bounds."""

import ctypes
from typing import NamedTuple

import numpy as np

from .bits import U8, U32
from .errors import Fault

POISON = 0x7FFF7FFF
"""What registers and LDS hold until they are written: NaN as float32, float16 and bfloat16."""

_WINDOW_BITS = 40
_START = (1 << 32) - 256  # so that adding an offset soon carries into an address's upper half


def _runs(data, size):
    """A view of `data` whose element i is the `size` bytes from byte i on."""
    return np.ndarray(len(data) - size + 1, f"V{size}", data, strides=1)


def _gather(data, offsets, size):
    return _runs(data, size)[offsets].view(U8).reshape(-1, size)


def _scatter(data, offsets, rows):
    size = rows.shape[1]
    _runs(data, size)[offsets] = np.ascontiguousarray(rows).view(f"V{size}")[:, 0]


def bytes_of(tensor):
    """The memory that a view spans, from its first element to the end of its last row.

    That can be less than its storage. It takes in the gaps between rows, which kernels may use.
    """
    if tensor.numel() == 0:
        return np.empty(0, U8)
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))
    span = max([1 + sum((n - 1) * step for n, step in axes), *(n * step for n, step in axes)])
    room = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    memory = ctypes.c_uint8 * min(span * tensor.itemsize, room)
    return np.frombuffer(memory.from_address(tensor.data_ptr()), U8)


class _Buffer(NamedTuple):
    name: str
    address: int
    data: np.ndarray


class GlobalMemory:
    """The buffers of one launch. Each gets a window of addresses, so an overrun hits no other."""

    def __init__(self):
        self._buffers = {}

    def map(self, name, data):
        """Give an array of bytes an address with the alignment that it has on the host."""
        window = len(self._buffers) + 1
        address = (window << _WINDOW_BITS) + _START + data.ctypes.data % 16
        self._buffers[window] = _Buffer(name, address, data)
        return address

    def load(self, addresses, size):
        """The bytes [n, size] at int64 addresses [n]."""
        rows = np.empty((len(addresses), size), U8)
        for some, data, offsets in self._by_buffer(addresses, size):
            rows[some] = _gather(data, offsets, size)
        return rows

    def store(self, addresses, rows):
        for some, data, offsets in self._by_buffer(addresses, rows.shape[1]):
            _scatter(data, offsets, rows[some])

    def _by_buffer(self, addresses, size):
        """For each buffer that is accessed: which accesses, its bytes, and their offsets."""
        if len(addresses) == 0:
            return
        windows = addresses >> _WINDOW_BITS
        mixed = windows.min() != windows.max()
        for window in np.unique(windows) if mixed else windows[:1]:
            some = windows == window if mixed else slice(None)
            if window not in self._buffers:
                raise Fault(f"address {addresses[some][0]:#x} is in none of the launch's tensors")
            name, address, data = self._buffers[window]
            offsets = addresses[some] - address
            _check_bounds(offsets, size, len(data), name)
            yield some, data, offsets


class Lds:
    """The local data share of each of some workgroups."""

    def __init__(self, workgroups, size):
        self._size, self._stride = size, -(-size // 4) * 4
        self._data = np.full(workgroups * self._stride // 4, POISON, U32).view(U8)

    def load(self, workgroups, offsets, size):
        """The bytes [n, size] at offsets [n], each in the LDS of its workgroup."""
        _check_bounds(offsets, size, self._size, "LDS")
        return _gather(self._data, workgroups * self._stride + offsets, size)

    def store(self, workgroups, offsets, rows):
        _check_bounds(offsets, rows.shape[1], self._size, "LDS")
        _scatter(self._data, workgroups * self._stride + offsets, rows)

    def add(self, workgroups, offsets, words):
        """Add each of `words` [n] to the word at its offset, which others may share."""
        _check_bounds(offsets, 4, self._size, "LDS")
        if (offsets % 4).any():
            raise Fault("an atomic access to LDS is not aligned")
        np.add.at(self._data.view(U32), (workgroups * self._stride + offsets) // 4, words)


def _check_bounds(offsets, size, limit, name):
    if len(offsets) and (offsets.min() < 0 or offsets.max() + size > limit):
        offset = offsets[(offsets < 0) | (offsets + size > limit)][0]
        raise Fault(f"{size} bytes at offset {offset} are outside {name}, which has {limit} bytes")
