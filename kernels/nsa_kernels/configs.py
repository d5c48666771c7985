"""Launch configs, by GPU and shape. Nothing is tuned at run time."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
import triton


class Gpu(NamedTuple):
    arch: str  # "gfx942", "sm90", ...
    units: int  # compute units, or multiprocessors
    shared_bytes: int  # of one unit

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def fp8_dtypes(self) -> tuple[torch.dtype, ...]:
        """The 8-bit caches that it reads."""
        if self.arch == "gfx942":
            return torch.float8_e4m3fnuz, torch.float8_e5m2
        if self.arch in ("gfx90a", "sm80", "sm86", "sm87"):
            return (torch.float8_e5m2,)
        return torch.float8_e4m3fn, torch.float8_e5m2


class Shape(NamedTuple):
    """What a config depends on."""

    group: int
    key_dim: int  # padded, like value_dim
    value_dim: int
    query_bytes: int  # of one element
    cache_bytes: int


@dataclass(frozen=True)
class Tile:
    rows: int
    keys: int
    warps: int
    stages: int
    per_unit: int  # programs to aim for on each compute unit, when cutting keys into chunks
    peel: bool = False  # whether tiles that need no mask get a loop of their own

    hints: tuple[tuple[str, int], ...] = ()  # launch options that only one vendor's compiler takes

    @property
    def launch_options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, **dict(self.hints)}


KNOWN_GPUS = {
    "gfx942": Gpu("gfx942", 304, 64 << 10),
    "gfx950": Gpu("gfx950", 256, 160 << 10),
    "sm90": Gpu("sm90", 132, 227 << 10),
}
# Few units, so that small tests still split their jobs.
_INTERPRETER = Gpu("interpreter", 4, 227 << 10)


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type == "cpu":
        return _INTERPRETER
    found = torch.cuda.get_device_properties(device)
    arch = found.gcnArchName.split(":")[0] if torch.version.hip else f"sm{found.major}{found.minor}"
    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Gpu(arch, found.multi_processor_count, limits["max_shared_mem"])


def _shared_bytes(gpu: Gpu, shape: Shape, tile: Tile) -> int:
    """An upper estimate of the shared memory that the attention loop needs."""
    keys_and_values = tile.keys * (shape.key_dim + shape.value_dim) * shape.query_bytes
    queries = tile.rows * shape.key_dim * shape.query_bytes
    if gpu.is_amd:  # the queries pass through on their way to registers
        return max(queries, keys_and_values * (tile.stages if gpu.arch == "gfx950" else 1))
    weights = tile.rows * tile.keys * shape.query_bytes
    return queries + weights + keys_and_values * max(1, (tile.stages + 1) // 2)


def _fit(gpu: Gpu, shape: Shape, tile: Tile, programs: int) -> Tile:
    """Shrink the tile until that many programs share a unit's memory, or it can shrink no more."""
    while _shared_bytes(gpu, shape, tile) * programs > gpu.shared_bytes:
        if tile.rows > max(16, 2 * tile.keys):
            tile = replace(tile, rows=tile.rows // 2)
        elif tile.keys > 16:
            tile = replace(tile, keys=tile.keys // 2)
        elif tile.rows > 16:
            tile = replace(tile, rows=tile.rows // 2)
        else:
            break
    return tile


@cache
def prefill_tile(gpu: Gpu, shape: Shape) -> Tile:
    dim = max(shape.key_dim, shape.value_dim) * shape.query_bytes // 2
    if dim > 256:
        tile = Tile(32, 32, warps=4, stages=1, per_unit=1, peel=True)
    elif gpu.is_amd:
        tile = Tile(128 if dim <= 128 else 64, 64, warps=4, stages=1, per_unit=2, peel=True)
    elif dim <= 128:
        # With 4 warps this tile spills here. With 8, a cap on registers fits two programs a unit.
        tile = Tile(128, 64, warps=8, stages=2, per_unit=2, peel=True, hints=(("maxnreg", 128),))
    else:
        tile = Tile(128, 64, warps=8, stages=3, per_unit=1, peel=True)
    return _fit(gpu, shape, tile, programs=1)


@cache
def decode_tile(gpu: Gpu, shape: Shape, queries: int) -> Tile:
    """The tile for requests that bring about `queries` queries each."""
    rows = min(max(triton.next_power_of_2(queries * shape.group), 16), 64)
    rows = min(rows, prefill_tile(gpu, shape).rows)
    if gpu.is_amd:
        tile = Tile(rows, 64, warps=2 if rows == 16 else 4, stages=2, per_unit=4)
    elif shape.cache_bytes == 1 and rows == 16 and max(shape.key_dim, shape.value_dim) <= 128:
        # Widening fp8 takes so many instructions that barriers between warps would set the pace.
        tile = Tile(rows, 32, warps=1, stages=5, per_unit=8, peel=True)
    else:
        tile = Tile(rows, 64, warps=4, stages=3, per_unit=3)
    return _fit(gpu, shape, tile, programs=2)


@cache
def invariant_tile(gpu: Gpu, shape: Shape) -> Tile:
    """One tile for every request, in one loop and never split: a row's arithmetic is then fixed."""
    tile = prefill_tile(gpu, shape)
    return replace(tile, rows=min(tile.rows, 64), warps=4, per_unit=0, peel=False, hints=())


@cache
def scan_tile(gpu: Gpu, shape: Shape) -> Tile:
    """Here `keys` counts the tokens whose sketches one step reads."""
    keys = 512 * 128 // max(shape.key_dim, 128)
    if gpu.is_amd:
        return Tile(16, keys, warps=2, stages=2, per_unit=4)
    return Tile(8 if shape.group <= 8 else 16, keys, warps=4, stages=5, per_unit=4)
