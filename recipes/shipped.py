"""Train the shipped model and its baseline. Run it again, and it goes on where it stopped.

python -m recipes.shipped DATA    DATA holds flickr8k/, everyday/ and captions/

    root -> trunk -> model    -> model-polished
      |          `-> baseline -> baseline-polished
      `-> generator

The root and the trunk learn both directions with no unlikelihood, from real photos and imagined
ones (imagined.py), and from each caption on its own. The trunk paints more often, and adds lessons
in colour (colours.py). The model and its baseline read whole sets of captions, and differ in that
loss alone. Each ends with a short polish of its captions. All are trained by train.py's own loop.
The GAN needs only the visual tokens, so `--stage generator` can run on another core as soon as the
root has begun.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from config import PRESETS, Config

import torch

import run_folder
import train
from features import extract
from recipes.colours import with_colour_lessons
from recipes.examples import to_caption, to_paint
from recipes.sources import Sources
from run_folder import Run, has_begun, load_run, save_untrained, write_config
from support.console import Parser, command
from support.devices import choose_device
from support.tensors import read_tensors, write_tensors

ROOT = replace(
    PRESETS["laptop"],
    data="flickr8k",  # these two are for the record alone
    more_data=("everyday", "captions"),
    backbone="siglip",
    clusters=2048,
    words=4000,
    heads=6,
    seen_cells=1,
    feature_dropout=0.0,
    unlikelihood=0.0,
    transformer_steps=5000,
    accumulate=2,
    learning_rate=2e-3,
    weight_decay=0.1,
    gan_width=24,
    gan_steps=5000,
    gan_warmup=0.01,  # 50 steps: the mean patches are a good start already
    paint_temperature=1.4,  # cooler paintings leave their subject out; hotter ones look less real
    guidance=1.0,  # more makes flat patches of the colour that was asked for
)
# What each later stage changes of its parent's settings.
TRUNK: dict[str, Any] = {
    "transformer_steps": 10_000,
    "paint_every": 5,
    "batch_size": 64,
    "accumulate": 1,  # painting gains more from many steps than from large ones
    "learning_rate": 1.5e-3,
}
BRANCH: dict[str, Any] = {"transformer_steps": 2400, "paint_every": 8, "learning_rate": 6e-4}
POLISH: dict[str, Any] = {"task": "i2t", "transformer_steps": 400, "learning_rate": 2e-4}
BRANCHES = {"model": 2.0, "baseline": 0.0}  # the weight of unlikelihood in each
_COCO_SETS = 2  # times as often as other photos: COCO is most like what people photograph


def begin(folder: Path, config: Config, sources: Sources, device: torch.device) -> Run:
    """As `train.prepare`, but the words and lengths are also those of the captions alone.

    Every stage begins on the same data, so it keeps its parent's lengths and feature statistics.
    """
    if not has_begun(folder):
        photos, files = extract(sources.real, config, device)
        run = train.new_run(folder, config, photos + sources.imagined, files, device)
        save_untrained(run, sources.fingerprints())
    write_config(folder, config)
    return load_run(folder, str(device))


def _train_stage(run: Run, sources: Sources, stage: str) -> None:
    examples = to_caption(run, sources)
    if stage in ("root", "trunk"):
        examples = examples.one_by_one()
    else:
        times = [_COCO_SETS if photo.source == "coco" else 1 for photo in examples.photos]
        examples = examples.repeated(times)
    pictures = to_paint(run, sources)
    if stage in ("trunk", *BRANCHES):
        pictures = with_colour_lessons(run, pictures)
    val = train.tokenize(run, *extract(sources.val, run.config, run.device))
    train.train_transformer(run, {"i2t": examples, "t2i": pictures}, val)


def _grow(parent: Run, sources: Sources, stage: str, settings: dict[str, Any]) -> Run:
    """Train a stage from its parent's weights, in a folder beside it."""
    seed = parent.config.seed + 1  # or it would see its parent's first batches again
    config = replace(parent.config, init=str(parent.folder.absolute()), seed=seed, **settings)
    run = begin(parent.folder.with_name(stage), config, sources, parent.device)
    _train_stage(run, sources, stage)
    return run


def _train_transformers(root: Run, sources: Sources) -> None:
    _train_stage(root, sources, "root")
    trunk = _grow(root, sources, "trunk", TRUNK)
    for stage, weight in BRANCHES.items():
        branch = _grow(trunk, sources, stage, BRANCH | {"unlikelihood": weight})
        _grow(branch, sources, f"{stage}-polished", POLISH)


def _export(out: Path) -> None:
    """Each branch, with its polished Transformer and the root's generator.

    The settings stay the branch's: they are of both directions, and suit fine-tuning.
    """
    for name in BRANCHES:
        destination = out / "exported" / name
        run_folder.export(out / name, destination)
        polished = out / f"{name}-polished" / "transformer.safetensors"
        for weights in (polished, out / "root" / "generator.safetensors"):
            write_tensors(destination / weights.name, read_tensors(weights, torch.float16))


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the folder of the datasets")
    add("--out", type=Path, default=Path("runs/shipped"), help="(default: runs/shipped)")
    add("--stage", choices=("transformers", "generator"), help="(default: both, and the export)")
    args = parser.parse_args()
    sources = Sources.read(args.data)
    root = begin(args.out / "root", ROOT, sources, choose_device(args.device))
    if args.stage != "generator":
        _train_transformers(root, sources)
    if args.stage != "transformers":
        no_photos = train.tokenize(root, [], [])  # the Transformer may be too young for a figure
        train.train_gan(root, to_paint(root, sources), val=no_photos)
    if not args.stage:
        _export(args.out)


if __name__ == "__main__":
    main()
