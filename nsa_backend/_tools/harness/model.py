"""A model's attention layers on one GPU, from its transformers config and serving options."""

import argparse
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton

from nsa_backend._core.arguments import require_count
from nsa_backend._core.dtypes import HEAD_DIMS
from nsa_backend._core.summary import BLOCK_SIZE
from nsa_backend._methods.nsa import NSA_DEFAULTS, Nsa
from nsa_backend._serving.model_refusals import check_can_draft, check_model_can_select
from nsa_backend._serving.refusals import check_max_length
from nsa_backend._serving.settings import ServerConfig
from nsa_backend._tools.limits import MAX_CONFIG_BYTES, MAX_LAYERS, MAX_PAGE_SIZE, check_limit
from nsa_backend._tools.output import note
from nsa_kernels.common.gpus import Gpu

from .cases import Case
from .latent_layers import LatentLayer
from .layers import ServedLayer
from .model_options import attention_layers, check_layers_can_select, max_length, traits_of
from .model_states import state_bytes

_PACKED = "fp8_ds_mla"
_SERVING_DEFAULTS = {
    "tensor_parallel_size": 1,
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "speculative_tokens": 0,
    "trust_remote_code": False,
    "block_size": None,
    "max_model_len": None,
    "language_model_only": False,
}


def add_serving_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, metavar="N")
    parser.add_argument("--dtype", choices=("auto", "bfloat16", "float16"))
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8", "fp8_e4m3", _PACKED))
    parser.add_argument("--speculative-tokens", type=int, choices=range(8), metavar="N")
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.set_defaults(**_SERVING_DEFAULTS)


def refuse_serving_arguments(options: argparse.Namespace) -> None:
    for name, default in _SERVING_DEFAULTS.items():
        if getattr(options, name) != default:
            raise ValueError(f"--{name.replace('_', '-')} needs --model")


def read_saved_config(name: str, revision: str | None = None) -> dict[str, Any]:
    """The model's config.json, within the limits. It is empty if a folder has none."""
    from transformers import PreTrainedConfig

    if (file := Path(name, "config.json") if Path(name).is_dir() else Path(name)).is_file():
        check_limit(f"the size of {file}", file.stat().st_size, MAX_CONFIG_BYTES)
    saved = PreTrainedConfig.get_config_dict(name, revision=revision)[0]
    for part in saved, *(value for value in saved.values() if isinstance(value, dict)):
        if isinstance(layers := part.get("num_hidden_layers", part.get("n_layer")), int):
            check_limit("the number of layers", layers, MAX_LAYERS)
    return saved


def _read_config(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    try:
        saved = read_saved_config(name)
        if Nsa.recognises(
            config := SimpleNamespace(**NSA_DEFAULTS | saved)
        ):  # unknown to transformers
            config.num_attention_heads = config.num_heads
            dtype = saved.get("dtype") or saved.get("torch_dtype") or "bfloat16"
            config.num_key_value_heads, config.dtype = config.num_kv_heads, getattr(torch, dtype)
            config.get_text_config = lambda: config
            return config
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers and its hub client share no base class
        raise ValueError(f"cannot read the config of {name}: {error}") from None


def read_text_config(name: str, trust_remote_code: bool) -> Any:
    """The config of the model's language part, as a server reads it."""
    return _read_config(name, trust_remote_code).get_text_config()


def _kv_heads(config: Any) -> int:
    """The number of KV heads, for which Falcon and GPTBigCode have keys of their own."""
    multi_query = getattr(config, "multi_query", False)
    if multi_query and not getattr(config, "new_decoder_architecture", False):
        return 1
    named = getattr(config, "num_key_value_heads", None) or getattr(config, "num_kv_heads", None)
    return named or config.num_attention_heads


def _plain_layer(config: Any, options: argparse.Namespace) -> ServedLayer:
    """A layer with no options, whose heads are divided among the GPUs as vLLM divides them."""
    heads, ranks = getattr(config, "num_attention_heads", None), options.tensor_parallel_size
    if not isinstance(heads, int):
        raise ValueError(f"{options.model} has no attention heads, so nsa_rocm cannot serve it")
    is_latent = bool(getattr(config, "kv_lora_rank", None))
    kv_heads = 1 if is_latent else _kv_heads(config)
    require_count("--tensor-parallel-size", ranks, 1)
    if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
        raise ValueError(f"{heads}/{kv_heads} heads do not divide among {ranks} GPUs")
    dtype = config.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    fields: dict[str, Any] = {
        "dtype": dtype if dtype == torch.float16 else torch.bfloat16,
        "fp8": options.kv_cache_dtype != "auto",
        "max_len": getattr(config, "max_position_embeddings", None) or ServedLayer.max_len,
        "max_decode_len": 1 + options.speculative_tokens,
    }
    packed = options.kv_cache_dtype == _PACKED
    if is_latent:
        return LatentLayer.of(config, heads // ranks, packed=packed, **fields)
    if packed:
        raise ValueError(f"{_PACKED} is for DSA, and {options.model} has no latent attention")
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    v_dim = getattr(config, "v_head_dim", None) or dim
    if dim not in HEAD_DIMS or v_dim not in HEAD_DIMS:
        raise ValueError(f"heads of {dim} and {v_dim} are not both from 32 to 512")
    return ServedLayer(heads // ranks, max(1, kv_heads // ranks), (dim, v_dim), **fields)


def _layers(config: Any, options: argparse.Namespace) -> list[tuple[int, ServedLayer]]:
    """Each attention layer, with its number in the model."""
    layers = [
        (number, replace(_plain_layer(own, options), **fields))
        for number, own, fields in attention_layers(config)
    ]
    if not layers:
        raise ValueError(f"{options.model} has no attention layer, so nsa_rocm cannot serve it")
    return layers


def _trained_config(config: Any) -> Any:
    """The config of the method that the checkpoint was trained with, or None for dense ones."""
    try:
        return ServerConfig().for_checkpoint(config).method.config
    except ValueError as error:
        if Nsa.recognises(config):
            raise
        note(f"Tuning for dense attention only: {error}")
        return None


def attention_cases(options: argparse.Namespace) -> list[Case]:
    """A case for each shape of layer, with no requests yet."""
    config = _read_config(options.model, options.trust_remote_code)
    layers, sparse = _layers(config, options), _trained_config(config.get_text_config())
    if options.kv_cache_dtype == _PACKED:
        raise ValueError(f"{_PACKED} runs on the configs of fp8, so tune with --kv-cache-dtype fp8")
    cases = []
    for _, layer in layers:
        case = Case(
            options.model,
            lengths=(),
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            head_dim=layer.dims[0],
            sparse=sparse,
            v_head_dim=layer.dims[1],
            dtype=layer.dtype,
            fp8=layer.fp8,
            far=True,
        )
        cases += layer.cases(case) if isinstance(layer, LatentLayer) else [case]
    return list(dict.fromkeys(cases))


def _max_len(config: Any, given: int | None) -> int:
    stated = max_length(config)
    if given is not None:
        require_count("--max-model-len", given, 1)
        if given > (stated or given):
            raise ValueError(f"--max-model-len is {given}, and the model takes {stated}")
    check_max_length(length := given or stated or ServedLayer.max_len, "--max-model-len")
    return length


def _settings_for(config: Any, max_len: int, options: argparse.Namespace) -> ServerConfig:
    """The settings in the environment, as a server applies them to this model or refuses them."""
    text_config, traits = config.get_text_config(), traits_of(config, options.language_model_only)
    window = max((fields["window"] or 0 for *_, fields in attention_layers(config)), default=0)
    pools = traits.runner_type == "pooling"
    settings = ServerConfig.from_environment()
    if options.speculative_tokens:  # the only speculation that the lossless mode takes is a head
        settings = settings.beside_head("draft")
    settings = settings.for_model(text_config, max_len, window or None, pools)
    if settings.drafts:
        check_can_draft(traits)
    check_model_can_select(settings, traits)
    if settings.method.selects:
        check_layers_can_select(text_config)
    if settings.idle:
        note(f"A server would stay exact, since no query could select: {settings.idle}.")
    return settings


def _page_size_for_states(
    config: Any, options: argparse.Namespace, page_size: int, token_bytes: int
) -> int:
    """The least multiple of `page_size` at which a page holds a state of this hybrid."""
    state = state_bytes(config, options.tensor_parallel_size, options.speculative_tokens)
    if state is None:
        if options.block_size is None:
            note("vLLM lengthens this hybrid's pages, and logs the size: give it as --block-size.")
        return page_size
    page_size *= max(1, triton.cdiv(state, page_size * token_bytes))
    check_limit("the page size that this hybrid's states need", page_size, MAX_PAGE_SIZE)
    return page_size


def served_layers(gpu: Gpu, options: argparse.Namespace) -> list[ServedLayer]:
    """The kinds of layer that vLLM would serve, under the settings in the environment."""
    config = _read_config(options.model, options.trust_remote_code)
    text_config, layers = config.get_text_config(), []
    page_size = BLOCK_SIZE if options.block_size is None else options.block_size
    if page_size < 16 or page_size % 16:
        raise ValueError(f"--block-size must be a multiple of 16, not {page_size}")
    check_limit("--block-size", page_size, MAX_PAGE_SIZE)
    numbered, max_len = _layers(config, options), _max_len(text_config, options.max_model_len)
    settings = _settings_for(config, max_len, options)
    sizes = frozenset(layer.dims[0] for _, layer in numbered)
    for number, layer in numbered:
        if settings.trained:
            ranks = options.tensor_parallel_size
            settings.method.check_model(_kv_heads(text_config), ranks, layer.window)
        if (summary := settings.method.summary) is not None:
            summary.check_shape(page_size, layer.dims)
        layer = replace(
            layer, max_len=max_len, spans=layer.spans and not options.language_model_only
        )
        selects = layer.is_global and settings.method_for(number, layer.window).selects
        layer = replace(layer, summaries=settings.method.config, head_sizes=sizes)
        if settings.head:  # the model's layer is exact, and an MTP head has one of its shape
            layers.append(layer)
        layers.append(replace(layer, selects=selects))

    # vLLM wants pages of one size in bytes. It lengthens the smaller ones where that is exact.
    largest = max(layer.token_bytes(gpu) for layer in layers)
    if traits_of(config, options.language_model_only).is_hybrid:
        page_size = _page_size_for_states(text_config, options, page_size, largest)
    for index, layer in enumerate(layers):
        times, rest = divmod(largest, layer.token_bytes(gpu))
        layers[index] = replace(layer, page_size=page_size * (1 if rest else times))
    return list(dict.fromkeys(layers))
