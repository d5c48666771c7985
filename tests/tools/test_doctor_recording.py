"""Doctor compiles its cases ahead, from launches that it records on meta tensors."""

import pytest

from nsa_backend._tools import doctor
from nsa_backend._tools.harness import offline
from nsa_kernels.common.gpus import KNOWN_GPUS


@pytest.mark.parametrize("arch", KNOWN_GPUS)
def test_every_case_records_the_launch_that_it_checks(arch):
    """Precompiling passes over a case that raises, so nothing else would tell."""
    gpu, recorded = KNOWN_GPUS[arch], {}
    for case, key in doctor._checks(gpu):
        if (work := doctor._work(case)) not in recorded:
            recorded[work] = offline.launches_of(offline.Job(gpu, work))
        write = "packed_write" if case.has_packed_latents else "write"
        assert {key.variant, write} <= {launch.key.variant for launch in recorded[work]}, case.name

    packed = [launches for work, launches in recorded.items() if work.packed]
    assert packed
    for launches in packed:
        packs = {
            x.k.dim_pack.value for launch in launches for x in launch.arguments if hasattr(x, "k")
        }
        assert packs == {8}
