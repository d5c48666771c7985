"""The four studies behind the config of attention over selected blocks.

python studies/selection.py code         reads each variant's AMD code, with no GPU
python studies/selection.py time FILE    times each, on the lists of block_lists.py
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import block_lists
from gather import Gather
from nsa_backend import SparseConfig
from nsa_backend._tools.amd import assembly
from nsa_backend._tools.harness import measure, offline, oracle
from nsa_backend._tools.harness.cases import Case, K, Problem, decodes
from nsa_backend._tools.harness.launches import recording
from nsa_backend._tools.harness.ours import Ours
from nsa_backend._triton.tuning import config_for, trying
from nsa_kernels.attention.output import Output
from nsa_kernels.common.addressing import rows
from nsa_kernels.common.gpus import KNOWN_GPUS, Gpu, gpu_of
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, Shape
from nsa_kernels.common.launch import constant
from nsa_kernels.common.schedule import DECODE
from nsa_kernels.common.shipped import AMD_TARGETS, shipped_config

CONFIG_KEY = ConfigKey("selection", Shape(128, 128, 2, 2), 16)
_TOKEN_BYTES = 2 * 128 * 2
_GATHERED = Case(
    "", decodes(block_lists.REQUESTS, block_lists.CONTEXT, block_lists.QUERIES), far=True
)

Call = Callable[[torch.Tensor], object]


class Listed(NamedTuple):
    """A variant of the study's own kernel."""

    kind: str
    block: int
    together: int = 1


class Product(NamedTuple):
    """A variant of the product's kernel and its merge. What is left at 0 is as shipped."""

    requests: int = 8
    keys: int = 0
    warps: int = 0
    waves: int = 0  # on NVIDIA, the same cap on registers
    buffers: int | None = None
    split: bool = True

    @property
    def case(self) -> Case:
        return Case("", decodes(self.requests, 64 * K), sparse=SparseConfig(), far=True)

    def config(self, gpu: Gpu) -> KernelConfig:
        config = shipped_config(gpu, CONFIG_KEY)
        config = config._replace(keys=self.keys or config.keys, warps=self.warps or config.warps)
        if self.waves and gpu.is_amd:
            config = config._replace(waves=self.waves)
        elif self.waves:
            config = config._replace(max_registers=min(255, 512 // self.waves // 8 * 8))
        if self.waves:
            config = config._replace(per_unit=4 * self.waves // config.warps)
        if self.buffers is not None and gpu.arch == "gfx950":
            lds = "direct" if self.buffers == 2 else "swizzled"
            config = config._replace(stages=min(2, self.buffers + 1), lds=lds)
        elif self.buffers is not None:  # some stages go to the block's number
            config = config._replace(stages=((1, 2, 4) if gpu.is_amd else (1, 3, 5))[self.buffers])
        return config if self.split else config._replace(per_unit=0)


VARIANTS: dict[str, Listed | Product] = {
    **{
        f"a | {kind} lists, blocks of {block}": Listed(kind, block)
        for kind, block in itertools.product(block_lists.KINDS, block_lists.BLOCKS)
    },
    **{
        f"b | {keys} keys, {warps} warps, registers for {waves} waves": Product(
            8, keys, warps, waves
        )
        for keys, warps, waves in [
            (32, 1, 2),
            (32, 2, 2),
            (32, 2, 4),
            (32, 4, 4),
            (32, 4, 6),
            (64, 4, 3),
        ]
    },
    "c | no prefetch": Product(buffers=0),
    "c | staged in LDS": Product(buffers=1),
    "c | double-buffered": Product(buffers=2),
    **{
        f"d | {kind} lists, 4 queries a workgroup": Listed(kind, 64, 4)
        for kind in block_lists.KINDS
    },
    **{
        f"d | {requests} x 64k, {'split' if split else 'whole'} lists": Product(
            requests, split=split
        )
        for requests, split in itertools.product((1, 8, 32), (False, True))
    },
}


def listed_call(variant: Listed, ours: Ours, member: torch.Tensor) -> Call:
    table = ours.problem.block_table + ours.first_page
    gather = Gather(member, table, ours.cache, variant.block, variant.together)
    config = config_for(gpu_of(member.device), CONFIG_KEY)
    return partial(gather, q=ours.problem.q, config=config)


def product_call(variant: Product, ours: Ours) -> tuple[Call, Any]:
    """The attention and its merge alone, and the tokens that they read."""
    q, logits = ours.problem.q, ours.problem.score_mod
    with trying({CONFIG_KEY: variant.config(gpu_of(q.device))}):
        plan = ours.plan()
    rounds = [each[:2] for each in plan.select(q, ours.cache, logits)]
    arguments = q, plan._context(ours.cache, constant(1)), plan._mask, logits, rounds

    def call(out: torch.Tensor) -> None:
        plan._launcher.attend_in_rounds(plan._launches[DECODE], Output(rows(out)), *arguments)

    return call, ours.selected_blocks()


def _compile(gpu: Gpu, variant: Listed | Product) -> str:
    if isinstance(variant, Product):
        configs = {CONFIG_KEY: variant.config(gpu)}
        kernels = offline.compile_job(
            offline.Job(gpu, variant.case, "selection" if gpu.is_amd else None, configs)
        )
    else:
        with recording(gpu) as launches:
            ours = Ours(Problem(_GATHERED, torch.device("meta")))
            shape = (
                block_lists.REQUESTS,
                block_lists.QUERIES,
                8,
                block_lists.CONTEXT // variant.block,
            )
            listed_call(variant, ours, torch.empty(shape, device="meta"))(ours.problem.new_output())
        gathers = (launch for launch in launches if launch.kernel == "gather_kernel")
        kernels = list(map(offline.compile_launch, gathers))
    if not gpu.is_amd:
        return ""
    code = assembly.read(kernels[0], gpu)
    config = (
        variant.config(gpu) if isinstance(variant, Product) else shipped_config(gpu, CONFIG_KEY)
    )
    per_key = code.loops[0].instructions * config.warps / config.keys
    spills = f", {code.spills} B spilled" if code.spills else ""
    return f"{code.registers}, {code.waves_per_simd:g}, {code.lds_buffers}, {per_key:.0f}{spills}"


def print_code() -> None:
    print("study | variant | registers, waves, LDS buffers, instructions a key:", *AMD_TARGETS)
    columns = [
        list(offline.in_workers(partial(_compile, KNOWN_GPUS[arch]), list(VARIANTS.values())))
        for arch in AMD_TARGETS
    ]
    for row in zip(VARIANTS, *columns, strict=True):
        print(*row, sep=" | ")


def listed_error(problem: Problem, out: torch.Tensor, member: torch.Tensor) -> float:
    """Of the last request, against float64."""
    context, queries = problem.case.max_seq_len, member.shape[1]
    slots = problem.slots(-1, torch.arange(context, device=out.device))
    k, v = (cache.flatten(0, 1)[slots].double() for cache in (problem.k, problem.v))
    q = problem.q[-queries:].double().unflatten(1, (k.shape[1], -1))
    seen = member[-1].repeat_interleave(context // member.shape[3], 2)[:, :, None]
    logits = torch.einsum("nhgd,khd->nhgk", q, k) * problem.score_mod.scale
    expected = torch.einsum("nhgk,khd->nhgd", logits.masked_fill(~seen, -torch.inf).softmax(3), v)
    return ((out[-queries:].flatten() - expected.flatten()).norm() / expected.norm()).item()


def print_times(file: str) -> None:
    device, lists = torch.device("cuda", 0), torch.load(file)
    list(offline.in_workers(partial(_compile, gpu_of(device)), list(VARIANTS.values())))
    bandwidth, problems, calls, tokens = measure.memory_bytes_per_second(), {}, {}, {}
    for name, variant in VARIANTS.items():
        case = variant.case if isinstance(variant, Product) else _GATHERED
        ours = problems[case] = problems.get(case) or Ours(Problem(case, device))
        out = ours.problem.new_output()
        if isinstance(variant, Product):
            call, chosen = product_call(variant, ours)
            call(out)
            error = oracle.attention_error(ours.problem, out, chosen)
            tokens[name] = sum(each.slots.numel() for each in chosen)
        else:
            member = block_lists.membership(lists[variant[:2]].long(), variant.block).to(device)
            call = listed_call(variant, ours, member)
            call(out)
            error = listed_error(ours.problem, out, member)
            tokens[name] = int(member.any(1).sum()) * variant.block
        if not error <= oracle.TOLERANCE:
            raise SystemExit(f"{name} is wrong, by {error}")
        calls[name] = partial(call, out)
    print(f"{torch.cuda.get_device_name()}, memory limit {bandwidth / 1e12:.2f} TB/s")
    print("study | variant | µs | share of the limit, for the distinct bytes")
    for name, time in measure.median_microseconds(calls, rounds=31).items():
        print(f"{name} | {time:.0f} | {tokens[name] * _TOKEN_BYTES / bandwidth * 1e6 / time:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("code")
    commands.add_parser("time").add_argument("file")
    options = parser.parse_args()
    print_code() if options.command == "code" else print_times(options.file)
