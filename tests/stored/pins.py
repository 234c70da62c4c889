"""What stored runs compute. pins.safetensors holds `outputs` as release 7ab71a6 computed them.

Each run was trained by a release of its format. Pins written by today's code would prove nothing.
"""

import lzma
import shutil
from pathlib import Path

import torch

import run_folder

FOLDER = Path(__file__).resolve().parent
GAN_CHECKPOINT = "generator.checkpoint.safetensors"  # the largest file: all runs share format 3's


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
    # An optimizer's state is stored by each parameter's index, so their order is pinned too.
    resumed = [*model.parameters()] * (name >= "format_3") + [*run.generator.parameters()]
    return {
        f"{name} order": torch.stack([parameter.norm() for parameter in resumed]),
        f"{name} words": model("i2t", features, text),
        f"{name} cells": model.predict_cells(masked, prompt),
        f"{name} unprompted": model.predict_cells(masked[:1], prompt[:1, :0]),
        f"{name} picture": run.generator(cells[:1], noise)[..., ::3, ::3].contiguous(),
    }
