"""What is particular to AMD in the kernels' arithmetic, run on what this machine has."""

import pytest
import torch
import triton
import triton.language as tl

from methods.test_sparse import SMALL, check_sparse
from methods.test_trained import check_trained
from nsa_backend import NSAConfig
from nsa_backend._tools.harness.config_keys import config_keys_of
from nsa_kernels.common.gpus import KNOWN_GPUS, overriding
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, Shape
from nsa_kernels.common.softmax import rounded_by_hand
from nsa_kernels.configs import shipped
from nsa_kernels.variants import VARIANTS
from support.batches import Batch

# Each distinct tile of the table, at the smallest head that uses it.
WIDEST_FIRST = sorted(shipped.amd_table().items(), key=lambda item: -item[0][1][1])
CONFIGS = {
    (variant, rows, KernelConfig(config.rows, config.keys, per_unit=8, peel=config.peel)): head
    for (_, (variant, head, _, rows)), config in WIDEST_FIRST
    if variant in ("prefill", "decode", "sparse_decode")
}


@pytest.mark.parametrize(("variant", "rows", "config"), CONFIGS, ids=str)
def test_the_tiles_of_the_table(kernels, variant, rows, config):
    dim = CONFIGS[variant, rows, config]
    config = config._replace(warps=2)  # too few for the products that ptxas can get wrong
    group, queries = max(rows, 16) // 8, 8
    lengths = [(150, 210)] if variant == "prefill" else [(queries, 650), (1, 70)]
    sparse = SMALL if variant == "sparse_decode" else None
    batch = Batch(kernels, lengths, (group, 1), dim, sparse=sparse)
    with overriding(configs={ConfigKey(variant, Shape(dim, dim, 2, 2), rows): config}):
        check_sparse(batch) if sparse else batch.check()


@pytest.mark.parametrize("arch", shipped.AMD_TARGETS)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_tiles_for_trained_methods(kernels, arch, dim):
    if not kernels.on_gpu and (arch, dim) != ("gfx942", 128):
        pytest.skip("the interpreter is too slow for more than one set of tiles")
    variants = [name for name, variant in VARIANTS.items() if variant.trained and variant.reads]
    amd = {
        key: shipped.shipped_config(KNOWN_GPUS[arch], key)
        for key in config_keys_of(KNOWN_GPUS[arch], dim, "bf16", variants)
    }
    configs = {
        key: KernelConfig(config.rows, config.keys, warps=2, per_unit=1, peel=config.peel)
        for key, config in amd.items()
    }
    batch = Batch(
        kernels, [(1, 400), (6, 390)], (16, 1), dim, sparse=NSAConfig(64, 4, 70), runs=True
    )
    with overriding(configs=configs):
        check_trained(batch)


@triton.jit
def round_kernel(out, weights):
    at = tl.arange(0, 4096)
    tl.store(out + at, rounded_by_hand(tl.load(weights + at)))


def test_rounding_by_hand_gives_the_nearest_bfloat16(kernels):
    weights = torch.exp2(-30 * torch.rand(4096, generator=torch.Generator().manual_seed(0)))
    weights[:3] = torch.tensor([0, 1, 1 - 2**-10])
    out = torch.empty(4096, dtype=torch.bfloat16, device=kernels.device)
    round_kernel[1,](out, weights.to(kernels.device))
    assert torch.equal(out.cpu(), weights.bfloat16())
