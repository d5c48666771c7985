"""The user's text, however it was saved."""

import pytest

from nsa_backend._tools.text import read_text

FRENCH = "Le maître d'hôtel a servi un café très sucré à côté de la fenêtre.\nOù est le garçon ?\n"
RUSSIAN = "Мы вышли из порта на рассвете, и ветер был слабым.\nДнём команда чинила сети.\n"
JAPANESE = "私たちは夜明けに港を出ました。風は弱く、\n乗組員は網を直していました。\n"


@pytest.mark.parametrize(
    ("text", "encoding", "newline"),
    [
        (FRENCH, "utf-8", "\n"),
        (FRENCH, "utf-8-sig", "\r\n"),
        (FRENCH, "utf-16", "\r\n"),
        (FRENCH, "utf-16-be", "\r"),
        (FRENCH, "utf-32", "\n"),
        (RUSSIAN, "utf-16", "\r\n"),
        (JAPANESE, "utf-8", "\r\n"),
    ],
    ids=lambda value: ascii(value[:9]),
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, text, encoding, newline):
    (file := tmp_path / "text").write_text(text * 20, encoding=encoding, newline=newline)
    assert read_text(file).content == read_text(file, encoding).content == (text * 20).strip()


@pytest.mark.parametrize("repeats", [1, 2, 200])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [("£5, naïve", "cp1252"), (FRENCH, "cp1252"), (RUSSIAN, "cp1251"), (JAPANESE, "shift_jis")],
    ids=lambda value: ascii(value[:9]),
)
def test_no_code_page_is_guessed(tmp_path, text, encoding, repeats):
    (file := tmp_path / "text").write_text(text * repeats, encoding=encoding, newline="\r\n")
    with pytest.raises(ValueError, match="give --encoding"):
        read_text(file)
    assert read_text(file, encoding).content == (text * repeats).strip()
