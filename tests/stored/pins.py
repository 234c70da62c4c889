"""What stored runs compute, and the script that had release 7ab71a6 write it down.

    PYTHONPATH=CHECKOUT_OF_7ab71a6 python tests/stored/pins.py

Earlier releases trained formats 1 to 3. The script trains format_4/ and writes pins.safetensors.
Pins written by today's code would prove nothing.
"""

import lzma
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from safetensors.torch import load, load_file, save_file

import run_folder

FOLDER = Path(__file__).resolve().parent
GAN_CHECKPOINT = "generator.checkpoint.safetensors"  # the largest file: all runs share format 3's
_TINY = (
    "--preset scenes --random-weights --photo-size 64 --picture-size 32 --clusters 16 --layers 1 "
    "--width 16 --heads 2 --batch-size 4 --limit 4 --learning-rate 0.02 --colour-weight 6 "
    "--gan-width 4 --gan-batch-size 2 --gan-steps 4 --gan-warmup 0.25 --generator-rate 0.002"
)
_FORMAT_4 = (
    f"train {_TINY} --transformer-steps 20 --out format_4/finished "
    "--diversity 0.5 --order left --caption-guidance 0.8",
    f"train {_TINY} --transformer-steps 30 --steps 20 --mirror --out format_4/stopped",
    "run_folder format_4/finished format_4/exported",
)


def runs() -> list[str]:
    return sorted(p.parent.relative_to(FOLDER).as_posix() for p in FOLDER.rglob("config.json"))


def gan_checkpoint() -> bytes:
    return lzma.decompress((FOLDER / "format_3" / f"{GAN_CHECKPOINT}.xz").read_bytes())


def lay_out(*folders: str) -> None:
    """Fill the working directory with the scenes, a dataset with a new word, and these runs."""
    # A run resumes only on the very same files, and another Pillow may compress them otherwise.
    shutil.copytree(FOLDER / "scenes", "cache/scenes")
    shutil.copy(FOLDER / "mine.jsonl", ".")
    for folder in folders:
        shutil.copytree(FOLDER / folder, folder)


@torch.no_grad()
def outputs(name: str) -> dict[str, torch.Tensor]:
    """Both networks' outputs on fixed inputs: a short history, and masks with and without a gap."""
    run = run_folder.load_run(FOLDER / name, "cpu")
    assert run.generator
    model = run.transformer
    text = torch.zeros(2, 3, run.config.length, dtype=torch.long)
    text[:, 0, :5] = torch.tensor(run.vocabulary.encode("a red circle at zebra"))
    text[0, 1, :4] = torch.arange(7, 11)
    prompt = text.clone()
    text[0, 2, :6] = torch.tensor([3, -1, 5, -1, -1, 8])
    text[1, 2] = -1
    text[1, 2, :2] = torch.tensor([4, 6])
    features = torch.arange(2 * 64 * 128.0).double().square().sin().float().view(2, 64, 128)
    cells = torch.arange(128).view(2, 64).square() // 7 % 16
    masked = cells.masked_fill(torch.arange(64) % 9 == 0, -1)
    noise = 30 * features[:1, :8].view(1, 1, 32, 32)  # loud, as a young generator hardly uses it
    # In 7ab71a6, the Transformer of formats 1 and 2 has no `forward`.
    has_forward = "forward" in vars(type(model))
    words = model("i2t", features, text) if has_forward else model.predict_words(features, text)
    # An optimizer's state is stored by each parameter's index, so their order is pinned too.
    resumed = [*model.parameters()] * (name >= "format_3") + [*run.generator.parameters()]
    return {
        f"{name} order": torch.stack([parameter.norm() for parameter in resumed]),
        f"{name} words": words,
        f"{name} cells": model.predict_cells(masked, prompt),
        f"{name} unprompted": model.predict_cells(masked[:1], prompt[:1, :0]),
        f"{name} picture": run.generator(cells[:1], noise)[..., ::3, ::3].contiguous(),
    }


def main() -> None:
    assert run_folder._FORMAT == 4, "put 7ab71a6 on PYTHONPATH"
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        lay_out()
        for command in _FORMAT_4:
            subprocess.run([sys.executable, "-m", *command.split(), "--device", "cpu"], check=True)
        own, shared = load_file(f"format_4/stopped/{GAN_CHECKPOINT}"), load(gan_checkpoint())
        assert {n: x.shape for n, x in own.items()} == {n: x.shape for n, x in shared.items()}
        Path("format_4/finished/transformer.checkpoint.safetensors").unlink()
        shutil.rmtree(FOLDER / "format_4", ignore_errors=True)
        left_out = shutil.ignore_patterns(".*", "figure.png", GAN_CHECKPOINT)
        shutil.copytree("format_4", FOLDER / "format_4", ignore=left_out)
    pins = {key: x for name in runs() for key, x in outputs(name).items()}
    save_file(pins, FOLDER / "pins.safetensors")


if __name__ == "__main__":
    main()
