"""The launch configs that are worth trying."""

from collections.abc import Iterator
from functools import partial
from itertools import filterfalse, product

from nsa_backend._tools.amd.rules import is_tall, step_bytes
from nsa_backend._triton.tuning import takes_keys
from nsa_kernels.common.gpus import Gpu
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig
from nsa_kernels.configs.shipped import as_read, ptxas_may_miscompile, row_choices
from nsa_kernels.variants import VARIANTS


def shapes(gpu: Gpu, key: ConfigKey) -> list[KernelConfig]:
    """Configs that differ in their tile sizes, warps, stages and register limits."""
    key, variant = as_read(key), VARIANTS[key.variant]
    if not variant.reads:
        return [KernelConfig(warps=warps) for warps in (4, 8)]
    configs: Iterator[KernelConfig]
    if not gpu.is_amd:
        configs = filterfalse(partial(ptxas_may_miscompile, key), _nvidia_shapes(key))
    elif variant.reads in ("latents", "index_keys"):
        configs = _amd_latent(gpu, key) if variant.reads == "latents" else _amd_index()
    elif variant.kernel == "score":
        configs = _amd_score(key)
    elif variant.kernel == "sparse_decode":
        configs = _amd_draw(key)
    elif variant.reads == "sketches":
        configs = _amd_scan(key)
    else:
        configs = _amd_tall(key) if is_tall(key) else _amd_short(key)
    configs = filter(partial(takes_keys, key.variant), configs)
    return [config for config in configs if step_bytes(key, config) <= gpu.shared_bytes]


def layouts(gpu: Gpu, config: KernelConfig) -> list[KernelConfig]:
    """The config with each layout of K and V in LDS. An empty `lds` lets Triton choose."""
    if gpu.arch == "gfx942" and config.rows:
        choices = ("rotating", 1), ("rotating", 2), ("swizzled", 2)
        return [config._replace(lds=lds, kpack=kpack) for lds, kpack in choices]
    if gpu.arch == "gfx950" and config.stages > 1:
        return [config._replace(lds=lds) for lds in ("direct", "", "swizzled")]
    return [config]


def variations(gpu: Gpu, config: KernelConfig) -> list[KernelConfig]:
    """Small changes to a good config: its layout in LDS, and its number of KV splits."""
    counts = {max(1, config.per_unit // 2), config.per_unit + 1, 2 * config.per_unit}
    splits = [config._replace(per_unit=count) for count in sorted(counts)]
    return [*layouts(gpu, config), *splits]


def _amd_tall(key: ConfigKey) -> Iterator[KernelConfig]:
    """For long runs of queries, where each wave takes the rows of one matrix instruction."""
    split, width = key.variant != "invariant", key.shape.width
    sizes = [(4, 16), (8, 16)] if split else [(4, 16)]
    if key.rows:
        sizes = [(key.rows // mfma, mfma) for mfma in (16, 32)]
    elif split and width <= 128:  # dequantizing takes registers, so it may need the smaller
        sizes = [(4, 32), (4, 16)] if key.shape.cache_bytes == 1 else [(4, 32)]
    key_counts = (64, 32) if width <= 128 else (32, 16)
    for (warps, mfma), keys, stages in product(sizes, key_counts, (1, 2)):
        config = KernelConfig(warps * mfma, keys, warps, stages, per_unit=2 * split, peel=split)
        yield config._replace(waves=2 if width <= 256 else warps // 4, mfma=mfma)


def _amd_short(key: ConfigKey) -> Iterator[KernelConfig]:
    """For short runs of queries. Attention always peels, since a masked load is a branch on AMD."""
    width = key.shape.width
    for keys, warps in product((16, 32, 64), (1, 2, 4, 8)):
        config = KernelConfig(key.rows, keys, warps, per_unit=4, peel=True, mfma=16)
        lane_bytes = step_bytes(key, config) // (64 * warps)
        few_enough = warps <= 4 or width > 256
        if 32 <= lane_bytes <= 128 and 16 * warps >= key.rows and few_enough:
            for stages, waves in [(2, 4), (2, 2), (1, 4) if width <= 256 else (2, 1)]:
                yield config._replace(stages=stages, waves=waves)


def _amd_latent(gpu: Gpu, key: ConfigKey) -> Iterator[KernelConfig]:
    """For MLA's latents, whose accumulator takes several waves even for 16 rows."""
    rows = key.rows or row_choices(gpu, "mla", key.shape)[-1]
    for keys, stages in product((32, 16), (1, 2)):
        yield KernelConfig(rows, keys, 4, stages, per_unit=2, peel=True, waves=1, mfma=16)


def _amd_index() -> Iterator[KernelConfig]:
    """For DSA's indexer, where each wave scores the keys of one matrix instruction."""
    for (warps, mfma), stages in product([(4, 16), (2, 32)], (1, 2)):
        yield KernelConfig(64, 64, warps, stages, per_unit=4, waves=4, mfma=mfma)


def _amd_scan(key: ConfigKey) -> Iterator[KernelConfig]:
    """For sparse prefill. Each wave scans 16 blocks, the rows of one matrix instruction."""
    for rows, warps, stages in product((16, 32, 64), (1, 4), (1, 2)):
        waves = 2 if key.shape.width <= 256 else 1
        yield KernelConfig(rows, 1024 * warps, warps, stages, per_unit=4, waves=waves, mfma=16)


def _amd_draw(key: ConfigKey) -> Iterator[KernelConfig]:
    """Each wave scans the rows of one matrix instruction: 16 blocks, or the halves of 8."""
    sizes = [(512, 1), (1024, 2), (2048, 4), (4096, 4), (4096, 8)]
    for (keys, warps), stages in product(sizes, (1, 2)):
        waves = 2 if key.shape.width <= 128 or warps == 8 else 1
        per_unit = 4 * waves // warps
        yield KernelConfig(key.rows, keys, warps, stages, per_unit, waves=waves, mfma=16)


def _amd_score(key: ConfigKey) -> Iterator[KernelConfig]:
    """For scoring the blocks' means. Wide heads fill LDS, so each program needs more waves."""
    sizes = [(32, 2), (64, 4), (128, 4)] if key.shape.width <= 128 else [(32, 4), (64, 4), (64, 8)]
    for (keys, warps), stages in product(sizes, (1, 2)):
        waves = 2 if stages > 1 or is_tall(key) else 4
        yield KernelConfig(key.rows, keys, warps, stages, per_unit=4, waves=waves, mfma=16)


def _nvidia_shapes(key: ConfigKey) -> Iterator[KernelConfig]:
    if (kernel := VARIANTS[key.variant].kernel) == "sparse_decode":
        sizes = [(1024, 1), (1024, 2), (2048, 2), (2048, 4), (4096, 4)]
        for (keys, warps), stages in product(sizes, (2, 3, 4)):
            yield KernelConfig(key.rows, keys, warps, stages, per_unit=8 // warps)
    elif kernel == "prompt_scan":
        for rows, keys, stages in product((32, 64), (2048, 4096), (2, 3, 4)):
            yield KernelConfig(rows, keys, 4, stages, per_unit=4)
    elif VARIANTS[key.variant].reads == "latents":
        for keys, warps, stages in product((32, 64), (4, 8), (3, 5)):
            yield KernelConfig(key.rows or 64, keys, warps, stages, per_unit=1, peel=True)
    elif kernel == "score":
        for keys, stages in product((64, 128), (2, 3, 5)):
            yield KernelConfig(key.rows, keys, 4, stages, per_unit=2)
    elif is_tall(key) and key.rows:
        for keys, stages in product((32, 64), (2, 3, 5)):
            yield KernelConfig(key.rows, keys, 4, stages, per_unit=2, peel=True)
    elif is_tall(key):
        for (rows, warps), keys, stages in product([(64, 4), (128, 8)], (64, 128), (2, 3, 4)):
            yield KernelConfig(rows, keys, warps, stages, per_unit=2, peel=True)
    else:
        for (keys, warps), stages in product([(32, 1), (32, 2), (64, 2), (64, 4)], (3, 5)):
            per_unit = 12 // max(warps, 2)
            yield KernelConfig(key.rows, keys, warps, stages, per_unit, peel=warps < 4)
