"""`Method`, the interface of a way to attend, and `method_of`, which finds one for a config."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import torch

from nsa_kernels.common.gpus import Gpu
from nsa_kernels.common.score_mod import ScoreMod

from .batch import BatchMetadata
from .cache_view import CacheView
from .layer_spec import LayerSpec, Limits
from .summary import SummaryFormat

Config = TypeVar("Config")

METHODS: dict[type, type["Method"]] = {}
"""Every method, by the type of its config."""


class Plan(Protocol):
    """One step's work, prepared once and then run by each layer of the same `LayerSpec`."""

    def run(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        cache: CacheView,
        score_mod: ScoreMod,
        sparse_count: torch.Tensor | None = None,
        **inputs: torch.Tensor,
    ) -> torch.Tensor | None:
        """Attend, and add the number of queries that selected to `sparse_count[0]`.

        Args:
            out: [tokens, heads, v_head_dim], for the result.
            q: [tokens, heads, head_dim].
            inputs: The tensors that `Method.inputs` names.

        Returns:
            The natural log-sum-exp [tokens, heads], if the method computes it.
        """


@dataclass(frozen=True)
class Method(ABC, Generic[Config]):
    """A way to attend, which wraps a config.

    A subclass names its config's type, as in `class Nsa(Method, config=NSAConfig)`. That is all
    that `method_of`, the caches and both engines' adapters need in order to use it.
    """

    config: Config

    name: ClassVar[str]
    """What the table of kernel variants and error messages call the method."""

    inputs: ClassVar[tuple[str, ...]] = ()
    """The tensors that a call takes beyond q, k and v."""

    reads_is_decode: ClassVar[bool] = False
    """Whether the engine must fill in `BatchMetadata.is_decode`."""

    only_launches: ClassVar[bool] = False
    """Whether, on a GPU, its code only allocates, takes views and launches kernels of ours.

    Its calls can then be replayed. A plan that is asked for the log-sum-exp may do more.
    """

    counters: ClassVar[tuple[str, ...]] = ("sparse_queries",)
    """What a layer's `sparse_count` holds. A caller of the API gives room for the first alone."""

    def __init_subclass__(cls, config: type | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if config is not None:
            METHODS[config] = cls

    @property
    def summary(self) -> SummaryFormat | None:
        """What a cache must keep for this method, beside the keys and values."""
        return None

    @property
    def selects(self) -> bool:
        """Whether a query may attend to fewer keys than its mask allows."""
        return True

    @property
    def selects_from(self) -> int:
        """No query selects in a shorter context than this."""
        return 0

    @property
    def thresholds(self) -> set[int]:
        """The values of `BatchMetadata.max_seq_len` below which a plan has fewer launches."""
        return set()

    def check_model(self, kv_heads: int, ranks: int, window: int | None) -> None:
        """Raise `ValueError` if the method cannot serve its own checkpoint on `ranks` GPUs."""

    def check_layer(self, score_mod: ScoreMod) -> None:
        """Raise `ValueError` if the method is not defined with a layer's score modifiers."""

    def summarise(self, cache: CacheView, slots: torch.Tensor) -> None:
        """Summarise each block whose last slot is in `slots`, from what the cache now holds."""

    @abstractmethod
    def plan(self, batch: BatchMetadata, layer: LayerSpec, tokens: int) -> Plan:
        """Prepare a step whose q has `tokens` rows. On a GPU, this reads nothing back."""

    def workspace_bytes(self, gpu: Gpu, layer: LayerSpec, limits: Limits) -> int:
        """A bound on the temporary memory of one call, work lists aside."""
        return 0

    def describe(self) -> str:
        """What runs, in a few words for the server's log."""
        return repr(self.config)


class CheckpointMethod(Method[Config]):
    """A method that checkpoints are trained with, and that a server finds from their configs."""

    has_dense_form: ClassVar[bool] = True
    """Whether such a checkpoint can also run exact attention."""

    @classmethod
    @abstractmethod
    def recognises(cls, checkpoint: Any) -> bool:
        """Whether the model with this transformers config was trained with the method."""

    @classmethod
    @abstractmethod
    def from_checkpoint(cls, checkpoint: Any, settings: Mapping[str, Any]) -> Self:
        """Configure the method for a checkpoint that it recognises, and an operator's settings."""


def method_of(config: object) -> Method:
    """The method that a config stands for. A config of None stands for exact attention."""
    for kind in type(config).__mro__:
        if kind in METHODS:
            return METHODS[kind](config)
    raise TypeError(f"sparse must be a SparseConfig or an NSAConfig, not {type(config).__name__}")


def trained_with(checkpoint: Any) -> type[CheckpointMethod] | None:
    """The method that the model with this transformers config was trained with, unless dense."""
    kinds = (kind for kind in METHODS.values() if issubclass(kind, CheckpointMethod))
    return next((kind for kind in kinds if kind.recognises(checkpoint)), None)
