"""The launch configs that ship: a table for AMD GPUs, and rules for the others."""

import csv
from functools import cache
from importlib.resources import files

import triton

from nsa_kernels.common.draw_rule import TEAM
from nsa_kernels.common.gpus import Gpu
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, Shape
from nsa_kernels.variants import VARIANTS

AMD_TABLE = "amd_configs.csv"
AMD_TARGETS = ("gfx942", "gfx950")
AMD_WIDTHS = (64, 128, 256, 512)

# For checkpoints that were trained sparse: the rows of a tile for short runs of queries, and the
# rows of a query block in long runs.
SHORT_ROWS, QUERY_BLOCK_ROWS = 16, 64

DRAW_ROWS = TEAM.value  # twice as many spill, and on an H200 take half as long again as two tiles

_HOPPER = {
    # Narrow heads leave room for tiles that load during the products.
    ConfigKey("prefill", Shape(64, 64, 2, 2)): KernelConfig(128, 64, 4, 5, 3, True, 168),
    # Each program dequantizes every tile for itself, so fewer and taller ones do less of that.
    ConfigKey("prefill", Shape(128, 128, 2, 1)): KernelConfig(256, 64, 8, 5, 1, peel=True),
    ConfigKey("decode", Shape(128, 128, 2, 1), 64): KernelConfig(64, 64, 4, 5, 3, peel=True),
    # Two of each of these just fit a unit.
    ConfigKey("decode", Shape(128, 128, 2, 2), 64): KernelConfig(64, 64, 4, 5, 2, peel=True),
    ConfigKey("decode", Shape(256, 256, 2, 2), 32): KernelConfig(32, 64, 4, 3, 2),
}

TableKey = tuple[str, int, int, int]
"""A row of the AMD table: variant, head size, bytes of a cache element and rows. 0 means any."""


def shape_of(dims: tuple[int, int], query_bytes: int, cache_bytes: int) -> Shape:
    """The shape for K and V heads of the sizes `dims`."""
    key_dim, value_dim = map(triton.next_power_of_2, dims)
    return Shape(key_dim, value_dim, query_bytes, cache_bytes)


def trained_rows(variant: str, short: bool) -> int:
    """A trained variant's `ConfigKey.rows`, for short runs of queries or for long ones."""
    if (rows := VARIANTS[variant].rows) == "free":
        return 0
    return SHORT_ROWS if short else QUERY_BLOCK_ROWS if rows == "query_block" else 0


@cache
def row_choices(gpu: Gpu, variant: str, shape: Shape) -> tuple[int, ...]:
    """Every `ConfigKey.rows` that a plan can ask of a variant, from the shortest runs up."""
    if (rows := VARIANTS[variant].rows) == "decode":
        return tuple(height for height in (16, 32, 64) if height * shape.width <= 8192) or (16,)
    if rows == "heads":
        return (16, 32, 64)[: 2 if gpu.shared_bytes <= 64 << 10 or shape.width > 512 else 3]
    if rows == "group":
        return (DRAW_ROWS,)
    return (0,) if rows == "free" else (SHORT_ROWS, trained_rows(variant, short=False))


def rows_holding(gpu: Gpu, variant: str, shape: Shape, rows: int) -> int:
    """The least of `row_choices` that holds `rows`, or else the greatest."""
    heights = row_choices(gpu, variant, shape)
    return next((height for height in heights if height >= rows), heights[-1])


def as_read(key: ConfigKey) -> ConfigKey:
    """The key whose loop this one runs. That of an fp8 cache's copy is a 16-bit cache's."""
    if key.variant != "widened":
        return key
    return ConfigKey("prefill", key.shape._replace(cache_bytes=2))


@cache
def shipped_config(gpu: Gpu, key: ConfigKey) -> KernelConfig:
    key = as_read(key)
    if gpu.is_amd:
        return _amd_config(gpu, key)
    config = _nvidia_config(gpu, key)
    if ptxas_may_miscompile(key, config):
        config = config._replace(rows=64, warps=2, max_registers=0)
    return config


def ptxas_may_miscompile(key: ConfigKey, config: KernelConfig) -> bool:
    """Whether Hopper's warp-group products could read K and V with different swizzles.

    When two such tiles take turns at one address, ptxas 12.8 can leave a descriptor unset.
    """
    sizes = [key.shape.key_dim, key.shape.value_dim]
    if not VARIANTS[key.variant].for_mla:  # whose cache is never transposed
        sizes.append(config.keys)
    narrowest = min(sizes) * key.shape.query_bytes
    return config.rows >= 64 and config.warps >= 4 and narrowest < 128


def table_key(key: ConfigKey) -> TableKey:
    """The row of the AMD table that serves a key."""
    key = as_read(key)
    name = VARIANTS[key.variant].borrows or key.variant
    variant = VARIANTS["prefill" if name == "window" and not key.rows else name]
    fitting = (width for width in variant.widths if width >= key.shape.width)
    width = next(fitting, variant.widths[-1]) if variant.by_width else 0  # only float32 is wider
    is_typed = variant.typed and variant.reads in ("kv", "latents")
    cache_bytes = min(key.shape.cache_bytes, 2) if is_typed else 0
    return variant.name, width, cache_bytes, key.rows


@cache
def amd_table() -> dict[tuple[str, TableKey], KernelConfig]:
    """The AMD configs, by architecture and row. `studies/search.py` writes their file."""
    table = {}
    for row in csv.DictReader(files(__package__).joinpath(AMD_TABLE).read_text().splitlines()):
        cells: dict = {name: int(cell) if cell.isdigit() else cell for name, cell in row.items()}
        arch, *key = (cells.pop(name) for name in ("arch", "variant", "head", "bytes", "for_rows"))
        table[arch, tuple(key)] = KernelConfig(**cells)._replace(peel=bool(cells["peel"]))
    return table


def _amd_config(gpu: Gpu, key: ConfigKey) -> KernelConfig:
    config = amd_table()[gpu.arch, table_key(key)]
    variant = VARIANTS[key.variant]
    # Only float32 can be. The width of MLA's keys leaves out their rotary part.
    too_wide = key.shape.width > table_key(key)[1] or (
        variant.for_mla and key.shape.query_bytes > 2
    )
    if too_wide and variant.kernel in ("attend", "score"):
        config = config._replace(rows=16, keys=16, stages=1)
    return config


def _nvidia_config(gpu: Gpu, key: ConfigKey) -> KernelConfig:
    """The config for an NVIDIA GPU, by rules that were timed on Hopper."""
    variant, shape, rows = VARIANTS[key.variant], key.shape, key.rows
    if gpu.arch == "sm90" and key in _HOPPER:
        return _HOPPER[key]
    if variant.for_mla and variant.reads:
        return _mla_config(gpu, key)
    if variant.kernel == "score":  # its programs are persistent, so all must fit at once
        keys = 64 * 128 // max(shape.width, 128)
        if rows == SHORT_ROWS and variant.name == "score":  # it competes with the window for memory
            return KernelConfig(rows, 2 * keys, warps=4, stages=5, per_unit=1)
        if rows == SHORT_ROWS:
            return KernelConfig(rows, keys, warps=4, stages=5, per_unit=2)
        if variant.name == "score" and shape.width <= 128:  # top-k waits less on fewer warps
            return KernelConfig(rows, 32, warps=2, stages=3, per_unit=6)
        return KernelConfig(rows, keys, warps=4, stages=5, per_unit=3, max_registers=168)
    if variant.trained and rows:
        # Few KV splits, each with several tiles in flight: such short loops do not pay for a merge.
        tall, stages = rows > SHORT_ROWS, 5 if shape.width <= 128 else 3
        keys = 128 if variant.reads == "mean_kv" and shape.width <= 128 else 64
        config = KernelConfig(rows, keys, warps=4, stages=stages, per_unit=1 + tall, peel=tall)
        return _fit(gpu, key, config, programs=1)
    if variant.rows == "decode":
        return _fit(gpu, key, _short_run_config(key), programs=2)
    if variant.name == "invariant":  # one loop and no split-KV, so a row's arithmetic is fixed
        usual = _long_run_config(gpu, key)
        return KernelConfig(min(usual.rows, 64), usual.keys, warps=4, stages=usual.stages)
    if variant.kernel == "attend":
        return _long_run_config(gpu, key)
    if variant.kernel == "prompt_scan":
        return KernelConfig(
            64 if shape.key_dim <= 256 else 32,
            4096,
            warps=4,
            stages=4 if shape.key_dim <= 128 else 3,
            per_unit=4,
        )
    if variant.kernel == "sparse_decode":  # on two warps, its products take far fewer registers
        if shape.width > 256:
            return KernelConfig(rows, 2048, warps=4, stages=2, per_unit=2)
        return KernelConfig(rows, 2048, warps=2, stages=4, per_unit=4)
    warps = {"summarise": 8, "choose": 8, "prefix": 8, "token_topk": 16, "merge": 2}.get(
        variant.kernel, 4
    )
    return KernelConfig(warps=warps, stages=3)


def _mla_config(gpu: Gpu, key: ConfigKey) -> KernelConfig:
    """The loops of MLA and DSA, on NVIDIA."""
    if key.variant == "index_score":
        return KernelConfig(64, 64, warps=4, stages=5, per_unit=5)
    if key.variant == "mla_prefill":
        config = KernelConfig(128, 32, warps=8, stages=5, per_unit=2, peel=True, max_registers=128)
        wide = config._replace(stages=3, per_unit=1, max_registers=0)
        return _fit(gpu, key, config if key.shape.width <= 128 else wide, programs=1)
    rows, is_fp8 = key.rows or row_choices(gpu, "mla", key.shape)[-1], key.shape.cache_bytes == 1
    if rows == 64:
        config = KernelConfig(rows, 64, warps=8, stages=2, per_unit=1, peel=True)
    elif is_fp8 or (rows, key.variant) == (16, "mla"):
        config = KernelConfig(rows, 32, warps=4, stages=5, per_unit=2, peel=is_fp8)
    else:
        config = KernelConfig(rows, 64, warps=4, stages=3, per_unit=2, peel=key.variant == "mla")
    row_bytes = 2 * key.shape.width + 128  # with the rotary part
    while config.keys > 16 and (rows + 2 * config.keys) * row_bytes > gpu.shared_bytes:
        config = config._replace(keys=config.keys // 2)
    return config


def _short_run_config(key: ConfigKey) -> KernelConfig:
    """Attention for short runs of queries, on NVIDIA."""
    rows, width, is_fp8 = key.rows, key.shape.width, key.shape.cache_bytes == 1
    if is_fp8 and rows == 16 and width <= 128:
        # Dequantizing takes so many instructions that barriers between warps would dominate.
        return KernelConfig(rows, 32, warps=1, stages=5, per_unit=8, peel=True)
    config = KernelConfig(rows, 64, warps=4, stages=3, per_unit=3, peel=rows == 64)
    if rows == 16 and width <= 128:  # without the cap, some layers fit only three programs a unit
        return config._replace(stages=3 if width == 128 else 5, per_unit=4, max_registers=128)
    if rows == 32 and width >= 128:  # only two fit
        config = config._replace(per_unit=2)
    return config._replace(stages=5) if rows == 32 and width <= 128 and not is_fp8 else config


def _long_run_config(gpu: Gpu, key: ConfigKey) -> KernelConfig:
    """Attention for long runs of queries, on NVIDIA."""
    if key.shape.width > 256:
        config = KernelConfig(32, 32, warps=4, stages=1, per_unit=1, peel=True)
    elif key.shape.width > 128:
        config = KernelConfig(128, 64, warps=8, stages=3, per_unit=1, peel=True)
    else:
        # With 4 warps this tile spills. With 8, a cap on registers fits two programs a unit.
        config = KernelConfig(128, 64, warps=8, stages=2, per_unit=2, peel=True, max_registers=128)
    return _fit(gpu, key, config, programs=1)


def _shared_bytes(shape: Shape, config: KernelConfig, paged: bool = True) -> int:
    """An upper estimate of the shared memory that the attention loop needs on NVIDIA.

    Looking pages up takes half of the stages. With no block table, each stage holds a tile.
    """
    buffers = (config.stages + 1) // 2 if paged else config.stages
    keys_and_values = config.keys * (shape.key_dim + shape.value_dim) * buffers
    return (config.rows * (shape.key_dim + config.keys) + keys_and_values) * shape.query_bytes


def _fit(gpu: Gpu, key: ConfigKey, config: KernelConfig, programs: int) -> KernelConfig:
    """Shrink the tile until that many programs share a unit's memory, or it can shrink no more."""
    least_rows = key.rows or 16
    while _shared_bytes(key.shape, config) * programs > gpu.shared_bytes:
        if config.rows > least_rows and (config.rows > 2 * config.keys or config.keys == 16):
            config = config._replace(rows=config.rows // 2)
        elif config.keys > 16:
            config = config._replace(keys=config.keys // 2)
        else:
            break
    return config


def without_block_table(gpu: Gpu, key: ConfigKey, config: KernelConfig) -> KernelConfig:
    """The config for keys that are not in pages, with only as many stages as then fit."""
    if gpu.is_amd or VARIANTS[key.variant].kernel != "attend":
        return config
    while config.stages > 1 and _shared_bytes(key.shape, config, paged=False) > gpu.shared_bytes:
        config = config._replace(stages=config.stages - 1)
    return config
