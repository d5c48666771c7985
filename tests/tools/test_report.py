"""`nsa-rocm report`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from nsa_backend._cli import main
from nsa_backend._tools import report
from nsa_backend._triton import tuning

TABLE = Path(__file__).parents[1] / "data/released/tuning.json"


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "a-persons-name").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("NSA_ROCM_TUNING", str(shutil.copy(TABLE, home)))
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    tuning.user_table.cache_clear()
    yield home
    tuning.user_table.cache_clear()


@pytest.mark.slow
@pytest.mark.host
def test_a_failed_command_is_reported_beside_the_rest(home, monkeypatch, capsys):
    """Without a GPU, one check of `doctor` passes in the interpreter, and `bench` cannot run."""
    monkeypatch.setenv("NSA_ROCM_INTERPRET", "1")
    run_tool = report._run_tool
    monkeypatch.setattr(
        report,
        "_run_tool",
        lambda name, *rest: run_tool(name, *rest or ("--only", "decode-h64-bf16-r32")),
    )
    file = home / "report.json"
    assert main(["report", "--json", str(file)]) == 1
    assert "bench failed" in capsys.readouterr().out

    found = json.loads(text := file.read_text())
    assert found["versions"]["torch"] == torch.__version__
    assert len(found["tuning_table"]["entries"]) == len(json.loads(TABLE.read_text())["entries"])
    assert found["doctor"]["exit_code"] == 0 and found["doctor"]["output"][-1].startswith("PASS")
    assert found["bench"]["results"] is None and "needs a GPU" in found["bench"]["errors"][-1]
    assert "a-secret" not in text and home.name not in text


def test_the_rows_before_a_crash_are_kept_with_no_home_folder(home, monkeypatch):
    def crashing(name, *rest):
        if name == "bench":
            Path(rest[1]).write_text(json.dumps({"rows": [{"failures": f"no {home}/lib.so"}]}))
        return {"exit_code": -11 * (name == "bench")}

    monkeypatch.setattr(report, "_run_tool", crashing)
    file = home / "report.json"
    assert main(["report", "--json", str(file)]) == 1
    results = {"rows": [{"failures": "no ~/lib.so"}]}
    assert json.loads(file.read_text())["bench"] == {"exit_code": -11, "results": results}


@pytest.mark.parametrize(
    ("name", "message"), [("no/report.json", "cannot write"), (TABLE.name, "would overwrite")]
)
def test_a_bad_path_is_refused_before_any_work(home, capsys, name, message):
    with pytest.raises(SystemExit, match="2"):
        main(["report", "--json", str(home / name)])
    errors = capsys.readouterr().err
    assert message in errors and "Running" not in errors
