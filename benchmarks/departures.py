"""What each departure from the paper buys: the scenes' run, with one of them taken out at a time.

python -m benchmarks.departures                  every row
python -m benchmarks.departures rotary Muon      the rows whose names have these words

Each row patches the course for as long as it trains and scores, as a student would edit it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import evaluate
import train
from benchmarks.common import header, row, trained, tuned
from config import CAPTIONS, PAD, PRESETS
from console import Parser, command
from data import Dataset, load_dataset
from decode import DRAFTS
from features import extract
from run_folder import Run
from scenes import make_scene
from text import Vocabulary

Change = Callable[[], AbstractContextManager]
_FILLER = "end"  # a word of no scene


def _padding_predicted() -> AbstractContextManager:
    """The authors' way to a length: fill each caption up with a word that the model must write."""
    encode = Vocabulary.encode
    extended = Vocabulary.extended
    decode = Vocabulary.decode
    length = PRESETS["scenes"].length
    changes = {
        "text.Vocabulary.extended": lambda v, texts, n: extended(v, [*texts, _FILLER], n),
        "text.Vocabulary.encode": lambda v, text: encode(v, text + f" {_FILLER}" * length)[:length],
        "text.Vocabulary.decode": lambda v, ids: decode(v, ids).partition(f" {_FILLER}")[0],
        "decode.at_likely_lengths": lambda start, *_: start[:, None].repeat(1, DRAFTS, 1),
    }
    stack = ExitStack()
    for name, change in changes.items():
        stack.enter_context(patch(name, change))
    return stack


def _one_length() -> AbstractContextManager:
    def at_the_likeliest(start: Any, lengths: Any, _: Any) -> Any:
        drafts = start[:, None].repeat(1, DRAFTS, 1)
        drafts[:, :, lengths[0] :] = PAD
        return drafts

    return patch("decode.at_likely_lengths", at_the_likeliest)


# What each row changes: code, and settings. These need a training of their own ...
_IN_TRAINING: dict[str, tuple[Change, dict]] = {
    "the length first": (_padding_predicted, {}),
    "rotary positions": (lambda: patch("model.rotate", lambda x, _: x), {}),
    "a caption's sum": (lambda: patch("model.caption_sums", lambda *_: 0), {}),
    "standardised features": (lambda: patch("model.Standardise.forward", lambda _, x: x), {}),
    "a coarser grid": (nullcontext, {"seen_cells": 64}),
    "half of the steps with no history": (lambda: patch("model.NO_HISTORY", 1 / CAPTIONS), {}),
    "mostly hidden pictures": (lambda: patch("model.CELL_SKEW", 1.0), {}),
    "Muon": (nullcontext, {"optimizer": "adamw"}),
}
# ... and these do not.
_IN_DECODING: dict[str, tuple[Change, dict]] = {
    "nothing": (nullcontext, {}),
    "three lengths": (_one_length, {}),
    "no two neighbours": (lambda: patch("decode.has_surer_neighbour", lambda _, m: m & ~m), {}),
    "guidance": (nullcontext, {"guidance": 0.0}),
}


def _retrained(run: Run, folder: Path, dataset: Dataset, settings: dict) -> Run:
    """The same visual tokens and generator, under a new Transformer. It resumes."""
    with patch("features.Codebook.fit", lambda *_: run.codebook):
        other, examples, val = train.prepare(
            folder, replace(run.config, **settings), dataset, run.device
        )
    train.train_transformer(other, examples, val)
    return replace(other, generator=run.generator)


def _score(name: str, run: Run, dataset: Dataset) -> None:
    photos, files = extract(dataset["test"], run.config, run.device)
    scenes = [make_scene(int(photo.name)) for photo in photos]
    written = list(zip(scenes, evaluate.caption_all(run, files), strict=True))
    painted = zip(scenes, evaluate.paint_all(run, photos, CAPTIONS) / 255, strict=True)
    true = fmean(scene.is_true(text) for scene, five in written for text in five)
    named = fmean(scene.objects_named(five) for scene, five in written)
    shown = fmean(scene.objects_shown(picture) for scene, picture in painted)
    row(name, 100 * true, f"{named:.2f}", 100 * shown)


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("words", nargs="*", help="(default: every row)")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="(default: runs)")
    args = parser.parse_args()
    run = trained(args.out / "scenes", "--task", "both")
    dataset = load_dataset(run.config)

    header("without", "true captions", "objects named", "objects painted")
    for name, (change, settings) in (_IN_DECODING | _IN_TRAINING).items():
        if args.words and not any(word in name for word in args.words):
            continue
        with change():
            other = tuned(run, **settings)
            if name in _IN_TRAINING:
                folder = args.out / "without" / name.replace(" ", "-").replace("'", "")
                other = _retrained(run, folder, dataset, settings)
            _score(name, other, dataset)


if __name__ == "__main__":
    main()
