from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

import figures
from config import MASK
from console import InputError
from files import fonts


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.delenv("THOUSAND_WORDS_FONT", raising=False)
    fonts.say_a_font_is_missing.cache_clear()


def box_of(colour, image):
    """Left, top, right and bottom of the pixels of one colour."""
    found = (np.array(image) == ImageColor.getrgb(colour)).all(axis=2)
    return Image.fromarray(found).getbbox()


def square(colour, width=64, height=64):
    return Image.new("RGB", (width, height), colour)


def test_a_sheet_fits_pictures_to_160_pixels_and_lines_up_its_columns():
    rows = [
        [square("red", 640, 320), ["a dog"], square("blue")],
        [square("lime", 10, 20), ["a much longer caption than that"] * 5, square("yellow")],
        [square("cyan", 5000, 1), []],
    ]
    sheet = figures.sheet(rows, ["photo", "captions", "painting"])
    red, blue, lime, yellow = (box_of(c, sheet) for c in ("red", "blue", "lime", "yellow"))
    sizes = [(right - left, bottom - top) for left, top, right, bottom in (red, blue, lime)]
    assert sizes == [(160, 80), (160, 160), (80, 160)]
    assert red[0] == lime[0] == box_of("cyan", sheet)[0]
    assert blue[0] == yellow[0] and blue[3] < yellow[1]


def test_a_heading_stands_over_its_column():
    sheet = figures.sheet([[square("red"), square("blue")]], ["", "Hill"])
    heading, picture = box_of("black", sheet), box_of("blue", sheet)
    assert heading[3] < picture[1] and abs(heading[0] - picture[0]) < 40


def test_a_title_stands_over_its_picture_and_leaves_it_whole():
    figure = figures.titled("Hill " * 30, square("red", 300, 50))
    left, top, right, bottom = box_of("red", figure)
    assert (right - left, bottom - top) == (300, 50)
    assert box_of("black", figure)[3] <= top


@pytest.mark.parametrize("text", ["a wide meadow " * 9, "w" * 90, "一只狗在跑" * 20, "วิ่งที่นี่" * 40])
def test_text_wraps_within_its_width_with_or_without_spaces(text):
    lines = figures.wrap(text, 300, indent="")
    assert len(lines) > 1 and "".join(lines) == text
    assert {line[0] for line in lines} <= set("awm一只狗在跑วงทน")  # no word or mark is cut off
    ink = np.array(figures.draw_lines(lines, 900).convert("L")) < 255
    assert ink[:, 200:300].any() and not ink[:, 302:].any()


def test_a_missing_font_is_said_once_with_the_way_to_supply_one(monkeypatch, capsys):
    monkeypatch.setattr(fonts, "SYSTEM_FONTS", ("no-such-font.ttf",))
    figures.text_box(["1.  A man's T-shirt,\n(red)!"])
    assert capsys.readouterr().err == ""
    figures.text_box(["一只狗", "नीली गेंद"])
    figures.text_box(["在跑"])
    [line] = capsys.readouterr().err.splitlines()
    assert "font is missing" in line and "THOUSAND_WORDS_FONT" in line


@pytest.mark.skipif(not fonts.is_installed("NotoSansCJK-Regular.ttc"), reason="needs Noto CJK")
def test_a_system_font_draws_what_pillows_cannot(capsys):
    assert figures.text_box(["1.  狗"]) != figures.text_box(["1.  猫"])  # two boxes would be equal
    assert capsys.readouterr().err == ""


def test_the_users_font_comes_first(monkeypatch, tmp_path):
    path = tmp_path / "mine.ttf"
    path.write_bytes(figures.FONT.font_bytes)
    monkeypatch.setenv("THOUSAND_WORDS_FONT", str(path))
    [(_, font)] = fonts.font_runs("a dog", 16)
    assert font.path == str(path)


def test_a_file_that_is_no_font_is_refused_by_name(monkeypatch):
    Path("notes.txt").write_text("nothing")
    monkeypatch.setenv("THOUSAND_WORDS_FONT", "notes.txt")
    with pytest.raises(InputError, match="notes.txt: not a font"):
        figures.text_box(["a dog"])


def test_the_papers_figure_runs_from_the_photo_to_the_painting():
    figure = figures.paper_figure(square("red"), ["Hill"], square("blue"))
    assert box_of("red", figure)[2] < box_of("black", figure)[0] < box_of("blue", figure)[0]


def test_masked_cells_are_grey():
    steps = torch.zeros(1, 64).long()
    steps[0, 1] = MASK
    strip = figures.filling_in(torch.zeros(1, 48), steps, torch.zeros(3, 8, 8))
    assert box_of("#808080", strip) == (16, 0, 32, 16)


def test_a_falling_loss_is_drawn_from_the_top_left_to_the_bottom_right():
    Path("gan.log.jsonl").write_text('{"step": 0, "loss": 9}\n{"step": 10, "loss": 1}\n')
    chart = figures.curves(Path("gan.log.jsonl"))
    ink = figures.INKS[0]
    assert box_of(ink, chart.crop((0, 0, 100, 256)))[:2] == pytest.approx((36, 24), abs=2)
    assert box_of(ink, chart.crop((0, 100, 400, 256)))[2:] == pytest.approx((290, 136), abs=2)
