from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from conftest import ROOT, tuned
from PIL import Image

import sample
import scenes
from config import MASK
from edit import close_up, paste_box, photo_tokens
from run_folder import save_run
from sample import load_run, paint_batch, repaint

WHITE = Image.new("RGB", (128, 128), "white")
BLACK = Image.new("RGB", (300, 200), "black")


@pytest.fixture
def run(tiny_run):
    return load_run(tiny_run, "cpu")


@pytest.fixture
def speckled():
    """A photo that any blur would change."""
    pixels = np.random.default_rng(0).integers(256, size=(90, 150, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("speckled.png")
    return Image.fromarray(pixels)


def test_the_cells_that_the_box_touches_are_painted_and_the_rest_stay(run, speckled):
    with patch("sample.paint_batch", wraps=paint_batch) as painting:
        steps, _ = repaint(run, speckled, (0.3, 0.5, 0.6, 1), ["a red circle"], seed=0)
    inside = torch.zeros(8, 8, dtype=torch.bool)
    inside[4:, 2:5] = True
    assert (painting.call_args.args[1].view(8, 8) == MASK).equal(inside)
    assert steps[-1].view(8, 8)[~inside].equal(photo_tokens(run, speckled).view(8, 8)[~inside])
    assert (steps[-1] != MASK).all()


def test_in_a_close_up_the_box_is_most_of_the_picture_and_a_rim_stays(run, speckled):
    with patch("sample.paint_batch", wraps=paint_batch) as painting:
        steps, _ = repaint(tuned(run, close_up=0.7), speckled, (0.25, 0.5, 0.5, 1), ["a circle"], 0)
    inside = torch.zeros(8, 8, dtype=torch.bool)
    inside[1:, 1:7] = True  # at the photo's edge there is no rim
    assert (painting.call_args.args[1].view(8, 8) == MASK).equal(inside)
    around = photo_tokens(run, speckled.crop((29, 35, 84, 90)))  # 3/14 of the box further
    assert steps[-1].view(8, 8)[~inside].equal(around.view(8, 8)[~inside])


@pytest.mark.parametrize(("zoom", "guidance"), [(0.0, 1.5), (0.7, 3.0)])
def test_a_close_up_alone_is_painted_at_twice_the_guidance(run, speckled, zoom, guidance):
    editor = tuned(run, close_up=zoom, guidance=1.5)
    with patch("sample.paint_batch", wraps=paint_batch) as painting:
        repaint(editor, speckled, (0.25, 0.5, 0.5, 1), ["a circle"], 0)
    assert painting.call_args.args[0].config.guidance == guidance


def test_a_close_up_goes_back_where_it_came_from(run):
    run = tuned(run, close_up=0.7)
    photo = scenes.draw(0).resize((256, 256))
    box = (0.1, 0.55, 0.45, 0.9)
    part = close_up(run, photo, box)[0].resize(photo.size)
    back, turned = (paste_box(run, each, photo, box) for each in (part, part.rotate(90)))
    errors = [np.abs(np.array(x, float) - np.array(photo)).mean() for x in (back, turned)]
    assert errors[0] < errors[1] / 10


def test_a_close_up_of_less_than_a_pixel_leaves_the_photo_as_it_was(run, speckled):
    run = tuned(run, close_up=0.7)
    box = (0.5, 0.5, 0.5001, 0.5001)
    steps, _ = repaint(run, speckled, box, ["a red circle"], seed=0)
    assert (steps[-1] != MASK).all()
    assert paste_box(run, WHITE, speckled, box).tobytes() == speckled.resize(WHITE.size).tobytes()


@pytest.mark.parametrize(
    ("flags", "size"), [([], 32), (["--size", 333], 333), (["--size", 20], 20)]
)
@pytest.mark.parametrize("zoom", [0.0, 0.7])
def test_outside_the_box_every_pixel_is_the_photos(cli, run, speckled, flags, size, zoom):
    save_run(tuned(run, close_up=zoom), Path("editor"))
    edit = ["--edit", "speckled.png", "--box", 0.31, 0.22, 0.77, 0.68, "--text", "a red circle"]
    cli("sample", "--run", "editor", *edit, "--out", "x.png", *flags)
    changed = (np.array(Image.open("x.png")) != np.array(speckled.resize((size, size)))).any(2)
    rows, columns = changed.nonzero()
    assert 0 <= columns.min() - 0.31 * size < 1 and 0 <= 0.77 * size - (columns.max() + 1) < 1
    assert 0 <= rows.min() - 0.22 * size < 1 and 0 <= 0.68 * size - (rows.max() + 1) < 1


def test_the_seam_is_soft_and_lies_inside_the_box(run):
    grey = np.array(paste_box(run, WHITE, BLACK, (0.25, 0.25, 0.75, 0.75)))[..., 0]
    seam = [51, 102, 153, 204]  # 128 / 32 pixels, in equal steps
    expected = [0] * 32 + seam + [255] * 56 + seam[::-1] + [0] * 32
    assert grey[64].tolist() == grey[:, 64].tolist() == expected


def test_nothing_fades_where_the_box_meets_the_photos_edge(run):
    grey = np.array(paste_box(run, WHITE, BLACK, (0, 0.5, 1, 1)))[..., 0]
    assert (grey[68:] == 255).all() and (grey[:64] == 0).all()
    assert paste_box(run, WHITE, BLACK, (0, 0, 1, 1)).tobytes() == WHITE.tobytes()


def test_the_middle_of_a_small_box_is_all_painting(run):
    box = (0.5, 0.5, 0.5 + 4 / 128, 0.5 + 4 / 128)
    grey = np.array(paste_box(run, WHITE, BLACK, box))[..., 0]
    assert grey[65, 63:69].tolist() == [0, 128, 255, 255, 128, 0]


def test_an_older_runs_edit_is_the_generators_whole_picture():
    older = load_run(ROOT / "pretrained" / "resnet", "cpu")
    assert sample.paste_box(older, WHITE, BLACK, (0, 0.5, 1, 1)).tobytes() == WHITE.tobytes()


def test_without_a_box_the_photo_stands_beside_its_tokens(cli, tiny_run, speckled):
    cli("sample", "--run", tiny_run, "--edit", "speckled.png", "--out", "x.png")
    both = Image.open("x.png")
    assert both.size == (32 + 2 + 32, 32)
    assert both.crop((0, 0, 32, 32)).tobytes() == speckled.resize((32, 32)).tobytes()
