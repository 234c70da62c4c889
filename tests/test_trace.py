"""--trace, on models whose reasons are known."""

import re
from pathlib import Path

import pytest
import torch
from PIL import Image

import sample
from config import CELLS, MASK
from extras import trace
from run_folder import load_run


@pytest.fixture
def shown(monkeypatch):
    """The words and maps of each row that is drawn."""
    rows = []
    real = trace._maps
    monkeypatch.setattr(trace, "_maps", lambda *args: rows.append(args[1:3]) or real(*args))
    return rows


def test_a_word_paints_the_cells_that_it_changes_and_no_others(tiny_run, shown):
    run = load_run(tiny_run, "cpu")

    def predict_cells(cells, text):
        logits = torch.zeros(len(cells), CELLS, 2)
        logits[:, 10, 0] = 20.0 * (text == run.vocabulary.ids["red"]).flatten(1).any(1)
        return logits[cells == MASK]

    run.transformer.predict_cells = predict_cells
    with trace.painting(run, []):
        sample.paint(run, ["a red circle", "red"])
    [(ids, maps)] = shown
    assert run.vocabulary.decode(ids.tolist()) == "a red circle"
    assert maps.nonzero().tolist() == [[1, 1, 2]] and maps.max() == pytest.approx(0.5)


def test_a_word_looks_where_it_was_read_and_the_history_lowers_it(tiny_run, photo, shown, capsys):
    def predict_words(redness, text):
        logits = torch.zeros(*text.shape, len(run.counts))
        logits[:, -1, 0, run.vocabulary.ids["red"]] = 20 * redness[:, 0, 0] * (text.shape[1] == 1)
        return logits[text == MASK]

    run = load_run(tiny_run, "cpu")
    run.read = lambda image: torch.full((1, CELLS, 1), image.getpixel((250, 5))[0] / 255)
    run.transformer.embed_features = lambda features: features
    run.transformer.predict_words = predict_words
    image = Image.new("RGB", (256, 256))
    image.paste("red", (224, 0, 256, 32))
    image.save(photo)
    trace.of_captions(run, photo, run.read(image), 2, [], 0)
    assert shown[0][1][0].nonzero().tolist() == [[0, 2]]  # the top right
    assert re.search(r"the history lowered: red 1.00→0.0\d\n", capsys.readouterr().err)


@pytest.mark.parametrize("flags", [[], ["--plain"], ["--text", "a circle", "a [MASK] circle"]])
def test_the_last_pass_is_the_caption_and_results_do_not_change(cli, tiny_run, photo, flags):
    command = ("sample", "--run", tiny_run, "--image", photo, "--steps", 3, *flags)
    traced = cli(*command, "--trace")
    assert re.findall("step 3: (.*\n)", traced.err) == cli(*command).out.splitlines(keepends=True)


@pytest.mark.parametrize("flags", [[], ["--box", 0, 0, 0.5, 0.5, "--text", "red", "--steps", 1]])
def test_an_edit_is_traced(cli, tiny_run, photo, flags):
    cli("sample", "--run", tiny_run, "--edit", photo, *flags, "--trace", "--out", "x.png")
    assert Path("x-trace.png").exists()
