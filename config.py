"""Every setting of a run, and the presets that choose them. Each setting is a flag of train.py."""

import sys
from dataclasses import dataclass, field, replace
from typing import Any

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("error: thousand-words needs Python 3.11 or later")

GRID = 8  # a picture is GRID x GRID cells
CELLS = GRID * GRID
CAPTIONS = 5  # captions that the Transformer holds at once
PATCH = 4  # a cell's own pixels are clustered at PATCH x PATCH

SPECIAL = ("[PAD]", "[SEP]", "[UNK]")
PAD, SEP, UNK = range(3)
MASK = -1  # a masked word or cell. It is in neither vocabulary, so it can never be predicted

NAMED_WEIGHTS = ("imagenet", "coco", "random")  # any other --weights is a file


def _setting(default: Any, help: str, *choices: Any, **bounds: float) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices, **bounds})


@dataclass(frozen=True)
class Config:
    """The defaults are the `laptop` preset: a user's photos, on a CPU."""

    task: str = _setting("both", "i2t captions, t2i paints", "both", "i2t", "t2i")
    data: str = _setting("", "caption files or datasets' folders; without it, the built-in scenes")
    more_data: tuple[str, ...] = ()  # the datasets of --data after the first
    images: str = _setting("", "the photos' folder, if they are not in or under the caption file's")
    init: str = _setting("", "a run to fine-tune, whose settings then replace the preset's")
    limit: int = _setting(0, "take this many photos of each split; 0 takes all")
    steps: int = _setting(0, "cap each training stage at this many steps; 0 is no cap")
    seed: int = _setting(0, "seed of the weights and batches; several train a run each")

    # Photos -> grid features -> visual tokens
    backbone: str = _setting("resnet50", "reads photos", "resnet18", "resnet50", "siglip")
    weights: str = _setting("imagenet", "a ResNet's: imagenet, coco (a detector's), random, a file")
    photo_size: int = _setting(256, "side of the photo that a ResNet reads", 64, 128, 256)
    views: int = _setting(1, "of each photo: itself, its mirror image, then crops", low=1)
    clusters: int = _setting(1024, "number of visual tokens", low=2)
    pixel_weight: float = _setting(1.0, "how much a cell's pixels count beside its features")
    colour_weight: float = _setting(6.0, "how much pixels' colour counts beside their brightness")

    # Captions -> tokens
    bert: str = _setting("minilm", "where words start", "minilm", "bert-base", "random")
    words: int = _setting(2500, "keep this many of the commonest words", low=1)
    length: int = _setting(16, "most words in a caption", low=4, high=64)

    # The Transformer
    layers: int = _setting(4, "Transformer blocks", low=1)
    width: int = _setting(192, "size of a token's vector", low=8)
    heads: int = _setting(3, "attention heads", low=1)
    seen_cells: int = _setting(16, "captioning averages the grid to this many cells", 1, 4, 16, 64)
    dropout: float = _setting(0.0, "dropout inside the Transformer", high=0.9)
    feature_dropout: float = _setting(0.7, "dropout of a photo's features", high=0.9)
    smoothing: float = _setting(0.0, "label smoothing, which harms a small painter", high=0.9)
    unlikelihood: float = _setting(2.0, "weight of the unlikelihood loss; 0 is the baseline")
    transformer_steps: int = _setting(20_000, "training steps of the Transformer", low=1)
    paint_every: float = _setting(6.0, "with --task both, one step in this many paints", low=1.1)
    prompt_captions: int = _setting(CAPTIONS, "most captions in a prompt", low=1, high=CAPTIONS)
    batch_size: int = _setting(48, "photos in a batch, in each process", low=1)
    accumulate: int = _setting(1, "batches whose gradients add up to one step", low=1)
    optimizer: str = _setting("muon", "for the blocks' matrices", "adamw", "muon")
    learning_rate: float = _setting(3e-3, "peak learning rate of the Transformer")
    weight_decay: float = _setting(0.2, "weight decay of the Transformer's matrices")

    # The GAN
    picture_size: int = _setting(64, "side of a painting", 32, 64, 128, 256)
    gan_width: int = _setting(16, "channels at full size; they double at each halving", low=4)
    gan_view: int = _setting(128, "enlarge pictures to this for the GAN's ResNet", 0, 128)
    gan_steps: int = _setting(3000, "training steps of the GAN")
    gan_warmup: float = _setting(0.025, "ratio of them with no discriminator", high=1)
    gan_batch_size: int = _setting(8, "pictures in a batch, in each process", low=1)
    generator_rate: float = _setting(1e-3, "learning rate of the generator")
    discriminator_rate: float = _setting(1e-3, "learning rate of the discriminator")

    # Decoding. Every setting from here down is a flag of sample.py and evaluate.py too.
    caption_steps: int = _setting(8, "mask-predict steps for a caption", low=1)
    history_ratio: float = _setting(0.25, "ratio that see history; at 0, nor does training", high=1)
    caption_temperature: float = _setting(1.2, "randomness of captions; 0 is the arg-max", high=100)
    paint_steps: int = _setting(8, "mask-predict steps for a picture", low=1)
    paint_temperature: float = _setting(1.2, "randomness of painting; 0 is the arg-max", high=100)
    guidance: float = _setting(2.0, "classifier-free guidance of painting", high=100)
    close_up: float = _setting(0.7, "an edit zooms in until its box fills this ratio", high=1)
    plain: bool = _setting(False, "the paper's decoding: the arg-max, and no heuristic")

    @property
    def datasets(self) -> tuple[str, ...]:
        return (self.data, *self.more_data) if self.data else ()

    @property
    def side(self) -> int:
        """Side of the photo as the backbone reads it. SigLIP reads well at one size alone."""
        return 224 if self.backbone == "siglip" else self.photo_size

    @property
    def feature_size(self) -> int:
        """Features in a cell. A ResNet is cut at the stage whose output is 8 x 8."""
        sizes = {"resnet18": 2 * self.photo_size, "resnet50": 8 * self.photo_size, "siglip": 768}
        return sizes[self.backbone]

    @property
    def stages(self) -> dict[str, int]:
        """How many steps each network trains for."""
        gan_steps = 0 if self.task == "i2t" else self.gan_steps
        stages = {"transformer": self.transformer_steps, "generator": gan_steps}
        return {name: min(steps, self.steps or steps) for name, steps in stages.items()}


PLAIN: dict[str, Any] = {  # what --plain sets
    "plain": True,
    "history_ratio": 1.0,
    "caption_temperature": 0.0,
    "paint_temperature": 0.0,
    "guidance": 0.0,
}

_FLOWERS_CPU = Config(
    backbone="resnet18",
    photo_size=128,
    views=2,
    clusters=2048,
    words=1000,
    length=20,
    layers=6,
    seen_cells=CELLS,
    feature_dropout=0.0,
    unlikelihood=1.0,  # more pushes later captions off the flower's colour
    transformer_steps=9000,
    paint_every=1.25,
    batch_size=32,
    learning_rate=2e-3,
    weight_decay=0.1,
    picture_size=128,
    gan_steps=4000,
    gan_warmup=0.02,
    caption_temperature=0.8,
    paint_temperature=1.15,  # cooler paintings are cleaner, and less varied than real flowers
)
_GPU = Config(
    weights="coco",
    clusters=4096,
    words=8000,
    layers=6,
    width=384,
    heads=6,
    seen_cells=CELLS,
    dropout=0.1,
    feature_dropout=0.0,  # which is for a few thousand photos
    smoothing=0.1,
    transformer_steps=40_000,
    paint_every=3,
    batch_size=128,
    learning_rate=5e-4,
    picture_size=128,
    gan_width=32,
    gan_steps=60_000,
    gan_batch_size=32,
    generator_rate=4e-4,
    discriminator_rate=4e-4,
)
PRESETS = {
    "scenes": Config(
        backbone="resnet18",
        photo_size=128,
        clusters=256,
        pixel_weight=8.0,
        colour_weight=1.0,
        bert="random",  # BERT's "red" and "blue" are nearly one vector, and here all must differ
        length=12,
        layers=2,
        width=96,
        heads=4,
        seen_cells=4,
        feature_dropout=0.0,
        unlikelihood=2.7,
        transformer_steps=2400,
        paint_every=5,
        batch_size=24,
        learning_rate=2e-3,
        weight_decay=0.1,
        gan_width=8,
        gan_view=0,
        gan_steps=400,
        gan_warmup=0.7,
        history_ratio=1.0,  # a scene's captions have no grammar to mend
        caption_temperature=0.0,
        paint_temperature=0.5,
        guidance=1.0,
        close_up=0.0,  # a scene's shapes have one size
    ),
    "laptop": Config(),
    "flowers": replace(
        _FLOWERS_CPU,
        views=32,
        clusters=4096,
        words=1500,
        width=256,
        heads=4,
        dropout=0.1,
        feature_dropout=0.2,
        transformer_steps=7000,
        paint_every=1.5,
        batch_size=256,
        picture_size=256,
        gan_width=24,
        gan_steps=7676,
        gan_warmup=0.0065,
        gan_batch_size=32,
        generator_rate=6e-4,
        discriminator_rate=6e-4,
        guidance=1.0,
    ),
    "flowers-cpu": _FLOWERS_CPU,
    "everyday": Config(
        backbone="siglip",
        clusters=2048,
        words=5000,
        layers=8,
        width=256,
        heads=4,
        seen_cells=4,
        dropout=0.1,
        feature_dropout=0.35,
        transformer_steps=6400,
        paint_every=12,
        batch_size=256,
        learning_rate=2e-3,
        picture_size=128,
        gan_steps=6000,
        gan_warmup=0.01,
        caption_steps=16,
        caption_temperature=1.5,  # the coolest that reaches a Div-2 of about 56
        guidance=1.0,
    ),
    "gpu": _GPU,
    "paper": replace(
        _GPU,
        clusters=10_000,
        pixel_weight=0.0,
        bert="bert-base",
        words=30_000,
        layers=12,
        width=768,
        heads=12,
        smoothing=0.2,
        unlikelihood=5.0,
        transformer_steps=200_000,
        paint_every=2,
        batch_size=256,
        optimizer="adamw",
        learning_rate=5e-5,
        weight_decay=0.01,
        picture_size=256,
        gan_steps=200_000,
        gan_warmup=0.0,
        discriminator_rate=1e-4,
        caption_steps=20,
        paint_steps=4,
        close_up=0.0,
        **PLAIN,
    ),
}
