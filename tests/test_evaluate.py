import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY
from PIL import Image

import evaluate
import scenes
from cli.evaluate_output import print_table
from comparison import Result, compare
from config import Config
from data import Photo, load_dataset
from run_folder import load_run, save_run
from text import Vocabulary


def result(name, **per_photo):
    arrays = {key: np.array(values, dtype=float) for key, values in per_photo.items()}
    photos = [Photo("", [])] * len(arrays["div2"])
    return Result(name, photos, arrays)


def test_nearer_of_a_case_worked_by_hand():
    painted = torch.tensor([[1.0, 0, 0], [0.9, 0.5, 0.1], [0.6, 0.5, 0.1]])
    assert evaluate.nearer(painted, torch.eye(3)).tolist() == [100, 50, 0]


@pytest.mark.parametrize(
    ("caption", "flawed"),
    [
        ("a dog in a room", False),
        ("a dog dog in a room", True),
        ("a room in a room", True),
        ("a dog in", True),
        ("a dogging room", True),
        ("", True),
    ],
)
def test_doubled_words_loops_loose_ends_and_broken_words_are_flaws(tiny_run, caption, flawed):
    run = load_run(tiny_run, "cpu")
    run.vocabulary = Vocabulary({word: [word] for word in ("a", "dog", "in", "room")})
    assert evaluate.is_flawed(run, caption) == flawed


def test_the_interval_is_paired_so_a_steady_gain_shows_among_very_different_photos():
    hardness = np.linspace(0, 1000, 400)
    gain = 2 + np.tile([-1, 1], 200)  # its standard error is 1 / sqrt(400)
    records = compare([result("a", div2=hardness), result("b", div2=hardness + gain)])
    difference = records[1]["differences"]["div2"]
    assert difference["value"] == pytest.approx(2)
    assert difference["interval"] == pytest.approx((2 - 1.96 / 20, 2 + 1.96 / 20), abs=0.01)


def test_the_table_marks_a_difference_that_the_photos_cannot_tell(capsys):
    first = result("a", div1=[0] * 40, div2=[0] * 40)
    second = result("b", div1=[-1, 1] * 20, div2=[5] * 40)
    print_table(compare([first, second]))
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].startswith("Div-1") and lines[2].endswith("]?")
    assert lines[3].split()[2:] == ["0.0", "5.0", "+5.0", "[+5.0,", "+5.0]"]


def test_two_runs_are_scored_on_the_same_photos_and_saved_for_metrics_py(cli, tiny_run):
    run = load_run(tiny_run, "cpu")
    run.transformer.word_bias.data[run.vocabulary.ids["red"]] = 100  # it says nothing else
    run.transformer.predict_cell.bias.data[0] = 100  # and paints one token
    save_run(run, Path("red"))
    output = cli("evaluate", "--run", tiny_run, "--run", "red", "--json", "--out", "shown")
    first, red = map(json.loads, output.out.splitlines())
    assert {"fid_1", "fid_5", "true_captions", "objects_named", "objects_5"} < set(first)
    assert "FID" not in first["network"]
    assert "8 photos are too few" in output.err
    assert Image.open("shown/sheet.png").height > 8 * 160

    assert red["div1"] == pytest.approx(100 / (5 * red["words"]))  # one word in five captions
    said = [Path(f"shown/captions-{number}.jsonl").read_text() for number in (1, 2)]
    assert ["red red" in captions for captions in said] == [False, True]
    assert red["fid_5"] != first["fid_5"]
    for key, difference in red["differences"].items():
        assert difference == {"value": pytest.approx(red[key] - first[key]), "interval": None}
    alone = json.loads(cli("evaluate", "--run", "red", "--json").out)
    assert alone | {"differences": red["differences"]} == red

    for number, record in enumerate([first, red], 1):
        files = ["--captions", f"shown/captions-{number}.jsonl"]
        files += ["--references", "shown/references.jsonl"]
        again = json.loads(cli("metrics", *files, "--json").out)
        assert {"images", "div1", "div2", "cider_avg", "cider_best", "cider_oracle"} < set(again)
        assert {key: record[key] for key in again} == pytest.approx(again)


@pytest.mark.parametrize("flags", [[], ["--plain", "--temperature", 1, "--order", "left"]])
def test_evaluate_and_sample_write_the_same_captions_under_the_same_flags(cli, tiny_run, flags):
    cli("evaluate", "--run", tiny_run, "--task", "i2t", "--out", "shown", *flags)
    photos = [scenes.scene_file(number) for number in scenes.SPLITS["test"][:8]]
    sampled = cli("sample", "--run", tiny_run, "--json", "--image", *photos, *flags).out
    scored = Path("shown/captions-1.jsonl").read_text()
    ours, theirs = ([json.loads(x)["captions"] for x in t.splitlines()] for t in (sampled, scored))
    assert ours == theirs


def test_a_run_is_scored_on_other_photos(cli, tiny_run, own_photos):
    flags = ["--data", own_photos, "--split", "train", "--task", "i2t"]
    table = cli("evaluate", "--run", tiny_run, *flags).out
    count = len(load_dataset(Config(data="mine"))["train"])
    assert table.splitlines()[0].split() == ["photos", str(count)]
    assert "flawed captions" in table and "true" not in table


@pytest.mark.parametrize("repeat", [[], ["--data"]])
def test_every_dataset_is_scored(cli, tiny_run, repeat):
    for name, numbers in {"a": [1, 2], "b": [3, 4, 5]}.items():
        rows = [
            {"image": str(scenes.scene_file(number)), "captions": ["a circle"], "split": "test"}
            for number in numbers
        ]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--data", "a.jsonl", *repeat, "b.jsonl", "--task", "i2t", "--json"]
    assert json.loads(cli("evaluate", "--run", tiny_run, *flags).out)["images"] == 5


@pytest.mark.parametrize(("split", "count"), [("train", 8), ("test", 0)])
def test_it_says_how_many_of_the_photos_the_run_trained_on(cli, tiny_run, split, count):
    shutil.copytree(tiny_run, "unrecorded", ignore=shutil.ignore_patterns("dataset.json"))
    flags = ["--split", split, "--limit", 10, "--task", "i2t", "--json"]
    output = cli("evaluate", "--run", tiny_run, "unrecorded", *flags)
    recorded, unrecorded = map(json.loads, output.out.splitlines())
    assert recorded["trained_on"] == count and "trained_on" not in unrecorded
    said = [line for line in output.err.splitlines() if "trained on" in line]
    assert said == [f"{tiny_run} trained on {count} of these 10 photos"]


def test_photos_with_one_prompt_get_different_paintings_except_in_format_1(tiny_run):
    photos = [Photo(name, ["a red circle"]) for name in ("a.jpg", "b.jpg")]
    for folder, pictures in {tiny_run: 2, ROOT / "pretrained" / "resnet": 1}.items():
        run = load_run(folder, "cpu")
        assert len(evaluate.paint_all(run, photos, 1).unique(dim=0)) == pictures


def test_no_name_in_a_table_or_a_report_steers_the_terminal(cli, tiny_run, capsys):
    name = shutil.copytree(tiny_run, "run\x1b[2J")
    table = cli("evaluate", "--run", tiny_run, name, "--task", "i2t", "--limit", 2)
    photos = load_dataset(Config(limit=2))["val"]
    evaluate.report(load_run(name, "cpu"), photos, "held-out")
    for printed in (table.out, table.err, capsys.readouterr().out):
        assert "run\\u001b[2J" in printed and "\x1b" not in printed


def test_fine_tuning_ends_with_before_and_after_and_leaves_the_gan_alone(cli, tiny_run, own_photos):
    out = cli("train", "--init", tiny_run, "--data", own_photos, "--steps", 2, *TINY[-2:]).out
    assert out.splitlines()[1].split()[:2] == ["before", "after"]
    generators = [Path(run, "generator.safetensors") for run in (tiny_run, "runs/mine")]
    assert generators[0].read_bytes() == generators[1].read_bytes()
