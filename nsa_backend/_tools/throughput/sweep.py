"""The servers and points of a run, checked before any server starts."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nsa_backend._core.method import trained_with
from nsa_backend._serving import SETTINGS_KEY, SETTINGS_VARIABLE, ServerConfig
from nsa_backend._tools.engines.server import Settings, refuse_flags
from nsa_backend._tools.engines.vllm import VllmServer
from nsa_backend._tools.harness.model import read_text_config
from nsa_backend._tools.inputs import length_limit, other_settings
from nsa_backend._tools.limits import MAX_BACKENDS, check_limit
from nsa_backend._tools.text import load_tokenizer, read_and_preview

from .points import Point, check_points, parse_points
from .prompts import Prompts, passages_of, random_prompts

MODES = {
    "exact": "off",
    "decode": "decode",
    "all": "all",
    "lossless": "lossless",
    "trained": "auto",
}
DEFAULT_BASELINE = VllmServer.baseline
DEFAULT_POINTS = "1k,4k,16k,64k:128:1,8"
_REFUSED = {
    "--attention-backend": "use --backends",
    "--max-model-len": "it is set to fit the points",
    "--enable-prefix-caching": "a cached prompt would time no attention",
    "--disable-log-stats": "preemptions are counted from them",
    "--worker-extension-cls": "one is needed to count sparse queries",
    "--hf-token": "arguments are written to the report, so set HF_TOKEN",
    **dict.fromkeys(["--host", "--port", "--api-key"], "the servers are private to this command"),
}


class Sweep(NamedTuple):
    """Every point, on a server for each backend."""

    model: str
    prompts: Prompts
    backends: dict[str, Settings | None]  # None for one of vLLM's own
    points: list[Point]
    arguments: list[str]  # for every server
    env: dict[str, str]  # likewise, so that they differ only in their attention


def plan_sweep(
    model: str,
    backends: Sequence[str] | None,
    specs: Sequence[str] | None,
    arguments: Sequence[str],
    text: Path | None = None,
    encoding: str | None = None,
) -> Sweep:
    """Check the user's choices against the model, and fill in the defaults."""
    _check_arguments(arguments)
    loading = VllmServer.model_options(arguments)
    points = [point for spec in specs or [DEFAULT_POINTS] for point in parse_points(spec)]
    check_points(points)
    _require_distinct("point", [str(point) for point in points])
    config = read_text_config(model, loading.trust_remote_code)
    backends = backends or _default_backends(config, has_text=text is not None)
    check_limit("the number of backends", len(backends), MAX_BACKENDS)
    _require_distinct("backend", backends)
    given = _given_settings(backends)
    settings = {name: _settings(name, config, given) for name in backends}

    if limit := length_limit(config, loading):
        if specs is None:
            points = [point for point in points if point.length <= limit] or points
        if (longest := max(points, key=lambda point: point.length)).length > limit:
            raise ValueError(
                f"point {longest} needs {longest.length} tokens, and {model} takes {limit}"
            )
    prompts: Prompts = partial(random_prompts, config.vocab_size)
    if read := read_and_preview(text, encoding):
        prompts = passages_of(read.content, load_tokenizer(model, loading), points)
    arguments = [
        f"--max-num-seqs={max(point.concurrency for point in points)}",
        *arguments,
        f"--max-model-len={max(point.length for point in points)}",
        "--no-enable-prefix-caching",
    ]
    return Sweep(model, prompts, settings, points, arguments, VllmServer.env_for(backends))


def _check_arguments(arguments: Sequence[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        raise ValueError(f"expected an option of `vllm serve`, not {arguments[0]!r}")
    refuse_flags(arguments, _REFUSED)
    if any(SETTINGS_KEY in text for text in arguments):
        refuse_flags(arguments, {"--additional-config": f"give settings in {SETTINGS_VARIABLE}"})


def _require_distinct(kind: str, names: Sequence[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{kind} {name} is given twice")


def _backends_for(config: Any) -> tuple[str, ...]:
    """The backends that can run a checkpoint. The default baseline stands for all of vLLM's."""
    if (kind := trained_with(config)) is None:
        return DEFAULT_BASELINE, "exact", "decode", "all", "lossless"
    return (DEFAULT_BASELINE, "exact", "trained") if kind.has_dense_form else ("trained",)


def _default_backends(config: Any, has_text: bool) -> list[str]:
    """Leave out the baseline without a GPU, and the lossless mode without real text to draft."""
    usable = {DEFAULT_BASELINE: torch.cuda.device_count() > 0, "lossless": has_text}
    return [name for name in _backends_for(config) if usable.get(name, True)]


def _given_settings(backends: Sequence[str]) -> Settings:
    text = os.environ.get(SETTINGS_VARIABLE, "").strip() or "{}"
    given = other_settings(text, SETTINGS_VARIABLE, varied=["sparse"])
    if "drafts" in given and "lossless" not in backends:
        raise ValueError(f"drafts, in {SETTINGS_VARIABLE}, is only for the backend lossless")
    return given


def _settings(backend: str, config: Any, given: Settings) -> Settings | None:
    """The settings that a backend's name stands for, or None for one of vLLM's own."""
    is_baseline = re.fullmatch("[A-Z][A-Z0-9_]*", backend) and backend != "NSA_ROCM"
    if not is_baseline and backend not in MODES:
        raise ValueError(
            f"{backend!r} is not one of {', '.join(MODES)}, nor the name of one of "
            f"vLLM's own backends, such as {DEFAULT_BASELINE}"
        )
    if (DEFAULT_BASELINE if is_baseline else backend) not in (usable := _backends_for(config)):
        kind = "sparse" if trained_with(config) else "dense"
        raise ValueError(
            f"{backend} cannot run this checkpoint, which was trained {kind}: "
            f"choose --backends from {', '.join(usable)}"
        )
    if is_baseline:
        return None
    settings = {"sparse": MODES[backend], **given}
    settings.pop("prefill_budget" if backend == "lossless" else "drafts", None)  # another's key
    ServerConfig.load(settings, None).for_checkpoint(config)
    return settings
