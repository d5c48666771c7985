"""The attention kernels that other packages offer to the benchmark."""

import textwrap
from collections.abc import Callable
from importlib.metadata import entry_points

import torch

from .cases import Problem

_LONGEST_REASON = 500

Run = Callable[[torch.Tensor], object]
"""Computes a problem's attention into the tensor that it is given, with no host sync.

One that selects blocks has a method `selected_blocks`, which gives them as [tokens, kv_heads, n].
One that computes in fewer than 16 bits has a `tolerance` for its error.
"""

Baseline = Callable[[Problem], Run | None]
"""Gives None for a problem that it is not for. Only one with `has_mla` is asked about MLA."""


def reason_of(error: Exception) -> str:
    """An error on one line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_REASON)


def find_baselines() -> tuple[dict[str, Baseline], dict[str, str]]:
    """The baselines that are installed, and for each of the others the reason.

    An entry point of the group `nsa_rocm.peers` returns a `Baseline`, or raises with the reason.
    """
    found, missing = {}, {}
    for entry in entry_points(group="nsa_rocm.peers"):
        try:
            found[entry.name] = entry.load()()
        except ImportError as error:
            missing[entry.name] = str(error)
        except Exception as error:  # another package's code, which may raise anything
            missing[entry.name] = reason_of(error)
    return found, missing
