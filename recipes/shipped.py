"""Train the shipped model and its baseline. Run it again, and it goes on where it stopped.

python -m recipes.shipped DATA    DATA holds flickr8k/, everyday/ and captions/

One trunk learns both directions with no unlikelihood, from real photos and from imagined ones (see
imagined.py), and from each caption on its own. The model and its baseline then branch from it, read
whole sets of captions, and differ in that loss alone. All three are trained by train.py's own loop.
The GAN needs only the trunk's visual tokens, so `--stage generator` can run on another core as soon
as the trunk has begun.
"""

from dataclasses import replace
from pathlib import Path

import torch

import train
from config import PRESETS, Config
from console import Parser, choose_device, command
from data import Photo
from features import extract
from recipes.examples import to_caption, to_paint
from recipes.sources import Sources
from run_folder import Run, has_begun, load_run, save_run, write_config

TRUNK = replace(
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
    transformer_steps=8000,
    paint_every=6,
    batch_size=48,
    accumulate=2,
    learning_rate=2e-3,
    weight_decay=0.1,
    gan_width=24,
    gan_steps=2500,
)
BRANCHES = {"model": 1.75, "baseline": 0.0}  # the weight of unlikelihood in each
_BRANCH_SHARE = 0.12  # of the trunk's steps
_BRANCH_RATE = 0.3  # of the trunk's learning rate
_COCO_SETS = 2  # times as often as other photos: COCO is most like what people photograph


def begin(folder: Path, config: Config, sources: Sources, device: torch.device) -> Run:
    """As `train.prepare`, but the words and lengths are also those of the captions alone."""
    if not has_begun(folder):
        photos, files = extract(sources.real, config, device)
        train.start_run(folder, config, photos + sources.unseen, files, device)
    write_config(folder, config)
    return load_run(folder, str(device))


def train_transformer(run: Run, sources: Sources) -> None:
    examples = to_caption(run, sources)
    if run.config.init:
        times = [_times_read(photo) for photo in sources.real + sources.unseen]
        examples = examples.repeated(times)
    else:
        examples = examples.one_by_one()
    val = train.tokenize(run, *extract(sources.val, run.config, run.device))
    train.train_transformer(run, examples, val, to_paint=to_paint(run, sources))


def _times_read(photo: Photo) -> int:
    return _COCO_SETS if photo.source == "coco" else 1


def branch(trunk: Run, unlikelihood: float) -> Config:
    config = trunk.config
    return replace(
        config,
        init=str(trunk.folder.absolute()),
        seed=config.seed + 1,  # or it would see the trunk's first paintings again
        unlikelihood=unlikelihood,
        transformer_steps=round(_BRANCH_SHARE * config.transformer_steps),
        learning_rate=_BRANCH_RATE * config.learning_rate,
    )


def train_transformers(trunk: Run, sources: Sources) -> None:
    train_transformer(trunk, sources)
    for name, weight in BRANCHES.items():
        run = begin(trunk.folder.with_name(name), branch(trunk, weight), sources, trunk.device)
        train_transformer(run, sources)


def export(out: Path) -> None:
    """Each branch with the trunk's generator, in half precision."""
    generator = load_run(out / "trunk", "cpu").generator
    for name in BRANCHES:
        run = load_run(out / name, "cpu")
        run = replace(run, config=replace(run.config, init=""), generator=generator)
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
    trunk = begin(args.out / "trunk", TRUNK, sources, choose_device(args.device))
    if args.stage != "generator":
        train_transformers(trunk, sources)
    if args.stage != "transformers":
        train.train_gan(trunk, to_paint(trunk, sources))
    if not args.stage:
        export(args.out)


if __name__ == "__main__":
    main()
