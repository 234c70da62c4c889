"""Every setting of a run, and the presets that choose them. Each field is also a flag of train.py."""

import argparse
import math
import os
from dataclasses import dataclass, field, fields
from typing import Any

from console import InputError, number

GRID = 8  # a picture is GRID x GRID cells
CELLS = GRID * GRID
CAPTIONS = 5  # captions that the Transformer holds at once


def setting(default: Any, help: str, low: float = 0, high: float = math.inf, choices: tuple | None = None) -> Any:
    parse = str if isinstance(default, str) else number(type(default), low, high)
    return field(default=default, metadata={"help": help, "checks": {"type": parse, "choices": choices}})


@dataclass(frozen=True)
class Config:
    """The defaults are the `laptop` preset."""

    task: str = setting("both", "i2t captions photos, t2i paints captions", choices=("both", "i2t", "t2i"))
    data: str = setting("", "a caption file or a dataset's folder; without it, the built-in scenes")
    images: str = setting("", "the photos' folder, if they are not in or under the caption file's")
    init: str = setting("", "a run to fine-tune, whose settings then replace the preset's")
    limit: int = setting(0, "take this many photos of each split; 0 takes all")
    steps: int = setting(0, "cap each training stage at this many steps; 0 is no cap")
    seed: int = setting(0, "seed of everything random in training", high=2**31)

    # Photos -> grid features -> visual tokens
    backbone: str = setting("resnet50", "the network that reads photos", choices=("resnet18", "resnet50"))
    weights: str = setting("imagenet", "its weights: imagenet, coco (Faster R-CNN's), random, or a file")
    photo_size: int = setting(256, "side of the photo that it reads", choices=(64, 128, 256))
    clusters: int = setting(1024, "number of visual tokens", low=2)
    pixel_weight: float = setting(1.0, "how much a cell's pixels count in clustering, beside its features")

    # Captions -> tokens
    bert: str = setting("minilm", "where word embeddings start", choices=("minilm", "bert-base", "random"))
    words: int = setting(2500, "keep this many of the commonest words", low=1)
    length: int = setting(16, "tokens in a caption", low=4, high=64)

    # The Transformer
    layers: int = setting(3, "Transformer layers", low=1)
    width: int = setting(256, "size of a token's vector", low=8)
    heads: int = setting(4, "attention heads", low=1)
    attention: str = setting("one-way", "full is the paper's; one-way can be cached", choices=("one-way", "full"))
    seen_cells: int = setting(16, "cells of a photo shown in a captioning step", low=1, high=CELLS)
    dropout: float = setting(0.0, "dropout inside the Transformer", high=0.9)
    feature_dropout: float = setting(0.5, "share of a photo's features hidden, against learning it by heart", high=0.9)
    smoothing: float = setting(0.1, "label smoothing", high=0.9)
    unlikelihood: float = setting(4.0, "weight of the unlikelihood loss; 0 is the paper's baseline")
    spared_words: int = setting(8, "this many of the commonest words may be repeated freely")
    transformer_steps: int = setting(9000, "training steps of the Transformer", low=1)
    paint_every: int = setting(3, "with --task both, one step in this many trains painting", low=2)
    prompt_captions: int = setting(CAPTIONS, "a painting step sees at most this many captions", low=1, high=CAPTIONS)
    batch_size: int = setting(24, "photos in a batch, in each process", low=1)
    accumulate: int = setting(1, "batches whose gradients add up to one step", low=1)
    learning_rate: float = setting(1.5e-3, "peak learning rate of the Transformer")
    weight_decay: float = setting(0.1, "AdamW's weight decay")

    # The GAN
    picture_size: int = setting(64, "side of a painting", choices=(32, 64, 128, 256))
    gan_width: int = setting(16, "channels at full size; they double at each halving", low=4)
    gan_steps: int = setting(18_000, "training steps of the GAN", low=1)
    gan_warmup: float = setting(0.025, "share of them that reconstruct, with no discriminator", high=1)
    gan_batch_size: int = setting(8, "pictures in a batch, in each process", low=1)
    generator_rate: float = setting(1e-3, "learning rate of the generator")
    discriminator_rate: float = setting(1e-3, "learning rate of the discriminator")

    # Decoding: the defaults of sample.py and evaluate.py for this run
    caption_steps: int = setting(4, "mask-predict steps for a caption", low=1)
    diversity: float = setting(0.6, "how far a word's logit drops for each earlier use")
    fluency: float = setting(0.6, "weight of familiar phrases in choosing words; 0 picks each word alone")
    grounding: float = setting(12.0, "how much the words that the photo alone suggests are favoured")
    caption_temperature: float = setting(0.0, "randomness of captions; 0 takes the likeliest words", high=100)
    paint_steps: int = setting(4, "mask-predict steps for a picture", low=1)
    paint_temperature: float = setting(0.9, "randomness of painting; 0 is the authors' arg-max")
    guidance: float = setting(2.0, "how far painting leans from no prompt towards the prompt")

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise InputError(f"--width {self.width} must be a multiple of --heads {self.heads}")


PRESETS = {
    "scenes": Config(backbone="resnet18", photo_size=128, clusters=256, pixel_weight=8.0, length=12, width=96,
                     seen_cells=32, feature_dropout=0.0, smoothing=0.0, unlikelihood=0.2, transformer_steps=3600,
                     paint_every=5, batch_size=16, learning_rate=1e-3, gan_width=8, gan_steps=400, gan_warmup=0.7,
                     caption_steps=8, diversity=0.2, grounding=0.0, paint_steps=8, paint_temperature=0.5, guidance=1.0),
    "laptop": Config(),
    "gpu": Config(weights="coco", clusters=4096, words=8000, layers=6, width=384, heads=6, seen_cells=CELLS,
                  dropout=0.1, transformer_steps=40_000, paint_every=2, batch_size=128, learning_rate=5e-4,
                  picture_size=128, gan_width=32, gan_steps=60_000, gan_batch_size=32,
                  generator_rate=4e-4, discriminator_rate=4e-4),
    "paper": Config(weights="coco", clusters=10_000, pixel_weight=0.0, bert="bert-base", words=30_000,
                    layers=12, width=768, heads=12, attention="full", seen_cells=CELLS, dropout=0.1,
                    feature_dropout=0.0, smoothing=0.2, unlikelihood=5.0, spared_words=0, transformer_steps=200_000,
                    paint_every=2, batch_size=256, learning_rate=5e-5, weight_decay=0.01, picture_size=256,
                    gan_width=32, gan_steps=200_000, gan_warmup=0.0, gan_batch_size=32,
                    generator_rate=4e-4, discriminator_rate=1e-4,
                    caption_steps=20, diversity=0.0, fluency=0.0, grounding=0.0, paint_temperature=0.0, guidance=0.0),
}  # fmt: skip
# The settings that shape a run's weights, which fine-tuning therefore keeps.
INHERITED = ("backbone", "weights", "photo_size", "clusters", "pixel_weight", "bert", "length", "layers", "width",
             "heads", "picture_size", "gan_width")  # fmt: skip


def add_settings(parser: argparse.ArgumentParser, names: tuple[str, ...] = ()) -> None:
    """Add --preset, --random-weights, and a flag for each setting (or for those in `names`)."""
    parser.add_argument("--preset", choices=PRESETS, help="sizes and schedules (default: scenes; with --data, laptop)")
    parser.add_argument("--random-weights", action="store_true", help="download nothing (default: pretrained)")
    for entry in (entry for entry in fields(Config) if entry.name in names or not names):
        values = {name: getattr(preset, entry.name) for name, preset in PRESETS.items()}
        shown = ", ".join(f"{name} {value}" for name, value in values.items()) if len({*values.values()}) > 1 else ""
        help = f"{entry.metadata['help']} (default: {shown or str(entry.default) or 'none'})"
        parser.add_argument("--" + entry.name.replace("_", "-"), help=help, **entry.metadata["checks"])


def chosen_settings(args: argparse.Namespace) -> tuple[Config, dict[str, Any]]:
    """The preset, and the settings that the command line lays over it or over a saved run."""
    given = {entry.name: value for entry in fields(Config) if (value := getattr(args, entry.name, None)) is not None}
    paths = ["data", "images", "init"] + ["weights"] * (args.weights not in ("imagenet", "coco", "random"))
    given |= {name: os.path.abspath(given[name]) for name in paths if given.get(name)}  # to be found from anywhere
    given |= {"weights": "random", "bert": "random"} if args.random_weights else {}
    return PRESETS[args.preset or ("laptop" if args.data else "scenes")], given
