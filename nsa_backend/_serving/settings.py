"""The settings of a server, and the method that they mean for its checkpoint."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, Self, get_args

import msgspec

from nsa_backend._core.method import Method, trained_with
from nsa_backend._methods.exact import EXACT
from nsa_backend._methods.nsa import Nsa
from nsa_backend._methods.sketch import Sketch, SparseConfig

from .drafting import DraftPolicy

SETTINGS_KEY = "nsa_rocm"
SETTINGS_VARIABLE = "NSA_ROCM"
SPARSE_MODES = ("decode", "all", "lossless")
_Mode = Literal["auto", "decode", "all", "lossless", "off"]
_SELECTION_KEYS = tuple(key.name for key in fields(SparseConfig) if key.name != "prefill")
DENSE_KEYS = (*_SELECTION_KEYS, "exact_layers")  # those that are only for dense checkpoints
KEYS = ("sparse", *DENSE_KEYS, "drafts", "force_current_only")


class _ServerKeys(msgspec.Struct, forbid_unknown_fields=True):
    """The schema of the settings, but for `_SELECTION_KEYS`, which `SparseConfig` checks."""

    sparse: _Mode = "auto"
    exact_layers: Annotated[int, msgspec.Meta(ge=0)] = 0
    drafts: Annotated[int, msgspec.Meta(ge=1, le=15)] = 7
    force_current_only: bool = False


@dataclass(frozen=True)
class ServerConfig:
    """What a server runs: the JSON object that its operator gave, checked.

    `load` reads the object, and `for_model` then applies it to the model that is served.
    """

    mode: str = "auto"  # the setting "sparse"
    method: Method = EXACT  # of the layers that may select
    exact_layers: int = 2
    given: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the object itself
    trained: bool = False  # whether `method` is the checkpoint's own
    drafts: int = 0  # of a round, in the lossless mode, where only drafts use `method`
    head: str = ""  # the kind of draft head that drafts for that mode, in the place of the model
    layers: tuple[int, ...] = ()  # the depths of the layers that select, if the model is known
    idle: str = ""  # why no query can select, if so, though the mode is sparse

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
            return cls._parse(msgspec.convert(settings, dict[str, Any] | None) or {})
        except msgspec.ValidationError as error:
            raise ValueError(
                f"bad nsa_rocm settings: {error}. The keys are {', '.join(KEYS)}, and the modes "
                f'of "sparse" are {", ".join(get_args(_Mode))}.'
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"bad nsa_rocm settings: {error}") from None

    @classmethod
    def _parse(cls, given: dict[str, Any]) -> Self:
        rest = dict(given)
        sizes = {key: rest.pop(key) for key in _SELECTION_KEYS if key in given}
        if rest.get("sparse") is False:  # as YAML reads `off`
            rest["sparse"] = "off"
        keys = msgspec.convert(rest, _ServerKeys)
        mode, lossless = keys.sparse, keys.sparse == "lossless"
        if "drafts" in given and not lossless:
            raise ValueError('drafts is only for "sparse": "lossless": leave it out')
        if "prefill_budget" in given and lossless:
            raise ValueError('a "lossless" server\'s prompts are exact: leave out prefill_budget')
        sparse = Sketch(SparseConfig(**sizes, prefill=mode == "all"))
        return cls(
            mode,
            sparse if mode in SPARSE_MODES else EXACT,
            keys.exact_layers if "exact_layers" in given or lossless else cls.exact_layers,
            given,
            drafts=keys.drafts if lossless else 0,
        )

    def beside_head(self, head: str) -> Self:
        """The settings of a server that has a draft head. The lossless mode drafts with it."""
        if not self.drafts:
            return self
        if "drafts" in self.given:
            raise ValueError(
                f"the {head} head drafts as many tokens as the engine's own options say, such as "
                'num_speculative_tokens: leave out "drafts"'
            )
        return replace(self, head=head, drafts=0)

    def for_checkpoint(self, checkpoint: Any) -> Self:
        """Apply the settings to a checkpoint, which is given by its transformers config.

        A checkpoint that was trained with one of the methods runs it in every layer.
        """
        kind = trained_with(checkpoint)
        if kind is not Nsa and "force_current_only" in self.given:
            raise ValueError("force_current_only is only for NSA checkpoints: leave it out")
        if kind is None and self.mode in SPARSE_MODES and getattr(checkpoint, "kv_lora_rank", None):
            raise ValueError(
                f'"sparse": "{self.mode}" is for GQA models, and this one has latent attention '
                "(MLA), which runs exactly: leave it out"
            )
        if kind is None or (self.mode == "off" and kind.has_dense_form):
            return self
        if self.mode == "off":
            raise ValueError(
                f'this {kind.name.upper()} checkpoint has no dense form: leave out "sparse": "off"'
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
        depths = None if self.head else _global_layers(checkpoint, window)
        layers = tuple(depth for depth in depths or () if depth >= self.exact_layers)
        if pools and config.approximates:
            idle = "pooling is always exact"
        elif (least := self.method.selects_from) > max_len:
            idle = f"that takes a context of {least} tokens, and the longest is {max_len}"
            idle += " (exact_below and the budget set the first)"
        elif depths == []:
            idle = "every layer has a window"
        elif depths and not layers:
            idle = f"exact_layers {self.exact_layers} covers every layer that has no window"
        else:
            return replace(config, layers=layers)
        return replace(config, method=EXACT, drafts=0, head="", idle=idle)

    @property
    def approximates(self) -> bool:
        """Whether the output can differ from that of the checkpoint's own attention."""
        return self.mode in ("decode", "all") and not self.idle

    def method_for(self, layer: int, window: int | None) -> Method:
        """The method of the layer at that depth, in the model or else in the `head`.

        A layer with a sliding window is always exact.
        """
        return self.method if layer >= self.exact_layers and window is None else EXACT

    def draft_policy(self) -> DraftPolicy:
        """When the lossless mode drafts. If `exact_below` is given, no timing overrules it."""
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
