"""The tuning table, and `nsa-rocm tune`."""

import argparse
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from nsa_backend import NSAConfig
from nsa_backend._cli import main
from nsa_backend._tools import tune
from nsa_backend._tools.harness import candidates, offline
from nsa_backend._tools.harness.cases import Case, Problem
from nsa_backend._tools.harness.config_keys import config_keys_of
from nsa_backend._tools.harness.model import attention_cases
from nsa_backend._tools.harness.ours import Ours
from nsa_backend._triton import attention, tuning
from nsa_backend._triton.stages import sparse_decode
from nsa_backend._triton.tuning import Setup
from nsa_kernels.common.gpus import KNOWN_GPUS, Gpu, gpu_of
from nsa_kernels.common.kernel_config import ConfigKey, KernelConfig, Shape
from nsa_kernels.common.launch import constant
from nsa_kernels.configs.shipped import AMD_WIDTHS, ptxas_may_miscompile, shipped_config
from support.batches import Batch

DATA = Path(__file__).parents[1] / "data"
VERSION_1 = (DATA / "tuning-v1.json").read_text()
DECODE = ConfigKey("decode", Shape(128, 128, 2, 2), 16)
SMALL = KernelConfig(16, 16, warps=1, per_unit=5)


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The path of the table that this process will load."""

    def forget():
        tuning.user_table.cache_clear()
        tuning.tuned_configs.cache_clear()

    monkeypatch.setenv("NSA_ROCM_TUNING", str(tmp_path / "table.json"))
    forget()
    yield tmp_path / "table.json"
    forget()


def test_version_1_opens_whole(table):
    table.write_text(VERSION_1)
    config = KernelConfig(16, 32, 2, 2, 4, True, waves=2, mfma=16, kpack=2, lds="rotating")
    assert tuning.read(table) == {(Setup("gfx942", 304, "3.8"), DECODE): config}


@pytest.mark.parametrize("arch", KNOWN_GPUS)
def test_every_config_that_tune_may_choose_can_be_stored(table, arch):
    gpu, setups = KNOWN_GPUS[arch], (Setup(arch, units, "3.6") for units in range(1, 1 << 16))
    entries = {
        (next(setups), key): config
        for dim in (32, *AMD_WIDTHS)
        for dtype in ("bf16", "fp8")
        for key in config_keys_of(gpu, dim, dtype, tuning.TUNED_VARIANTS)
        for shape in (shipped_config(gpu, key), *candidates.shapes(gpu, key))
        for config in candidates.variations(gpu, shape)
    }
    tune.write_table(table, entries)
    assert tuning.read(table) == entries


def test_no_config_that_tune_may_choose_is_refused_for_ptxas():
    gpu = KNOWN_GPUS["sm90"]
    for key in config_keys_of(gpu, 32, "bf16", tuning.TUNED_VARIANTS):
        for shape in shipped_config(gpu, key), *candidates.shapes(gpu, key):
            for config in candidates.variations(gpu, shape):
                assert not ptxas_may_miscompile(key, config), (key, config)


def test_launches_use_the_table(kernels, table, monkeypatch):
    gpu, launched, attend = gpu_of(torch.device(kernels.device, 0)), [], attention.attend
    tune.write_table(table, {(tuning.setup_of(gpu), DECODE): SMALL})
    monkeypatch.setattr(attention, "attend", lambda *a: launched.append(a[-1]) or attend(*a))
    Batch(kernels, [(1, 200)], dim=128).check()
    assert launched == [SMALL]
    assert tuning.describe(gpu) == f"1 tuned launch configs from {table}"


def test_entries_for_retired_variants_are_kept_unused_and_named(table):
    gpu, document = KNOWN_GPUS["gfx942"], json.loads((DATA / "released/tuning.json").read_text())
    ours = tuning.setup_of(gpu)
    entries = [
        entry | ours._asdict()
        for entry in document["entries"]
        if entry["role"] in ("scan", "selection")
    ]
    table.write_text(json.dumps(document | {"entries": entries}))
    assert len(tuning.read(table)) == 2 and tuning.tuned_configs(gpu) == {}
    assert "entries for scan and selection are unused" in tuning.describe(gpu)
    assert "unused" not in tuning.describe(KNOWN_GPUS["gfx950"])

    tune.store(table, gpu, {DECODE: SMALL})
    assert json.loads(table.read_text())["entries"][1:] == entries


def test_a_scan_of_8_rows_opens_and_ptxas_has_no_say_on_a_retired_entry(table):
    """Hopper had such scans, and refused such a tile for selection."""
    gpu, shape = KNOWN_GPUS["sm90"], Shape(32, 32, 2, 2)
    configs = {"scan": KernelConfig(8, 256, per_unit=4), "selection": KernelConfig(64, 64, 4, 1, 2)}
    entries = {
        (tuning.setup_of(gpu), ConfigKey(name, shape, config.rows)): config
        for name, config in configs.items()
    }
    tune.write_table(table, entries)
    assert tuning.read(table) == entries and tuning.tuned_configs(gpu) == {}


def test_the_draw_is_timed_on_what_launches_it_and_checked_by_its_rule(kernels, monkeypatch):
    gpu = gpu_of(device := torch.device(kernels.device, 0))
    found = tune.workloads(gpu, Case("", (), 4, 1, 64, dtype=kernels.dtype), queries=2)
    ((key, cases),) = (each for each in found.items() if each[0].variant == "sparse_decode")
    for case in cases:
        assert case.like_model
        assert [
            each.key for each in offline.launches_of(offline.Job(gpu, case, "sparse_decode"))
        ] == [key]

    work = [Ours(Problem(replace(cases[0], lengths=((2, 8300),)), device))]
    assert tune.is_right(key, config := shipped_config(gpu, key), work)

    def too_eager(*arguments, real=sparse_decode.draw_and_attend):
        *before, rule, work, config = arguments
        real(*before, rule._replace(budget=constant(2000)), work, config)

    monkeypatch.setattr(sparse_decode, "draw_and_attend", too_eager)
    assert not tune.is_right(key, config, work)


def test_only_tunes_one_variant(table, tmp_path, monkeypatch):
    transformers.LlamaConfig(num_key_value_heads=8).save_pretrained(tmp_path)
    for name in "torch", "Problem", "Ours":
        monkeypatch.setattr(tune, name, mock.Mock())
    monkeypatch.setattr(tune, "gpu_of", lambda device: KNOWN_GPUS["sm90"])
    monkeypatch.setattr(tune, "best_config", lambda gpu, key, work: candidates.shapes(gpu, key)[0])
    assert main(["tune", str(tmp_path), "--only", "sparse_decode"]) == 0
    assert [key.variant for _, key in tuning.read(table)] == ["sparse_decode"]


@pytest.mark.parametrize("other", [{"arch": "gfx950"}, {"units": 38}, {"triton": "2.0"}])
def test_a_timing_from_another_set_up_is_not_used_and_the_log_says_so(table, other):
    gpu = KNOWN_GPUS["gfx942"]
    tune.write_table(table, {(tuning.setup_of(gpu)._replace(**other), DECODE): SMALL})
    assert tuning.config_for(gpu, DECODE) == shipped_config(gpu, DECODE)
    assert f"{table} has none for gfx942" in tuning.describe(gpu)


def test_an_entry_that_ptxas_may_miscompile_stops_only_its_own_gpu(table):
    hopper, others = KNOWN_GPUS["sm90"], [KNOWN_GPUS["gfx942"], Gpu("sm80", 108, 163 << 10)]
    key, config = ConfigKey("prefill", Shape(32, 32, 2, 2)), KernelConfig(64, 64, per_unit=2)
    tune.write_table(table, {(tuning.setup_of(gpu), key): config for gpu in (hopper, *others)})
    with pytest.raises(
        ValueError, match=rf"{re.escape(str(table))}: .* entry 3 \(prefill, .*64x64"
    ):
        tuning.describe(hopper)
    assert [tuning.config_for(gpu, key) for gpu in others] == [config, config]


def test_only_the_default_table_may_be_absent(table, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=re.escape(str(table))):
        tuning.config_for(KNOWN_GPUS["gfx942"], DECODE)
    monkeypatch.delenv("NSA_ROCM_TUNING")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert tuning.table_path() == tmp_path / "nsa-rocm" / "tuning.json"
    assert tuning.describe(KNOWN_GPUS["gfx942"]) == "the shipped launch configs"


DOUBLED = json.dumps({"format_version": 1, "entries": 2 * json.loads(VERSION_1)["entries"]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        (VERSION_1[:200], "line 1"),
        ("[]", "no format_version"),
        ('{"format_version": 1}', "no list of entries"),
        (DOUBLED, "entry 2, an earlier one"),
        *(
            (VERSION_1.replace(old, new), cause)
            for old, new, cause in [
                ('version": 1', 'version": 2', "its format is 2"),
                ('"keys": 32', '"keys": 33', "entry 1, .* value 33 .*tile.keys"),
                ('"keys": 32', '"keys": 32.0', "entry 1, .* got `float` .*tile.keys"),
                ('"warps": 2', '"warps": true', "entry 1, .* got `bool` .*tile.warps"),
                ('"stages": 2', '"stages": 9', "entry 1, .* <= 8 .*tile.stages"),
                ('"units": 304,', "", "entry 1, .* missing required field `units`"),
                ('"rows": 16', '"rows": 128', "decode tile cannot be 128 x 32"),
                ('"decode"', '"sparse_decode"', "sparse_decode tile cannot be 16 x 32"),
                ('"decode"', '"invariant"', "entry 1, .* value 'invariant' .*role"),
                ('"3.8"', "3.8", "entry 1, .* got `float` .*triton"),
                ('"gfx942"', '"sm90"', "option that sm90 does not take"),
                ('"stages"', '"stage"', "entry 1, .* unknown field `stage` .*tile"),
            ]
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_damaged_table_names_its_file_and_tune_leaves_it_alone(table, text, cause, capsys):
    table.write_text(text)
    with pytest.raises(ValueError, match=f"{re.escape(str(table))}: .*{cause}"):
        tuning.config_for(KNOWN_GPUS["gfx942"], DECODE)
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "any"])
    assert str(table) in capsys.readouterr().err and table.read_text() == text


def test_a_write_that_fails_keeps_the_old_table(table, monkeypatch):
    def full_disk(_):
        raise OSError("no space")

    table.write_text(VERSION_1)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        tune.write_table(table, {})
    assert table.read_text() == VERSION_1 and list(table.parent.iterdir()) == [table]


def test_a_config_that_is_wrong_or_does_not_compile_is_dropped(kernels, monkeypatch):
    case = Case("", ((1, 300),), 4, 2, 128, dtype=kernels.dtype)
    work, attend = [Ours(Problem(case, torch.device(kernels.device, 0)))], attention.attend
    assert tune.is_right(DECODE, SMALL, work)
    assert not tune.is_right(DECODE, SMALL._replace(keys=24), work)

    def miscompiled(out, q, *rest):
        attend(out, 1.1 * q, *rest)

    monkeypatch.setattr(attention, "attend", miscompiled)
    assert not tune.is_right(DECODE, SMALL, work)


def test_the_fastest_right_config_wins(kernels, monkeypatch, capsys):
    """The clock is made up: the fewer keys, the faster, and the fewest give wrong results."""
    device, attend = torch.device(kernels.device, 0), attention.attend
    work = [Ours(Problem(Case("", ((1, 100),), 4, 1, 128, dtype=kernels.dtype), device))]
    shapes = [SMALL, SMALL._replace(keys=32), SMALL._replace(keys=128)]

    def clock(calls, rounds):
        return {name: int(name.split()[0].split("x")[1]) for name in calls}

    def wrong_when_small(out, q, *rest):
        attend(out, q * (2 if rest[-1].keys == 16 else 1), *rest)

    monkeypatch.setattr(candidates, "shapes", lambda gpu, key: shapes)
    monkeypatch.setattr(tune.offline, "precompile", lambda jobs: jobs)
    monkeypatch.setattr(tune.measure, "median_microseconds", clock)
    monkeypatch.setattr(attention, "attend", wrong_when_small)
    assert tune.best_config(KNOWN_GPUS["sm90"], DECODE, work) == shapes[1]
    assert "2.00x" in (report := capsys.readouterr().out) and "1 dropped" in report


def test_a_shipped_config_that_wins_leaves_no_entry(table):
    gpu = KNOWN_GPUS["gfx942"]
    ours, other = tuning.setup_of(gpu), Setup("gfx950", 256, "3.8")
    union, prefill = DECODE._replace(variant="union"), ConfigKey("prefill", DECODE.shape)
    tune.write_table(table, {(ours, DECODE): SMALL, (other, DECODE): SMALL})
    unbeaten = {key: shipped_config(gpu, key) for key in (DECODE, prefill)}
    tune.store(table, gpu, unbeaten | {union: SMALL})
    assert tuning.read(table) == {(other, DECODE): SMALL, (ours, union): SMALL}


def case_of(folder, *arguments):
    parser = argparse.ArgumentParser()
    tune.add_arguments(parser)
    (case,) = attention_cases(parser.parse_args([str(folder), *arguments]))
    return case


def test_heads_are_read_from_the_model_and_divided_among_gpus(tmp_path):
    heads = dict(num_attention_heads=32, num_key_value_heads=4, head_dim=96, dtype="float16")
    transformers.Qwen3Config(**heads).save_pretrained(tmp_path)
    case = case_of(tmp_path, "-tp", "8", "--kv-cache-dtype", "fp8")
    assert case == case_of(tmp_path, "-tp", "8", "--kv-cache-dtype", "fp8_e4m3")
    assert (case.heads, case.kv_heads, case.head_dim, case.dtype) == (4, 1, 96, torch.float16)
    keys = tune.workloads(KNOWN_GPUS["gfx942"], case, queries=5)
    shape = Shape(128, 128, 2, 1)
    rows = dict(prefill=0, decode=32, widened=0, shared=0, sparse_decode=16)
    rows |= dict(sparse_prefill=0, prompt_scan=0)
    assert list(keys) == [ConfigKey(variant, shape, count) for variant, count in rows.items()]
    with pytest.raises(ValueError, match="do not divide among 3"):
        case_of(tmp_path, "-tp", "3")


@pytest.mark.parametrize("heads", [8, 32, 128])
def test_each_prefill_loop_of_an_fp8_cache_is_timed_on_runs_that_it_takes(heads):
    found = tune.workloads(KNOWN_GPUS["gfx942"], Case("", (), heads=heads, fp8=True), queries=1)
    for variant in "prefill", "widened":
        for case in found[ConfigKey(variant, Shape(128, 128, 2, 1))]:
            launches = offline.launches_of(offline.Job(KNOWN_GPUS["gfx942"], case, "widened"))
            assert bool(launches) == (variant == "widened")


@pytest.mark.parametrize(
    ("config", "variants"),
    [
        (transformers.DeepseekV3Config(), [("mla", 32), ("mla_shared", 0), ("mla_prefill", 0)]),
        (transformers.DeepseekV32Config(), [("dsa", 16)]),
    ],
    ids=["mla", "dsa"],
)
def test_latent_attention_is_tuned_in_the_forms_that_it_runs(tmp_path, config, variants):
    config.save_pretrained(tmp_path)
    tune.add_arguments(parser := argparse.ArgumentParser())
    bases = attention_cases(parser.parse_args([str(tmp_path), "-tp", "8"]))
    keys = [key for base in bases for key in tune.workloads(KNOWN_GPUS["gfx942"], base, queries=2)]
    assert [key[::2] for key in keys] == variants


def save_nsa_config(folder):
    sizes = dict(num_heads=64, num_kv_heads=4, head_dim=64, block_size=32, block_counts=8)
    config = {"model_type": "nsa", "window_size": 256, "dtype": "float16", **sizes}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("given", "heads"), [({}, (64, 4)), ({"num_heads": 16, "num_kv_heads": None}, (16, 16))]
)
def test_what_an_nsa_config_leaves_out_is_as_in_serving(tmp_path, given, heads):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "nsa", **given}))
    case = case_of(tmp_path)
    assert (case.heads, case.kv_heads, case.head_dim) == (*heads, 32)
    assert case.sparse == NSAConfig(64, 16, 512)


@pytest.mark.parametrize("arch", KNOWN_GPUS)
def test_every_candidate_for_a_trained_model_can_be_stored(tmp_path, table, arch):
    save_nsa_config(tmp_path)
    case, gpu = case_of(tmp_path, "-tp", "2"), KNOWN_GPUS[arch]
    assert (case.heads, case.kv_heads, case.dtype) == (32, 2, torch.float16)
    keys = tune.workloads(gpu, case, queries=1)
    rows = {"compressed": 0, "score": 64, "union": 64, "window": 0}
    assert [key[::2] for key in keys] == [
        (variant, n) for variant in rows for n in (16, rows[variant])
    ]
    for key in keys:
        for config in candidates.shapes(gpu, key):
            tune.write_table(table, entries := {(tuning.setup_of(gpu), key): config})
            assert tuning.read(table) == entries


@pytest.fixture
def shipped_loses(monkeypatch):
    """Slows the shipped config's clock, since only a config that wins is stored."""

    def times(key, configs, work):
        shipped = shipped_config(gpu_of(torch.device("cuda", 0)), key)
        return {
            config: time * (100 if config == shipped else 1)
            for config, time in real(key, configs, work).items()
        }

    real = tune._microseconds
    monkeypatch.setattr(tune, "_microseconds", times)


def test_tune_takes_a_trained_model(gpu, table, tmp_path, shipped_loses):
    save_nsa_config(tmp_path)
    assert main(["tune", str(tmp_path), "--only", "score"]) == 0
    assert [key[::2] for _, key in tuning.read(table)] == [("score", 16), ("score", 64)]


def test_a_model_that_cannot_be_tuned_is_named(tmp_path):
    with pytest.raises(ValueError, match="cannot read the config of"):
        case_of(tmp_path)
    transformers.MambaConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no attention"):
        case_of(tmp_path)


def test_tune_adds_to_the_table(gpu, table, tmp_path, capsys, shipped_loses):
    table.write_text(VERSION_1)
    before = tuning.read(table)
    transformers.LlamaConfig(num_key_value_heads=8).save_pretrained(tmp_path)
    assert main(["tune", str(tmp_path), "--only", "decode"]) == 0
    assert "decode configs checked" in capsys.readouterr().err
    after = tuning.read(table)
    ours = tuning.setup_of(gpu_of(torch.device("cuda", 0))), DECODE
    assert after == before | {ours: after[ours]}


def test_a_huge_table_is_not_read(tmp_path):
    with (path := tmp_path / "table.json").open("wb") as file:
        file.truncate(4 << 30)  # which takes no room
    with pytest.raises(ValueError, match="over the limit of 16 MiB"):
        tuning.read(path)
