"""No command replaces what is not its own to replace, and each finds that out before its work."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

import scenes

PAINT = ["--text", "a red circle"]
EDIT = ["--box", 0, 0, 1, 1, *PAINT]


@pytest.fixture
def sample(cli, tiny_run):
    return lambda *args: cli("sample", "--run", tiny_run, *args)


@pytest.fixture
def evaluate(cli, tiny_run):
    return lambda *args: cli("evaluate", "--run", tiny_run, "--task", "i2t", "--limit", 2, *args)


@pytest.fixture
def refused(cli, tiny_run, monkeypatch):
    """The command ends in one line, before any photo is read or painted, and changes no file."""

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def run(script, *args, cause):
        before = contents()
        with monkeypatch.context() as patched:
            for work in ("sample.write", "sample.render", "evaluate.measure"):
                patched.setattr(work, lambda *_: pytest.fail("the work has begun"))
            cli(script, "--run", tiny_run, *args, fails=cause)
        assert before == contents()

    return run


def write_lines(path, *names):
    rows = [{"image": name, "captions": ["a red circle"], "split": "test"} for name in names]
    Path(path).write_text("\n".join(map(json.dumps, rows)))


def test_a_photo_of_a_paintings_size_is_not_taken_for_one(refused):
    Path("d/images").mkdir(parents=True)
    Image.new("RGB", (32, 32), "red").save("d/images/1.png")
    write_lines("c.jsonl", "0.png", "1.png")
    refused("sample", "--text-file", "c.jsonl", "--out", "d/images", cause="d/images/1.png: ")


def test_a_painting_is_replaced_whatever_its_size_until_someone_changes_it(sample, refused):
    write_lines("c.jsonl", "a.jpg")
    paint = ["--text-file", "c.jsonl", "--out", "painted"]
    sample(*paint, "--size", 50)
    sample(*paint)
    assert Image.open("painted/a.png").size == (32, 32)
    Image.open("painted/a.png").rotate(90).save("painted/a.png")
    refused("sample", *paint, cause="not as we left it")


def test_a_painting_kept_under_another_name_is_the_users(sample, refused):
    write_lines("c.jsonl", "a.jpg")
    sample("--text-file", "c.jsonl", "--out", "painted")
    shutil.copy("painted/a.png", "painted/best.png")
    write_lines("c.jsonl", "best.jpg")
    refused("sample", "--text-file", "c.jsonl", "--out", "painted", cause="not as we left it")


@pytest.mark.parametrize("source", ["painted/metadata.jsonl", "painted"])
def test_paintings_that_have_become_a_dataset_are_inputs(sample, refused, source):
    write_lines("c.jsonl", "a.png")
    sample("--text-file", "c.jsonl", "--out", "painted")
    shutil.copy("c.jsonl", "painted/metadata.jsonl")
    refused("sample", "--text-file", source, "--out", "painted", cause="overwrite an input")


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp"])
def test_a_trace_replaces_an_earlier_trace_and_nothing_else(sample, refused, suffix):
    flags = ["--trace", "--out", f"x.{suffix}"]
    trace = Path(f"x-trace.{suffix}")
    sample(*PAINT, *flags)
    first = trace.read_bytes()
    sample(*PAINT, *flags, "--seed", 1)
    assert trace.read_bytes() != first
    refused("sample", "--edit", trace, *EDIT, *flags, cause="overwrite an input")
    scenes.draw(0).save(trace)
    refused("sample", *PAINT, *flags, cause="not as we left it")


@pytest.mark.parametrize("out", ["link.png", "hard.png", "here/photo.png", "new/../photo.png"])
@pytest.mark.parametrize("reads", [["--image"], ["--edit"], [*EDIT, "--edit"]])
def test_an_input_is_known_by_any_spelling(refused, photo, reads, out):
    os.symlink(photo, "link.png")
    os.link(photo, "hard.png")
    os.symlink(".", "here")
    refused("sample", *reads, photo, "--out", out, cause="another file than that photo")


@pytest.mark.parametrize("out", ["run/figure.png", "run/transformer.log.jsonl", "link.png"])
def test_a_runs_files_are_never_written(refused, tiny_run, photo, out):
    shutil.copytree(tiny_run, "run")
    os.symlink("run/figure.png", "link.png")
    refused("sample", "--image", photo, "--out", out, cause="a file of a run")


def test_a_file_that_out_names_is_replaced(sample, tiny_run, photo):
    shutil.copytree(tiny_run, "run")
    shutil.copy(photo, "run/mine.png")
    sample(*PAINT, "--out", "run/mine.png")
    assert Image.open("run/mine.png").size == (32, 32)
    Path("c.jsonl").write_text(sample("--image", photo, "--json").out)
    sample("--image", photo, "--n", 2, "--out", "c.jsonl")
    assert len(json.loads(Path("c.jsonl").read_text())["captions"]) == 2


@pytest.mark.parametrize(
    "line",
    [
        '{"image": "a.jpg", "captions": ["confidence"]}',
        '{"image": "a.jpg", "captions": ["a dog"], "confidence": [1], "annotator": "Ann"}',
        '["a.jpg", "confidence"]',
        'a.jpg,"confidence"',
    ],
)
def test_peoples_captions_are_not_taken_for_a_models(refused, photo, line):
    Path("c.jsonl").write_text(line)
    for out in ("c.jsonl", "new/../c.jsonl"):
        refused("sample", "--image", photo, "--out", out, cause="not a model's")


@pytest.mark.parametrize(
    ("script", "args"),
    [
        ("sample", ["--image", "photo.png", "--out", "photo.png/x.jsonl"]),
        ("sample", [*PAINT, "--out", "photo.png/deep/x.png"]),
        ("sample", [*PAINT, "--out", "x" * 240 + ".png"]),
        ("sample", ["--edit", "photo.png", "--out", "dangling/x.png"]),
        ("sample", ["--text-file", "c.jsonl", "--out", "photo.png/painted"]),
        ("sample", ["--text-file", "long.jsonl", "--out", "painted"]),
        ("evaluate", ["--data", "c.jsonl", "--out", "photo.png/shown"]),
    ],
)
def test_an_out_that_cannot_be_written_is_found_first(refused, photo, script, args):
    os.symlink("nowhere", "dangling")
    write_lines("c.jsonl", "photo.png")
    write_lines("long.jsonl", "a.jpg", "x" * 240 + ".jpg")
    refused(script, *args, cause="be written")


def test_a_picture_too_large_for_its_format_is_found_first(refused, photo):
    refused("sample", *PAINT, "--n", 500, "--out", "x.webp", cause="save it as .png")
    refused("sample", "--image", photo, "--n", 700, "--out", "x.webp", cause="save it as .png")


@pytest.mark.parametrize("data", ["references.jsonl", "captions-1.jsonl"])
def test_results_that_are_being_read_are_not_rewritten(evaluate, refused, data):
    evaluate("--out", "shown")
    flags = ["--data", f"shown/{data}", "--images", "cache/scenes", "--task", "t2i"]
    refused("evaluate", *flags, "--out", "shown", cause="overwrite an input")


def test_a_comparison_removes_what_an_earlier_one_left_and_nothing_else(evaluate, tiny_run):
    evaluate("--run", tiny_run, "--out", "shown")
    assert Path("shown/captions-2.jsonl").exists()
    Path("shown/captions-mine.jsonl").write_text("mine")
    evaluate("--out", "shown")
    names = sorted(path.name for path in Path("shown").glob("captions-*"))
    assert names == ["captions-1.jsonl", "captions-mine.jsonl"]


@pytest.mark.parametrize(
    "name",
    ["scores.jsonl", "references.jsonl", "captions-1.jsonl", "captions-7.jsonl", "sheet.png"],
)
def test_a_file_among_the_results_that_is_not_as_we_left_it_stays(evaluate, refused, name):
    evaluate("--out", "shown")
    with open(f"shown/{name}", "a") as file:
        file.write("mine")
    refused("evaluate", "--limit", 2, "--out", "shown", cause=f"shown/{name}: ")
