"""Settings: of block selection, and of a server."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

BLOCK_SIZE = 64
"""Tokens in a block, the unit of selection."""

SETTINGS_KEY = "nsa_rocm"
SETTINGS_VARIABLE = "NSA_ROCM"
_MODES = ("auto", "decode", "off")


def require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise ValueError(f"{name} must be an integer from {least} to 2**31 - 1, not {value!r}")


@dataclass(frozen=True)
class SparseConfig:
    """Block selection for a checkpoint that was trained with dense attention. Sizes are in tokens.

    Attributes:
        budget: The most keys that a query attends to, `sink` and `local` included.
        sink: The blocks that hold this many first tokens are always kept.
        local: So are those that hold this many last tokens, the query's own among them.
        exact_below: A query with a shorter context than this attends to all of it.
        prefill: Whether prompt tokens select too. Not supported yet.
    """

    budget: int = 4096
    sink: int = 64
    local: int = 256
    exact_below: int = 8192
    prefill: bool = False

    def __post_init__(self) -> None:
        for name, least in ("budget", BLOCK_SIZE), ("sink", 0), ("local", 1), ("exact_below", 0):
            require_count(name, getattr(self, name), least)
        if self.budget % BLOCK_SIZE:
            raise ValueError(f"budget must be a multiple of {BLOCK_SIZE}, not {self.budget}")
        forced = (self._sink_blocks + -(-(self.local - 1) // BLOCK_SIZE) + 1) * BLOCK_SIZE
        if self.budget < forced:
            raise ValueError(
                f"budget {self.budget} cannot hold sink {self.sink} and local {self.local}, whose "
                f"blocks take up to {forced} tokens: raise the budget, or lower them"
            )
        if self.prefill:
            raise NotImplementedError("selection in prefill (prefill=True) is not supported yet")

    @property
    def _sink_blocks(self) -> int:
        return -(-self.sink // BLOCK_SIZE)

    @property
    def _selects_from(self) -> int:
        """The shortest context at which selection runs."""
        return max(self.exact_below, self.budget + 1)


_SELECTION_KEYS = tuple(field.name for field in fields(SparseConfig) if field.name != "prefill")
_KEYS = ("sparse", *_SELECTION_KEYS, "exact_layers")


@dataclass(frozen=True)
class ServerConfig:
    """What a server runs: the JSON object that its operator gave, checked."""

    mode: str = "auto"
    selection: SparseConfig | None = None
    exact_layers: int = 2

    @classmethod
    def load(cls, from_flag: object, from_variable: str | None) -> Self:
        """Read the settings from the engine's flag or from the variable. Both must agree."""
        settings = from_flag
        if from_variable and from_variable.strip():
            try:
                settings = json.loads(from_variable)
            except json.JSONDecodeError as error:
                raise ValueError(f"{SETTINGS_VARIABLE} is not valid JSON: {error}") from None
            if from_flag is not None and from_flag != settings:
                raise ValueError(
                    f"nsa_rocm settings are given twice and differ: {from_flag} on the command "
                    f"line and {settings} in {SETTINGS_VARIABLE}. Remove one."
                )
        try:
            return cls._parse({} if settings is None else settings)
        except ValueError as error:
            raise ValueError(f"bad nsa_rocm settings: {error}") from None

    @classmethod
    def _parse(cls, settings: object) -> Self:
        if not isinstance(settings, Mapping):
            raise ValueError(f'expected an object such as {{"sparse": "decode"}}, not {settings!r}')
        if unknown := [key for key in settings if key not in _KEYS]:
            raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(_KEYS)}")
        mode = settings.get("sparse", cls.mode)
        if mode not in _MODES:
            problem = "is not supported yet" if mode == "all" else "is not a mode"
            raise ValueError(f'"sparse": {mode!r} {problem}; the modes are {", ".join(_MODES)}')
        exact_layers = settings.get("exact_layers", cls.exact_layers)
        require_count("exact_layers", exact_layers, 0)
        selection = SparseConfig(
            **{key: settings[key] for key in settings.keys() & _SELECTION_KEYS}
        )
        return cls(mode, selection if mode == "decode" else None, exact_layers)

    def check_checkpoint(self, checkpoint: object) -> None:
        """Refuse a checkpoint, given by its transformers config, that would not run as trained."""
        if getattr(checkpoint, "model_type", None) == "nsa":
            raise ValueError("nsa_rocm does not support NSA checkpoints yet")
        if getattr(checkpoint, "sparse_config", None) and self.mode != "off":
            raise ValueError(
                "nsa_rocm does not support InfLLM-V2 (this checkpoint's sparse_config) yet. "
                'Set "sparse": "off" to run it dense.'
            )

    def selection_for(self, layer: int, window: int | None) -> SparseConfig | None:
        """How that layer selects, or None if it is exact."""
        return self.selection if layer >= self.exact_layers and window is None else None

    def describe(self) -> str:
        if (selection := self.selection) is None:
            return "exact attention"
        return (
            f"sparse decode (approximate) at contexts of {selection._selects_from} tokens or more: "
            f"budget {selection.budget}, sink {selection.sink}, local {selection.local}; prompts, "
            f"windowed layers and the first {self.exact_layers} layers are exact"
        )
