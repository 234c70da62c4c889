"""--trace, on models whose reasons are known."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from config import CELLS, MASK

import pytest
import torch
from conftest import tuned
from PIL import Image
from stored import pins

import sample
from extras import editing, trace
from run_folder import load_run
from support.photos import open_photo
from support.prompts import encode_prompt


@pytest.fixture
def run(tiny_run):
    return load_run(tiny_run, "cpu")


def test_a_word_lights_the_cells_that_it_changes_and_no_others(run):
    red = run.vocabulary.ids["red"]

    def predict_cells(cells, text):
        logits = torch.zeros(len(cells), CELLS, 2)
        logits[:, 10, 0] = 20.0 * (text == red).flatten(1).any(1)
        return logits[cells == MASK]

    run = replace(run, transformer=SimpleNamespace(predict_cells=predict_cells))
    text = encode_prompt(run, ["a red circle", "red"])[0]
    ids, maps = trace.word_cells(run, text, torch.full((CELLS,), MASK))
    assert run.vocabulary.decode(ids.tolist()) == "a red circle"
    assert maps.nonzero().tolist() == [[1, 1, 2]]
    assert maps.max() == pytest.approx(0.5)


@pytest.mark.parametrize("seen_cells, place", [(4, [0, 1]), (64, [0, 2])])
def test_a_word_looks_at_the_region_that_it_was_read_from(run, seen_cells, place):
    def predict_words(features, text):
        logits = torch.zeros(*text.shape, 5)
        logits[:, -1, 1, 4] = features[:, 13, 0]  # the second word reads row 1, column 5
        return logits[text == MASK]

    run = replace(run, transformer=SimpleNamespace(predict_words=predict_words))
    features = torch.full((CELLS, 3), 100.0)
    start = torch.tensor([MASK, MASK])
    states = torch.tensor([[3, MASK], [3, 4]])
    history = start.expand(0, -1)
    maps = trace.word_regions(tuned(run, seen_cells=seen_cells), features, history, start, states)
    assert maps.nonzero().tolist() == [[1, *place]]


def test_the_history_lowers_the_word_that_the_model_avoids(run, photo, capsys):
    red = run.vocabulary.ids["red"]

    def predict_words(_, text):
        logits = torch.zeros(*text.shape, len(run.counts))
        logits[..., red] = 20.0 if text.shape[1] == 1 else -20.0
        return logits[text == MASK]

    model = SimpleNamespace(predict_words=predict_words, lengths=run.transformer.lengths, side=2)
    run = replace(run, transformer=model)
    features = torch.zeros(1, CELLS, 8)
    trace.of_captions(run, [], photo, features[0], sample.write_captions(run, features, n=2)[0])
    printed = capsys.readouterr().err
    assert "the history lowered: red 1.00 → 0.00\n" in printed
    assert "█red █red" in printed


def test_the_last_pass_is_the_caption_and_results_do_not_change(cli, tiny_run, photo):
    command = ("sample", "--run", tiny_run, "--image", photo)
    traced = cli(*command, "--trace", "--out", "why.png")
    assert traced.out == cli(*command).out
    last = re.findall(r"step 8 +(.*)", traced.err)
    assert [re.sub("[·░▒▓█]", "", line) for line in last] == traced.out.splitlines()
    assert "lost" in traced.err
    assert Image.open("why-trace.png").height > 5 * 8 * 20


def test_an_edit_shows_the_photos_own_tokens(cli, run, photo):
    printed = cli("sample", "--run", run.folder, "--edit", photo, "--trace", "--out", "x.png").err
    tokens = editing.photo_tokens(run, open_photo(photo))[0].tolist()
    assert list(map(int, printed.split()[-CELLS:])) == tokens
    assert Path("x-trace.png").exists()


@pytest.mark.parametrize("stored", ["format_1", "format_2/causal", "format_3/adamw"])
@pytest.mark.parametrize(
    "flags",
    [
        ["--image", "cache/scenes/0.png", "--n", 2],
        ["--image", "cache/scenes/0.png", "--text", "a circle", "a [MASK] circle"],
        ["--text", "a red circle", "--steps", 1],
        ["--edit", "cache/scenes/0.png", "--box", 0, 0, 0.5, 0.5, "--text", "red"],
    ],
)
def test_any_run_is_traced(cli, stored, flags):
    pins.lay_out(stored)
    assert "step 1" in cli("sample", "--run", stored, *flags, "--trace", "--out", "x.png").err
    assert Path("x-trace.png").exists()
