"""How a model that this backend cannot run is refused, by its name and with the cause."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch


class UnsupportedModel(ValueError):
    """The model does something that this backend does not implement."""


def refuse(architecture: str, cause: str) -> NoReturn:
    raise UnsupportedModel(
        f'nsa_rocm cannot run {architecture}: {cause}. attn_implementation="eager" can run it.'
    )


def architecture_of(module: torch.nn.Module) -> str:
    """The `model_type` of a model or a layer, or else the name of its folder in transformers."""
    model_type = getattr(getattr(module, "config", None), "model_type", None)
    return model_type or type(module).__module__.rpartition(".")[2].removeprefix("modeling_")


class StandIn:
    """Goes through a model to our attention, in the place of a tensor that is never made.

    A model that computes with it needs that tensor, so every such use is a refusal.
    """

    architecture: str
    cause: str  # of such a refusal

    def to(self, *_: Any, **__: Any) -> Self:
        """Attention moves what it needs to the queries' device."""
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refuse(self.architecture, self.cause)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(torch.Tensor, name):
            self._refuse()
        raise AttributeError(name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        given = torch.utils._pytree.tree_leaves((args, kwargs))
        next(each for each in given if isinstance(each, StandIn))._refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __and__ = __or__ = __invert__ = __neg__ = __matmul__ = __lt__ = __le__ = __gt__ = _refuse
    __ge__ = __setitem__ = _refuse

    def __getitem__(self, index: Any) -> Any:
        self._refuse()
