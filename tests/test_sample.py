import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import scenes
from sample import caption, load_run, paint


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
