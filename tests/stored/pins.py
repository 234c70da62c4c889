"""What stored runs must go on doing, and the script that had release 0.3 (0f65a6b) write it down.

    PYTHONPATH=CHECKOUT_OF_0f65a6b python tests/stored/pins.py

Releases 0.1 and 0.2 trained format_1/ and format_2/. The script trains format_3/, and writes
pins.json and paintings/. test_stored_runs.py makes the same observations of today's code, through
the same commands. Pins written by other code than the release's would prove nothing.
"""

import io
import json
import lzma
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir, nullcontext, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load, save, save_file
from torch.nn.modules.module import register_module_forward_pre_hook

FOLDER = Path(__file__).resolve().parent
GAN_CHECKPOINT = "generator.checkpoint.safetensors"
PACKED_GAN = FOLDER / "format_3" / f"{GAN_CHECKPOINT}.xz"  # the largest file, so runs share it

_TINY = (
    "--random-weights --backbone resnet18 --photo-size 64 --picture-size 32 --clusters 16 "
    "--width 16 --heads 2 --batch-size 4 --limit 4 --steps 40 --learning-rate 0.02 "
    "--pixel-weight 8 --colour-weight 6 --gan-width 4 --gan-batch-size 2 --gan-steps 4 "
    "--gan-warmup 0.25 --generator-rate 0.002 --discriminator-rate 0.001"
)
_TRAININGS = {
    "format_3/muon": f"{_TINY} --preset scenes --layers 2",
    "format_3/adamw": f"{_TINY} --preset paper --layers 1 --accumulate 2 --seen-cells 10 "
    "--feature-dropout 0.2 --unlikelihood 0.5",
    "format_3/tuned": "--init format_3/muon --data mine.jsonl --transformer-steps 100 --steps 20",
}
RESUMPTIONS = {
    "format_3/muon": "--steps 52 --gan-steps 7",
    "format_3/adamw": "--steps 52",
    "format_3/tuned": "--steps 30",
}

_PHOTOS = "cache/scenes/0.png cache/scenes/1.png"
_CAPTION_FLAGS = {
    "default": "",
    "plain": "--plain",
    "temperature": "--temperature 0.8 --seed 3",
    "plain temperature": "--plain --temperature 0.8",
    "heuristics": "--diversity 0.6",
    "diversity": "--diversity 1",
    "by confidence": "--order confidence --steps 4",
    "from the left": "--order left --steps 6",
    "seven": "--n 7 --diversity 1",
    "template": "--text 'a [MASK] circle [MASK] the top [MASK]'",
    "given": "--text 'a red circle at the top left' --n 2",
}
_FORMAT_2_CASES = [case for case in _CAPTION_FLAGS if case != "diversity"]
_FORMAT_3_CASES = ["default", "temperature", "from the left", "diversity", "template", "given"]
CAPTIONS = {
    "format_1": ["default"],
    "format_2/one-way": _FORMAT_2_CASES,
    "format_2/causal": _FORMAT_2_CASES,
    "format_2/full": _FORMAT_2_CASES,
    "format_3/muon": [*_FORMAT_3_CASES, "seven"],
    "format_3/adamw": ["default", "temperature"],
    "format_3/tuned": ["default"],
}

_PROMPT = ["a red circle at the top left", "a blue square"]
_PAINTING_FLAGS = {
    "default": "",
    "plain": "--plain",
    "heuristics": "--seed 3 --steps 5 --temperature 0.7 --guidance 3",
    "file": "--seed 1",
    "box": "--edit cache/scenes/0.png --box 0 0.5 1 1",
}
_PAINTING_CASES = ["default", "plain", "heuristics", "file", "box"]
PAINTINGS = {
    "format_1": _PAINTING_CASES,
    "format_2/one-way": _PAINTING_CASES,
    "format_2/causal": _PAINTING_CASES,
    "format_2/full": _PAINTING_CASES,
    "format_3/muon": _PAINTING_CASES,
    "format_3/adamw": ["default", "heuristics"],
}
SCORED = ["format_1", "format_2/causal", "format_3/muon"]

_NOISE_GAIN = 30  # after a few steps a generator hardly uses its noise, and a change would not show


def call(script: str, arguments: str) -> str:
    """What a command prints, on a CPU and in float32, whether or not the CPU has bfloat16."""
    with (
        patch.object(sys, "argv", [script, *shlex.split(arguments), "--device", "cpu"]),
        patch("torch.autocast", lambda *_, **__: nullcontext()),
        redirect_stdout(io.StringIO()) as printed,
    ):
        import_module(script).main()
    return printed.getvalue()


def lay_out(*runs: str) -> None:
    """Fill the working directory with the scenes, a dataset with a new word, and these runs."""
    # A run resumes only on the very same files, and another Pillow may compress them otherwise.
    shutil.copytree(FOLDER / "scenes", "cache/scenes", dirs_exist_ok=True)
    shutil.copy(FOLDER / "mine.jsonl", ".")
    for run in runs:
        shutil.copytree(FOLDER / run, run, dirs_exist_ok=True)


def read(path: str | Path) -> dict[str, torch.Tensor]:
    return load(Path(path).read_bytes())


def _change_settings(run: str, **settings: Any) -> None:
    path = Path(run, "config.json")
    saved = json.loads(path.read_bytes())
    saved["settings"] |= settings
    path.write_text(json.dumps(saved, indent=2) + "\n")


def captions(run: str, case: str) -> dict[str, list]:
    """Each photo's captions, and the confidence of each."""
    lay_out(run)
    if case == "heuristics":
        _change_settings(run, fluency=0.6, grounding=12.0)
    printed = call("sample", f"--run {run} --json {_CAPTION_FLAGS[case]} --image {_PHOTOS}")
    rows = [json.loads(line) for line in printed.splitlines()]
    return {key: [x for row in rows for x in row[key]] for key in ("captions", "confidence")}


def paintings(run: str) -> tuple[dict[str, list[str]], np.ndarray]:
    """The visual tokens of each case's paintings, and the paintings side by side."""
    tokens = {}
    pictures = []
    for case in PAINTINGS[run]:
        tokens[case], files = _paint(run, case)
        if case != "box":  # how an edit is pasted into its photo is no property of the run
            pictures += [np.array(Image.open(file)) for file in files]
    return tokens, np.hstack(pictures)


def _paint(run: str, case: str) -> tuple[list[str], list[str]]:
    """The tokens that the generator was given, and the files that the command wrote."""
    lay_out(run)
    _amplify_noise(Path(run, "generator.safetensors"))
    if case == "heuristics" and not run.startswith("format_3"):
        _change_settings(run, composition=1.0)
    request = f"--text {shlex.join(_PROMPT)} --out {case}.png"
    if case == "file":
        rows = [
            {"image": "a.jpg", "captions": _PROMPT},
            {"image": "b.jpg", "captions": _PROMPT[::-1]},
        ]
        Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
        request = "--text-file prompts.jsonl --out painted"
    tokens = []

    def record(module: torch.nn.Module, inputs: tuple) -> None:
        if type(module).__name__ == "Generator":
            tokens.extend(" ".join(map(str, cells)) for cells in inputs[0].tolist())

    with register_module_forward_pre_hook(record):
        printed = call("sample", f"--run {run} {request} {_PAINTING_FLAGS[case]}")
    return tokens, printed.splitlines()


def _amplify_noise(generator: Path) -> None:
    weights = read(generator)
    louder = {name: _NOISE_GAIN * x for name, x in weights.items() if "noise" in name}
    save_file(weights | louder, generator)


def painting_file(run: str) -> Path:
    return FOLDER / "paintings" / f"{run.replace('/', '-')}.png"


def scores(run: str) -> dict[str, float]:
    """The figures of evaluate.py, which captions and paints many photos in a batch."""
    lay_out(run)
    record = json.loads(call("evaluate", f"--run {run} --json --limit 4"))
    return {name: value for name, value in record.items() if isinstance(value, float)}


def resumption(run: str) -> dict[str, dict]:
    """The losses that a stopped run goes on to log, and the norms in its checkpoints after that.

    An optimiser's state is stored by each parameter's index. So the norms of its second moments
    and momenta change if a class lists its parameters in another order.
    """
    lay_out(run)
    if Path(run, "generator.log.jsonl").exists():
        Path(run, GAN_CHECKPOINT).write_bytes(lzma.decompress(PACKED_GAN.read_bytes()))
    logged = {log: len(log.read_text().splitlines()) for log in Path(run).glob("*.log.jsonl")}
    call("train", f"--resume --out {run} {RESUMPTIONS[run]}")

    result: dict[str, dict] = {"losses": {}, "norms": {}}
    for log in sorted(logged):
        stage = log.name.removesuffix(".log.jsonl")
        new_lines = log.read_text().splitlines()[logged[log] :]
        if new_lines:
            result["losses"][stage] = [json.loads(line) for line in new_lines]
            result["norms"][stage] = _norms(Path(run, f"{stage}.checkpoint.safetensors"))
    return result


def _norms(checkpoint: Path) -> dict[str, float]:
    norms = {}
    for name, x in sorted(read(checkpoint).items()):
        if name.endswith("exp_avg_sq"):
            x = x.sqrt()  # on the scale of a gradient
        if not name.endswith(("/step", "/exp_avg", "._u", "._v")):
            norms[name] = float(f"{x.float().norm():.5g}")
    return norms


# Writing the pins


def _train_format_3() -> None:
    lay_out()
    for run, flags in _TRAININGS.items():
        call("train", f"{flags} --out {run}")
    _change_settings("format_3/tuned", data="mine.jsonl", init="format_3/muon")  # not absolute

    muon, adamw = (read(f"format_3/{run}/{GAN_CHECKPOINT}") for run in ("muon", "adamw"))
    assert all(muon[name].equal(adamw[name]) for name in muon), "the runs must share their GAN"
    shutil.rmtree(FOLDER / "format_3", ignore_errors=True)
    left_out = shutil.ignore_patterns(".*", "figure.png", GAN_CHECKPOINT)
    shutil.copytree("format_3", FOLDER / "format_3", ignore=left_out)
    _pack_gan(Path("format_3/muon", GAN_CHECKPOINT))


def _pack_gan(checkpoint: Path) -> None:
    """The discriminator's 4.5 MB compress to 1, once rounded. The pins start from the rounded."""
    tensors = read(checkpoint)
    for name, x in tensors.items():
        if name.startswith("d_adam/") and name.endswith("/exp_avg"):
            tensors[name] = torch.zeros_like(x)  # with no momentum, Adam overwrites it unread
        elif name.startswith(("d/", "d_adam/")):
            tensors[name] = x.bfloat16().float()
    with safe_open(checkpoint, "pt") as file:
        PACKED_GAN.write_bytes(lzma.compress(save(tensors, file.metadata())))


def _in_new_folder(function: Callable, *arguments: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        return function(*arguments)


def _as_json(value: Any, depth: int) -> str:
    """Indented down to `depth`, and on one line below it."""
    if not depth or not isinstance(value, dict):
        return json.dumps(value)
    entries = ",\n".join(f"{json.dumps(k)}: {_as_json(v, depth - 1)}" for k, v in value.items())
    return "{\n " + entries.replace("\n", "\n ") + "\n}"


def main() -> None:
    assert hasattr(import_module("model"), "UnifiedTransformer"), "put 0f65a6b on PYTHONPATH"
    _in_new_folder(_train_format_3)
    pins: dict[str, dict] = {"captions": {}, "tokens": {}}
    for run, cases in CAPTIONS.items():
        pins["captions"][run] = {case: _in_new_folder(captions, run, case) for case in cases}
    (FOLDER / "paintings").mkdir(exist_ok=True)
    for run in PAINTINGS:
        pins["tokens"][run], pictures = _in_new_folder(paintings, run)
        Image.fromarray(pictures).save(painting_file(run))
    pins["scores"] = {run: _in_new_folder(scores, run) for run in SCORED}
    pins["resumptions"] = {run: _in_new_folder(resumption, run) for run in RESUMPTIONS}
    (FOLDER / "pins.json").write_text(_as_json(pins, 4) + "\n")


if __name__ == "__main__":
    main()
