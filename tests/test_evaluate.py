import json
from pathlib import Path

import pytest
import torch

import scenes
from benchmarks.paintings import nearer
from config import Config
from data import load_dataset


def test_nearer_of_a_case_worked_by_hand():
    real = torch.eye(3)
    painted = torch.tensor(
        [[1.0, 0, 0], [0.9, 0.5, 0.1], [0.6, 0.5, 0.1]]
    )  # beats two, one and none of the others
    assert nearer(painted, real) == pytest.approx(50)


def test_the_table_equals_what_sample_and_metrics_give(cli, tiny_run):
    scores = json.loads(cli("evaluate", "--run", tiny_run, "--json").out)
    assert {"fid_1", "fid_5", "network", "true_captions", "objects_1", "objects_5"} < set(scores)
    assert "FID" not in scores["network"]

    numbers = scenes.SPLITS["test"][:8]
    rows = [
        json.dumps({"image": f"{number}.png", "captions": scenes.captions_of(number)})
        for number in numbers
    ]
    Path("references.jsonl").write_text("\n".join(rows))
    photos = [scenes.scene_file(number) for number in numbers]
    Path("ours.jsonl").write_text(
        cli("sample", "--run", tiny_run, "--json", "--image", *photos).out
    )
    chained = json.loads(
        cli("metrics", "--captions", "ours.jsonl", "--references", "references.jsonl", "--json").out
    )
    assert {"images", "div1", "div2", "cider_avg", "cider_best", "cider_oracle"} < set(chained)
    assert {key: scores[key] for key in chained} == pytest.approx(chained)


def test_a_run_is_scored_on_other_photos(cli, tiny_run, own_photos):
    table = cli("evaluate", "--run", tiny_run, "--data", own_photos, "--split", "train").out
    assert table.splitlines()[0].split() == [
        "photos",
        str(len(load_dataset(Config(data="mine"))["train"])),
    ]
    assert "CIDEr-D, average (percent)" in table and "true" not in table
