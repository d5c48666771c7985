"""Repeat a call's launches on other tensors, with little work on the host.

Outside a CUDA graph, a short call spends its time in Python: in planning, in allocating, and in
Triton's search for the compiled kernel. All of that depends only on the call's *signature*, which
is its options and each tensor's shape, strides, dtype and alignment. So when a signature comes
again, the call is recorded, and later ones launch the same compiled kernels on their own addresses.

A replay repeats no PyTorch operation, so it serves only the methods that say `only_launches`.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import NoneType
from typing import Any

import torch
import triton

from nsa_backend._core.cache_view import CacheView, layout_of
from nsa_backend._core.method import Method
from nsa_kernels.common.gpus import StandIn, gpu_of
from nsa_kernels.common.launch import observer

_MOST_SIGNATURES = 64
_PLAIN = frozenset({NoneType, bool, int, float})
_WORKSPACE, _ABSOLUTE = -2, -1  # in a replay's addresses, the two places after the arguments'
_ALIGNMENT = 512  # of PyTorch's own allocations


@dataclass(slots=True)
class _Pointer:
    """The place of a tensor among a launch's arguments, where a replay puts its address.

    Triton takes a number as it is. Of a tensor's address it would first ask the GPU's driver.
    """

    arguments: list[Any]
    index: int
    base: int = _WORKSPACE  # an index into a replay's addresses
    offset: int = 0


@dataclass
class _Buffer:
    """Memory that launches use and that is no argument of the call."""

    storage: weakref.ref[torch.UntypedStorage]
    size: int
    first_launch: int
    last_launch: int = 0
    base: int = _WORKSPACE
    start: int = 0  # from that base
    pointers: list[_Pointer] = field(default_factory=list)


def _lay_out(buffers: Sequence[_Buffer]) -> int:
    """Place the buffers so that those in use together lie apart. Return the bytes that takes."""
    placed: list[_Buffer] = []
    for buffer in sorted(buffers, key=lambda each: -each.size):
        for other in sorted(placed, key=lambda each: each.start):
            if other.start >= buffer.start + buffer.size:
                break
            if (
                other.first_launch <= buffer.last_launch
                and buffer.first_launch <= other.last_launch
            ):
                buffer.start = max(buffer.start, other.start + other.size)
        placed.append(buffer)
    return max((buffer.start + buffer.size for buffer in buffers), default=0)


class _Recording:
    """The launches of one call. Tuples of arguments are lists here, so that pointers can change."""

    def __init__(self) -> None:
        self.launches: list[tuple[Callable[..., None], tuple[Any, ...], list[Any]]] = []
        self.pointers: list[_Pointer] = []
        self.workspace_bytes = 0
        self.kept: list[torch.UntypedStorage] = []  # which the pointers of `_ABSOLUTE` lead into
        self._lock = threading.Lock()

    def replay(self, addresses: list[int], device: torch.device, stream: int) -> None:
        size = self.workspace_bytes
        workspace = torch.empty(size, dtype=torch.uint8, device=device) if size else None
        bases = *addresses, 0 if workspace is None else workspace.data_ptr(), 0
        with self._lock:
            for pointer in self.pointers:
                pointer.arguments[pointer.index] = bases[pointer.base] + pointer.offset
            for run, (grid, kernel), arguments in self.launches:
                run(*grid, stream, *kernel, *arguments)


class _Recorder:
    """Records a call, whose arguments are `tensors`."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors, self._storages = tensors, [tensor.untyped_storage() for tensor in tensors]
        self._recording, self._ambiguous = _Recording(), False
        self._buffers: dict[weakref.ref, _Buffer] = {}

    def record(self, call: Callable[[], object]) -> _Recording | None:
        """Make the call. Return None if some pointer could follow either of two arguments."""
        token = observer.set(self._note)
        try:
            call()
        finally:
            observer.reset(token)

        temporaries = []
        for buffer in self._buffers.values():
            if (storage := buffer.storage()) is None:
                temporaries.append(buffer)
            else:  # it outlives the call, as a plan's work lists do
                self._recording.kept.append(storage)
                buffer.base, buffer.start = _ABSOLUTE, storage.data_ptr()
        self._recording.workspace_bytes = _lay_out(temporaries)
        for buffer in self._buffers.values():
            for pointer in buffer.pointers:
                pointer.base, pointer.offset = buffer.base, buffer.start + pointer.offset
        return None if self._ambiguous else self._recording

    def _note(self, compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        kernel = compiled.function, compiled.packed_metadata, None, None, None  # no launch hooks
        launch = compiled.run, ((*grid, 1, 1)[:3], kernel), self._without_tensors(arguments)
        self._recording.launches.append(launch)

    def _without_tensors(self, arguments: tuple[Any, ...]) -> list[Any]:
        replaced = list(arguments)
        for nth, argument in enumerate(arguments):
            if isinstance(argument, tuple):
                replaced[nth] = self._without_tensors(argument)
            elif isinstance(argument, torch.Tensor):
                replaced[nth] = None
                self._recording.pointers.append(pointer := _Pointer(replaced, nth))
                self._aim(pointer, argument)
        return replaced

    def _aim(self, pointer: _Pointer, tensor: torch.Tensor) -> None:
        """Make the pointer follow the argument or the buffer that the tensor lies in."""
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        owners = [nth for nth, each in enumerate(self._tensors) if each is tensor]
        if owners := owners or [nth for nth, each in enumerate(self._storages) if each is storage]:
            self._ambiguous |= len(owners) > 1
            pointer.base, pointer.offset = owners[0], address - self._tensors[owners[0]].data_ptr()
            return
        key, size = weakref.ref(storage), (storage.nbytes() // _ALIGNMENT + 1) * _ALIGNMENT
        now = len(self._recording.launches)
        buffer = self._buffers.setdefault(key, _Buffer(key, size, first_launch=now))
        buffer.last_launch, pointer.offset = now, address - storage.data_ptr()
        buffer.pointers.append(pointer)


def _eager_stream(device: torch.device) -> int | None:
    """The GPU's current stream, or None where launches are not worth recording or cannot be."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return None
    return triton.runtime.driver.active.get_current_stream(device.index)


def _describe(arguments: Iterable[Any], signature: list[Any], tensors: list[torch.Tensor]) -> None:
    """Add each argument to the signature, and its tensors to `tensors`.

    Any other object is a part of the signature itself. So a tensor that lies hidden in one is
    never mistaken for another.
    """
    for argument in arguments:
        if (kind := type(argument)) in _PLAIN:
            signature.append(argument)
        elif issubclass(kind, torch.Tensor):
            signature.append(layout_of(argument))
            tensors.append(argument)
        elif kind is CacheView:
            signature.append(argument.layout)
            tensors += argument.tensors
        elif issubclass(kind, tuple):
            _describe(argument, signature, tensors)
        else:
            signature.append(argument)


class Replays:
    """The recordings of one function's calls, by signature."""

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording | None] = {}  # None if it came only once

    def run(
        self,
        function: Callable[..., object],
        arguments: tuple[Any, ...],
        method: Method,
        device: torch.device,
        **inputs: torch.Tensor,
    ) -> None:
        """Call the function on the current GPU, or replay an earlier call that had its signature.

        The function runs the code of `method`. All that differs between calls is in its arguments.
        """
        stream = _eager_stream(device) if method.only_launches else None
        if stream is None or isinstance(gpu_of(device), StandIn):
            function(*arguments, **inputs)
            return
        parts: list[Any] = [device, *inputs]
        tensors: list[torch.Tensor] = []
        _describe((*arguments, *inputs.values()), parts, tensors)
        signature, recordings = tuple(parts), self._recordings
        if (recording := recordings.get(signature)) is not None:
            recording.replay([each.data_ptr() for each in tensors], device, stream)
        elif signature in recordings:
            recordings[signature] = _Recorder(tensors).record(
                partial(function, *arguments, **inputs)
            )
        else:
            if len(recordings) >= _MOST_SIGNATURES:
                recordings.clear()
            recordings[signature] = None
            function(*arguments, **inputs)
