"""The table and the plot of `nsa-rocm throughput`, and `--redraw` of its saved results."""

import os

import pytest

from nsa_backend._cli import main
from nsa_backend._tools.throughput.plot import draw
from nsa_backend._tools.throughput.report import Report
from tools.fake_sweep import sweep


def test_the_table_and_plot_give_speed_over_the_baselines(fake, saved, capsys):
    assert sweep("8k,64k:16:1", "1k:1:4") == 0
    assert fake.events[:5] == [
        "start BASE",
        *(f"BASE {p}:1" for p in ("8k:8", "8k:16", "32k:8", "64k:16")),
    ]
    table = capsys.readouterr().out.splitlines()[:-1]
    rows = [" ".join(line.split()) for line in table]
    assert rows[3] == "8k:16:1 decode 100.00 4.00x 10.00 4.00x 10.00 4.00x 100.00 4.00x 0"
    assert rows[8] == "1k:1:4 exact 500.00 0.80x - - 2.00 0.80x - - 0"

    saved.with_suffix(".png").unlink()
    assert main(["throughput", "--redraw", str(saved)]) == 0
    assert capsys.readouterr().out.splitlines()[:-1] == table
    assert saved.with_suffix(".png").exists()
    panels = draw(Report.read(saved), saved.with_suffix(".png")).axes
    assert [list(line.get_ydata()) for line in panels[0].lines] == [[400] * 2, [500] * 2, [100] * 2]
    assert {text.get_text().strip() for text in panels[0].texts} == {"0.80x", "4.00x"}
    assert [bar.get_height() for bar in panels[-1].patches] == [2.5, 2, 10]


def test_the_users_text_stays_text(fake, saved, capsys):
    assert sweep("1k:16:1") == 0
    text = saved.read_text().replace("BASE", "$_$\\u001b[2J\\ud800")
    saved.write_text(text.replace("llama-8b-shape", "a$_$b"))
    assert main(["throughput", "--redraw", saved.name]) == 0
    assert r"$_$\x1b[2J\ud800" in capsys.readouterr().out
    title = draw(Report.read(saved), saved.with_suffix(".png")).texts[0]
    assert title.get_text().startswith("a$_$b on GPU") and not title.get_parse_math()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_plot_never_replaces_its_results(fake, saved, tmp_path, capsys, link):
    assert sweep("1k:16:1") == 0
    (plot := tmp_path / "x.png").write_text(text := saved.read_text())
    if link:
        link(plot, tmp_path / "x.json")
    with pytest.raises(SystemExit, match="2"):
        main(["throughput", "--redraw", "x.json" if link else "x.png"])
    assert "would overwrite the input" in capsys.readouterr().err and plot.read_text() == text


def test_a_huge_report_is_not_read(saved):
    with saved.open("wb") as file:
        file.truncate(4 << 30)  # which takes no room
    with pytest.raises(ValueError, match="over the limit of 16 MiB"):
        Report.read(saved)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 2}', "format_version is 2"),
        ('{"format_version": 1}', "missing required field `model`"),
        ("[1]", "Expected `object`"),
        ('{"format_ver', "cannot use the throughput report"),
        pytest.param("[" * 100_000, "cannot use the throughput report", id="nested"),
    ],
)
def test_another_file_is_not_redrawn(saved, capsys, text, message):
    saved.write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["throughput", "--redraw", str(saved)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"preemptions"', '"other"', "missing required field `preemptions`"),
        ("400.0", '"fast"', "first_token_ms"),
        ("400.0", "NaN", "first_token_ms"),
        ("1024", "0", "under 1"),
    ],
)
def test_a_damaged_row_is_named(fake, saved, old, new, message):
    assert sweep("1k:16:1") == 0
    saved.write_text(saved.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        Report.read(saved)
