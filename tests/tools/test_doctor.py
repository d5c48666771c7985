"""`nsa-rocm doctor`, on the GPU if there is one and in the interpreter otherwise."""

import os
import subprocess
import sys

import pytest

from conftest import HAS_GPU
from nsa_backend._cli import main

pytestmark = pytest.mark.slow

DRAWING = "sparse_decode-h64-bf16-r16-g4"
TRAINED = "union-h64-bf16-r64"
PROMPT = "prompt_scan-h128-bf16"
LATENT = ["mla-h512-bf16-r16", "dsa-h512-bf16-r16", "fp8_ds_mla-r16"]
LATENT += [pytest.param(name, marks=pytest.mark.sweep) for name in ("mla_", "index_score")]
CHECKED_BY = {
    "cache/means.py": TRAINED,
    "selection/mean_scores.py": TRAINED,
    "selection/prefill_scan.py": PROMPT,
    "selection/topk.py": TRAINED,
    "common/block_indices.py": PROMPT,
    "attention/attend.py": "decode-h64-bf16-r32",
}


def doctor(only):
    command = [sys.executable, "-m", "nsa_backend", "doctor", "--only", only]
    env = os.environ | {"NSA_ROCM_INTERPRET": "0" if HAS_GPU else "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout, done.stderr[-3000:]
    return done


@pytest.mark.parametrize(
    "only",
    [DRAWING, TRAINED, PROMPT, "sinks-fp16", "odd-heads", "packed-bf16", "logits-bf16", *LATENT],
)
def test_right_kernels_pass(only):
    done = doctor(only)
    assert done.returncode == 0, done.stdout
    for text in "PASS", "Triton 3.", "the shipped launch configs", "warps=":
        assert text in done.stdout
    assert ("as a replayed call and as a graph" in done.stdout) == HAS_GPU


@pytest.mark.parametrize(
    ("file", "old", "new", "report"),
    [
        ("common/softmax.py", "row_sum * rescale + tl.sum", "row_sum + tl.sum", "WRONG output"),
        (
            "attention/merge.py",
            "row_sum * rescale + tl.sum(weight, 0)",
            "row_sum + AT_ONCE",
            "WRONG output",
        ),
        ("cache/write.py", "valid = slot >= 0", "valid = slot % 999 != 0", "WRONG cache"),
        ("cache/sketch.py", "(rotated >= 0)", "(rotated >= step)", "WRONG summaries"),
        ("selection/totals.py", "candidates / HALF_SAMPLES, 1.0)", "1.0, 1.0)", "WRONG draws"),
        ("selection/scan.py", "0.5, -1.5)", "-0.5, -1.5)", "WRONG draws"),
        ("selection/draw.py", "logits + (mark - 1)", "logits", "WRONG output"),
        ("selection/draw.py", "end += tl.sum(count)", "end += tl.sum(count) - 9", "WRONG output"),
        ("common/block_indices.py", " + rarity * 2**RARITY_SHIFT", "", "WRONG draws"),
        (
            "selection/topk.py",
            "(bits & 0x7FFFFFFF) >> 1",
            "(~bits & 0x7FFFFFFF) >> 1",
            "WRONG blocks",
        ),
        ("cache/means.py", "sums / SIZE", "sums / (SIZE + 1)", "WRONG summaries"),
        (
            "selection/mean_scores.py",
            "(products * qk_scale - row_lse",
            "(-products * qk_scale - row_lse",
            "WRONG blocks",
        ),
        ("selection/prefill_scan.py", "total[None, :] - logit", "logit - total", "WRONG draws"),
        ("attention/attend.py", "tl.arange(0, ROWS)", "tl.arange(0, 3)", "FAILED"),
    ],
)
def test_a_kernel_made_wrong_fails(altered_kernels, file, old, new, report):
    altered_kernels(file, old, new)
    done = doctor(CHECKED_BY.get(file, DRAWING))
    assert done.returncode == 1
    assert report in done.stdout and "FAIL: 1 of 1" in done.stdout


@pytest.mark.host
def test_no_gpu_is_no_pass(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor"])
    assert "needs a GPU" in capsys.readouterr().err
