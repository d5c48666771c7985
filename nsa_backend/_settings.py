"""The settings of a server."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from ._config import SparseConfig, require_count

SETTINGS_KEY = "nsa_rocm"
SETTINGS_VARIABLE = "NSA_ROCM"
_MODES = ("auto", "decode", "off")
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
            f"sparse decode (approximate) at contexts of {selection._rule.selects_from} tokens or more: "
            f"budget {selection.budget}, sink {selection.sink}, local {selection.local}; prompts, "
            f"windowed layers and the first {self.exact_layers} layers are exact"
        )
