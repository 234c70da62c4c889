"""What is pinned of release 0.2 (8d54d77), and the script that had that release write this folder.

    PYTHONPATH=CHECKOUT_OF_8d54d77 python tests/format_2/pins.py

test_format_2.py makes the same observations of today's code. They use only commands and public
names. Never write the pins with other code than the release's: they would then prove nothing.
"""

import io
import json
import shlex
import shutil
import sys
import tempfile
from contextlib import chdir, nullcontext, redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image
from safetensors.torch import load, load_file, save_file

import evaluate
import run_folder
import sample
import scenes
from data import Photo

FOLDER = Path(__file__).resolve().parent
TINY = (
    "--random-weights --backbone resnet18 --photo-size 64 --picture-size 32 --clusters 16 "
    "--layers 1 --width 16 --heads 2 --gan-width 4 --batch-size 4 --gan-batch-size 2 --limit 4"
)
# The three runs have one GAN, so that its checkpoint, the largest file, is kept once.
GAN_CHECKPOINT = "generator.checkpoint.safetensors"
STOPPED = (
    "--steps 40 --learning-rate 0.02 --pixel-weight 8 --colour-weight 6 "
    "--gan-steps 2 --gan-warmup 0.7 --generator-rate 0.02"
)
RUNS = {
    "one-way": "--preset scenes",
    "causal": "--preset laptop --layers 2",
    "full": "--preset paper --accumulate 2 --unlikelihood 0.5 --batch-size 8",
}

PHOTOS = "cache/scenes/0.png cache/scenes/1.png"
CAPTIONS = {
    "default": "",
    "plain": "--plain",
    "temperature": "--temperature 0.8 --seed 3",
    "plain temperature": "--plain --temperature 0.8",
    "aids": "--fluency 0.6 --grounding 12 --diversity 0.6",
    "by confidence": "--order confidence --steps 4",
    "from the left": "--order left --steps 6",
    "seven": "--n 7 --diversity 1",
    "template": "--text 'a [MASK] circle [MASK] the top [MASK]'",
    "given": "--text 'a red circle at the top left' --n 2",
}
PROMPT = ["a red circle at the top left", "a blue square"]
PAINTINGS = {
    "default": "",
    "plain": "--plain",
    "aids": "--seed 3 --steps 5 --temperature 0.7 --guidance 3 --composition 1",
    "box": "--edit cache/scenes/0.png --box 0 0.5 1 1",
}
TRAININGS = {
    **{
        f"resume {run}": f"--resume --out {run} --steps 52 --gan-steps 4 --generator-rate 0.001"
        for run in RUNS
    },
    **{f"fine-tune {run}": f"--init {run} --data mine.jsonl --steps 6 --out new" for run in RUNS},
    "new one-way": f"{TINY} --attention one-way --steps 6 --out new",
    "new causal": f"{TINY} --attention causal --steps 6 --out new",
    "new causal on photos": f"{TINY} --attention causal --data mine.jsonl --steps 6 --out new",
}


def call(script, arguments):
    """What a command prints, on a CPU and in float32, whether or not the CPU has bfloat16."""
    with (
        patch.object(sys, "argv", [script, *shlex.split(arguments), "--device", "cpu"]),
        patch("torch.autocast", lambda *_, **__: nullcontext()),
        redirect_stdout(io.StringIO()) as printed,
    ):
        import_module(script).main()
    return printed.getvalue()


def lay_out():
    """Fill the working directory with the runs, their scenes, and a dataset with a new word."""
    # A run resumes only on the very same files, and another Pillow may compress them otherwise.
    shutil.copytree(FOLDER / "scenes", "cache/scenes")
    for run in RUNS:
        shutil.copytree(FOLDER / run, run)
        shutil.copy(FOLDER / GAN_CHECKPOINT, run)
    with open("mine.jsonl", "w") as file:
        for split, numbers in scenes.SPLITS.items():
            for number in numbers[: 4 if split == "train" else 2]:
                texts = [text.replace("circle", "moon") for text in scenes.captions_of(number)]
                row = {"image": f"cache/scenes/{number}.png", "captions": texts, "split": split}
                print(json.dumps(row), file=file)


def captions(run, case):
    """Each photo's captions, and the confidence of each."""
    printed = call("sample", f"--run {run} --json --image {PHOTOS} {CAPTIONS[case]}")
    rows = [json.loads(line) for line in printed.splitlines()]
    return {key: [x for row in rows for x in row[key]] for key in ("captions", "confidence")}


def cells(run):
    """The visual tokens after each step, as one hexadecimal digit each, or _ for a mask."""
    steps, _ = sample.paint_steps(run_folder.load_run(run, "cpu"), PROMPT, 3)
    return ["".join(f"{x:x}" if x >= 0 else "_" for x in step) for step in steps.tolist()]


def paintings(run):
    """Side by side: one for each of PAINTINGS, two of --text-file, and four of `paint_all`."""
    # After two steps the generator hardly uses its noise, and a change in that would not show.
    generator = Path(run, "generator.safetensors")
    weights = load(generator.read_bytes())
    save_file({key: 30 * x if "noise" in key else x for key, x in weights.items()}, generator)
    for case, flags in PAINTINGS.items():
        call("sample", f"--run {run} --text {shlex.join(PROMPT)} --out {run}-{case}.png {flags}")
    photos = [Photo("a", PROMPT), Photo("b", PROMPT[::-1])]
    rows = [json.dumps({"image": f"{x.name}.jpg", "captions": x.captions}) for x in photos]
    Path("prompts.jsonl").write_text("\n".join(rows))
    listed = call("sample", f"--run {run} --text-file prompts.jsonl --out {run}-painted --seed 1")
    files = [f"{run}-{case}.png" for case in PAINTINGS] + listed.splitlines()
    pictures = [np.array(Image.open(file)) for file in files]
    for count in (1, 5):
        batch = evaluate.paint_all(run_folder.load_run(run, "cpu"), photos, count, seed=2)
        pictures += list(batch.permute(0, 2, 3, 1).numpy())
    return np.hstack(pictures)


def training(case):
    """The settings, words, new losses and size of the weights that a training leaves."""
    folder = Path(TRAININGS[case].split("--out ")[1].split()[0])
    logged = {log.name: len(log.read_text().splitlines()) for log in folder.glob("*.log.jsonl")}
    # Scoring a run takes longer than training a tiny one, so only one training ends with it.
    with nullcontext() if case == "fine-tune causal" else patch("train.report"):
        call("train", TRAININGS[case])
    settings = json.loads((folder / "config.json").read_bytes())["settings"]
    result = {
        "settings": settings | {name: Path(settings[name]).name for name in ("data", "init")},
        "words": " ".join(run_folder.load_run(folder, "cpu").vocabulary.tokens),
        "losses": {},
        "norms": {},
    }
    for stage in ("transformer", "generator"):
        weights = load_file(folder / f"{stage}.safetensors").values()
        result["norms"][stage] = round(sum(x.square().sum().item() for x in weights) ** 0.5, 3)
        log = folder / f"{stage}.log.jsonl"
        if log.exists():
            lines = log.read_text().splitlines()[logged.get(log.name, 0) :]
            result["losses"][stage] = [json.loads(line) for line in lines]
    return result


def in_new_folder(observe, *arguments):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        lay_out()
        return observe(*arguments)


def save_runs():
    checkpoints = set()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for run, flags in RUNS.items():
            call("train", f"{TINY} {STOPPED} {flags} --out {run}")
            checkpoint = Path(run, GAN_CHECKPOINT)
            tensors = sorted(load_file(checkpoint).items())
            checkpoints.add(b"".join(x.numpy().tobytes() for _, x in tensors))
            shutil.copy(checkpoint, FOLDER)
            left_out = shutil.ignore_patterns(".*", "figure.png", GAN_CHECKPOINT)
            shutil.copytree(run, FOLDER / run, ignore=left_out, dirs_exist_ok=True)
        shutil.copytree("cache/scenes", FOLDER / "scenes", dirs_exist_ok=True)
    assert len(checkpoints) == 1, "the runs must share their GAN"


def as_json(value, depth):
    """Indented down to `depth`, and on one line below it."""
    if not depth or not isinstance(value, dict):
        return json.dumps(value)
    entries = ",\n".join(f"{json.dumps(k)}: {as_json(v, depth - 1)}" for k, v in value.items())
    return "{\n " + entries.replace("\n", "\n ") + "\n}"


def main():
    assert run_folder.FORMAT == 2, "put a checkout of release 0.2 on PYTHONPATH"
    save_runs()
    release = {
        "captions": {
            run: {case: in_new_folder(captions, run, case) for case in CAPTIONS} for run in RUNS
        },
        "cells": {run: in_new_folder(cells, run) for run in RUNS},
        "trainings": {case: in_new_folder(training, case) for case in TRAININGS},
    }
    (FOLDER / "release.json").write_text(as_json(release, 3) + "\n")
    for run in RUNS:
        Image.fromarray(in_new_folder(paintings, run)).save(FOLDER / f"{run}.png")


if __name__ == "__main__":
    main()
