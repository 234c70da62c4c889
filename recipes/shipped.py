"""Train a model to ship, and its baseline. Run it again, and it goes on where it stopped.

python -m recipes.shipped DATA    DATA holds flickr8k/, everyday/ and captions/

One trunk learns both directions with no unlikelihood, from real photos and from imagined ones (see
imagined.py). The model and its baseline then branch from it, and differ in that loss alone. All
three are trained by train.py's own loop. The GAN needs only the trunk's visual tokens, so
`--stage generator` can run on another core as soon as the trunk has begun.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

import train
from config import PRESETS, Config
from console import Parser, choose_device, command
from data import Photo, load_dataset
from features import cached, extract
from recipes.imagined import TextToPhoto
from recipes.text_vectors import text_vectors
from run_folder import Run, has_begun, load_run, save_run, write_config

TRUNK = replace(
    PRESETS["laptop"],
    backbone="siglip",
    words=4000,
    layers=4,
    seen_cells=4,
    unlikelihood=0.0,
    batch_size=64,
    paint_every=6,
    transformer_steps=30_000,
    gan_steps=30_000,
)
BRANCHES = {"model": 1.75, "baseline": 0.0}  # the weight of unlikelihood in each
_BRANCH_SHARE = 0.2  # of the trunk's steps
_BRANCH_RATE = 0.3  # of the trunk's learning rate
_HELD_OUT = 200  # everyday photos with five captions, beside its own 60, to tune on
_FLICKR_PAIRS = 2500  # with everyday's, enough to fit the map from texts to photos
_CELLS_SHOWN = 0.5  # of real photos, so that having cells does not mark a photo out as real


@dataclass
class WithImagined(train.Examples):
    """The real photos, and after them in `captions`, the sets that have no photo."""

    texts: Tensor  # (imagined, F)
    maps: dict[bool, TextToPhoto]  # for lone captions, and for sets
    average: Tensor  # (1 + 64, F): what stands in for cells that a photo does not have

    def count(self, task: str) -> int:
        return len(self.captions) if task == "i2t" else len(self.files)

    def features(self, indices: list[int]) -> Tensor:
        features = self.average.repeat(len(indices), 1, 1)
        for row, index in enumerate(indices):
            if index >= len(self.files):
                text = self.texts[index - len(self.files)]
                is_set = len(self.captions[index]) > 1
                features[row, 0] = self.maps[is_set].imagine(text[None])[0]
            else:
                shown = slice(None) if torch.rand(()) < _CELLS_SHOWN else slice(1)
                features[row, shown] = super().features([index])[0, shown]
        return features


@dataclass
class Sources:
    flickr: list[Photo]
    everyday: list[Photo]
    val: list[Photo]
    unseen: list[Photo]  # captions alone

    @staticmethod
    def read(data: Path) -> "Sources":
        flickr = load_dataset(Config(data=str(data / "flickr8k")))
        everyday = load_dataset(Config(data=str(data / "everyday")))
        held_out = [photo for photo in everyday["train"] if len(photo.captions) > 1][:_HELD_OUT]
        rest = [photo for photo in everyday["train"] if photo not in held_out]
        val = [*held_out, *everyday["val"], *everyday["test"]]
        files = sorted((data / "captions").glob("*.jsonl"))
        records = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
        unseen = [Photo(str(record["id"]), record["captions"]) for record in records]
        return Sources(flickr["train"], rest, val, unseen)


def _fit_map(photos: list[Photo], captions: slice, run: Run) -> TextToPhoto:
    photos, files = extract(photos, run.config, run.device)
    pooled = torch.cat([cached([file], "features")[:, 0].clone() for file in files])
    texts = text_vectors([" ".join(photo.captions[captions]) for photo in photos])
    return TextToPhoto.fit(texts, pooled)


def _with_imagined(run: Run, real: train.Examples, sources: Sources) -> WithImagined:
    sets = [photo for photo in sources.everyday if len(photo.captions) > 1]
    maps = {
        False: _fit_map(sources.everyday, slice(1), run),
        True: _fit_map(sets + sources.flickr[:_FLICKR_PAIRS], slice(None), run),
    }
    texts = text_vectors([" ".join(photo.captions) for photo in sources.unseen])
    unseen = [[run.vocabulary.encode(text) for text in photo.captions] for photo in sources.unseen]
    average = run.transformer.standardise.mean.cpu()
    return WithImagined(real.files, real.captions + unseen, real.cells, texts, maps, average)


def _prepare(
    folder: Path, config: Config, sources: Sources, device: torch.device
) -> tuple[Run, train.Examples, train.Examples]:
    """As `train.prepare`, but the words and lengths are also those of the captions alone."""
    photos, files = extract(sources.flickr + sources.everyday, config, device)
    write_config(folder, config)
    if not has_begun(folder):
        train.start_run(folder, config, photos + sources.unseen, files, device)
    run = load_run(folder, str(device))
    val = train.tokenize(run, *extract(sources.val, config, device))
    return run, train.tokenize(run, photos, files), val


def train_transformers(out: Path, trunk: Config, sources: Sources, device: torch.device) -> None:
    branch = replace(
        trunk,
        init=str((out / "trunk").absolute()),
        seed=trunk.seed + 1,  # or it would see the trunk's first batches again
        transformer_steps=round(_BRANCH_SHARE * trunk.transformer_steps),
        learning_rate=_BRANCH_RATE * trunk.learning_rate,
    )
    configs = {name: replace(branch, unlikelihood=weight) for name, weight in BRANCHES.items()}
    for name, config in ({"trunk": trunk} | configs).items():
        run, real, val = _prepare(out / name, config, sources, device)
        train.train_transformer(run, _with_imagined(run, real, sources), val)


def train_generator(out: Path, trunk: Config, sources: Sources, device: torch.device) -> None:
    run, real, _ = _prepare(out / "trunk", trunk, sources, device)
    train.train_gan(run, real)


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
    device = choose_device(args.device)
    sources = Sources.read(args.data)
    trunk = replace(TRUNK, data="flickr8k", more_data=("everyday",))  # for the record alone
    if args.stage != "generator":
        train_transformers(args.out, trunk, sources, device)
    if args.stage != "transformers":
        train_generator(args.out, trunk, sources, device)
    if not args.stage:
        export(args.out)


if __name__ == "__main__":
    main()
