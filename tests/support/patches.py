"""Take a patch's target away, as a new release of an engine might."""

import inspect
import re

from nsa_backend import _patching


def name_of(patch):
    return patch.target.partition(":")[2]


def refusal_of(patch):
    return f"nsa_rocm patches {re.escape(patch.target)} to .*, and cannot"


def take_away(monkeypatch, patch):
    owner, name = _patching._place(patch)
    monkeypatch.delitem(_patching._installed, patch, raising=False)
    for holder in owner.__mro__ if inspect.isclass(owner) else [owner]:
        if name in vars(holder) and holder is not object:
            monkeypatch.delattr(holder, name)
