"""evaluate.py: its scores, which photos it takes them on, and how it compares runs."""

import json
import re
import shutil
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from conftest import QUICK, ROOT
from PIL import Image

import evaluate
from data import Vocabulary
from extras import scenes
from extras.comparison import Result, compare, margin
from run_folder import load_run
from support.readers.records import Photo
from support.tables import print_table
from support.tensors import read_tensors, write_tensors

pytestmark = pytest.mark.usefixtures("no_report", "quick_resnets")


@pytest.fixture
def score(cli):
    """evaluate.py on captions alone: its JSON lines, and its notes."""

    def run(*flags):
        result = cli("evaluate", "--task", "i2t", "--json", *flags)
        return *map(json.loads, result.out.splitlines()), result.err

    return run


def dataset(name, numbers, split=None, side=128, captions=scenes.captions_of):
    """A folder of scenes, as if they were photos."""
    Path(name).mkdir(exist_ok=True)
    with open(f"{name}/metadata.jsonl", "a") as file:
        for number in numbers:
            scenes.draw(number).resize((side, side)).save(f"{name}/{name}-{number}.png")
            row = {"file_name": f"{name}-{number}.png", "text": captions(number)}
            print(json.dumps(row | ({"split": split} if split else {})), file=file)
    return name


def captions_in(text):
    return [json.loads(line)["captions"] for line in text.splitlines()]


# The scores


def test_pairwise_retrieval_of_a_case_worked_by_hand():
    painted = torch.tensor([[1.0, 0, 0], [0.9, 0.5, 0.1], [0.6, 0.5, 0.1]])
    assert evaluate.pairwise_retrieval(painted, torch.eye(3)).tolist() == [100, 50, 0]


@pytest.mark.parametrize(
    ("caption", "degenerate"),
    [
        ("a dog in a room", False),
        ("a dog dog in a room", True),
        ("a room in a room", True),
        ("a dog in", True),
        ("a dogging room", True),
        ("", True),
    ],
)
def test_doubled_words_loops_loose_ends_and_broken_words_are_degenerate(caption, degenerate):
    run = SimpleNamespace(vocabulary=Vocabulary(["a", "dog", "in", "room"]))
    assert evaluate.is_degenerate(run, caption) == degenerate


def test_two_runs_are_scored_on_the_same_photos_and_saved_for_metrics_py(cli, score, tiny_run):
    file = Path(shutil.copytree(tiny_run, "red"), "transformer.safetensors")
    weights = read_tensors(file)
    weights["word_bias"][load_run("red").vocabulary.ids["red"]] = 100  # it says nothing else
    weights["predict_cell.bias"][0] = 100  # and paints one token
    write_tensors(file, weights)
    flags = ["--limit", 3, "--json", "--out", "shown"]
    output = cli("evaluate", "--run", tiny_run, "--run", "red", *flags)
    first, red = map(json.loads, output.out.splitlines())
    assert {"fid_1", "fid_5", "true_captions", "objects_named", "objects_5"} < set(first)
    assert "FID" not in first["network"] and red["fid_5"] != first["fid_5"]
    assert Image.open("shown/sheet.png").height > 3 * 160

    assert red["div1"] == pytest.approx(100 / (5 * red["words"]))  # one word in five captions
    said = [Path(f"shown/captions-{number}.jsonl").read_text() for number in (1, 2)]
    assert ["red red" in captions for captions in said] == [False, True]
    for key, difference in red["differences"].items():
        assert difference == {"value": pytest.approx(red[key] - first[key]), "interval": None}
    alone, _ = score("--run", "red", "--limit", 3)
    assert alone.items() < red.items()

    for number, record in enumerate([first, red], 1):
        files = ["--captions", f"shown/captions-{number}.jsonl"]
        files += ["--references", "shown/references.jsonl"]
        again = json.loads(cli("metrics", *files, "--json").out)
        assert {"images", "div1", "div2", "cider_avg", "cider_best", "cider_oracle"} < set(again)
        assert {key: record[key] for key in again} == pytest.approx(again)


@pytest.mark.parametrize("flags", [[], ["--plain", "--temperature", 1, "--order", "left"]])
def test_evaluate_and_sample_write_the_same_captions(cli, score, tiny_run, flags):
    with patch("support.reports.logs", return_value={}):  # curves take the longest
        score("--run", tiny_run, "--out", "shown", *flags)
    photos = [scenes.scene_file(number) for number in scenes.SPLITS["test"][:8]]
    sampled = cli("sample", "--run", tiny_run, "--json", "--image", *photos, *flags).out
    assert captions_in(sampled) == captions_in(Path("shown/captions-1.jsonl").read_text())


def test_photos_with_one_prompt_get_different_paintings_except_in_format_1(tiny_run):
    photos = [Photo(name, ["a red circle"]) for name in ("a.jpg", "b.jpg")]
    for folder, pictures in {tiny_run: 2, ROOT / "tests/stored/format_1": 1}.items():
        assert len(evaluate.paint_all(load_run(folder, "cpu"), photos, 1).unique(dim=0)) == pictures


@pytest.mark.parametrize(
    ("task", "unread"), [("i2t", "guidance images network seed"), ("t2i", "diversity images order")]
)
def test_flags_that_are_not_read_get_a_note(cli, tiny_run, task, unread):
    flags = "--steps 3 --order left --seed 1 --guidance 3 --network random --images . --limit 2"
    flags += " --diversity 1" * (task == "t2i")
    err = cli("evaluate", "--run", tiny_run, "--task", task, *flags.split()).err
    assert sorted(re.findall(r"--(\w+) has no effect", err)) == unread.split()


def test_results_that_are_being_read_are_not_rewritten(cli, score, tiny_run):
    score("--run", tiny_run, "--data", dataset("fresh", range(100, 103)), "--out", "shown")
    for name in ("references.jsonl", "captions-1.jsonl"):
        flags = ["--data", f"shown/{name}", "--images", "fresh", "--task", "t2i", "--out", "shown"]
        cli("evaluate", "--run", tiny_run, *flags, fails="overwrite an input")


# Which photos are scored


@pytest.mark.parametrize("between", [["--data"], []], ids=["two flags", "one flag"])
def test_every_dataset_is_scored_as_photos_are(score, tiny_run, between):
    first, second = dataset("a", (101, 102), "test"), dataset("b", (103, 104, 105), "test")
    record, _ = score("--run", tiny_run, "--data", first, *between, second)
    assert record["images"] == 5
    assert "flawed" in record and "true_captions" not in record


def test_forty_fresh_photos_with_no_splits_are_all_scored(score, tiny_run):
    record, err = score("--run", tiny_run, "--data", dataset("fresh", range(100, 140)))
    assert (record["images"], record["trained_on"]) == (40, 0) and "trained on" not in err


def test_a_run_resumes_and_is_scored_on_the_splits_that_it_recorded(cli, score):
    """Its photos are held out by other hashes than today's, as another release may have done."""
    dataset("mine", range(100, 120))
    with patch("data._uniform", lambda label: int(re.search(r"\d+", label)[0]) / 200):
        cli("train", *QUICK, "--data", "mine", "--limit", 0, "--out", "run")
    assert "1 of 2 steps" in cli("train", "--resume", "--out", "run", "--steps", 2).err
    shutil.copytree("mine", "copy")
    for flags in ([], ["--data", "copy"]):
        with patch("evaluate.measure", wraps=evaluate.measure) as measure:
            _, err = score("--run", "run", *flags)
        scored = [photo.name for photo in measure.call_args.args[1]]
        assert scored == [f"mine-{number}.png" for number in range(100, 104)]
        assert "left out" not in err


@pytest.fixture
def trained(cli):
    """A run that has trained on scenes 100 to 102, and a test set of two that are new to it."""
    dataset("mine", range(100, 103), "train")
    dataset("mine", (103, 104), "val")
    dataset("mine", (105, 106), "test")
    cli("train", *QUICK, "--data", "mine", "--out", "run")
    dataset("other", (200, 201), "test")


def shuffled_and_shouted(number):
    return [text.upper() + "." for text in reversed(scenes.captions_of(number))]


@pytest.mark.parametrize(
    ("copy", "left_out"),
    [
        ({"captions": lambda _: ["new words", "for an old picture"]}, 3),
        ({"side": 90}, 3),
        ({"side": 90, "captions": shuffled_and_shouted}, 3),
        ({"side": 90, "captions": lambda number: scenes.captions_of(number)[:1]}, 0),
    ],
    ids=["renamed", "resized", "retyped", "one caption proves nothing"],
)
def test_copies_of_training_photos_are_left_out_and_counted(score, trained, copy, left_out):
    dataset("other", range(100, 103), "test", **copy)
    record, err = score("--run", "run", "--data", "other")
    assert (record["images"], record["trained_on"]) == (5 - left_out, 0)
    assert ("left out 3 photos" in err) == bool(left_out)


def test_descendants_and_exports_keep_what_a_run_trained_on(cli, score, trained):
    dataset("other", range(100, 103), "test", side=90)
    cli("run_folder", "run", "exported")
    for parent, child, first in [("exported", "child", 300), ("child", "grandchild", 400)]:
        photos = dataset(f"photos{first}", range(first, first + 2))
        cli("train", "--init", parent, "--data", photos, "--steps", 1, "--out", child)
        shutil.rmtree(parent)
    shutil.rmtree("run")
    dataset("other", [300], "test")
    cli("run_folder", "grandchild", "shared")
    record, err = score("--run", "shared", "--data", "other")
    assert record["images"] == 2 and "left out 4 photos" in err


def test_a_run_without_fingerprints_goes_by_its_own_and_its_parents_records(cli, score, trained):
    photos = dataset("more", (301, 302))
    cli("train", "--init", "run", "--data", photos, "--steps", 1, "--out", "child")
    for run in ("run", "child"):  # as format 3 saved them
        Path(run, "fingerprints.safetensors").unlink()
        file = Path(run, "config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3}))
    dataset("other", (100, 105, 301), "test")
    cli("run_folder", "child", "exported")
    for run, images in {"run": 4, "child": 3, "exported": 3}.items():
        assert score("--run", run, "--data", "other")[0]["images"] == images


def test_what_any_of_the_runs_has_seen_is_left_out_for_all(cli, score, trained, tiny_run):
    dataset("other", (100, 0), "test")  # the tiny run trained on scene 0
    *records, err = score("--run", tiny_run, "run", "--data", "other")
    assert [record["images"] for record in records] == [2, 2] and "left out 2 photos" in err
    seen = dataset("seen", (100, 101), "test")
    cli("evaluate", "--run", "run", "--data", seen, fails="trained on all 2 photos")


def test_the_training_split_is_still_scored_and_said_to_be_that(score, tiny_run):
    unrecorded = shutil.ignore_patterns("dataset.json", "fingerprints.*")
    shutil.copytree(tiny_run, "other", ignore=unrecorded)
    known, unknown, err = score("--run", tiny_run, "other", "--split", "train", "--limit", 10)
    assert (known["images"], known["trained_on"]) == (10, 8) and "trained_on" not in unknown
    assert f"{tiny_run} trained on 8 of these 10 photos" in err and "other has no record" in err


# Comparing


def result(**per_photo):
    arrays = {key: np.array(values, dtype=float) for key, values in per_photo.items()}
    return Result([Photo("", [])] * len(arrays["div2"]), arrays)


def difference(first, second):
    return compare([("a", first), ("b", second)])[1]["differences"]["div2"]


def test_the_interval_is_paired_so_a_steady_gain_shows_among_very_different_photos():
    hardness = np.linspace(0, 1000, 400)
    gain = 2 + np.tile([-1, 1], 200)  # its standard error is 1 / sqrt(400)
    found = difference([result(div2=hardness)], [result(div2=hardness + gain)])
    assert found["value"] == pytest.approx(2)
    assert found["interval"] == pytest.approx((2 - 1.96 / 20, 2 + 1.96 / 20), abs=0.01)


def test_where_only_the_seeds_vary_the_interval_is_students():
    first, second = ([result(div2=[x] * 40) for x in seeds] for seeds in ([1, 2, 3], [4, 5, 6]))
    half = 2.776 * (1 / 3 + 1 / 3) ** 0.5  # from the table of t, for 4 degrees of freedom
    assert difference(first, second)["interval"] == pytest.approx((3 - half, 3 + half), abs=0.02)


@pytest.mark.parametrize(
    ("of_seed", "of_method_and_photo"), [(1, 0), (0.1, 0), (0.1, 1), (0, 3)], ids=str
)
def test_equal_methods_seem_to_differ_about_one_time_in_twenty(of_seed, of_method_and_photo):
    """A score is the photo's hardness, the seed's luck, how the method suits it, and noise."""
    rng = np.random.default_rng(0)
    photos, trials = 60, 600
    draws = np.vstack([np.ones(photos), rng.multinomial(photos, [1 / photos] * photos, 200)])
    scores = rng.normal(0, 5, (trials, 1, 1, photos)) + rng.normal(0, 1, (trials, 2, 3, photos))
    scores += rng.normal(0, of_seed, (trials, 2, 3, 1))
    scores += rng.normal(0, of_method_and_photo, (trials, 2, 1, photos))
    redrawn = scores @ draws.T / photos
    false_alarms = [abs((b - a)[:, 0].mean()) > margin(a, b) for a, b in redrawn]
    assert 0.02 < fmean(false_alarms) < 0.08


def test_the_table_marks_what_it_cannot_tell_and_calls_single_runs_two_models(capsys):
    first = result(div1=[0] * 40, div2=[0] * 40)
    second = result(div1=[-1, 1] * 20, div2=[5] * 40)
    print_table(compare([("a", [first]), ("b", [second])]))
    heading, _, div1, div2, *_, advice = capsys.readouterr().out.splitlines()
    assert div1.startswith("Div-1") and div1.endswith("]?")
    assert div2.split()[2:] == ["0.0", "5.0", "+5.0", "[+5.0,", "+5.0]"]
    assert "two models" in heading and "--seed 0 1 2" in advice


def test_a_folder_of_seeds_is_one_row_and_one_colour_of_the_curves(cli, score):
    cli("train", *QUICK, "--steps", 2, "--seed", 0, 1, 2, "--out", "base")
    cli("train", *QUICK, "--steps", 2, "--seed", 0, 1, "--unlikelihood", 0, "--out", "idea")
    flags = ["--limit", 30, "--steps", 1]
    *seeds, _ = score("--run", "base/0", "base/1", "base/2", *flags)
    table = cli("evaluate", "--run", "base", "idea", "--out", "shown", *flags).out
    assert "base, 3 seeds" in table and "±" in table and "two models" not in table

    base, idea = map(json.loads, Path("shown/scores.jsonl").read_text().splitlines())
    assert [record["seeds"] for record in (base, idea, seeds[0])] == [3, 2, 1]
    scores = [seed["cider_avg"] for seed in seeds]
    assert base["cider_avg"] == pytest.approx(fmean(scores))
    assert base["std"]["cider_avg"] == pytest.approx(stdev(scores)) != 0
    low, high = idea["differences"]["cider_avg"]["interval"]
    assert low < idea["cider_avg"] - base["cider_avg"] < high

    colours = {colour for _, colour in Image.open("shown/curves.png").getcolors(2**24)}
    blue, orange, green = (31, 119, 180), (255, 127, 14), (44, 160, 44)  # Matplotlib's first
    assert blue in colours and orange in colours and green not in colours

    Path("idea/1").rename("base/3")
    cli("evaluate", "--run", "base", fails="its runs differ in unlikelihood")
