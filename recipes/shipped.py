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

import torch

import train
from config import PRESETS, Config
from console import Parser, choose_device, command
from data import Photo
from features import extract
from recipes.colours import with_colour_lessons
from recipes.examples import to_caption, to_paint
from recipes.sources import Sources
from run_folder import Run, has_begun, load_run, read_config, save_run, write_config

ROOT = replace(
    PRESETS["laptop"],
    data="flickr8k",  # these two are for the record alone
    more_data=("everyday", "captions"),
    backbone="siglip",
    clusters=2048,
    words=4000,
    layers=4,
    heads=6,
    seen_cells=1,
    smoothing=0.0,
    unlikelihood=0.0,
    transformer_steps=5000,
    paint_every=6,
    batch_size=48,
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
    """As `train.prepare`, but the words and lengths are also those of the captions alone."""
    if not has_begun(folder):
        photos, files = extract(sources.real, config, device)
        train.start_run(folder, config, photos + sources.unseen, files, device)
    write_config(folder, config)
    return load_run(folder, str(device))


def train_transformer(run: Run, sources: Sources, stage: str) -> None:
    examples = to_caption(run, sources)
    if stage in ("root", "trunk"):
        examples = examples.one_by_one()
    else:
        times = [_times_read(photo) for photo in sources.real + sources.unseen]
        examples = examples.repeated(times)
    pictures = to_paint(run, sources)
    if stage in ("trunk", *BRANCHES):
        pictures = with_colour_lessons(run, pictures)
    val = train.tokenize(run, *extract(sources.val, run.config, run.device))
    train.train_transformer(run, examples, val, to_paint=pictures)


def _times_read(photo: Photo) -> int:
    return _COCO_SETS if photo.source == "coco" else 1


def grow(parent: Run, sources: Sources, stage: str, settings: dict[str, Any]) -> Run:
    """Train a stage from its parent's weights, in a folder beside it."""
    seed = parent.config.seed + 1  # or it would see its parent's first batches again
    config = replace(parent.config, init=str(parent.folder.absolute()), seed=seed, **settings)
    run = begin(parent.folder.with_name(stage), config, sources, parent.device)
    train_transformer(run, sources, stage)
    return run


def train_transformers(root: Run, sources: Sources) -> None:
    train_transformer(root, sources, "root")
    trunk = grow(root, sources, "trunk", TRUNK)
    for stage, weight in BRANCHES.items():
        branch = grow(trunk, sources, stage, BRANCH | {"unlikelihood": weight})
        grow(branch, sources, f"{stage}-polished", POLISH)


def export(out: Path) -> None:
    """Each branch with the root's generator, in half precision."""
    generator = load_run(out / "root", "cpu").generator
    for name in BRANCHES:
        run = load_run(out / f"{name}-polished", "cpu")
        config = replace(read_config(out / name), init="")  # of both directions, to fine-tune with
        run = replace(run, config=config, generator=generator)
        save_run(run, out / "exported" / name, torch.float16)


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
        train_transformers(root, sources)
    if args.stage != "transformers":
        train.train_gan(root, to_paint(root, sources))
    if not args.stage:
        export(args.out)


if __name__ == "__main__":
    main()
