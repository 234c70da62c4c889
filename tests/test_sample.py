import cProfile
import json
import pstats
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT
from PIL import Image

import scenes
from confidence import confidence_of
from files import open_photo, to_image, to_pixels
from sample import (
    InputError,
    caption,
    caption_files,
    load_run,
    name_key,
    paint,
    paint_file,
    paint_steps,
    paint_text,
)
from text import Vocabulary

ESCAPE = "\x1b]0;title\x07\x9b"  # would retitle a terminal's window, and begin another command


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
    _, picture = paint_steps(run, captions, seed=0, key=name_key("été 1.PNG"))
    assert to_image(picture).tobytes() == Image.open("painted/été 1.png").tobytes()
    sample("--text", *captions, "--out", "x.png")
    assert paint(run, captions).tobytes() == Image.open("x.png").tobytes()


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


def test_a_folder_becomes_a_sheet_or_a_utf_8_file(sample, tiny_run):
    Path("two").mkdir()
    for name in ("été", "猫"):
        scenes.draw(len(name)).save(f"two/{name}.png")
    printed = sample("--image", "two", "--json", "--out", "captions.jsonl").out
    saved = Path("captions.jsonl").read_bytes().decode()
    assert "猫" in saved
    records = list(map(json.loads, saved.splitlines()))
    assert records == list(map(json.loads, printed.splitlines()))
    run = load_run(tiny_run, "cpu")
    for record in records:
        features = run.backbone.grid(to_pixels(open_photo(record["image"]), 64)[None]).float()
        expected = confidence_of(run, features, [record["captions"]])[0].tolist()
        assert record["confidence"] == pytest.approx(expected, abs=0.006)
        assert len(expected) == 5 and all(0 < value <= 1 for value in expected)
    sample("--image", "two", "--out", "sheet.png")
    assert Image.open("sheet.png").height > 2 * 160


def test_captions_that_people_wrote_are_never_overwritten(sample, own_photos):
    sample("--image", own_photos, "--out", "mine/metadata.jsonl", fails="not a model's")


def test_confidence_is_high_for_words_that_the_photo_suggests(tiny_run):
    run = load_run(tiny_run, "cpu")
    run.transformer.word_bias.data[run.vocabulary.ids["red"]] = 50
    captions = [["red", "red blue", "blue"]]
    high, middle, low = confidence_of(run, torch.rand(1, 64, 128), captions)[0].tolist()
    assert (high, low) == pytest.approx((1, 0), abs=1e-3)
    assert 0.2 < middle < 0.8


def test_confidence_of_a_case_worked_by_hand(tiny_run):
    run = load_run(tiny_run, "cpu")
    red, blue = (run.vocabulary.ids[word] for word in ("red", "blue"))
    run.transformer.lengths[0] = 8
    p = torch.zeros(8, len(run.vocabulary.tokens))
    p[:, red] = 0.95  # expected 7.6 times in eight blanks, which counts as once
    p[:, blue] = 0.05  # expected 0.4 times
    run.transformer.predict_words = lambda *_: p.log()
    run.phrases.frequency[[red, blue]] = np.exp([-1, -2])  # so their weights are 1 and 4
    confidence = confidence_of(run, torch.zeros(1, 64, 128), [["red", "blue", "red blue", "zebra"]])
    assert confidence[0].tolist() == pytest.approx([1, 0.4, (1 + 4 * 0.4) / 5, 0])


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


def test_caption_takes_a_path_as_well_as_an_image(tiny_run, photo):
    run = load_run(tiny_run, "cpu")
    assert caption(run, photo) == caption(run, str(photo)) == caption(run, Image.open(photo))


@pytest.mark.parametrize("image", [None, 7, b"photo.png", np.zeros((8, 8, 3)), ["photo.png"]])
def test_caption_refuses_what_is_no_photo(tiny_run, photo, image):
    with pytest.raises(InputError, match=f"a path or a Pillow image, not {type(image).__name__}"):
        caption(load_run(tiny_run, "cpu"), image)


def test_caption_refuses_a_damaged_or_missing_photo(tiny_run, photo):
    run = load_run(tiny_run, "cpu")
    Path("cut.png").write_bytes(photo.read_bytes()[:200])
    for name in ("cut.png", "gone.png", "."):
        with pytest.raises(InputError, match=f"{name}: "):
            caption(run, name)
    with Image.open("cut.png") as image, pytest.raises(InputError, match="truncated"):
        caption(run, image)


def test_unknown_words_are_named_once_by_a_call_or_a_command(sample, tiny_run, photo, capsys):
    run = load_run(tiny_run, "cpu")
    said = "words that this model does not know: zebra\n"
    capsys.readouterr()
    paint(run, "a red zebra")
    assert capsys.readouterr().err == said
    caption(run, photo, given="a red zebra")
    assert capsys.readouterr().err == said
    assert sample("--text", "a red zebra", "--n", 2, "--out", "x.png").err == said
    figure = sample("--image", photo, "--text", "a [MASK] zebra", "--out", "x.png")
    assert figure.err == said + "wrote x.png\n"


def paint_lines(sample, names, *flags):
    """Each name's painting, of one and the same prompt."""
    rows = [json.dumps({"image": f"{name}.jpg", "captions": ["a red circle"]}) for name in names]
    Path("c.jsonl").write_text("\n".join(rows))
    sample("--text-file", "c.jsonl", "--out", "painted", *flags)
    return {name: Image.open(f"painted/{name}.png").tobytes() for name in names}


def test_a_line_has_noise_of_its_own_by_its_name_and_the_seed(sample):
    together = paint_lines(sample, "abc")
    assert len(set(together.values())) == 3
    assert paint_lines(sample, "cba") == together
    assert paint_lines(sample, "b")["b"] == together["b"]
    assert paint_lines(sample, "b", "--seed", 1)["b"] != together["b"]


def test_the_lines_of_an_older_run_share_their_noise(cli, tiny_run):
    def older(*args):
        return cli("sample", "--run", ROOT / "pretrained" / "resnet", *args)

    painted = paint_lines(older, "ab")
    older("--text", "a red circle", "--out", "x.png")
    assert painted["a"] == painted["b"] == Image.open("x.png").tobytes()


def test_repeated_flags_add_up(sample, photo):
    shutil.copy(photo, "other.png")
    lines = sample("--image", photo, "--image", "other.png", "--json").out.splitlines()
    assert [json.loads(line)["image"] for line in lines] == ["photo.png", "other.png"]
    filled = sample("--image", photo, "--text", "one [MASK]", "--text", "two [MASK]").out
    assert [line.split()[0] for line in filled.splitlines()] == ["one", "two"]


def test_no_name_or_caption_steers_the_terminal(sample, photo):
    name = f"x{ESCAPE}.png"
    shutil.copy(photo, name)
    Path("c.jsonl").write_text(json.dumps({"image": f"y{ESCAPE}.jpg", "captions": ["a circle"]}))
    for args in (
        ["--image", name, photo],
        ["--image", name, "--json"],
        ["--image", photo, "--text", f"a [MASK] {ESCAPE}"],
        ["--image", photo, "--out", f"figure{ESCAPE}.png"],
        ["--text", "a circle", "--trace", "--out", f"painting{ESCAPE}.png"],
        ["--text-file", "c.jsonl", "--out", "painted"],
    ):
        printed = "".join(sample(*args)[:2])
        assert "\\u001b]0;title" in printed and printed.replace("\n", "").isprintable(), args


def test_the_commands_take_a_namespace_of_the_first_release(tiny_run, photo, capsys):
    run = load_run(tiny_run, "cpu")
    flags = {"image": None, "text": [], "text_file": None, "out": None, "n": None, "seed": 0}
    flags |= {"trace": False, "json": True}
    capsys.readouterr()
    caption_files(run, Namespace(**flags | {"image": [photo]}))
    Path("c.jsonl").write_text(capsys.readouterr().out)
    paint_file(run, Namespace(**flags | {"text_file": Path("c.jsonl"), "out": Path("painted")}))
    paint_text(run, Namespace(**flags | {"text": ["a circle"], "out": Path("x.png")}))
    assert Image.open("painted/photo.png").size == Image.open("x.png").size == (32, 32)


def test_a_new_run_calls_nothing_of_older(sample, cli, tiny_run, photo):
    Path("c.jsonl").write_text('{"image": "a.jpg", "captions": ["a circle"]}')
    with cProfile.Profile() as profile:
        sample("--image", photo, "--out", "x.png")
        sample("--text-file", "c.jsonl", "--out", "painted")
        sample("--edit", photo, "--box", 0, 0.5, 1, 1, "--text", "a circle", "--out", "x.png")
        cli("evaluate", "--run", tiny_run, "--limit", 2)
    called = {Path(file) for file, _, _ in pstats.Stats(profile).stats}
    assert ROOT / "decode.py" in called
    assert [file for file in called if file.parent == ROOT / "older"] == []
