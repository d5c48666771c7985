"""The settings of a server, and the method that they mean for its checkpoint."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from nsa_backend._core.arguments import require_count, require_keys
from nsa_backend._core.method import Method, trained_with
from nsa_backend._methods.exact import EXACT
from nsa_backend._methods.nsa import Nsa
from nsa_backend._methods.sketch import Sketch, SparseConfig

from .drafting import DraftPolicy

SETTINGS_KEY = "nsa_rocm"
SETTINGS_VARIABLE = "NSA_ROCM"
_MODES = ("auto", "decode", "all", "lossless", "off")
SPARSE_MODES = ("decode", "all", "lossless")
_DRAFTS, _MOST_DRAFTS = 7, 15
_SELECTION_KEYS = tuple(key.name for key in fields(SparseConfig) if key.name != "prefill")
DENSE_KEYS = (*_SELECTION_KEYS, "exact_layers")
KEYS = ("sparse", *DENSE_KEYS, "drafts", "force_current_only")


@dataclass(frozen=True)
class ServerConfig:
    """What a server runs: the JSON object that its operator gave, checked."""

    mode: str = "auto"
    method: Method = EXACT  # of the layers that may select
    exact_layers: int = 2
    given: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the object itself
    trained: bool = False  # whether `method` is the checkpoint's own
    drafts: int = 0  # of a round, in the lossless mode. Only those then use `method`
    layers: tuple[int, ...] = ()  # which select, if the model is known
    idle: str = ""  # why the model is exact in a sparse mode

    @classmethod
    def from_environment(cls, from_flag: object = None) -> Self:
        return cls.load(from_flag, os.environ.get(SETTINGS_VARIABLE))

    @classmethod
    def load(cls, from_flag: object, from_variable: str | None) -> Self:
        """Read the settings from the engine's flag or from the variable. Both must agree."""
        settings = from_flag
        if from_variable and from_variable.strip():
            settings = parse_variable(from_variable)
            if from_flag is not None and from_flag != settings:
                raise ValueError(
                    f"nsa_rocm settings are given twice and differ: {from_flag} on the command "
                    f"line and {settings} in {SETTINGS_VARIABLE}. Remove one."
                )
        try:
            return cls._parse({} if settings is None else settings)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"bad nsa_rocm settings: {error}") from None

    @classmethod
    def _parse(cls, settings: object) -> Self:
        if not isinstance(settings, Mapping):
            raise ValueError(f'expected an object such as {{"sparse": "decode"}}, not {settings!r}')
        require_keys(settings, KEYS)
        mode = settings.get("sparse", cls.mode)
        mode = "off" if mode is False else mode  # as YAML reads it
        if mode not in _MODES:
            raise ValueError(f'"sparse": {mode!r} is not a mode; the modes are {", ".join(_MODES)}')
        drafts = _drafts_in(settings) if mode == "lossless" else 0
        if "drafts" in settings and not drafts:
            raise ValueError('drafts is only for "sparse": "lossless": leave it out')
        exact_layers = settings.get("exact_layers", 0 if drafts else cls.exact_layers)
        require_count("exact_layers", exact_layers, 0)
        sizes = {key: settings[key] for key in settings.keys() & _SELECTION_KEYS}
        sparse = Sketch(SparseConfig(**sizes, prefill=mode == "all"))
        if not isinstance(only_current := settings.get("force_current_only", False), bool):
            raise ValueError(f"force_current_only must be true or false, not {only_current!r}")
        method = sparse if mode in SPARSE_MODES else EXACT
        return cls(mode, method, exact_layers, settings, drafts=drafts)

    def for_checkpoint(self, checkpoint: Any) -> Self:
        """Apply the settings to a checkpoint, which is given by its transformers config.

        A checkpoint that was trained with one of the methods runs it in every layer.
        """
        kind = trained_with(checkpoint)
        if kind is not Nsa and "force_current_only" in self.given:
            raise ValueError("force_current_only is only for NSA checkpoints: leave it out")
        if kind is None or (self.mode == "off" and kind.has_dense_form):
            return self
        if self.mode == "off":
            raise ValueError(
                f'an {kind.name.upper()} checkpoint has no dense form: leave out "sparse": "off"'
            )
        method = kind.from_checkpoint(checkpoint, self.given)
        refused = [f'"sparse": "{self.mode}"'] if self.mode in SPARSE_MODES else []
        refused += [key for key in DENSE_KEYS if key in self.given]
        if refused:
            raise ValueError(
                "this checkpoint was trained sparse, and selects by its own config: leave out "
                f"what is for dense checkpoints ({', '.join(refused)})"
            )
        return replace(self, method=method, exact_layers=0, trained=True)

    def for_model(
        self, checkpoint: Any, max_len: int, window: int | None, pools: bool = False
    ) -> Self:
        """Do as `for_checkpoint`, and go exact if no query of this server could ever select.

        `window` is the size of the model's sliding window, if the engine applies one. A server that
        `pools` gives embeddings or scores of its prompts, and those are never approximated.
        """
        config = self.for_checkpoint(checkpoint)
        if config.mode not in SPARSE_MODES:
            return config
        depths = _global_layers(checkpoint, window)
        layers = tuple(depth for depth in depths or () if depth >= self.exact_layers)
        if pools and config.approximates:
            idle = "pooling is always exact"
        elif (least := self.method.selects_from) > max_len:
            idle = f"that takes a context of {least} tokens, and the longest is {max_len}"
        elif depths == []:
            idle = "every layer has a window"
        elif depths and not layers:
            idle = f"exact_layers {self.exact_layers} covers every layer that has no window"
        else:
            return replace(config, layers=layers)
        return replace(config, method=EXACT, drafts=0, idle=idle)

    @property
    def approximates(self) -> bool:
        """Whether the output can differ from that of the checkpoint's own attention."""
        return self.mode in ("decode", "all") and not self.idle

    def method_for(self, layer: int, window: int | None) -> Method:
        """The method of the layer at that depth. A layer with a sliding window is always exact."""
        return self.method if layer >= self.exact_layers and window is None else EXACT

    def draft_policy(self) -> DraftPolicy:
        """Whoever gives `exact_below` has said where drafts pay, so no times overrule it."""
        timed = "exact_below" not in self.given
        return DraftPolicy(self.drafts, self.method.config.exact_below, timed)


def _global_layers(checkpoint: Any, window: int | None) -> list[int] | None:
    """The depths of the attention layers that see the whole context, or None if unknown."""
    if not (kinds := getattr(checkpoint, "layer_types", None)):
        count = getattr(checkpoint, "num_hidden_layers", 0)
        return [] if window else list(range(count)) or None
    local = ["linear", "mamba", "conv"] + ["sliding"] * bool(window)
    local += ["chunked"] * bool(getattr(checkpoint, "attention_chunk_size", None))
    return [depth for depth, kind in enumerate(kinds) if not any(word in kind for word in local)]


def parse_variable(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{SETTINGS_VARIABLE} is not valid JSON: {error}") from None


def _drafts_in(settings: Mapping[str, Any]) -> int:
    require_count("drafts", drafts := settings.get("drafts", _DRAFTS), 1)
    if drafts > _MOST_DRAFTS:
        raise ValueError(f"drafts must be at most {_MOST_DRAFTS}, not {drafts}")
    if "prefill_budget" in settings:
        raise ValueError('prompts are exact with "sparse": "lossless": leave out prefill_budget')
    return drafts
