"""What the AMD code of a config must not have, and what its loop costs."""

from nsa_kernels.cache.sketch import BLOCK
from nsa_kernels.common.gpus import Gpu
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig
from nsa_kernels.configs.shipped import SHORT_ROWS, as_read
from nsa_kernels.selection.prefill_scan import height_of
from nsa_kernels.variants import VARIANTS

from .assembly import Code, Loop

_WAVE_LANES, _WIDE = 64, 16


def step_bytes(key: ConfigKey, config: KernelConfig) -> int:
    """What one step of a loop loads: keys and values, latents, means, or the codes of sketches.

    For the draw, it is the least that a step of its gather loads.
    """
    shape, reads = as_read(key).shape, VARIANTS[key.variant].reads
    if key.variant == "sparse_decode":
        keys = min(max(16 * config.warps * 128 // max(shape.width, 128), 16), 64)
        return keys * (shape.key_dim + shape.value_dim) * shape.cache_bytes
    if reads == "sketches":
        return config.keys // BLOCK.value * height_of(config) * shape.key_dim
    if reads in ("latents", "index_keys"):
        return config.keys * shape.key_dim * (shape.cache_bytes if reads == "latents" else 1)
    if reads == "mean_k":
        return config.keys * shape.key_dim * 2
    size = 2 if reads == "mean_kv" else shape.cache_bytes
    return config.keys * (shape.key_dim + shape.value_dim) * size


def is_tall(key: ConfigKey) -> bool:
    """Whether the launch is for long runs of queries, and so is bound by arithmetic."""
    return not key.rows or (VARIANTS[key.variant].rows == "query_block" and key.rows > SHORT_ROWS)


def scans(code: Code) -> list[Loop]:
    """The loops that multiply the codes of sketches, which are int8."""
    return [loop for loop in code.loops if any(name.endswith("i8") for name in loop.matrix_opcodes)]


def _scans_first(code: Code) -> list[Loop]:
    """An order that is the same in each dtype, even where a scan is about as long as a gather."""
    return sorted(code.loops, key=lambda loop: loop not in scans(code))


def faults(
    gpu: Gpu, key: ConfigKey, config: KernelConfig, code: Code, fp16: Code | None = None
) -> list[str]:
    """The rules that `code` breaks. For bf16 code, `fp16` is the same config's code in fp16."""
    found = {
        "spills": code.spills > 0,
        "LDS over the limit": code.lds_bytes > gpu.shared_bytes,
        "a barrier past an unwaited LDS write": bool(code.unwaited_barriers),
        "a hostcall buffer": code.hostcall,
    }
    if VARIANTS[key.variant].reads:
        wide_loads = step_bytes(key, config) / (_WIDE * _WAVE_LANES * config.warps)
        loops, narrow, missing = code.loops, False, len(code.loops) < 1 + config.peel
        if key.variant == "sparse_decode":  # its scan loads nothing but codes, and then it gathers
            loops = [loop for loop in code.loops if loop not in scans(code)]
            narrow = any(set(loop.loads) != {_WIDE} for loop in scans(code))
            missing = not loops or not scans(code)
        narrow |= any(loop.loads.get(_WIDE, 0) < max(1, wide_loads) for loop in loops)
        found |= {
            "a loop with no MFMA": missing,
            "narrow loads": narrow,
            "a guarded exp": any(loop.guarded_exp for loop in code.loops),
        }
    if fp16 is not None:
        found["LDS addresses that fp16 hoists"] = any(
            ours.lds_addresses > theirs.lds_addresses
            for ours, theirs in zip(_scans_first(code), _scans_first(fp16), strict=False)
        )
    return [fault for fault, present in found.items() if present]


def instructions_per_pair(config: KernelConfig, code: Code) -> float:
    """The main loop's instructions, over all its waves, for one query row and one key."""
    return code.loops[0].instructions * config.warps / (config.rows * config.keys)
