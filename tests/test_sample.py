"""sample.py's command line: what it prints, what it writes, and what it refuses."""

import json
import os
import shlex
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from conftest import contents
from PIL import Image

from run_folder import load_run
from sample import caption, caption_all, paint

pytestmark = pytest.mark.usefixtures("quick_resnets")
PAINT = ["--text", "a red circle"]


@pytest.fixture
def sample(cli, tiny_run):
    return partial(cli, "sample", "--run", tiny_run, "--device", "cpu")


def test_each_photo_is_captioned_as_if_alone_and_a_broken_one_is_named(sample, own_photos):
    Path("mine/3.jpg").write_bytes(b"nothing")
    flags = ["--json", "--n", 2, "--temperature", 1, "--image"]
    result = sample(*flags, own_photos, "gone.jpg", fails="2 of 21 photos")
    assert "3.jpg" in result.err and "gone.jpg" in result.err
    assert [len(json.loads(line)["captions"]) for line in result.out.splitlines()] == [2] * 19
    assert sample(*flags, "mine/7.jpg").out in result.out
    assert sample(*flags, "mine/7.jpg", "--seed", 1).out not in result.out


def test_commands_chain_and_agree_with_the_python_calls(sample, tiny_run, photo):
    run = load_run(tiny_run, "cpu")
    photo = photo.rename("猫 1.PNG")
    printed = json.loads(sample("--image", photo, "--json", "--out", "ours.jsonl").out)
    saved = Path("ours.jsonl").read_text("utf-8")
    assert "猫" in saved and json.loads(saved) == printed
    assert printed["captions"] == caption(run, photo) and len(printed["confidence"]) == 5
    assert sample("--text-file", "ours.jsonl", "--out", "painted").out == "painted/猫 1.png\n"
    sample(*PAINT, "--out", "x.png", "--seed", 4, "--n", 2)
    both = Image.open("x.png")
    first, second = (both.crop((x, 0, x + 32, 32)) for x in (0, both.width - 32))
    assert first == paint(run, PAINT[1], seed=4) != second == paint(run, PAINT[1], seed=5)


@pytest.mark.parametrize(("best", "is_noted"), [(0.01, True), (0.9, False)])
def test_a_photo_with_no_confident_caption_gets_a_note(sample, photo, best, is_noted):
    with patch("extras.confidence.confidence_of", return_value=[[0.0, best]]):
        assert ("photo.png" in sample("--image", photo, "--n", 2).err) == is_noted


def test_a_line_has_noise_of_its_own_by_its_name_and_the_seed(sample):
    def painted(names, *flags):
        Path("c.csv").write_text("image,caption\n" + "".join(f"{x}.jpg,circle\n" for x in names))
        printed = sample("--text-file", "c.csv", "--out", "painted", *flags).out
        return [Path(line).read_bytes() for line in printed.splitlines()]

    a, b, c = painted("abc")
    assert a != b != c and painted("cb") == [c, b] != painted("cb", "--seed", 1)


@pytest.mark.parametrize(
    ("mode", "out", "most"), [("RGB", "x.png", 0), ("RGBA", "x.png", 0), ("RGB", "x.jpg", 5)]
)
def test_an_edit_keeps_the_photo_outside_its_box(sample, mode, out, most):
    """Any blur would change these speckles. A JPEG at quality 75 moves some by over 100 levels."""
    speckles = np.random.default_rng(0).integers(256, size=(80, 160, len(mode)), dtype="u1")
    Image.fromarray(speckles).save("in.png")
    sample("--edit", "in.png", "--box", 0.25, 0.2, 0.75, 0.6, *PAINT, "--out", out)
    rows, columns, _ = (abs(np.array(Image.open(out), dtype=int) - speckles) > most).nonzero()
    assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == (40, 16, 120, 48)


def test_size_is_the_longer_side_and_without_a_box_the_photo_is_beside_its_tokens(sample, photo):
    Image.open(photo).resize((150, 90)).save(photo)
    sample("--edit", photo, "--box", 0, 0, 1, 0.5, *PAINT, "--size", 50, "--out", "edit.png")
    sample(*PAINT, "--size", 50, "--out", "painting.png")
    sample("--edit", photo, "--out", "tokens.png")
    sizes = [Image.open(f"{name}.png").size for name in ("edit", "painting", "tokens")]
    assert sizes == [(50, 30), (50, 50), (32 + 2 + 32, 32)]
    assert Image.open("tokens.png").crop((0, 0, 32, 32)) == Image.open(photo).resize((32, 32))


def test_no_name_or_caption_steers_the_terminal(sample, photo):
    escape = "\x1b]0;title\x07\x9b"  # would retitle a terminal's window, and begin another command
    name = shutil.copy(photo, f"x{escape}.png")
    for args in (
        ["--image", name, photo],
        ["--image", photo, "--text", f"a [MASK] {escape}"],
        [*PAINT, "--out", name],
    ):
        printed = "".join(sample(*args)[:2])
        assert "\\u001b]0;title" in printed and printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "--image"),
        ("--text a", "--out"),
        ("--text ? --out x.png", "no words"),
        ("--text 'красный круг' --out x.png", "knows no word"),
        ("--text 'a [MASK]' --out x.png", "[MASK]"),
        ("--text a a a a a a --out x.png", "one to 5"),
        ("--text a --out x.txt", ".png"),
        ("--text a --out photo.png/x.png", "photo.png"),
        ("--image photo.png --n 0", "out of range"),
        ("--image photo.png --text " + "a," * 20 + "[MASK]", "beyond"),
        ("--image photo.png --out link.png", "an input"),
        ("--edit link.png --out photo.png", "an input"),
        ("--edit photo.png --out new/../photo.png", "an input"),
        ("--edit photo.png --out x.png --box 0 0 1 1", "--text"),
        ("--edit photo.png --out x.png --text a --box 0.5 0 0.5 1", "LEFT"),
        ("--edit photo.png --out x.png --text a --box 0 0 64 64", "out of range"),
    ],
)
def test_bad_arguments_get_one_line_and_change_no_file(sample, photo, line, cause):
    os.link(photo, "link.png")
    before = contents()
    sample(*shlex.split(line), fails=cause)
    assert contents() == before


def test_a_file_in_the_way_is_backed_up_unless_it_is_empty_or_the_same(sample):
    Path("x.png").touch()
    versions = []
    for seed in (0, 1, 1, 2):
        err = sample(*PAINT, "--seed", seed, "--out", "x.png").err
        versions.append(Path("x.png").read_bytes())
    kept = {path.name: content for path, content in contents().items()}
    assert kept == {"x.png.~1~": versions[0], "x.png.~2~": versions[1], "x.png": versions[3]}
    assert "x.png.~2~" in err


def test_lines_are_written_as_they_come_and_the_earlier_result_is_kept(sample, own_photos):
    Path("ours.jsonl").write_text("earlier")
    on_disk = []

    def until_the_third(*args):
        on_disk.append(len(Path("ours.jsonl").read_text().splitlines()))
        if len(on_disk) == 3:
            raise KeyboardInterrupt
        return caption_all(*args)

    stopping = patch.multiple("sample", BATCH=2, caption_all=until_the_third)
    with stopping, pytest.raises(SystemExit, match="130"):
        sample("--image", own_photos, "--out", "ours.jsonl")
    assert on_disk == [0, 2, 4] and len(Path("ours.jsonl").read_text().splitlines()) == 4
    assert Path("ours.jsonl.~1~").read_text() == "earlier"


def test_a_sheet_in_the_album_is_not_one_of_its_photos(sample, photo):
    flags = ["--image", ".", "--json", "--out", "sheet.png"]
    assert sample(*flags).out == sample(*flags).out
    assert sorted(os.listdir()) == ["photo.png", "sheet.png"]
