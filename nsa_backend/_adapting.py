"""What every engine's adapter does around its layers: checks, start-up lines and counts."""

import importlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version

import torch

from nsa_kernels.gpus import gpu_of
from nsa_kernels.softmax import Logits
from nsa_kernels.tiles import constant

from . import _tuning
from ._checks import MAX_CONTEXT, check_plain_logits
from ._config import AnyConfig, TrainedConfig
from ._layer import Layer
from ._settings import ServerConfig
from ._step import describe_path, runs_kernels


def require_names(engine: str, supported: str, needed: Mapping[str, Sequence[str]]) -> None:
    """Check that the engine has these names in these modules. Its API changes with most releases.

    Raises `RuntimeError`, since engines report an `ImportError` with no detail.
    """
    for module, names in needed.items():
        for name in names:
            try:
                operator.attrgetter(name)(importlib.import_module(module))
            except (ImportError, AttributeError) as error:
                raise RuntimeError(
                    f"nsa_rocm needs {module}.{name}, which {engine} {version(engine)} lacks "
                    f"({error}). Install {engine} {supported}, or a release of nsa-rocm that "
                    "supports this one."
                ) from None


def check_max_length(tokens: int, flag: str) -> None:
    if tokens > MAX_CONTEXT:
        raise ValueError(
            f"nsa_rocm serves contexts of at most {MAX_CONTEXT} tokens, not {tokens}: lower {flag}"
        )


def check_trained_model(kv_heads: int, ranks: int, window: int | None) -> None:
    """`kv_heads` are those of the whole model, which tensor parallelism spreads over `ranks`."""
    if ranks > kv_heads:
        raise ValueError(
            "the query heads of a KV head select blocks together, so they must stay on one GPU: "
            f"lower --tensor-parallel-size from {ranks} to at most {kv_heads}"
        )
    if window is not None:
        raise ValueError(
            "NSA and InfLLM-V2 are not defined with a sliding_window: remove it from the config"
        )


def refuse_options(options: Mapping[str, object]) -> None:
    """For what a model asks of its attention, and the adapter has no translation of."""
    if names := [name for name, value in options.items() if value is not None]:
        raise ValueError(
            f"this model's attention uses {', '.join(names)}, which nsa_rocm does not support: "
            "choose another --attention-backend"
        )


def start_up_lines(config: ServerConfig, device: torch.device) -> list[str]:
    """What the server runs, for its log. A damaged tuning table fails here."""
    lines = [f"nsa_rocm runs {config.describe()}, on {describe_path(device)}."]
    if runs_kernels(device):
        gpu = gpu_of(torch.empty(0, device=device).device)  # an engine names no index
        lines.append(f"nsa_rocm uses {_tuning.describe(gpu)}.")
    return lines


def make_logits(
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    alibi_sqrt: bool = False,
) -> Logits:
    """A cap of 0 is none."""
    cap = float(softcap) if softcap else None
    return Logits(float(scale), cap, alibi_slopes, sinks, constant(alibi_sqrt))


def make_layer(
    heads: int,
    logits: Logits,
    window: int | None,
    sparse: AnyConfig | None,
    device: torch.device,
    spans_in_window: bool = False,
) -> Layer:
    """A layer that counts its queries, if it selects."""
    if isinstance(sparse, TrainedConfig):
        check_plain_logits(logits)
    count = None if sparse is None else torch.zeros(1, dtype=torch.int64, device=device)
    return Layer(heads, logits, window, spans_in_window, sparse, count)


def selection_stats(layers: Iterable[Layer]) -> dict[str, int]:
    """The sparse layers among these, and the queries that have selected in all of them."""
    counts = [int(layer.sparse_count) for layer in layers if layer.sparse_count is not None]
    return {"sparse_layers": len(counts), "sparse_queries": min(counts, default=0)}
