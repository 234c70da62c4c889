"""Every setting of a run, and the presets that choose them. A `setting` is also a flag."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

from cli.settings import add_flags, given_settings, setting
from console import InputError
from older import settings as older

GRID = 8  # a picture is GRID x GRID cells
CELLS = GRID * GRID
CAPTIONS = 5  # captions that the Transformer holds at once
PATCH = 4  # a cell's own pixels are clustered at PATCH x PATCH

SPECIAL = ("[PAD]", "[SEP]", "[UNK]")
PAD, SEP, UNK = range(3)
MASK = -1  # a hidden word or cell. It is in neither vocabulary, so it can never be predicted

MOST_STEPS = 1000  # of mask-predict: many times the number of tokens that it has to fill
_WIDEST = 16_384  # far past any Transformer that one machine holds
_SIGLIP_SIZE = 224  # the only size at which SigLIP reads well


@dataclass(frozen=True)
class Config(older.OlderSettings):
    """A default is what a saved run did if it does not name the setting, so it never changes."""

    task: str = setting("both", "i2t captions, t2i paints", choices=("both", "i2t", "t2i"))
    data: str = setting("", "caption files or datasets' folders; without it, the built-in scenes")
    more_data: tuple[str, ...] = ()  # the datasets of --data after the first
    images: str = setting("", "the photos' folder, if they are not in or under the caption file's")
    init: str = setting("", "a run to fine-tune, whose settings then replace the preset's")
    limit: int = setting(0, "take this many photos of each split; 0 takes all")
    steps: int = setting(0, "cap each training stage at this many steps; 0 is no cap")
    seed: int = setting(0, "seed of everything random in training", high=2**31)

    # Photos -> grid features -> visual tokens
    backbone: str = setting("resnet50", "reads photos", choices=("resnet18", "resnet50", "siglip"))
    weights: str = setting("imagenet", "a ResNet's: imagenet, coco (a detector's), random, a file")
    photo_size: int = setting(256, "side of the photo that a ResNet reads", choices=(64, 128, 256))
    clusters: int = setting(1024, "number of visual tokens", low=2)
    pixel_weight: float = setting(1.0, "how much a cell's pixels count beside its features")
    colour_weight: float = setting(1.0, "how much pixels' colour counts beside their brightness")

    # Captions -> tokens
    bert: str = setting("minilm", "where words start", choices=("minilm", "bert-base", "random"))
    words: int = setting(2500, "keep this many of the commonest words", low=1)
    length: int = setting(16, "tokens in a caption", low=4, high=64)

    # The Transformer
    layers: int = setting(3, "Transformer layers", low=1, high=1000)
    width: int = setting(256, "size of a token's vector", low=8, high=_WIDEST)
    heads: int = setting(4, "attention heads", low=1)
    seen_cells: int = setting(
        16, "captioning averages the grid to this square number of cells", low=1, high=CELLS
    )
    dropout: float = setting(0.0, "dropout inside the Transformer", high=0.9)
    feature_dropout: float = setting(0.5, "share of a photo's features hidden", high=0.9)
    smoothing: float = setting(0.1, "label smoothing", high=0.9)
    unlikelihood: float = setting(4.0, "weight of the unlikelihood loss; 0 is the paper's baseline")
    transformer_steps: int = setting(9000, "training steps of the Transformer", low=1)
    paint_every: int = setting(
        3, "with --task both, one step in this many paints", low=2, high=1000
    )
    prompt_captions: int = setting(CAPTIONS, "most captions in a prompt", low=1, high=CAPTIONS)
    batch_size: int = setting(24, "photos in a batch, in each process", low=1, high=2**20)
    accumulate: int = setting(1, "batches whose gradients add up to one step", low=1)
    optimizer: str = setting("adamw", "for the layers' matrices", choices=("adamw", "muon"))
    learning_rate: float = setting(1.5e-3, "peak learning rate of the Transformer")
    weight_decay: float = setting(0.1, "AdamW's weight decay")

    # The GAN
    picture_size: int = setting(64, "side of a painting", choices=(32, 64, 128, 256))
    gan_width: int = setting(16, "channels at full size; they double at each halving", low=4)
    gan_view: int = setting(0, "enlarge pictures to this for the GAN's ResNet", choices=(0, 128))
    gan_steps: int = setting(18_000, "training steps of the GAN; with --init, none unless given")
    gan_warmup: float = setting(0.025, "share of them with no discriminator", high=1)
    gan_batch_size: int = setting(8, "pictures in a process's batch", low=1, high=2**20)
    generator_rate: float = setting(1e-3, "learning rate of the generator")
    discriminator_rate: float = setting(1e-3, "learning rate of the discriminator")

    # Decoding: the defaults of sample.py and evaluate.py for this run
    caption_steps: int = setting(4, "mask-predict steps for a caption", low=1, high=MOST_STEPS)
    order: str = setting("confidence", "which words settle first", choices=("confidence", "left"))
    diversity: float = setting(0.6, "how far a word's logit drops for each earlier use")
    caption_temperature: float = setting(0.0, "randomness of captions; 0 is the arg-max", high=100)
    paint_steps: int = setting(4, "mask-predict steps for a picture", low=1, high=MOST_STEPS)
    paint_temperature: float = setting(0.9, "randomness of painting; 0 is the arg-max")
    guidance: float = setting(2.0, "how far painting leans from no prompt towards the prompt")

    # No flag sets these two.
    close_up: float = 0.0  # an edit zooms in until its box is this share of the picture's side
    unified: bool = False  # the run is of format 3, and has model.py's Transformer

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise InputError(f"--width {self.width} must be a multiple of --heads {self.heads}")

    @property
    def side(self) -> int:
        """Side of the photo as the backbone reads it."""
        return _SIGLIP_SIZE if self.backbone == "siglip" else self.photo_size

    @property
    def is_older(self) -> bool:
        """Whether the run has the Transformer of releases 0.1 and 0.2, which is in older/."""
        settings = vars(self)
        return not self.unified or any(settings[name] != older.TODAY[name] for name in older.TODAY)


# The paper's decoding: the arg-max, with nothing added to the logits.
PLAIN: dict[str, Any] = dict.fromkeys(
    ("diversity", "paint_temperature", "guidance", *older.AIDS), 0.0
)

# What every preset starts from: today's model, with no aid to its captions.
_BASE = Config(unified=True, feature_dropout=0.0, **older.TODAY, **PLAIN)
_SMALL = replace(_BASE, optimizer="muon", caption_steps=8, paint_steps=8)
_LAPTOP = replace(
    _SMALL,
    colour_weight=6.0,  # at 1, tokens lose a third of a bright cell's colour
    width=192,
    heads=3,
    unlikelihood=2.0,  # the paper's 5 costs a model of this size much of its CIDEr-D
    paint_every=3,
    batch_size=32,
    learning_rate=3e-3,
    weight_decay=0.2,
    gan_view=128,  # slower steps, but truer textures in the same time
    gan_steps=3000,
    paint_temperature=0.9,
    guidance=2.0,
    close_up=0.7,  # 6 x 6 cells, in a rim of one. A scene's shapes have one size, so it has none
)
PRESETS = {
    "scenes": replace(
        _SMALL,
        backbone="resnet18",
        photo_size=128,
        clusters=256,
        pixel_weight=8.0,
        bert="random",  # BERT's "red" and "blue" are nearly one vector, and here all must differ
        length=12,
        layers=2,
        width=96,
        heads=4,
        seen_cells=4,
        smoothing=0.0,
        unlikelihood=2.7,
        transformer_steps=2400,
        paint_every=5,
        learning_rate=2e-3,
        gan_width=8,
        gan_steps=400,
        gan_warmup=0.7,
        paint_temperature=0.5,
        guidance=1.0,
    ),
    "laptop": _LAPTOP,
    "gpu": replace(
        _LAPTOP,
        weights="coco",
        clusters=4096,
        words=8000,
        layers=6,
        width=384,
        heads=6,
        seen_cells=CELLS,
        dropout=0.1,
        transformer_steps=40_000,
        batch_size=128,
        learning_rate=5e-4,
        picture_size=128,
        gan_width=32,
        gan_steps=60_000,
        gan_batch_size=32,
        generator_rate=4e-4,
        discriminator_rate=4e-4,
    ),
    "paper": replace(
        _BASE,
        weights="coco",
        clusters=10_000,
        pixel_weight=0.0,
        bert="bert-base",
        words=30_000,
        layers=12,
        width=768,
        heads=12,
        seen_cells=CELLS,
        dropout=0.1,
        smoothing=0.2,
        unlikelihood=5.0,
        transformer_steps=200_000,
        paint_every=2,
        batch_size=256,
        learning_rate=5e-5,
        weight_decay=0.01,
        picture_size=256,
        gan_width=32,
        gan_steps=200_000,
        gan_warmup=0.0,
        gan_batch_size=32,
        generator_rate=4e-4,
        discriminator_rate=1e-4,
        caption_steps=20,
    ),
}

# The settings that shape a run's weights, which fine-tuning therefore keeps.
INHERITED = (
    *("backbone", "weights", "photo_size", "clusters", "pixel_weight", "bert", "length"),
    *("layers", "width", "heads", "picture_size", "gan_width", "standardise", "colour_weight"),
)
NAMED_WEIGHTS = ("imagenet", "coco", "random")  # any other --weights is a file

add_settings = partial(add_flags, PRESETS)


def chosen_settings(args: argparse.Namespace) -> tuple[Config, dict[str, Any]]:
    """The preset, and the settings that the command line lays over it or over a saved run."""
    given = given_settings(args, [entry.name for entry in fields(Config)], NAMED_WEIGHTS)
    preset = args.preset or ("laptop" if args.data else "scenes")
    if given.keys() & older.TODAY.keys() and older.names_older_model(given):
        return Config(**older.PRESETS[preset]), given
    return PRESETS[preset], given


_Function = TypeVar("_Function", bound=Callable)


def by_format(today: _Function, earlier: Callable) -> _Function:
    """`today`, unless the run or config that it is called with is of format 1 or 2."""

    @wraps(today)
    def chosen(*args: Any, **keywords: Any) -> Any:
        configs = (getattr(value, "config", value) for value in (*args, *keywords.values()))
        config = next(value for value in configs if isinstance(value, Config))
        return (earlier if config.is_older else today)(*args, **keywords)

    return cast(_Function, chosen)
