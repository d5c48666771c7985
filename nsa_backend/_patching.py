"""Patch an engine where it has no plugin point, and stop if that fails.

Each adapter lists its patches in one table, `_patches.py`. Engines load their plugins whichever
backend was chosen, so this imports only the standard library.
"""

import importlib
import inspect
import logging
import operator
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from importlib.metadata import version
from typing import Any

ALLOW_UNTESTED = "NSA_ROCM_ALLOW_UNTESTED"


@dataclass(frozen=True)
class Patch:
    """One change to an engine. Both names have the form "module:attribute", and load late.

    Args:
        target: What is patched.
        by: Our function. It is called in the target's place, with the target and then the
            target's arguments.
        reason: What the patch is for. It completes "nsa_rocm patches the target to ...".
        replaces: Call our function just once, with the target, and put its result in that place.
    """

    target: str
    by: str
    reason: str
    replaces: bool = False


_installed: dict[Patch, object] = {}


def _place(patch: Patch) -> tuple[Any, str]:
    """The module or class that holds the target, and the target's name there."""
    module, _, path = patch.target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}" if owner else module), name


def _wrap(target: Any, wrapper: Callable[..., Any]) -> Any:
    if isinstance(target, classmethod | staticmethod):
        return type(target)(_wrap(target.__func__, wrapper))

    @wraps(target)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(target, *arguments, **options)

    return wrapped


def _leads_to(found: Any, ours: Any) -> bool:
    """Whether what stands in a target's place is ours, or another plugin's wrapper around it."""
    ours = getattr(ours, "__func__", ours)
    return inspect.unwrap(found, stop=lambda each: each is ours) is ours


def install(patch: Patch) -> None:
    """Put a patch in place, once. Raises if its target is gone, or if it has been undone since."""
    owner, name = _place(patch)
    if getattr(owner, name) is getattr(object, name, object):
        raise AttributeError(f"{owner.__name__} has no {name} of its own")
    found = inspect.getattr_static(owner, name)
    if patch not in _installed:
        ours = pkgutil.resolve_name(patch.by)
        _installed[patch] = ours(found) if patch.replaces else _wrap(found, ours)
        setattr(owner, name, _installed[patch])
    elif not _leads_to(found, _installed[patch]):
        raise RuntimeError("something else, such as another plugin, has replaced it")


@cache
def _warn_once(logger: str, message: str) -> None:
    logging.getLogger(logger).warning("%s", message)


@dataclass(frozen=True)
class Engine:
    """An engine, and the releases of it that are tested, such as "0.36".

    Its checks raise `RuntimeError`, since engines report an `ImportError` with no detail.
    """

    name: str
    tested: tuple[str, ...]
    logger: str

    @property
    def advice(self) -> str:
        return f"Install {self.name} {' or '.join(self.tested)}"

    def require_tested_release(self) -> None:
        """Refuse any other release, where the same calls could silently mean something else."""
        installed = version(self.name)
        if any(f"{installed}.".startswith(f"{release}.") for release in self.tested):
            return
        untested = f"nsa_rocm has not been tested with {self.name} {installed}"
        if os.environ.get(ALLOW_UNTESTED) != "1":
            raise RuntimeError(
                f"{untested}, and could give wrong answers there. {self.advice}, or set "
                f"{ALLOW_UNTESTED}=1 to run it all the same."
            )
        _warn_once(self.logger, f"{untested}. Compare its answers with another backend's.")

    def install_patches(self, patches: Iterable[Patch]) -> None:
        """Install each of these, or stop with the name and the reason of one that fails."""
        for patch in patches:
            try:
                install(patch)
            except Exception as error:
                raise RuntimeError(
                    f"nsa_rocm patches {patch.target} to {patch.reason}, and cannot in this "
                    f"{self.name} {version(self.name)}: {error}. {self.advice}, with no plugin "
                    "that changes it."
                ) from error

    def require_names(self, needed: Mapping[str, Sequence[str]]) -> None:
        """Stop unless the engine has these names, which are listed by module."""
        for module, names in needed.items():
            for name in names:
                try:
                    operator.attrgetter(name)(importlib.import_module(module))
                except (ImportError, AttributeError) as error:
                    raise RuntimeError(
                        f"nsa_rocm needs {module}.{name}, which {self.name} {version(self.name)} "
                        f"lacks ({error}). {self.advice}, or a release of nsa-rocm that supports "
                        "this one."
                    ) from None
