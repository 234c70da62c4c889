import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from PIL import Image

import scenes
from sample import InputError, _confidence, _fill_cells, _render, caption, load_run, paint
from text import MASK, Vocabulary


@pytest.fixture
def sample(cli, tiny_run):
    return lambda *args, **kwargs: cli("sample", "--run", tiny_run, *args, **kwargs)


@pytest.mark.parametrize("n", [1, 5, 8])
def test_a_photo_gets_n_different_captions(sample, photo, n):
    captions = sample("--image", photo, "--n", n).out.splitlines()
    assert len(set(captions)) == len(captions) == n
    assert all(text and "[" not in text for text in captions)


def test_captions_depend_on_the_photo_and_the_seed_and_not_on_the_batch(sample, own_photos):
    def captions(*args):
        lines = sample("--json", "--temperature", 1, "--image", *args).out.splitlines()
        return {Path(row["image"]).name: row["captions"] for row in map(json.loads, lines)}

    together = captions(own_photos)
    assert len(together) == 20
    assert captions("mine/7.jpg") == {"7.jpg": together["7.jpg"]}
    assert captions("mine/7.jpg", "--seed", 1) != {"7.jpg": together["7.jpg"]}


def test_suggestions_differ_from_a_given_caption(sample, photo):
    first = sample("--image", photo).out.splitlines()[0]
    assert first not in sample("--image", photo, "--text", first).out.splitlines()


def test_a_blank_is_filled_and_the_users_words_stay_as_typed(sample, photo, tiny_run):
    result = sample("--image", photo, "--text", "A [MASK] Zebra, at the [MASK] left")
    first, second = (result.out.split()[i] for i in (1, 5))
    assert result.out == f"A {first} Zebra, at the {second} left\n"
    assert {first, second} <= set(load_run(tiny_run).vocabulary.spelling)
    assert "does not know: zebra" in result.err


def test_a_trace_shows_every_step(sample, photo):
    result = sample("--image", photo, "--n", 1, "--steps", 3, "--trace")
    steps = result.err.splitlines()
    assert len(steps) == 3 and "_" in steps[0] and steps[2].endswith(result.out.strip())
    sample("--text", "a red circle", "--out", "x.png", "--steps", 3, "--trace")
    assert Image.open("x-trace.png").width // Image.open("x-trace.png").height == 4


def test_a_broken_photo_is_named_and_the_rest_are_captioned(sample, own_photos):
    Path("mine/3.jpg").write_bytes(b"nothing")
    result = sample(
        "--image", own_photos, "gone.jpg", "--json", fails="2 of 21 photos could not be read"
    )
    assert len(result.out.splitlines()) == 19
    assert "3.jpg: not a picture" in result.err and "gone.jpg" in result.err


def test_a_painting_depends_on_the_seed_unless_it_takes_the_arg_max(sample):
    def painted(*args):
        sample("--text", "a red circle", "a blue square", "--out", "x.png", *args)
        return Image.open("x.png").tobytes()

    assert painted() == painted() != painted("--seed", 1)
    candidates = painted("--n", 3) and Image.open("x.png").copy()
    assert candidates.crop((candidates.width - 32, 0, candidates.width, 32)).tobytes() == painted(
        "--seed", 2
    )


def test_commands_chain_and_agree_with_the_python_calls(sample, cli, tiny_run):
    scenes.draw(1).save(photo := Path("été 1.PNG"))
    Path("captions.jsonl").write_text(sample("--image", photo, "--json").out)
    sample("--text-file", "captions.jsonl", "--out", "painted")
    assert json.loads(cli("metrics", "--captions", "captions.jsonl", "--json").out)["images"] == 1
    run = load_run(tiny_run)
    captions = caption(run, Image.open(photo))
    assert captions == json.loads(Path("captions.jsonl").read_text())["captions"]
    assert paint(run, captions).tobytes() == Image.open("painted/été 1.png").tobytes()


def test_the_papers_figure_is_drawn_and_never_over_the_photo(sample, photo):
    sample("--image", photo, "--out", "figure.png")
    assert Image.open("figure.png").width > 3 * Image.open("figure.png").height
    sample("--image", photo, "--out", photo, fails="another file than that photo")


def test_two_photos_of_one_name_cannot_overwrite_each_others_painting(sample):
    Path("c.jsonl").write_text(
        '{"image": "a/x.jpg", "captions": ["a"]}\n{"image": "b/x.jpg", "captions": ["the"]}\n'
    )
    sample("--text-file", "c.jsonl", "--out", "painted", fails="would overwrite")


def test_paintings_replace_earlier_paintings_but_never_photos(sample, photo):
    Path("elsewhere").mkdir()
    Path("elsewhere/c.jsonl").write_text('{"image": "photo.png", "captions": ["a circle"]}')
    Path("elsewhere/deep").mkdir()
    before = shutil.copy(photo, "elsewhere/deep") and photo.read_bytes()
    sample("--text-file", "elsewhere/c.jsonl", "--out", "elsewhere/deep", fails="would overwrite")
    assert Path("elsewhere/deep/photo.png").read_bytes() == before
    for _ in range(2):
        sample("--text-file", "elsewhere/c.jsonl", "--out", "painted")
    shutil.copy(
        "painted/photo.png", "elsewhere"
    )  # a photo of the paintings' own size, beside its caption file
    sample("--text-file", "elsewhere/c.jsonl", "--out", "elsewhere", fails="would overwrite")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--text", " ", "--out", "x.png"], "has no words"),
        (["--text", *"abcdef", "--out", "x.png"], "one to 5 captions"),
        (["--text", "a circle"], "needs --out"),
        (["--text", "a circle", "--out", "x.txt"], "must be a file that ends in"),
        (["--text-file", "c.jsonl", "--out", "photo.png"], "needs a folder"),
        (["--image", "photo.png", "--n", "0"], "out of range"),
        (["--image", "photo.png", "--diversity", "nan"], "out of range"),
        (["--image", "photo.png", "--device", "abacus"], "--device abacus"),
        (["--image", "photo.png", "--text", "a " * 20 + "[MASK]"], "beyond"),
        ([], "give --image"),
    ],
)
def test_bad_arguments_get_one_line(sample, photo, args, cause):
    sample(*args, fails=cause)


def test_a_captioning_run_cannot_paint(cli, tiny_run):
    config = Path(shutil.copytree(tiny_run, "i2t"), "config.json")
    config.write_text(config.read_text().replace('"both"', '"i2t"'))
    cli("sample", "--run", "i2t", "--text", "a circle", "--out", "x.png", fails="cannot paint")


def test_plain_decoding_never_enters_the_file_of_aids(sample, photo, monkeypatch):
    monkeypatch.delattr("phrases._write_in_turn")
    monkeypatch.delattr("phrases._paint")
    assert len(sample("--image", photo, "--plain", "--out", "x.png").out.splitlines()) == 5


def test_a_blank_gets_a_whole_word_so_the_users_own_word_stays(tiny_run, photo):
    run = load_run(tiny_run, "cpu")
    spelling = {word: [word] for word in run.vocabulary.spelling}
    last = list(spelling)[-1]
    del spelling[last]
    run.vocabulary = Vocabulary(spelling | {"circles": ["circle", "##s"]})
    run.transformer.word_bias.data[-1] = 100
    filled = caption(run, Image.open(photo), given=["a circle [MASK]"])[0].split()
    assert filled[:2] == ["a", "circle"]
    assert filled[2] in spelling


def test_given_may_be_one_string_and_n_must_be_in_range(tiny_run, photo):
    run = load_run(tiny_run, "cpu")
    image = Image.open(photo)
    assert caption(run, image, given="a red circle") == caption(run, image, given=["a red circle"])
    for n in (0, 1001):
        with pytest.raises(InputError, match="from 1 to 1000 captions"):
            caption(run, image, n)


def test_a_folder_becomes_a_sheet_or_a_utf_8_file(sample):
    Path("two").mkdir()
    for name in ("été", "猫"):
        scenes.draw(len(name)).save(f"two/{name}.png")
    printed = sample("--image", "two", "--json", "--out", "captions.jsonl").out
    saved = Path("captions.jsonl").read_bytes().decode()
    assert "猫" in saved
    records = list(map(json.loads, saved.splitlines()))
    assert records == list(map(json.loads, printed.splitlines()))
    assert all(len(r["confidence"]) == 5 and 0 <= min(r["confidence"]) <= 1 for r in records)
    sample("--image", "two", "--out", "sheet.png")
    assert Image.open("sheet.png").height > 2 * 160


def test_captions_that_people_wrote_are_never_overwritten(sample, own_photos):
    sample("--image", own_photos, "--out", "mine/metadata.jsonl", fails="not a model's")


def test_confidence_is_high_for_words_that_the_photo_suggests(tiny_run):
    run = load_run(tiny_run, "cpu")
    run.transformer.word_bias.data[run.vocabulary.ids["red"]] = 50
    captions = [["red", "red blue", "blue"]]
    high, middle, low = _confidence(run, torch.rand(1, 64, 128), captions)[0].tolist()
    assert (high, low) == pytest.approx((1, 0), abs=1e-3)
    assert 0.2 < middle < 0.8


def test_an_edit_repaints_the_cells_that_the_box_touches_and_keeps_the_rest(sample, photo):
    with patch("sample._render", wraps=_render) as render:
        sample("--edit", photo, "--out", "kept.png")
        with patch("sample._fill_cells", wraps=_fill_cells) as fill:
            box = ["--box", 0.3, 0.5, 0.6, 1]
            sample("--edit", photo, *box, "--text", "a red circle", "--out", "edited.png")
    own, edited = (call.args[1].view(8, 8) for call in render.call_args_list)
    inside = torch.zeros(8, 8, dtype=torch.bool)
    inside[4:, 2:5] = True
    assert (fill.call_args.args[1].view(8, 8) == MASK).equal(inside)
    assert edited[~inside].equal(own[~inside])
    assert (edited != MASK).all()
    assert Image.open("kept.png").size == (2 * 32 + 2, 32)
    assert Image.open("edited.png").size == (32, 32)
    sample("--edit", photo, "--out", photo, fails="another file than that photo")


def test_one_seed_is_the_same_noise_for_every_prompt(tiny_run):
    run = load_run(tiny_run, "cpu")
    run.transformer.predict_cell.weight.data.zero_()  # so that noise alone chooses the cells
    assert paint(run, "a red circle").tobytes() == paint(run, "a blue circle").tobytes()


def test_size_enlarges_a_painting(sample):
    sample("--text", "a red circle", "--out", "x.png", "--size", 256)
    assert Image.open("x.png").size == (256, 256)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--edit", "photo.png", "--box", 0, 0, 1, 1], "all of --edit, --box and --text"),
        (["--edit", "photo.png", "--text", "a", "--box", 0.5, 0, 0.5, 1], "LEFT less than RIGHT"),
        (["--edit", "photo.png", "--text", "a", "--box", 0, 0, 64, 64], "out of range"),
        (["--text", "a", "--size", 5000], "out of range"),
        (["--text", "a", "--n", 1001], "out of range"),
        (["--text", "a", "--n", 100, "--size", 4000], "megapixels"),
    ],
)
def test_a_bad_box_or_a_size_past_the_limits_is_refused(sample, photo, args, cause):
    sample(*args, "--out", "x.png", fails=cause)
