"""The table of kernel variants agrees with what the methods launch. Nothing here is compiled."""

from collections import defaultdict
from functools import partial
from itertools import pairwise, product

import pytest
import torch

from nsa_backend import NSAConfig, SparseConfig
from nsa_backend._core.batch import BatchMetadata
from nsa_backend._core.cache import PagedKVCache
from nsa_backend._core.method import method_of
from nsa_backend._methods.given import GivenConfig
from nsa_backend._methods.infllm import InfLLMConfig
from nsa_backend._serving.layer import Layer, PlanCache, make_score_mod
from nsa_backend._tools.harness.latent_layers import LatentLayer, latent_launches
from nsa_backend._tools.harness.launches import recording
from nsa_kernels.common.gpus import KNOWN_GPUS
from nsa_kernels.configs.shipped import row_choices
from nsa_kernels.variants import VARIANTS, WARM_UP_STEPS

META = torch.device("meta")
TOKENS, HEADS, KV_HEADS, DIM = 256, 32, 2, 128
CONFIGS = {
    "exact": None,
    "sketch": SparseConfig(prefill=True),
    "nsa": NSAConfig(),
    "infllm": InfLLMConfig(),
    "given": GivenConfig(block_size=64, count=8),
}


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def launches_by_step(gpu, config, batch_invariant, dtype):
    """What writing the cache launches, under None, and what each step of warm-up launches."""
    method = method_of(config)
    layer, q = Layer(make_score_mod(0.1), META, method), tensor(TOKENS, HEADS, DIM)
    inputs = {
        "gates": tensor(TOKENS, HEADS, 3),
        "block_indices": tensor(TOKENS, KV_HEADS, 8, dtype=torch.int32),
    }
    table = tensor(2, 512, dtype=torch.int32)
    starts, lengths = tensor(3, dtype=torch.int32), tensor(2, dtype=torch.int32)
    batch = BatchMetadata(
        table, starts, lengths, 200, max_decode_len=1, batch_invariant=batch_invariant
    )
    with recording(gpu) as launches:
        sparse = config if method.summary else None
        cache = PagedKVCache.allocate(8, 64, KV_HEADS, DIM, dtype, META, sparse)
        layer.write(cache, q[:, :KV_HEADS], q[:, :KV_HEADS], tensor(TOKENS, dtype=torch.int64))
        writes = launches.copy()
        inputs = {name: inputs[name] for name in method.inputs}
        layer.attend(q, q, cache, PlanCache(batch), **inputs)
    with recording(gpu) as once_warm:
        layer.attend(q, q, cache, PlanCache(batch), **inputs)

    # Warm-up comes between the real step's plan and the rest of its launches.
    planning = 1 + (once_warm[0].key.variant == "prefix")
    warm_up, found = launches[len(writes) + planning : planning - len(once_warm)], {None: writes}
    names = [launch.key.variant for launch in warm_up]
    planners = [name in ("prefix", "place", "plan") for name in names]
    starts = [at for at, plans in enumerate(planners) if plans and not (at and planners[at - 1])]
    steps = [warm_up[start:end] for start, end in pairwise([*starts, None])]
    assert len(steps) == len(WARM_UP_STEPS) + 2 + 4 * len(method.thresholds)
    found |= zip(WARM_UP_STEPS, steps, strict=False)
    variants = {launch.key.variant for step in WARM_UP_STEPS for launch in found[step]}
    further = {launch.key.variant for step in steps[len(WARM_UP_STEPS) :] for launch in step}
    assert further - variants <= {"place", "dequantize", "widened"}  # for short fp8 prompts
    return found


def test_warm_up_runs_the_six_kinds_of_step():
    assert WARM_UP_STEPS == ((1, 1), (2, 1), (1, 128), (2, 128), (1, 1 << 20), (2, 1 << 20))


def test_every_method_of_the_table_is_tested_here():
    methods = {name for variant in VARIANTS.values() for name in variant.methods}
    assert methods == {*CONFIGS, "mla", "dsa"}


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize(("method", "topk"), [("mla", None), ("dsa", 2048)])
def test_a_latent_layer_launches_the_variants_of_its_method(arch, method, topk):
    layer = partial(LatentLayer, 16, 1, (576, 512), topk=topk)
    launches = latent_launches(KNOWN_GPUS[arch], layer())
    if topk:
        launches += latent_launches(KNOWN_GPUS[arch], layer(fp8=True, packed=True))
    expected = {name for name, row in VARIANTS.items() if method in row.methods}
    assert {launch.key.variant for launch in launches} == expected
    for launch in launches:
        name, shape, rows = launch.key
        assert launch.kernel == f"{VARIANTS[name].kernel}_kernel"
        assert rows in row_choices(KNOWN_GPUS[arch], name, shape)


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize("method", CONFIGS)
def test_warm_up_launches_the_variants_that_the_table_gives_a_method(arch, method):
    gpu, steps_of = KNOWN_GPUS[arch], defaultdict(set)
    settings = [(CONFIGS[method], False)]
    settings += {"exact": [(None, True)], "sketch": [(SparseConfig(), False)]}.get(method, [])
    for setting, dtype in product(settings, (torch.bfloat16, torch.float8_e5m2)):
        for step, launches in launches_by_step(gpu, *setting, dtype).items():
            for launch in launches:
                name, shape, rows = launch.key
                steps_of[name].add(step)
                assert launch.kernel == f"{VARIANTS[name].kernel}_kernel"
                assert dtype.itemsize == 1 or not VARIANTS[name].on_fp8_copy
                assert rows in row_choices(gpu, name, shape)
    expected = {name: row for name, row in VARIANTS.items() if method in row.methods}
    assert steps_of == {name: set(row.steps or [None]) for name, row in expected.items()}
