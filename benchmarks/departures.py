"""What each departure from the paper buys: the scenes' run, with one of them taken out at a time.

python -m benchmarks.departures                  every row, over three seeds
python -m benchmarks.departures length Muon      the rows whose names have these words
python -m benchmarks.departures --data flickr8k  those that only photos can show, with one seed

Each row patches the scripts for as long as it trains and scores, as a student would edit them.
painters.py does the same for paintings of photos.
"""

from pathlib import Path
from statistics import fmean
from typing import Any

from config import CAPTIONS, PRESETS

import evaluate
from benchmarks.common import (
    BRIEF,
    NO_WAITING,
    SEEDS,
    Row,
    header,
    patched,
    result_table,
    row,
    scenes_runs,
    trained,
    trained_transformer,
    tuned,
)
from data import Vocabulary, load_dataset
from run_folder import Run
from sample import length_candidates
from support.console import Parser, command

_FILLER = "end"  # a word of no scene
_SHORT_RUN = (
    *("--task", "i2t", "--backbone", "siglip", "--limit", 2000, "--transformer-steps", 800),
    *(*BRIEF, "--feature-dropout", 0.5),
    *("--clusters", 16),  # captioning does not use them
)
_SCORED = 400  # validation photos


def _padding_predicted() -> dict[str, Any]:
    """The authors' way to a length: fill each caption up with a word that the model must write."""
    encode = Vocabulary.encode
    extended = Vocabulary.extended
    decode = Vocabulary.decode
    length = PRESETS["scenes"].length
    return _AT_ONE_LENGTH | {
        "data.Vocabulary.extended": lambda v, texts, n: extended(v, [*texts, _FILLER], n),
        "data.Vocabulary.encode": lambda v, text: encode(v, text + f" {_FILLER}" * length)[:length],
        "data.Vocabulary.decode": lambda v, ids: decode(v, ids).partition(f" {_FILLER}")[0],
    }


_AT_ONE_LENGTH = {
    "sample.length_candidates": lambda start, lengths, avoided: length_candidates(
        start, lengths[:1].expand_as(lengths), avoided
    )
}
_ON_SCENES: dict[str, Row] = {
    "the length first": (_padding_predicted(), ()),
    "a caption's sum": ({"model.caption_sums": lambda *_: 0}, ()),
    "standardised features": ({"model.Standardise.forward": lambda _, x: x}, ()),
    "a coarser grid": ({}, ("--seen-cells", 64)),
    "half of the steps with no history": ({"model._NO_HISTORY": 1 / CAPTIONS}, ()),
    "Muon": ({}, ("--optimizer", "adamw")),
}
_ON_PHOTOS: dict[str, Row] = {
    "feature dropout": ({}, ("--feature-dropout", 0)),
    "a position bias": ({"model._BIAS_GAIN": 0}, ()),
    "cells but for their mean": ({}, ("--seen-cells", 1)),
}
_IN_CAPTIONING = {"nothing": {}, "three lengths": _AT_ONE_LENGTH, "rivals waiting": NO_WAITING}
_IN_PAINTING: dict[str, tuple[dict, dict]] = {  # what is patched, and which settings change
    "nothing": ({}, {}),
    "a slow start": ({"sample._SLOW_START": 1}, {}),
    "a sampled order": ({"sample._CHOICE_NOISE": 0}, {}),
    "sampling": ({}, {"paint_temperature": 0.0}),
    "guidance": ({}, {"guidance": 0.0}),
}


def _folder(out: Path, name: str) -> Path:
    return out / "without" / name.replace(" ", "-").replace("'", "")


def _on_scenes(out: Path, words: list[str]) -> None:
    def is_wanted(name: str) -> bool:
        return not words or any(word in name for word in words)

    runs = scenes_runs(out)
    photos = load_dataset(PRESETS["scenes"])["test"]
    results = {"nothing": [evaluate.measure(run, photos) for run in runs]}
    for name in filter(is_wanted, _ON_SCENES):
        changes, flags = _ON_SCENES[name]
        results[name] = []
        for seed, run in zip(SEEDS, runs, strict=True):
            with patched(changes):
                folder = _folder(out, name) / str(seed)
                other = trained_transformer(folder, run, *flags, "--seed", seed)
                results[name].append(evaluate.measure(other, photos))
    if is_wanted("pixels"):
        folder = _folder(out, "pixels")
        others = [trained(folder / str(s), "--pixel-weight", 0, "--seed", s) for s in SEEDS]
        results["pixels"] = [evaluate.measure(other, photos) for other in others]
    result_table(results, ("true_captions", "objects_named", "objects_5"))

    if is_wanted("painting"):
        results = {}
        for name, (changes, settings) in _IN_PAINTING.items():
            with patched(changes):
                painters = [tuned(run, task="t2i", **settings) for run in runs]
                results[name] = [evaluate.measure(painter, photos) for painter in painters]
        result_table(results, ("fid_1", "fid_5"))


def _score_photos(name: str, run: Run) -> None:
    result = evaluate.measure(run, load_dataset(run.config)["val"][:_SCORED])
    twice = fmean(len(set(five)) < len(five) for five in result.captions)
    row(name, *(result.scores[key] for key in ("div2", "cider_avg", "flawed")), 100 * twice)


def _on_photos(out: Path, data: str) -> None:
    run = trained(out / "photos", "--data", data, *_SHORT_RUN)
    header("without", "Div-2", "average CIDEr-D", "degenerate", "photos with a caption twice")
    for name, changes in _IN_CAPTIONING.items():
        with patched(changes):
            _score_photos(name, run)
    for name, (changes, flags) in _ON_PHOTOS.items():
        with patched(changes):
            other = trained_transformer(
                _folder(out, name), run, "--data", data, *_SHORT_RUN, *flags
            )
            _score_photos(name, other)


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="of the scenes' rows (default: every row)")
    add("--data", help="a dataset of photos (default: the scenes)")
    add("--out", type=Path, default=Path("runs/seeds"), help="(default: runs/seeds)")
    args = parser.parse_args()
    if args.data:
        _on_photos(args.out, args.data)
    else:
        _on_scenes(args.out, args.words)


if __name__ == "__main__":
    main()
