"""Every kernel compiles for MI300 and MI350. Nothing here runs on one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cross_compile import CASES

EXACT = {"write_kernel", "plan_kernel", "attend_kernel", "merge_kernel"}
SPARSE = EXACT | {"summarise_kernel", "scan_kernel", "topk_kernel"}
LDS_BYTES = {"gfx942": 64 * 1024, "gfx950": 160 * 1024}


@pytest.mark.parametrize("arch", LDS_BYTES)
def test_kernels_compile_within_lds_and_use_matrix_units(arch):
    script = Path(__file__).with_name("cross_compile.py")
    env = os.environ | {"TRITON_INTERPRET": "0", "NSA_ROCM_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, script, arch, *CASES], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    for case, options in CASES.items():
        names = {report["kernel"] for report in reports if report["case"] == case}
        assert names == (SPARSE if "sparse" in options else EXACT)
    for report in reports:
        assert report["code_bytes"] > 0
        assert report["lds"] <= LDS_BYTES[arch], report
        if report["kernel"] in ("attend_kernel", "scan_kernel"):
            assert report["mfma"] > 0, report
