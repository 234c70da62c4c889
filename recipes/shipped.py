"""Train the shipped model and its baseline. Run it again, and it goes on where it stopped.

python -m recipes.shipped DATA    DATA holds flickr8k/, everyday/ and captions/

The trunk learns both directions with no unlikelihood, from real photos and imagined ones
(imagined.py), from each caption on its own, and from lessons in colour (colours.py). Its two
branches, the model and its baseline, read whole sets of captions, and differ in that loss alone.
All are trained by train.py's own loops.

With --init, the trunk grows from that run, and keeps its visual tokens and its generator.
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
from run_folder import Run, find_run, has_begun, load_run, save_untrained, seen_by
from support.console import Parser, command
from support.devices import choose_device

TRUNK = replace(
    PRESETS["laptop"],
    data="flickr8k",  # these two are for the record alone
    more_data=("everyday", "captions"),
    backbone="siglip",
    clusters=2048,
    words=4000,
    layers=6,
    heads=6,
    seen_cells=1,
    unlikelihood=0.0,
    feature_dropout=0.0,  # the noise of imagined features does its work
    transformer_steps=12_000,
    paint_every=10,
    batch_size=96,
    learning_rate=1.5e-3,
    weight_decay=0.1,
    gan_width=24,
    gan_steps=5000,
    gan_warmup=0.01,  # 50 steps: the mean patches are a good start already
    caption_temperature=1.3,  # at which validation photos just reach Div-2 56
    paint_temperature=1.4,  # cooler paintings leave their subject out; hotter ones look less real
    guidance=1.0,  # more makes flat patches of the colour that was asked for
)
BRANCH: dict[str, Any] = {
    "seed": 1,  # or it would see the trunk's first batches again
    "transformer_steps": 2400,
    "batch_size": 64,
    "learning_rate": 6e-4,
    "gan_steps": 0,  # it has the trunk's generator
}
BRANCHES = {"model": 2.0, "baseline": 0.0}  # the weight of unlikelihood in each
# Captions are written at these lengths first. People's commonest is 10, which scores a higher
# CIDEr-D, but a spare mask is filled with a guess: each costs about five true captions in 100.
LENGTHS = (8, 9, 7)


def begin(folder: Path, config: Config, sources: Sources, device: torch.device) -> Run:
    """As `train.prepare`, but the words are also those of the captions alone."""
    if not has_begun(folder):
        photos, files = extract(sources.real, config, device)
        run = train.new_run(folder, config, photos + sources.imagined, files, device)
        others = [n for n in run.transformer.lengths.tolist() if n not in LENGTHS]
        run.transformer.lengths[:] = torch.tensor([*LENGTHS, *others])
        inherited = seen_by(Path(config.init)) if config.init else set()
        save_untrained(run, sources.fingerprints() | inherited)
    return load_run(folder, str(device))


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the folder of the datasets")
    add("--init", type=find_run, help="a run to grow from, which may have fewer layers")
    add("--out", type=Path, default=Path("runs/shipped"), help="(default: runs/shipped)")
    args = parser.parse_args()
    device = choose_device(args.device)
    sources = Sources.read(args.data)
    config = replace(TRUNK, init=str(args.init.absolute()), gan_steps=0) if args.init else TRUNK
    trunk = begin(args.out / "trunk", config, sources, device)
    captions = to_caption(trunk, sources)
    pictures = to_paint(trunk, sources)
    lessons = with_colour_lessons(trunk, pictures)
    val = train.tokenize(trunk, *extract(sources.val, TRUNK, device))
    train.train_transformer(trunk, {"i2t": captions.one_by_one(), "t2i": lessons}, val)
    train.train_gan(trunk, pictures, val)

    for name, weight in BRANCHES.items():
        config = replace(TRUNK, init=str(trunk.folder.absolute()), unlikelihood=weight, **BRANCH)
        branch = begin(args.out / name, config, sources, device)
        train.train_transformer(branch, {"i2t": captions.with_more_coco(), "t2i": lessons}, val)
        run_folder.export(branch.folder, args.out / "exported" / name)


if __name__ == "__main__":
    main()
