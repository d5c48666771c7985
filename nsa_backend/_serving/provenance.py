"""What a server says of itself: what it runs, what its pages hold, which settings do nothing."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from nsa_backend._methods.paths import describe_path, runs_kernels
from nsa_backend._triton import tuning
from nsa_kernels.common.gpus import gpu_of

from .settings import DENSE_KEYS, KEYS, SETTINGS_KEY, SETTINGS_VARIABLE, SPARSE_MODES, ServerConfig

PAGES_VERSION = 1
"""Of the bytes in a page. Raise it with any change to a summary's format or to where it lies."""

RULES_VERSION = 2
"""Of sparse decode and sparse prefill. Raise it when the same settings come to read other keys."""


def _name_layers(layers: tuple[int, ...]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"layers {layers[0]} to {layers[-1]}"
    return f"layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"


def describe(config: ServerConfig) -> str:
    method = config.method.describe()
    if config.idle:
        return f"{method}, and keeps no summaries, since nothing can select: {config.idle}"
    if config.mode not in SPARSE_MODES:
        return method
    if config.layers:
        method += f"; in {_name_layers(config.layers)}, counted from 0"
    if config.head:
        return f"exact attention (lossless); the {config.head} head's drafts use {method}"
    if config.drafts:
        return (
            f"exact attention (lossless), which verifies {config.drafts} drafts at a time where "
            f"that pays; the drafts use {method}"
        )
    return f"{method}; {'prompts and ' * (config.mode == 'decode')}the other layers are exact"


def start_up_lines(config: ServerConfig, device: torch.device) -> list[str]:
    """Say what the server runs, for its log.

    An unsupported GPU, a Triton that ignores our switches and a damaged tuning table fail here.
    """
    lines = [f"nsa_rocm runs {describe(config)}, on {describe_path(device)}."]
    if runs_kernels(device):
        gpu = gpu_of(torch.empty(0, device=device).device)  # an engine names no index
        lines.append(f"nsa_rocm uses {tuning.describe(gpu)}.")
    return lines


def describe_summaries(share: float) -> str:
    """Say what summaries cost, given the share of the cache's memory that they take."""
    return f"nsa_rocm's summaries cost {share * 1000:.0f} of every 1000 tokens of cache."


def describe_approximation(config: ServerConfig) -> str:
    """All that decides how a server approximates: its rules, and its settings or their defaults."""
    rules = f"rules of version {RULES_VERSION}"
    return f"{config.method.describe()}; from layer {config.exact_layers}; {rules}"


def describe_pages(config: ServerConfig, page_size: int) -> str | None:
    """Say what a server's pages hold, or None if that is exact attention's keys and values alone.

    Servers of one model may exchange pages if they say the same. Stored pages are named by these
    words, so a change to them turns every stored page into a miss.
    """
    if config.method.summary is None:
        return None
    computed_by = config.method.describe() if config.trained else "exact attention"
    if config.approximates:
        computed_by = describe_approximation(config)
    summaries = f"{config.method.name} summaries{' for the draft head alone' * bool(config.head)}"
    return (
        f"nsa_rocm pages, version {PAGES_VERSION}: {page_size} tokens, {summaries}, {computed_by}"
    )


def ignored_settings(config: ServerConfig, *flags: str) -> Iterator[str]:
    """A warning for each setting that does nothing. `flags` is their JSON on the command line."""
    yield from idle_keys(config)
    for text in os.environ.get(SETTINGS_VARIABLE, ""), *flags:
        yield from repeated_keys(text)


def idle_keys(config: ServerConfig) -> Iterator[str]:
    """A warning for each setting that the mode does not read."""
    for key in DENSE_KEYS:
        if key not in config.given:
            continue
        if key == "prefill_budget" and config.mode != "all":
            yield f'nsa_rocm ignores {key}: set "sparse": "all", or leave it out.'
        elif config.mode not in SPARSE_MODES:
            yield f'nsa_rocm ignores {key}: set "sparse": "decode", or leave it out.'


def repeated_keys(text: str) -> list[str]:
    """A warning for each key that an object in some JSON has twice. Others report bad JSON."""
    warnings = []

    def note_repeats(pairs: list[tuple[str, Any]]) -> None:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1 and key in (SETTINGS_KEY, *KEYS):
                warnings.append(f"nsa_rocm takes the last of {count} values of {key}: give one.")

    with suppress(ValueError, RecursionError):
        json.loads(text, object_pairs_hook=note_repeats)
    return warnings
