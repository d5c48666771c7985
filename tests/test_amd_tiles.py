"""What is particular to AMD in the kernels' arithmetic, run on what this machine has."""

import pytest
import torch
import triton
import triton.language as tl

from batches import Batch
from nsa_backend import NSAConfig
from nsa_backend._tools.needs import needs_of
from nsa_backend._tuning import trying
from nsa_kernels import configs
from nsa_kernels.gpus import KNOWN_GPUS
from nsa_kernels.softmax import rounded_by_hand
from nsa_kernels.tiles import BRANCH_ROLES, SCORE_ROLES, Need, Shape, Tile
from test_sparse import SMALL, check_sparse
from test_trained import check_trained

# Each distinct tile of the table, at the smallest head that uses it.
TILES = {
    (role, rows, Tile(tile.rows, tile.keys, per_unit=8, peel=tile.peel)): max(head, 64)
    for (_, (role, head, _, rows)), tile in sorted(
        configs.amd_table().items(), key=lambda item: -item[0][1][1]
    )
    if tile.rows and role in ("prefill", "decode", "selection", "scan")
}


@pytest.mark.parametrize(("role", "rows", "tile"), TILES, ids=str)
def test_the_tiles_of_the_table(kernels, role, rows, tile):
    dim = TILES[role, rows, tile]
    tile = tile._replace(warps=2)  # too few for the products that ptxas can get wrong
    group, queries = (16, 1) if role == "scan" else (max(rows, 16) // 8, 8)
    lengths = [(150, 210)] if role == "prefill" else [(queries, 650), (1, 70)]
    sparse = SMALL if role in ("selection", "scan") else None
    batch = Batch(kernels, lengths, (group, 1), dim, sparse=sparse)
    with trying({Need(role, Shape(dim, dim, 2, 2), rows): tile}):
        check_sparse(batch) if sparse else batch.check()


@pytest.mark.parametrize("arch", configs.AMD_TARGETS)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_tiles_for_trained_rules(kernels, arch, dim):
    if not kernels.on_gpu and (arch, dim) != ("gfx942", 128):
        pytest.skip("the interpreter is too slow for more than one set of tiles")
    roles = [*BRANCH_ROLES, *SCORE_ROLES]
    shipped = {
        need: configs.shipped_tile(KNOWN_GPUS[arch], need)
        for need in needs_of(KNOWN_GPUS[arch], dim, "bf16", roles)
    }
    tiles = {n: Tile(t.rows, t.keys, 2, per_unit=1, peel=t.peel) for n, t in shipped.items()}
    batch = Batch(
        kernels, [(1, 400), (6, 390)], (16, 1), dim, sparse=NSAConfig(64, 4, 70), runs=True
    )
    with trying(tiles):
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
