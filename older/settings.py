"""The settings that only runs of formats 1 and 2 use, and release 0.2's presets."""

# ruff: noqa: C408 (keywords keep the presets short)

from dataclasses import dataclass, make_dataclass
from typing import TYPE_CHECKING, Any

from cli.settings import setting

# A dataclass keeps its fields in the order of their first mention. This is the released one, so
# that a program may still give Config its settings by position.
_ORDER = """task data images init limit steps seed backbone weights photo_size clusters pixel_weight
    bert words length layers width heads attention seen_cells dropout feature_dropout smoothing
    unlikelihood spared_words transformer_steps paint_every prompt_captions batch_size accumulate
    learning_rate weight_decay picture_size gan_width gan_steps gan_warmup gan_batch_size
    generator_rate discriminator_rate caption_steps diversity fluency grounding caption_temperature
    paint_steps paint_temperature guidance history order standardise cell_masking optimizer
    colour_weight cell_sharing composition more_data format_1"""
if TYPE_CHECKING:
    _Ordered = object
else:
    _Ordered = make_dataclass("_Ordered", [(n, Any, None) for n in _ORDER.split()], frozen=True)


@dataclass(frozen=True)
class OlderSettings(_Ordered):
    attention: str = setting("one-way", "who sees whom", choices=("one-way", "causal", "full"))
    history: str = setting("masked", "earlier captions in training", choices=("whole", "masked"))
    spared_words: int = setting(8, "this many of the commonest words may be repeated freely")
    standardise: str = setting("no", "features get mean 0 and spread 1", choices=("yes", "no"))
    cell_masking: str = setting("uniform", "cosine hides more", choices=("uniform", "cosine"))
    cell_sharing: float = setting(0.0, "share of a token's target for tokens like it", high=0.9)
    fluency: float = setting(0.6, "weight of familiar phrases in choosing words")
    grounding: float = setting(12.0, "favour for the words that the photo alone suggests")
    composition: float = setting(0.0, "how far each place keeps to what is usual there")
    format_1: bool = False  # such a run keeps its way of splitting words and of drawing noise


AIDS = ("fluency", "grounding", "composition")  # which mean nothing to today's model

# Today's model, in those settings' terms. Any other value names an older kind of model.
TODAY: dict[str, Any] = {
    "attention": "full",
    "history": "whole",
    "spared_words": 0,
    "standardise": "yes",
    "cell_masking": "cosine",  # the nearer of the two to model.CELL_SKEW
    "cell_sharing": 0.0,
    "format_1": False,
}


def names_older_model(settings: dict[str, Any]) -> bool:
    return any(settings.get(name, value) != value for name, value in TODAY.items())


# Each preset, as far as it differs from Config's defaults.
_SMALL: dict[str, Any] = dict(
    history="whole", standardise="yes", cell_masking="cosine", spared_words=0, optimizer="muon",
    paint_steps=8, fluency=0.0, grounding=0.0,
)  # fmt: skip
_LAPTOP = _SMALL | dict(
    colour_weight=6.0, width=192, heads=3, attention="causal", cell_sharing=0.3, unlikelihood=2.0,
    paint_every=2, learning_rate=3e-3, weight_decay=0.2, gan_steps=8000, order="left",
    caption_steps=16, diversity=0.1, composition=1.5,
)  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    "scenes": _SMALL | dict(
        backbone="resnet18", photo_size=128, clusters=256, pixel_weight=8.0, bert="random",
        length=12, layers=2, width=96, feature_dropout=0.0, smoothing=0.0, unlikelihood=2.7,
        transformer_steps=2000, paint_every=5, batch_size=16, learning_rate=2e-3, gan_width=8,
        gan_steps=400, gan_warmup=0.7, caption_steps=12, diversity=0.2, paint_temperature=0.5,
        guidance=1.0,
    ),
    "laptop": _LAPTOP,
    "gpu": _LAPTOP | dict(
        weights="coco", clusters=4096, words=8000, layers=6, width=384, heads=6, seen_cells=64,
        dropout=0.1, transformer_steps=40_000, batch_size=128, learning_rate=5e-4,
        picture_size=128, gan_width=32, gan_steps=60_000, gan_batch_size=32, generator_rate=4e-4,
        discriminator_rate=4e-4,
    ),
    "paper": dict(
        weights="coco", clusters=10_000, pixel_weight=0.0, bert="bert-base", words=30_000,
        layers=12, width=768, heads=12, attention="full", history="whole", seen_cells=64,
        dropout=0.1, feature_dropout=0.0, smoothing=0.2, unlikelihood=5.0, spared_words=0,
        transformer_steps=200_000, paint_every=2, batch_size=256, learning_rate=5e-5,
        weight_decay=0.01, picture_size=256, gan_width=32, gan_steps=200_000, gan_warmup=0.0,
        gan_batch_size=32, generator_rate=4e-4, discriminator_rate=1e-4, caption_steps=20,
        diversity=0.0, fluency=0.0, grounding=0.0, paint_temperature=0.0, guidance=0.0,
    ),
}  # fmt: skip
