"""The launch configs that are worth trying."""

from collections.abc import Iterator
from itertools import product

from nsa_kernels.configs import ptxas_may_miscompile
from nsa_kernels.gpus import Gpu
from nsa_kernels.tiles import LOOP_ROLES, SCORE_ROLES, Need, Tile

from .rules import is_tall, step_bytes


def shapes(gpu: Gpu, need: Need) -> list[Tile]:
    """Tiles, warps, stages and register limits."""
    if need.role not in LOOP_ROLES:
        return [Tile(warps=warps) for warps in (4, 8)]
    if gpu.is_amd and need.role in SCORE_ROLES:
        tiles = _amd_score(need)
    elif gpu.is_amd and need.role == "prompt_scan":
        tiles = _amd_short(need._replace(role="scan", rows=16))
    elif gpu.is_amd:
        tiles = (_amd_tall if is_tall(need) else _amd_short)(need)
    else:
        tiles = (tile for tile in _nvidia_shapes(need) if not ptxas_may_miscompile(need, tile))
    return [tile for tile in tiles if step_bytes(need, tile) <= gpu.shared_bytes]


def layouts(gpu: Gpu, tile: Tile) -> list[Tile]:
    """The same tile with K and V laid out otherwise in LDS. With no name, Triton chooses."""
    if gpu.arch == "gfx942" and tile.rows:
        choices = ("rotating", 1), ("rotating", 2), ("swizzled", 2)
        return [tile._replace(lds=lds, kpack=kpack) for lds, kpack in choices]
    if gpu.arch == "gfx950" and tile.stages > 1:
        return [tile._replace(lds=lds) for lds in ("direct", "", "swizzled")]
    return [tile]


def variations(gpu: Gpu, tile: Tile) -> list[Tile]:
    """Small changes to a good tile."""
    counts = {max(1, tile.per_unit // 2), tile.per_unit + 1, 2 * tile.per_unit}
    chunked = [tile._replace(per_unit=count) for count in sorted(counts)]
    return [*layouts(gpu, tile), *chunked]


def _amd_tall(need: Need) -> Iterator[Tile]:
    """Each wave takes the rows of one matrix instruction."""
    split, width = need.role != "invariant", need.shape.width
    sizes = [(4, 16), (8, 16)] if split else [(4, 16)]
    if need.rows:
        sizes = [(need.rows // mfma, mfma) for mfma in (16, 32)]
    elif split and width <= 128:  # widening fp8 takes registers, so it may need the smaller
        sizes = [(4, 32), (4, 16)] if need.shape.cache_bytes == 1 else [(4, 32)]
    key_counts = (64, 32) if width <= 128 else (32, 16)
    for (warps, mfma), keys, stages in product(sizes, key_counts, (1, 2)):
        tile = Tile(warps * mfma, keys, warps, stages, per_unit=2 * split, peel=split)
        yield tile._replace(waves=2 if width <= 256 else warps // 4, mfma=mfma)


def _amd_short(need: Need) -> Iterator[Tile]:
    """Attention always peels, since a masked load is a branch here."""
    scan, width = need.role == "scan", need.shape.width
    for keys, warps in product((128, 256, 512, 1024) if scan else (16, 32, 64), (1, 2, 4, 8)):
        tile = Tile(need.rows, keys, warps, per_unit=4, peel=not scan, mfma=16)
        lane_bytes = step_bytes(need, tile) // (64 * warps)
        few_enough = warps <= 4 or scan or width > 256
        if 32 <= lane_bytes <= 128 and 16 * warps >= need.rows and few_enough:
            for stages, waves in [(2, 4), (2, 2), (1, 4) if width <= 256 else (2, 1)]:
                yield tile._replace(stages=stages, waves=waves)


def _amd_score(need: Need) -> Iterator[Tile]:
    """Blocks are the rows of its products. Wide heads fill LDS, and need more waves for each."""
    sizes = [(32, 2), (64, 4), (128, 4)] if need.shape.width <= 128 else [(32, 4), (64, 4), (64, 8)]
    for (keys, warps), stages in product(sizes, (1, 2)):
        waves = 2 if stages > 1 or is_tall(need) else 4
        yield Tile(need.rows, keys, warps, stages, per_unit=4, waves=waves, mfma=16)


def _nvidia_shapes(need: Need) -> Iterator[Tile]:
    if need.role == "scan":
        for keys, (warps, stages) in product((256, 512, 1024), [(2, 3), (4, 3), (4, 5)]):
            yield Tile(need.rows, keys, warps, stages, per_unit=4)
    elif need.role == "prompt_scan":
        for rows, keys, stages in product((32, 64), (256, 512), (3, 5)):
            yield Tile(rows, keys, 4, stages, per_unit=4)
    elif need.role in SCORE_ROLES:
        for keys, stages in product((64, 128), (2, 3, 5)):
            yield Tile(need.rows, keys, 4, stages, per_unit=2)
    elif is_tall(need) and need.rows:
        for keys, stages in product((32, 64), (2, 3, 5)):
            yield Tile(need.rows, keys, 4, stages, per_unit=2, peel=True)
    elif is_tall(need):
        for (rows, warps), keys, stages in product([(64, 4), (128, 8)], (64, 128), (2, 3, 4)):
            yield Tile(rows, keys, warps, stages, per_unit=2, peel=True)
    else:
        for (keys, warps), stages in product([(32, 1), (32, 2), (64, 2), (64, 4)], (3, 5)):
            yield Tile(need.rows, keys, warps, stages, per_unit=12 // max(warps, 2), peel=warps < 4)
