"""The tuning table, and the lookup of a launch config: from that table, or else as shipped."""

import os
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import triton
from msgspec import Meta

from nsa_backend._core.files import read_json
from nsa_kernels.common import kernel_config
from nsa_kernels.common.gpus import Gpu, StandIn
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, KeyedConfig, Shape
from nsa_kernels.configs import shipped
from nsa_kernels.variants import RETIRED_VARIANTS, VARIANTS

FORMAT_VERSION = 1
VARIABLE = "NSA_ROCM_TUNING"
TUNED_VARIANTS = tuple(name for name, variant in VARIANTS.items() if variant.tuned)
_KEYS = {
    "sparse_decode": range(512, 4097),
    "prompt_scan": range(64, 4097),
    "sparse_prefill": range(65),
}


class _StoredConfig(msgspec.Struct, forbid_unknown_fields=True):
    """The values that a table may give the fields of a `KernelConfig`."""

    rows: Literal[8, 16, 32, 64, 128, 256]
    keys: Literal[16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
    warps: Literal[1, 2, 4, 8, 16]
    stages: Annotated[int, Meta(ge=1, le=8)]
    per_unit: Annotated[int, Meta(ge=1, le=32)]
    peel: bool
    max_registers: Annotated[int, Meta(ge=0, le=255)]
    waves: Annotated[int, Meta(ge=0, le=8)]
    mfma: Literal[0, 16, 32]
    kpack: Literal[0, 1, 2]
    lds: Literal[("", *kernel_config.LDS_LAYOUTS)]  # type: ignore[valid-type]


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    """One entry of a table: a `Setup`, a variant, a `Shape`, and the config for those."""

    arch: Annotated[str, Meta(pattern=r"\A\w+\Z")]
    units: Annotated[int, Meta(ge=1, lt=1 << 16)]
    triton: Annotated[str, Meta(pattern=r"\A\d+\.\d+\Z")]
    role: Literal[TUNED_VARIANTS + RETIRED_VARIANTS]  # type: ignore[valid-type]
    key_dim: Literal[32, 64, 128, 256, 512]
    value_dim: Literal[32, 64, 128, 256, 512]
    query_bytes: Literal[2]
    cache_bytes: Literal[1, 2]
    tile: _StoredConfig


class Setup(NamedTuple):
    """The GPU and the compiler that a config was timed on. No other setup uses that config."""

    arch: str
    units: int
    triton: str  # major.minor


Table = dict[tuple[Setup, ConfigKey], KernelConfig]


def takes_keys(variant: str, config: KernelConfig) -> bool:
    """Whether the variant's kernel can have a tile of that many keys."""
    return variant not in _KEYS or config.keys in _KEYS[variant]


def setup_of(gpu: Gpu) -> Setup:
    return Setup(gpu.arch, gpu.units, ".".join(triton.__version__.split(".")[:2]))


def config_for(gpu: Gpu, key: ConfigKey, paged: bool = True) -> KernelConfig:
    stand_in = gpu if isinstance(gpu, StandIn) else None
    on_trial = stand_in.configs.get(key) if stand_in else None
    config = on_trial or tuned_configs(gpu).get(key) or shipped.shipped_config(gpu, key)
    if not paged:
        config = shipped.without_block_table(gpu, key, config)
    if stand_in and stand_in.launch:
        config = KeyedConfig(*config)
        config.key, config.launch = key, stand_in.launch
    return config


def table_path() -> Path | None:
    """Where the tuning table is, or None if the variable is set to nothing."""
    if VARIABLE in os.environ:
        return Path(os.environ[VARIABLE]) if os.environ[VARIABLE] else None
    home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(home, "nsa-rocm", "tuning.json")


@cache
def user_table() -> Table:
    """The user's tuning table. It is read once, so a running server never meets a new config."""
    path = table_path()
    return read(path) if path and (VARIABLE in os.environ or os.path.lexists(path)) else {}


@cache
def tuned_configs(gpu: Gpu) -> dict[ConfigKey, KernelConfig]:
    configs = {}
    for number, ((setup, key), config) in enumerate(user_table().items(), 1):
        if setup != setup_of(gpu) or key.variant in RETIRED_VARIANTS:
            continue
        if gpu.arch.startswith("sm9") and shipped.ptxas_may_miscompile(key, config):
            raise ValueError(
                f"cannot use the tuning table {table_path()}: ptxas can miscompile entry {number} "
                f"({key.variant}, heads of {key.shape.key_dim} and {key.shape.value_dim}, "
                f"{config}) for {gpu.arch}. Remove it, or give it fewer than 4 warps."
            )
        configs[key] = config
    return configs


def describe(gpu: Gpu) -> str:
    """Where the launch configs come from, and which of the table's entries for `gpu` go unused."""
    unused = [
        key.variant
        for setup, key in user_table()
        if setup == setup_of(gpu) and key.variant in RETIRED_VARIANTS
    ]
    if not unused:
        return _origin(gpu)
    return (
        f"{_origin(gpu)} (its entries for {' and '.join(sorted(set(unused)))} are unused, as "
        "sparse_decode and sparse_prefill replace them, which `nsa-rocm tune` can time)"
    )


def _origin(gpu: Gpu) -> str:
    if count := len(tuned_configs(gpu)):
        return f"{count} tuned launch configs from {table_path()}"
    if not user_table():
        return "the shipped launch configs"
    arch, units, version = setup_of(gpu)
    return (
        f"the shipped launch configs, as {table_path()} has none for {arch} with {units} units "
        f"and Triton {version}"
    )


def read(path: Path) -> Table:
    try:
        return _parse(read_json(path))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(
            f"cannot use the tuning table {path}: {error}. Move it away and run `nsa-rocm tune` "
            f"again, or set {VARIABLE} to nothing for the shipped configs."
        ) from None


def to_document(table: Table) -> dict[str, Any]:
    """The table as the JSON object that its file holds. Refuses what `read` would refuse."""
    entries = [
        {**setup._asdict(), "role": key.variant, **key.shape._asdict(), "tile": config._asdict()}
        for (setup, key), config in sorted(table.items())
    ]
    _parse(document := {"format_version": FORMAT_VERSION, "entries": entries})
    return document


def _parse(document: Any) -> Table:
    if not isinstance(document, dict) or "format_version" not in document:
        raise ValueError("it has no format_version")
    if (version := document["format_version"]) != FORMAT_VERSION:
        raise ValueError(f"its format is {version!r}, and this release reads {FORMAT_VERSION}")
    if not isinstance(document.get("entries"), list):
        raise ValueError("it has no list of entries")
    table: Table = {}
    for number, entry in enumerate(document["entries"], 1):
        try:
            key, config = _parse_entry(msgspec.convert(entry, _Entry))
            if table.setdefault(key, config) is not config:
                raise ValueError("an earlier one is for the same launch")
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"in entry {number}, {error}") from None
    return table


def _parse_entry(entry: _Entry) -> tuple[tuple[Setup, ConfigKey], KernelConfig]:
    """Check that the config suits its variant and its GPU, and find the key that it is for."""
    gpu, name = Gpu(entry.arch, entry.units, shared_bytes=1 << 20), entry.role  # room for any tile
    shape = Shape(entry.key_dim, entry.value_dim, entry.query_bytes, entry.cache_bytes)
    config = KernelConfig(**msgspec.structs.asdict(entry.tile))
    retired = name in RETIRED_VARIANTS
    choices = (config.rows,) if retired else shipped.row_choices(gpu, name, shape)
    rows = config.rows if config.rows in choices else 0  # with 0, the config chooses
    if rows not in choices or config.rows < (rows or 16) or not takes_keys(name, config):
        raise ValueError(f"a {name} tile cannot be {config.rows} x {config.keys}")
    amd_option = config.waves or config.mfma or config.kpack or config.lds
    if config.max_registers if gpu.is_amd else amd_option:
        raise ValueError(f"the tile has an option that {gpu.arch} does not take")
    return (Setup(entry.arch, entry.units, entry.triton), ConfigKey(name, shape, rows)), config
