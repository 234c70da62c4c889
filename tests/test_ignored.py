"""A flag that has no effect gets a note, one that has gets none, and the command runs."""

import json
import re
import shlex
from pathlib import Path

import pytest
from conftest import ROOT

SAMPLE = "--n 2 --size 40 --trace --json"
DECODING = (
    "--plain --steps 3 --order left --seed 1 --diversity 1 --guidance 3 "
    "--fluency 1 --grounding 1 --composition 1"
)
OLDER = "fluency grounding composition"


def noted(result):
    return sorted(re.findall(r"^--(\w+) has no effect", result.err, re.MULTILINE))


@pytest.fixture
def sample(cli, tiny_run, photo):
    Path("c.jsonl").write_text(json.dumps({"image": "a.jpg", "captions": ["a circle"]}))
    return lambda line: cli("sample", "--run", tiny_run, *shlex.split(line))


@pytest.mark.parametrize(
    ("command", "ignored"),
    [
        ("--image photo.png", "size plain seed guidance"),
        ("--image photo.png --temperature 1", "size plain guidance"),
        ("--image photo.png --text 'a circle'", "size plain seed guidance"),
        ("--image photo.png --text 'a [MASK]'", "n size plain seed guidance diversity"),
        ("--image photo.png --text 'a [MASK]' 'a circle'", "n size plain seed guidance"),
        ("--image photo.png --out x.png", "size"),
        ("--image photo.png photo.png --out x.png", "size plain seed guidance"),
        ("--image photo.png --out x.jsonl", "size plain seed guidance"),
        ("--text circle --out x.png", "json order diversity"),
        ("--text circle --out x.png --temperature 1", "json order diversity plain"),
        ("--text-file c.jsonl --out painted", "n trace json order diversity"),
        ("--edit photo.png --box 0 0 1 1 --text circle --out x.png", "json order diversity"),
        (
            "--edit photo.png --out x.png --temperature 1",
            "n trace json plain steps order temperature diversity guidance",
        ),
    ],
)
def test_sample_notes_the_flags_that_do_nothing_and_gives_the_same_without_them(
    sample, command, ignored
):
    def outcome(line):
        result = sample(line)
        files = [*Path().glob("x*"), *Path().glob("painted/*.png")]
        return noted(result), result.out, {path: path.read_bytes() for path in files}

    line = f"{command} {SAMPLE} {DECODING}"
    names = sorted(f"{ignored} {OLDER}".split())
    notes, *results = outcome(line)
    assert notes == names
    without = re.sub(rf" --({'|'.join(names)})\b( [^-]\S*)?", "", line)
    assert outcome(without) == ([], *results)


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [("", []), ("--n 1 --diversity 1", ["diversity"]), ("--steps 1 --order left", ["order"])],
)
def test_a_flag_can_leave_another_nothing_to_do(sample, flags, ignored):
    assert noted(sample(f"--image photo.png {flags}")) == ignored


def test_an_older_run_takes_its_aids(cli, photo):
    older = ["sample", "--run", ROOT / "tests" / "format_1" / "run"]
    older += DECODING.removeprefix("--plain").split()
    assert noted(cli(*older, "--image", photo)) == ["composition", "guidance"]
    painted = cli(*older, "--text", "a circle", "--out", "x.png")
    assert noted(painted) == ["diversity", "fluency", "grounding", "order"]


@pytest.mark.parametrize(
    ("task", "ignored"),
    [
        ([], "images"),
        (["--task", "i2t"], "images network plain seed guidance"),
        (["--task", "t2i"], "images order diversity"),
    ],
)
def test_evaluate_notes_the_flags_that_do_nothing(cli, tiny_run, task, ignored):
    flags = [*DECODING.split(), "--network", "random", "--images", ".", "--limit", 2, "--json"]
    result = cli("evaluate", "--run", tiny_run, *flags, *task)
    assert noted(result) == sorted(f"{ignored} {OLDER}".split())
    assert json.loads(result.out)["images"] == 2


def test_a_flag_that_a_later_one_overrules_is_noted(sample):
    result = sample("--text circle --out first.png --out x.png --n 2 --n 2")
    assert result.err == "the earlier --out has no effect: of several, the last one counts\n"
    assert result.out == "x.png\n"


@pytest.mark.parametrize("blank", ["[MASK]", "[mask]"])
def test_a_blank_in_a_paintings_prompt_is_noted(sample, blank):
    said = f"{blank} is not filled in when painting: it is read as the word 'mask'\n"
    assert sample(f"--text 'a {blank} circle' --out x.png").err == said
    Path("c.jsonl").write_text(json.dumps({"image": "a.jpg", "captions": [f"a {blank}"] * 2}))
    assert sample("--text-file c.jsonl --out painted").err == said


@pytest.mark.parametrize("blank", ["[mask]", "[Mask]", "[ MASK ]"])
def test_a_blank_that_is_spelled_otherwise_is_noted(sample, blank):
    result = sample(f"--image photo.png --text 'a {blank} circle'")
    assert result.err == f"{blank} is not filled in: a blank is written [MASK]\n"
    assert len(result.out.splitlines()) == 5


def test_metrics_py_notes_a_flag_that_it_does_not_use_or_that_a_later_one_overrules(cli):
    for name in "abc":
        with open(f"{name}.jsonl", "w") as file:
            file.write('{"image": "x.jpg", "captions": ["a red ball"]}')
    references = ["--references", "a.jsonl", "--references", "b.jsonl"]
    said = cli("metrics", "--captions", "c.jsonl", *references, "--network", "random").err
    assert "the earlier --references has no effect" in said and "--network has no effect" in said
