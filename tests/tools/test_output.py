"""The tables, progress and JSON files that all the tools share."""

import json
import os
import stat
import sys

import pytest

from nsa_backend._cli import main
from nsa_backend._tools.output import format_table, progress, write_json


def test_columns_fit_their_widest_cell():
    rows = [["name", "ms", "note"], ["a", 1234.5, ""]]
    assert format_table(rows) == "name  ms      note\na     1234.5"
    assert format_table(rows, ["<", ">"]) == "name      ms  note\na     1234.5"


def test_rows_formatted_one_at_a_time_line_up():
    rows, columns = [["name", "ms"], ["a", 1234.5]], ["<6", ">8"]
    assert "\n".join(format_table([row], columns) for row in rows) == format_table(rows, columns)


def test_a_table_ignores_the_terminal_and_takes_no_markup(monkeypatch):
    for name, value in {"TERM": "dumb", "COLUMNS": "20", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    cell = "[bold]:smile: " * 20 + "end"
    assert format_table([[cell, 1]]) == f"{cell}  1"


def test_a_cell_is_one_line_of_text():
    assert format_table([["é\x1b[2J\n\u202e", "日本"]]) == r"é\x1b[2J\n\u202e  日本"


def test_progress_in_a_log_is_a_line_for_each_quarter(capsys):
    assert list(progress("done", range(8), 8)) == list(range(8))
    assert capsys.readouterr() == ("", "".join(f"done: {n} of 8\n" for n in (2, 4, 6, 8)))


def test_progress_on_a_terminal_is_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(progress("done", range(8), 8)) == list(range(8))
    assert "8/8" in capsys.readouterr().err


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space")

    write_json(path := tmp_path / "a.json", [1])
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        write_json(path, [2])
    assert json.loads(path.read_text()) == [1] and list(tmp_path.iterdir()) == [path]


def test_links_and_special_files_are_not_replaced(tmp_path):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "target")
    write_json(link, [1])
    assert link.is_symlink() and json.loads(target.read_text()) == [1]

    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_json(pipe, [2])
        assert json.load(reader) == [2] and stat.S_ISFIFO(pipe.stat().st_mode)


def test_bench_does_not_write_over_the_tuning_table(tmp_path, monkeypatch, capsys):
    write_json(table := tmp_path / "table.json", {"format_version": 1, "entries": []})
    monkeypatch.setenv("NSA_ROCM_TUNING", str(table))
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--json", str(table)])
    assert "would overwrite the input" in capsys.readouterr().err
