"""Wrap vLLM's methods, where it has no plugin point."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def around(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Call `wrapper` in the place of a method. It gets the method, and then its arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)
