"""Every setting of a run, and the presets that choose them. Each is also a flag of train.py."""

import argparse
import math
import os
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

from console import InputError, number

GRID = 8  # a picture is GRID x GRID cells
CELLS = GRID * GRID
CAPTIONS = 5  # captions that the Transformer holds at once
PATCH = 4  # a cell's own pixels are clustered at PATCH x PATCH

SPECIAL = ("[PAD]", "[SEP]", "[UNK]")
PAD, SEP, UNK = range(3)
MASK = -1  # a hidden word or cell. It is in neither vocabulary, so it can never be predicted
_LATER = -2  # a hidden word that is not to be predicted yet

_SIGLIP_SIZE = 224  # the only size at which SigLIP reads well


def setting(
    default: Any, help: str, low: float = 0, high: float = math.inf, choices: tuple | None = None
) -> Any:
    """A field of Config, with what its flag needs."""
    parse = str if isinstance(default, str) else number(type(default), low, high)
    checks = {"type": parse, "choices": choices}
    return field(default=default, metadata={"help": help, "checks": checks})


@dataclass(frozen=True)
class Config:
    """A default is what a saved run did if it does not name the setting, so it never changes."""

    task: str = setting("both", "i2t captions, t2i paints", choices=("both", "i2t", "t2i"))
    data: str = setting("", "caption files or datasets' folders; without it, the built-in scenes")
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

    # Captions -> tokens
    bert: str = setting("minilm", "where words start", choices=("minilm", "bert-base", "random"))
    words: int = setting(2500, "keep this many of the commonest words", low=1)
    length: int = setting(16, "tokens in a caption", low=4, high=64)

    # The Transformer
    layers: int = setting(3, "Transformer layers", low=1)
    width: int = setting(256, "size of a token's vector", low=8)
    heads: int = setting(4, "attention heads", low=1)
    attention: str = setting(
        "one-way", "full is the paper's", choices=("one-way", "causal", "full")
    )
    seen_cells: int = setting(16, "cells shown in a captioning step", low=1, high=CELLS)
    dropout: float = setting(0.0, "dropout inside the Transformer", high=0.9)
    feature_dropout: float = setting(0.5, "share of a photo's features hidden", high=0.9)
    smoothing: float = setting(0.1, "label smoothing", high=0.9)
    unlikelihood: float = setting(4.0, "weight of the unlikelihood loss; 0 is the paper's baseline")
    spared_words: int = setting(8, "this many of the commonest words may be repeated freely")
    transformer_steps: int = setting(9000, "training steps of the Transformer", low=1)
    paint_every: int = setting(3, "with --task both, one step in this many trains painting", low=2)
    prompt_captions: int = setting(CAPTIONS, "most captions in a prompt", low=1, high=CAPTIONS)
    batch_size: int = setting(24, "photos in a batch, in each process", low=1)
    accumulate: int = setting(1, "batches whose gradients add up to one step", low=1)
    learning_rate: float = setting(1.5e-3, "peak learning rate of the Transformer")
    weight_decay: float = setting(0.1, "AdamW's weight decay")

    # The GAN
    picture_size: int = setting(64, "side of a painting", choices=(32, 64, 128, 256))
    gan_width: int = setting(16, "channels at full size; they double at each halving", low=4)
    gan_steps: int = setting(18_000, "training steps of the GAN; with --init, none unless given")
    gan_warmup: float = setting(0.025, "share of them with no discriminator", high=1)
    gan_batch_size: int = setting(8, "pictures in a batch, in each process", low=1)
    generator_rate: float = setting(1e-3, "learning rate of the generator")
    discriminator_rate: float = setting(1e-3, "learning rate of the discriminator")

    # Decoding: the defaults of sample.py and evaluate.py for this run
    caption_steps: int = setting(4, "mask-predict steps for a caption", low=1)
    diversity: float = setting(0.6, "aid: how far a word's logit drops for each earlier use")
    fluency: float = setting(0.6, "aid: weight of familiar phrases in choosing words")
    grounding: float = setting(12.0, "aid: favour for the words that the photo alone suggests")
    caption_temperature: float = setting(0.0, "randomness of captions; 0 is the arg-max", high=100)
    paint_steps: int = setting(4, "mask-predict steps for a picture", low=1)
    paint_temperature: float = setting(0.9, "aid: randomness of painting; 0 is the arg-max")
    guidance: float = setting(2.0, "aid: how far painting leans from no prompt towards the prompt")

    # Settings that format 1 does not have. They stand last, so that the others keep their places.
    history: str = setting(
        "masked", "how one-way training shows earlier captions", choices=("whole", "masked")
    )
    order: str = setting(
        "confidence", "which words are settled first", choices=("confidence", "left")
    )
    standardise: str = setting(
        "no", "give each channel of the features mean 0 and spread 1", choices=("yes", "no")
    )
    cell_masking: str = setting(
        "uniform", "cosine hides more of a picture in training", choices=("uniform", "cosine")
    )
    optimizer: str = setting(
        "adamw", "for the blocks' matrices; adamw is the paper's", choices=("adamw", "muon")
    )
    colour_weight: float = setting(1.0, "how much pixels' colour counts beside their brightness")
    cell_sharing: float = setting(
        0.0, "share of a visual token's target that goes to tokens like it", high=0.9
    )
    composition: float = setting(0.0, "aid: how far each place keeps to what is usual there")
    more_data: tuple[str, ...] = ()  # the datasets of --data after the first
    format_1: bool = False  # such a run keeps its way of splitting words and of drawing noise

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise InputError(f"--width {self.width} must be a multiple of --heads {self.heads}")

    @property
    def side(self) -> int:
        """Side of the photo as the backbone reads it."""
        return _SIGLIP_SIZE if self.backbone == "siglip" else self.photo_size


# The paper's decoding: none of the aids in phrases.py.
PLAIN: dict[str, Any] = {
    "diversity": 0.0,
    "fluency": 0.0,
    "grounding": 0.0,
    "paint_temperature": 0.0,
    "guidance": 0.0,
    "composition": 0.0,
}

# What the scenes and photos share.
_SMALL = Config(
    history="whole",
    standardise="yes",
    cell_masking="cosine",
    spared_words=0,
    optimizer="muon",
    paint_steps=8,
)
_LAPTOP = replace(
    _SMALL,
    colour_weight=6.0,  # at 1, tokens lose a third of a bright cell's colour
    width=192,
    heads=3,
    attention="causal",
    cell_sharing=0.3,
    unlikelihood=2.0,  # the paper's 5 costs a model of this size a quarter of its CIDEr-D
    paint_every=2,
    learning_rate=3e-3,
    weight_decay=0.2,
    gan_steps=8000,
    order="left",
    caption_steps=16,
    diversity=0.1,  # enough, with its retries, for five different captions; more makes them false
    fluency=0.0,  # it trades a caption's last words for a familiar phrase
    grounding=0.0,  # it forces in nouns: "playing inflatable pool"
    composition=1.5,  # at 0 a skier is all snow; above this a person grows into a blob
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
        feature_dropout=0.0,
        smoothing=0.0,
        unlikelihood=2.7,  # at 2 an object is often left out, and at 3.5 words are: "a in the"
        transformer_steps=2000,
        paint_every=5,
        batch_size=16,
        learning_rate=2e-3,
        gan_width=8,
        gan_steps=400,
        gan_warmup=0.7,
        caption_steps=12,
        diversity=0.2,
        fluency=0.0,  # familiar phrases know nothing of which colour stands where
        grounding=0.0,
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
    "paper": Config(
        weights="coco",
        clusters=10_000,
        pixel_weight=0.0,
        bert="bert-base",
        words=30_000,
        layers=12,
        width=768,
        heads=12,
        attention="full",
        history="whole",
        seen_cells=CELLS,
        dropout=0.1,
        feature_dropout=0.0,
        smoothing=0.2,
        unlikelihood=5.0,
        spared_words=0,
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
        **PLAIN,
    ),
}

# The settings that shape a run's weights, which fine-tuning therefore keeps.
INHERITED = (
    *("backbone", "weights", "photo_size", "clusters", "pixel_weight", "bert", "length"),
    *("layers", "width", "heads", "picture_size", "gan_width", "standardise", "colour_weight"),
)
NAMED_WEIGHTS = ("imagenet", "coco", "random")  # any other --weights is a file

# The sections of --help. A newcomer needs only the first, which train.py's own flags join.
_SECTIONS = {
    "": "task data backbone init limit steps unlikelihood",
    "data and randomness": "images seed",
    "photos -> features -> visual tokens": "weights photo_size clusters pixel_weight colour_weight",
    "captions -> tokens": "bert words length",
    "the Transformer": """layers width heads attention history standardise seen_cells dropout
        feature_dropout cell_masking cell_sharing smoothing spared_words transformer_steps
        paint_every prompt_captions batch_size accumulate optimizer learning_rate weight_decay""",
    "the GAN": """picture_size gan_width gan_steps gan_warmup gan_batch_size generator_rate
        discriminator_rate""",
    "decoding (the run's defaults for sample.py and evaluate.py)": """caption_steps order
        caption_temperature diversity fluency grounding paint_steps paint_temperature guidance
        composition""",
}


def add_settings(parser: argparse.ArgumentParser, names: tuple[str, ...] = ()) -> None:
    """Add --preset, --random-weights, and a flag for each setting (or for those in `names`)."""
    entries = {entry.name: entry for entry in fields(Config)}
    sections = {title: parser.add_argument_group(title) if title else parser for title in _SECTIONS}
    for title, members in _SECTIONS.items():
        for name in members.split():
            if name in names or not names:
                _add_flag(sections[title], entries[name])
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        help="sizes and schedules (default: scenes; with --data, laptop)",
    )
    sections["data and randomness"].add_argument(
        "--random-weights", action="store_true", help="download nothing (default: pretrained)"
    )


def _add_flag(section: Any, entry: Field) -> None:
    values = {name: getattr(preset, entry.name) for name, preset in PRESETS.items()}
    default = ", ".join(f"{name} {value}" for name, value in values.items())
    if len(set(values.values())) == 1:
        default = str(values["laptop"]) or "none"
    section.add_argument(
        "--" + entry.name.replace("_", "-"),
        help=f"{entry.metadata['help']} (default: {default})",
        **entry.metadata["checks"],
        **({"nargs": "+", "action": _Datasets, "metavar": "PATH"} if entry.name == "data" else {}),
    )


class _Datasets(argparse.Action):
    """--data A B C sets `data` to A, and `more_data` to (B, C)."""

    def __call__(self, parser: Any, args: Any, paths: Any, flag: Any = None) -> None:
        args.data = paths[0]
        args.more_data = tuple(os.path.abspath(path) for path in paths[1:])


def chosen_settings(args: argparse.Namespace) -> tuple[Config, dict[str, Any]]:
    """The preset, and the settings that the command line lays over it or over a saved run."""
    values = {entry.name: getattr(args, entry.name, None) for entry in fields(Config)}
    given = {name: value for name, value in values.items() if value is not None}
    paths = ["data", "images", "init"]
    if args.weights not in NAMED_WEIGHTS:
        paths.append("weights")
    for name in paths:
        if given.get(name):
            given[name] = os.path.abspath(given[name])  # to be found from anywhere
    if args.random_weights:
        given |= {"weights": "random", "bert": "random"}
    preset = args.preset or ("laptop" if args.data else "scenes")
    return PRESETS[preset], given


def _add_decoding_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that sample.py and evaluate.py share."""
    add = parser.add_argument_group("decoding (the defaults are the run's)").add_argument
    amount = number(float, 0, 100)  # far past where captions turn to nonsense
    add("--plain", action="store_true", help="the paper's mask-predict, with every aid off")
    add("--steps", type=number(int, 1, 1000), metavar="K", help="mask-predict steps")
    add("--order", choices=("confidence", "left"), help="which words are settled first")
    add("--temperature", type=amount, help="randomness; 0 takes the arg-max")
    add("--seed", type=number(int), default=0, help="seed of the randomness (default: 0)")
    add("--diversity", type=amount, help="aid: how far used words are avoided; 2 is wild")
    add("--fluency", type=amount, help="aid: weight of familiar phrases in choosing words")
    add("--grounding", type=amount, help="aid: favour for the words that the photo suggests")
    add("--guidance", type=amount, help="aid: how hard painting follows the prompt")
    add("--composition", type=amount, help="aid: how hard painting puts a subject in the middle")


def _with_decoding_flags(config: Config, args: argparse.Namespace, task: str) -> Config:
    """--steps and --temperature are for the directions of `task`. A flag overrules --plain."""
    names = ("order", "diversity", "fluency", "grounding", "guidance", "composition")
    flags = {name: getattr(args, name) for name in names}
    if task != "t2i":
        flags |= {"caption_steps": args.steps, "caption_temperature": args.temperature}
    if task != "i2t":
        flags |= {"paint_steps": args.steps, "paint_temperature": args.temperature}
    given = {name: value for name, value in flags.items() if value is not None}
    return replace(config, **(PLAIN | given if args.plain else given))
