"""Layers drawn at random from all that users can ask for, and what they compile to."""

import random
from dataclasses import replace
from typing import NamedTuple

import torch

from nsa_backend import NSAConfig, SparseConfig, selection_attention
from nsa_backend._methods.infllm import InfLLMConfig
from nsa_backend._tools.amd.barriers import unwaited_barriers
from nsa_backend._tools.harness import offline
from nsa_backend._tools.harness.config_keys import name_of
from nsa_backend._tools.harness.launches import recording
from nsa_backend._tools.harness.layers import ServedLayer, serve
from nsa_kernels.common.gpus import KNOWN_GPUS
from support.batches import LAYOUTS, empty_cache

META = torch.device("meta")
METHODS = ["exact", "exact", "uncached", "invariant", "decode", "all", "NSA", "InfLLM-V2", "given"]
TRAINED = ("NSA", "InfLLM-V2", "given")
FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]


class Draw(NamedTuple):
    method: str
    spec: ServedLayer
    cache_dtype: torch.dtype
    layout: str
    storage_bytes: int
    block: int  # the tokens that are selected together, if any are


def draw(seed, gpu):
    """The same layer for every GPU, but for its own flavour of fp8. A tenth are refused."""
    rng = random.Random(seed)

    def rarely(chance=0.06):
        return rng.random() < chance

    method = rng.choice(METHODS)
    selects = method in ("decode", "all", *TRAINED)
    block = rng.choice([16, 32, 64]) if method in ("NSA", "given") else 64

    def head_size():
        if rarely(0.1):
            return rng.randrange(24, 540)
        wide = [320, 512] if method not in TRAINED or rarely() else []
        return rng.choice([32, 40, 64, 64, 80, 96, 128, 128, 128, 160, 192, 256, 256, *wide])

    dim, kv_heads = head_size(), rng.choice([1, 1, 2, 3, 4, 8, 8, 20])
    group = rng.choice([1, 1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 16, 32, 71])
    pages = [1, 16, 16, 32, 48, 64, 64, 128, 256, 528]
    if selects and not rarely():
        pages = [block * times for times in (1, 1, 1, 2, 3, 4, 16)]
    budget = rng.choice([1024, 2048, 4096, 65536])
    sparse = {
        "decode": SparseConfig(budget),
        "all": SparseConfig(budget, prefill=True, prefill_budget=2 * budget),
        "NSA": NSAConfig(block, rng.choice([4, 16, 50, 128]), rng.choice([0, 512])),
        "InfLLM-V2": InfLLMConfig(topk=rng.choice([8, 64, 200])),
    }.get(method)
    chance = 0.03 if method in TRAINED else 0.3
    alibi = rarely(chance) and rng.choice(["alibi", "alibi_sqrt"])
    spec = ServedLayer(
        heads=group * kv_heads,
        kv_heads=kv_heads,
        dims=(dim, head_size() if rarely(0.2) else dim),
        dtype=rng.choice([torch.bfloat16] * 5 + [torch.float16] * 3 + [torch.float32]),
        page_size=rng.choice(pages),
        max_len=rng.choice([2000, 32768, 131072, 1 << 20]),
        max_decode_len=rng.choice([1, 1, 2, 4, 8]),
        summaries=sparse,
        selects=sparse is not None,
        cached=method != "uncached",
        causal=selects or not rarely(0.7 if method == "uncached" else 0.15),
        window=rng.choice([2, 128, 4096]) if not selects and rarely(0.4) else None,
        softcap=rarely(chance),
        alibi=alibi == "alibi",
        alibi_sqrt=alibi == "alibi_sqrt",
        sinks=rarely(chance),
        spans=method not in (*TRAINED, "uncached") and rarely(0.2),
        spans_in_window=rarely(0.5),
        invariant=method == "invariant",
    )
    fp8 = rng.choice([gpu.fp8_dtypes[0]] * 4 + FP8)
    cache_dtype = fp8 if rarely(0.35) and method not in ("uncached", "given") else spec.dtype
    packable = not any(size % 16 for size in (*spec.dims, spec.page_size))
    layouts = [layout for layout in LAYOUTS if packable or "packed" not in layout]
    layout = rng.choice(["allocate"] * 6 + layouts)
    if method == "given":
        spec = replace(spec, softcap=False, alibi=False, alibi_sqrt=False, sinks=False)
    return Draw(method, spec, cache_dtype, layout, rng.choice([1 << 24, 1 << 31, 1 << 37]), block)


def causes_for_refusal(case, gpu):
    """Words of the error for each documented limit that the draw is past."""
    spec, selects = case.spec, case.spec.selects
    logit_options = spec.softcap or spec.alibi or spec.alibi_sqrt or spec.sinks
    past = {
        "from 32 to 512": not all(32 <= dim <= 512 for dim in spec.dims),
        "heads of at most 256": case.method in TRAINED and max(spec.dims) > 256,
        "a head size that is a multiple of 8": selects and spec.dims[0] % 8,
        "pages of a multiple of": selects and spec.page_size % case.block,
        "are not defined with": case.method in TRAINED and logit_options,
        "does not compute in": case.cache_dtype in set(FP8) - set(gpu.fp8_dtypes),
    }
    return [words for words, is_past in past.items() if is_past]


def _run(case):
    spec = case.spec
    if case.method == "given":
        keys = max(2048, case.storage_bytes // (spec.kv_heads * sum(spec.dims) * 2) // 64)
        k, v = (torch.empty(2, keys, spec.kv_heads, dim, device=META) for dim in spec.dims)
        for queries in 1, 300:
            q = torch.empty(2, queries, spec.heads, spec.dims[0], device=META)
            blocks = torch.empty(2, queries, spec.kv_heads, 16, dtype=torch.int32, device=META)
            selection_attention(*(x.to(spec.dtype) for x in (q, k, v)), blocks, case.block)
        return
    page_bytes = spec.page_size * spec.kv_heads * sum(spec.dims) * case.cache_dtype.itemsize
    sizes = case.storage_bytes // page_bytes + 1, spec.page_size, spec.kv_heads, *spec.dims
    scales = {"k_scale": 0.5, "v_scale": 0.5} if case.cache_dtype in FP8 else {}
    serve(spec, empty_cache(case.layout, *sizes, case.cache_dtype, META, spec.summaries, **scales))


def problems(arch, seed):
    """In a worker: how many kernels the draw compiled to, and what is wrong, in words."""
    gpu = KNOWN_GPUS[arch]
    case = draw(seed, gpu)
    causes = causes_for_refusal(case, gpu)
    try:
        with recording(gpu) as launches:
            _run(case)
    except ValueError as error:
        named = any(words in str(error) for words in causes)
        return 0, [] if named else [f"refused for another cause than {causes}: {error}"]

    kernels, found = {}, [f"not refused: {words}" for words in causes]
    for launch in launches:
        name = name_of(launch.key, str(case.cache_dtype))
        try:
            kernels[offline.compile_launch(launch)] = name
        except Exception as error:
            return len(kernels), [*found, f"{name} does not compile: {str(error)[-300:]}"]
    for kernel, name in kernels.items():
        if kernel.metadata.shared > gpu.shared_bytes:
            found.append(f"{name} takes {kernel.metadata.shared} bytes of shared memory")
        if gpu.is_amd and unwaited_barriers(kernel.asm["amdgcn"]):
            found.append(f"{name} has a barrier past an unwaited write")
    return len(kernels), found
