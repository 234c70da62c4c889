"""What each departure from the paper buys: the scenes' run, with one of them taken out at a time.

python -m benchmarks.departures                  every row
python -m benchmarks.departures length Muon      the rows whose names have these words
python -m benchmarks.departures --data flickr8k  those that only photos can show

Each row patches the course for as long as it trains and scores, as a student would edit it.
painters.py does the same for paintings of photos.
"""

import os
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import evaluate
from benchmarks.common import Row, header, patched, row, trained, trained_transformer, tuned
from config import CAPTIONS, PAD, PRESETS, SPECIAL
from console import Parser, choose_device, command
from data import load_dataset
from decode import DRAFTS
from features import extract
from older import training as older
from run_folder import Run
from scenes import make_scene
from text import Vocabulary

_FILLER = "end"  # a word of no scene
_SHORT_RUN = replace(
    PRESETS["laptop"],
    task="i2t",
    backbone="siglip",
    limit=2000,
    transformer_steps=800,
    feature_dropout=0.5,  # which the presets leave off, since its row shows no gain
    clusters=16,  # captioning does not use them
)
_SCORED = 400  # validation photos


def _padding_predicted() -> dict[str, Any]:
    """The authors' way to a length: fill each caption up with a word that the model must write."""
    encode = Vocabulary.encode
    extended = Vocabulary.extended
    decode = Vocabulary.decode
    length = PRESETS["scenes"].length
    return {
        "text.Vocabulary.extended": lambda v, texts, n: extended(v, [*texts, _FILLER], n),
        "text.Vocabulary.encode": lambda v, text: encode(v, text + f" {_FILLER}" * length)[:length],
        "text.Vocabulary.decode": lambda v, ids: decode(v, ids).partition(f" {_FILLER}")[0],
        "decode.at_likely_lengths": lambda start, *_: start[:, None].repeat(1, DRAFTS, 1),
    }


def _at_one_length(start: Tensor, lengths: Tensor, _: Tensor) -> Tensor:
    drafts = start[:, None].repeat(1, DRAFTS, 1)
    drafts[:, :, lengths[0] :] = PAD
    return drafts


def _is_word_or_piece(vocabulary: Vocabulary) -> Tensor:
    return torch.arange(len(vocabulary.tokens)) >= len(SPECIAL)


_ON_SCENES: dict[str, Row] = {
    "the length first": (_padding_predicted(), {}),
    "a caption's sum": ({"model.caption_sums": lambda *_: 0}, {}),
    "standardised features": ({"model.Standardise.forward": lambda _, x: x}, {}),
    "a coarser grid": ({}, {"seen_cells": 64}),
    "half of the steps with no history": ({"model.NO_HISTORY": 1 / CAPTIONS}, {}),
    "Muon": ({}, {"optimizer": "adamw"}),
}
_PIECES = {"train.learn_words": older.learn_words, "text.Vocabulary.is_word": _is_word_or_piece}
_ON_PHOTOS: dict[str, Row] = {
    "feature dropout": ({}, {"feature_dropout": 0.0}),
    "a liking for near tokens": ({"model.Nearness.forward": lambda *_: 0}, {}),
    "whole words": (_PIECES, {}),
    "cells but for their mean": ({}, {"seen_cells": 1}),
}
NO_WAITING = {"decode.has_surer_rival": lambda _, __, masked: masked & ~masked}
_IN_DECODING: dict[str, dict[str, Any]] = {
    "nothing": {},
    "three lengths": {"decode.at_likely_lengths": _at_one_length},
    "rivals waiting": NO_WAITING,
}
_IN_PAINTING: dict[str, Row] = {
    "nothing": ({}, {}),
    "a slow start": ({"decode.SLOW_START": 1}, {}),
    "a sampled order": ({"decode.CHOICE_NOISE": 0}, {}),
    "sampling": ({}, {"paint_temperature": 0.0}),
    "guidance": ({}, {"guidance": 0.0}),
}


def _score_scenes(name: str, run: Run) -> None:
    photos, files = extract(load_dataset(run.config)["test"], run.config, run.device)
    scenes = [make_scene(int(photo.name)) for photo in photos]
    written = list(zip(scenes, evaluate.caption_all(run, files), strict=True))
    painted = zip(scenes, evaluate.paint_all(run, photos, CAPTIONS) / 255, strict=True)
    true = fmean(scene.is_true(text) for scene, five in written for text in five)
    named = fmean(scene.objects_named(five) for scene, five in written)
    shown = fmean(scene.objects_shown(picture) for scene, picture in painted)
    row(name, 100 * true, f"{named:.2f}", 100 * shown)


def _on_scenes(out: Path, words: list[str]) -> None:
    run = trained(out / "scenes", "--task", "both")
    header("without", "true captions", "objects named", "objects painted")
    _score_scenes("nothing", run)
    same_tokens = {"features.Codebook.fit": lambda *_: run.codebook}  # and so the same generator
    for name, (changes, settings) in _ON_SCENES.items():
        if not words or any(word in name for word in words):
            config = replace(run.config, **settings)
            with patched(changes | same_tokens):
                other = trained_transformer(out / "without", name, config, run.device)
                _score_scenes(name, replace(other, generator=run.generator))
    if not words or "pixels" in words:
        other = trained(out / "without" / "pixels", "--task", "both", "--pixel-weight", 0)
        _score_scenes("pixels in the visual tokens", other)
    if not words or "painting" in words:
        _score_painting(run)


def _score_painting(run: Run) -> None:
    photos = load_dataset(run.config)["val"]
    header("painting without", "distance, one caption", "distance, five")
    for name, (changes, settings) in _IN_PAINTING.items():
        with patched(changes):
            scores = evaluate.evaluate(tuned(run, task="t2i", **settings), photos)
        row(name, scores["fid_1"], scores["fid_5"])


def _score_photos(name: str, run: Run) -> None:
    result = evaluate.measure(run, load_dataset(run.config)["val"][:_SCORED])
    twice = fmean(len(set(five)) < len(five) for five in result.captions)
    row(name, *(result.scores[key] for key in ("div2", "cider_avg", "flawed")), 100 * twice)


def _on_photos(out: Path, data: str, device: torch.device) -> None:
    config = replace(_SHORT_RUN, data=os.path.abspath(data))
    run = trained_transformer(out / "photos", "nothing", config, device)
    header("without", "Div-2", "average CIDEr-D", "flawed", "photos with a caption twice")
    for name, changes in _IN_DECODING.items():
        with patched(changes):
            _score_photos(name, run)
    for name, (changes, settings) in _ON_PHOTOS.items():
        with patched(changes):
            other = trained_transformer(out / "photos", name, replace(config, **settings), device)
            _score_photos(name, other)


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("words", nargs="*", help="of the scenes' rows (default: every row)")
    parser.add_argument("--data", help="a dataset of photos (default: the scenes)")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="(default: runs)")
    args = parser.parse_args()
    if args.data:
        _on_photos(args.out, args.data, choose_device(args.device))
    else:
        _on_scenes(args.out, args.words)


if __name__ == "__main__":
    main()
