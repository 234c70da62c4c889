"""evaluate.py and metrics.py's command: the scores, and which photos they are taken on."""

import io
import json
import shutil
from pathlib import Path
from statistics import fmean, stdev
from unittest.mock import patch

import pytest
import torch
from conftest import QUICK, dataset, interrupted, tuned
from PIL import Image, ImageOps

import evaluate
from data import Photo
from extras.scenes import Scene
from run_folder import load_run

pytestmark = pytest.mark.usefixtures("no_report", "quick_resnets")


def lines(text):
    return list(map(json.loads, text.splitlines()))


@pytest.fixture
def score(cli):
    return lambda *flags: lines(cli("evaluate", "--task", "i2t", "--json", "--run", *flags).out)


def test_pairwise_retrieval_of_a_case_worked_by_hand():
    painted = torch.tensor([[1.0, 0, 0], [0.9, 0.5, 0.1], [0.6, 0.5, 0.1]])
    assert evaluate.pairwise_retrieval(painted, torch.eye(3)).tolist() == [100, 50, 0]


def test_doubled_words_loops_and_loose_ends_are_degenerate():
    assert not evaluate.is_degenerate("a dog in a room")
    assert all(map(evaluate.is_degenerate, ["a dog dog runs", "a room in a room", "a dog in", ""]))


@pytest.mark.parametrize("flags", [[], ["--plain", "--temperature", 1, "--seed", 3]])
def test_evaluate_sample_and_metrics_agree(cli, score, tiny_run, flags):
    (record,) = score(tiny_run, "--limit", 3, "--out", "shown", *flags)
    saved = lines(Path("shown/captions-1.jsonl").read_text())
    assert [Path(row["image"]).stem for row in saved] == ["3200", "3201", "3202"]
    photos = [row["image"] for row in saved]
    assert (
        lines(cli("sample", "--run", tiny_run, "--json", "--image", *photos, *flags).out) == saved
    )
    files = ["--captions", "shown/captions-1.jsonl", "--references", "shown/references.jsonl"]
    (again,) = lines(cli("metrics", *files, "--json").out)
    assert "cider_avg" in again and again.items() < record.items()
    cli("evaluate", "--run", tiny_run, "--data", files[3], "--out", "shown", fails="an input")


def test_plain_prints_the_papers_columns_beside_ours(cli, tiny_run):
    flags = ["evaluate", "--run", tiny_run, "--task", "i2t", "--limit", 2]
    table = {line[:16]: line.split()[-2:] for line in cli(*flags, "--plain").out.splitlines()}
    assert table["Div-1 (percent) "] == ["23.4", "40.2"]
    assert table["Div-2 (percent) "] == ["28.3", "53.2"]
    assert table["CIDEr-D, average"] == ["100.6", "80.0"]
    assert "paper" not in cli(*flags).out


def test_each_value_of_a_decoding_flag_is_a_column_with_its_seconds(score, tiny_run):
    columns = score(tiny_run, "--steps", 1, 4)
    assert columns[0]["div1"] != columns[1]["div1"]
    for steps, column in zip((1, 4), columns, strict=True):
        (alone,) = score(tiny_run, "--caption-steps", steps)
        assert column["run"].endswith(f"--steps {steps}") and "seconds" in column
        assert (alone | {"run": column["run"]}).items() < column.items()


def test_painters_of_two_sizes_meet_the_same_photos_at_the_larger(tiny_run):
    """Two painters that copy the photo: the one that blurs it is further away."""
    dataset("mine", range(3))
    photos = [Photo("", Path(f"mine/{n}.png"), ["a red circle"], "") for n in range(3)]
    run = tuned(load_run(tiny_run, "cpu"), task="t2i", data="mine")
    columns = {str(size): [tuned(run, picture_size=size)] for size in (32, 128)}

    def copies(run, *_):
        return [Scene(n).draw().resize((run.config.picture_size,) * 2) for n in range(3)]

    with patch("evaluate.paint_photos", copies):
        blurred, sharp = (seeds[0].overall for seeds in evaluate.evaluate(columns, photos).values())
    assert sharp["fid_1"] == pytest.approx(0, abs=0.01) and blurred["fid_1"] > 1
    assert "fid_5" not in sharp  # these photos have one caption each


def test_paintings_are_scored_from_one_caption_and_five_on_at_least_two_photos(cli, tiny_run):
    flags = ["evaluate", "--run", tiny_run, "--task", "t2i", "--json", "--limit"]
    (record,) = lines(cli(*flags, 2).out)
    assert {"fid_1", "fid_5", "objects_5"} < set(record) and "FID" not in record["network"]
    cli(*flags, 1, fails="two")


def test_a_folder_of_finished_equal_seeds_is_one_column(cli, score):
    interrupted("train.task_at", 4, *QUICK, "--steps", 2, "--seed", 0, 1, "--out", "base")
    cli("evaluate", "--run", "base", fails="step 1 of 2")
    assert score("base/1", "--out", "shown")  # its log has no line yet
    cli("train", "--resume", "--out", "base", "--device", "cpu")
    base, *seeds = score("base", "base/0", "base/1", "--steps", 1)
    scores = [seed["div1"] for seed in seeds]
    assert (base["seeds"], base["div1"]) == (2, pytest.approx(fmean(scores)))
    assert base["std"]["div1"] == pytest.approx(stdev(scores)) != 0
    advised = cli("sample", "--run", "base", "--image", "x.png", fails="base/0").error.split()[-1]
    assert cli("sample", "--run", advised, "--image", "cache/scenes/0.png").out
    cli("train", *QUICK, "--steps", 2, "--unlikelihood", 0, "--out", "base/2")
    cli("evaluate", "--run", "base", fails="differ in unlikelihood")


# Which photos are scored


def test_two_datasets_with_the_same_file_names_stay_apart(cli, score, tiny_run):
    first = dataset("a", (101, 102))
    second = dataset("b", (101, 102), draw=lambda scene: Scene(scene.number + 2).draw())
    (record,) = score(tiny_run, "--data", first, second, "--out", "shown")
    assert record["images"] == 4 and "flawed" in record and "true_captions" not in record
    files = ["--captions", "shown/captions-1.jsonl", "--references", "shown/references.jsonl"]
    assert json.loads(cli("metrics", *files, "--json").out)["images"] == 4


def test_a_run_and_its_export_are_scored_on_the_same_photos(cli, score):
    cli("train", *QUICK, "--data", dataset("mine", range(100, 120)), "--limit", 0, "--out", "run")
    cli("run_folder", "run", "exported")
    rows = lines(cli("data", "mine").out)
    held_out = {row["image"] for row in rows if row["split"] != "train"}
    for run in ("run", "exported"):
        score(run, "--data", "mine", "--out", f"of-{run}")
        scored = lines(Path(f"of-{run}/references.jsonl").read_text())
        assert {row["image"] for row in scored} == held_out


def saved_again(scene):
    scene.draw().save(jpeg := io.BytesIO(), "jpeg", quality=60)
    return Image.open(jpeg)


def shrunk(scene):
    return scene.draw().resize((50, 40))


@pytest.fixture
def trained(cli):
    """A run that has trained on scenes 100 to 102, whose captions follow a template."""
    for numbers, split in [(range(100, 103), "train"), ([103], "val"), ([104], "test")]:
        dataset("mine", numbers, split, captions=["a photo of shapes"])
    cli("train", *QUICK, "--data", "mine", "--out", "run")
    dataset("other", (200, 201))


@pytest.mark.parametrize(
    ("draw", "captions", "scored"),
    [
        (Scene.draw, ["new words"], 2),
        (saved_again, ["a photo of shapes"], 2),
        (shrunk, ["new words", "A photo of  shapes."], 2),
        (lambda scene: ImageOps.mirror(shrunk(scene)), ["a photo of shapes"], 2),
        (lambda scene: Scene(scene.number + 10).draw(), ["a photo of shapes"], 5),
    ],
    ids=["same bytes", "saved again", "resized and retyped", "mirrored", "only the same template"],
)
def test_a_photo_is_known_by_its_bytes_or_by_a_caption_and_a_thumbnail(
    score, trained, draw, captions, scored
):
    dataset("other", range(100, 103), captions=captions, draw=draw)
    (record,) = score("run", "--data", "other")
    assert (record["images"], record["trained_on"]) == (scored, 0)


def test_descendants_and_exports_keep_what_a_run_trained_on(cli, score, trained):
    cli("run_folder", "run", "exported")
    cli("train", "--init", "exported", "--data", dataset("more", [300]), "--steps", 1)
    cli("run_folder", "runs/more", "shared")
    for folder in ("run", "exported", "runs"):
        shutil.rmtree(folder)
    dataset("other", [100], captions=["a photo of shapes"], draw=shrunk)
    dataset("other", [300], draw=shrunk)
    assert score("shared", "--data", "other")[0]["images"] == 2


def test_what_any_of_the_runs_has_seen_is_left_out_for_all(cli, score, trained, tiny_run):
    dataset("other", (100, 0))  # the tiny run trained on scene 0
    assert [record["images"] for record in score(tiny_run, "run", "--data", "other")] == [2, 2]
    assert score("run", "run")[1]["differences"]["div1"]["value"] == 0
    assert "left out 1 " in cli("evaluate", "--run", "run", "--data", "other").err
    cli("evaluate", "--run", "run", "--data", dataset("seen", [100]), fails="no photo that is new")


def test_the_training_split_is_still_scored_and_said_to_be_that(score, tiny_run):
    shutil.copytree(tiny_run, "other", ignore=shutil.ignore_patterns("fingerprints.*"))
    known, unknown = score(tiny_run, "other", "--split", "train", "--limit", 10)
    assert (known["images"], known["trained_on"]) == (10, 8) and "trained_on" not in unknown


# metrics.py


def test_captions_are_scored_against_the_references_of_their_own_photos(cli):
    Path("ours.csv").write_text("image,caption\nin/a.jpg,a dog\na.jpg,a cat\nb.jpg,x\nb.jpg,x")
    alone = json.loads(cli("metrics", "--captions", "ours.csv", "--json").out)
    assert alone["div1"] == pytest.approx((100 + 100 + 50) / 3) and "cider_avg" not in alone
    flags = ["metrics", "--captions", "ours.csv", "--references", "theirs.csv"]
    Path("theirs.csv").write_text("image,caption\nb.jpg,a dog")
    result = cli(*flags)
    assert "no references" in result.err and "one photo" in result.err and "CIDEr-D" in result.out
    Path("theirs.csv").write_text("image,caption\nc.jpg,a dog")
    cli(*flags, fails="no references")


def test_two_folders_meet_at_the_smaller_size_and_each_needs_two_pictures(cli):
    dataset("large", range(2))
    dataset("small", range(2), draw=lambda scene: scene.draw().resize((32, 32)))
    flags = ["metrics", "--fid", "large", "small", "--network", "random", "--json"]
    assert json.loads(cli(*flags).out) == {"fid": 0, "network": "FD-ResNet50 with random weights"}
    Path("small/0.png").write_text("nothing")
    assert "0.png" in cli(*flags, fails="at least two").err
