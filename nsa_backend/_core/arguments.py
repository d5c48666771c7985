"""Checks of single arguments, whose errors name the argument."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .batch import MAX_CONTEXT

_FLOAT32 = torch.finfo(torch.float32)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise ValueError(f"{name} must be a dense tensor, not a sparse or nested one")


def as_integer(name: str, value: Any) -> int:
    """Convert anything that can be an index, such as NumPy's integers."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def as_positive(name: str, value: Any) -> float:
    """Convert a positive number that float32 can hold. A tensor on a GPU costs a host sync."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ValueError(f"{name} must be one real number, not {value.numel()} {value.dtype}")
        if not can_read(value):
            where = "a meta tensor" if value.is_meta else "a GPU tensor during graph capture"
            raise ValueError(f"{name} cannot be read from {where}: pass a number")
        value = value.item()
    try:
        if isinstance(value, (bool, str, bytes)):
            raise TypeError
        number = float(value)
    except TypeError:
        raise TypeError(f"{name} must be a number, not {value!r}") from None
    except OverflowError:
        number = torch.inf
    if not _FLOAT32.tiny <= number <= _FLOAT32.max:
        raise ValueError(f"{name} must be positive and finite in float32, not {number}")
    return number


def as_device(name: str, value: Any) -> torch.device:
    try:
        return torch.device(value)
    except TypeError:
        raise TypeError(f"{name} must be a torch.device or its name, not {value!r}") from None
    except RuntimeError as error:
        raise ValueError(f"{name}={value!r} cannot be used: {error}") from None


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor now goes into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def can_read(tensor: torch.Tensor) -> bool:
    """Whether the host can read a tensor now. A meta tensor has no data, and capture bars syncs."""
    return not (tensor.is_meta or is_capturing(tensor))


def require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise ValueError(f"{name} must be an integer from {least} to 2**31 - 1, not {value!r}")


def require_tokens(name: str, value: Any, least: int) -> None:
    """Check a size in tokens that positions are added to. None can pass the longest context."""
    require_count(name, value, least)
    if value > MAX_CONTEXT:
        raise ValueError(f"{name} must be at most {MAX_CONTEXT}, the longest context, not {value}")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def require_block_size(value: object) -> None:
    if type(value) is not int or value not in (16, 32, 64):
        raise ValueError(f"block_size must be 16, 32 or 64, not {value!r}")


def require_keys(given: Mapping[str, object], keys: Sequence[str]) -> None:
    if unknown := [key for key in given if key not in keys]:
        raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(keys)}")
