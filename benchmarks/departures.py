"""What each departure from the paper buys on the scenes: one is taken out at a time.

python -m benchmarks.departures                             all of them, over three seeds
python -m benchmarks.departures --without muon --seed 0     what --out holds is not trained again
"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import sample
import train
from config import CAPTIONS, CELLS, PRESETS
from data import Vocabulary, load_dataset
from evaluate import evaluate
from extras.comparison import compare, print_table
from run_folder import Run, dataset_digest, write_config
from support import devices, files, flags

_SCENES = PRESETS["scenes"]
_extended, _encode, _decode = Vocabulary.extended, Vocabulary.encode, Vocabulary.decode
_PREDICTED_PADDING = {  # the authors' way to a length: a filler that the model must write
    "data.Vocabulary.extended": lambda v, texts, most: _extended(v, [*texts, "end"], most),
    "data.Vocabulary.encode": lambda v, text: _encode(v, text + " end" * 64)[: _SCENES.length],
    "data.Vocabulary.decode": lambda v, ids: _decode(v, ids).partition(" end")[0],
}
# What takes each one out: a dotted name is patched, and any other is a setting.
_IN_TRAINING: dict[str, dict] = {
    "length-first": _PREDICTED_PADDING,
    "caption-sums": {"model.caption_sums": lambda *_: 0},
    "standardising": {"model.Standardise.forward": lambda _, features: features},
    "coarser-grid": {"seen_cells": CELLS},
    "more-first-captions": {"model._NO_HISTORY": 1 / CAPTIONS},
    "muon": {"optimizer": "adamw"},
    "pixels": {"pixel_weight": 0.0},
}
_IN_DECODING: dict[str, dict] = {
    "slow-start": {"sample.slow_start": sample.linear},
    "sampling": {"paint_temperature": 0.0},
    "sampled-order": {"sample._ORDER_NOISE": 0},
    "guidance": {"guidance": 0.0},
}


@files.command()
def main() -> None:
    changes = {"nothing": {}, **_IN_TRAINING, **_IN_DECODING}
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("--without", nargs="+", choices=list(changes)[1:], help="(default: each in turn)")
    add("--seed", type=int, nargs="+", default=[0, 1, 2], help="(default: 0 1 2)")
    add("--out", type=Path, default=Path("runs/without"), help="(default: runs/without)")
    args = parser.parse_args()
    device = devices.choose_device(args.device)
    dataset = load_dataset(_SCENES)
    whole: dict[int, Run] = {}  # by seed, with nothing taken out

    def run_without(name: str, seed: int) -> Run:
        settings = {key: value for key, value in changes[name].items() if "." not in key}
        config = replace(_SCENES, seed=seed, **settings)
        if name in _IN_DECODING:
            return replace(whole[seed], config=config)
        folder = args.out / name / str(seed)
        write_config(folder, config, dataset_digest(dataset))
        run, examples, val = train.prepare(folder, config, dataset, device)
        train.train_transformer(run, examples, val)
        if name in ("nothing", "pixels"):  # the others have the first one's visual tokens
            train.train_gan(run, examples, val)
        whole.setdefault(seed, run)
        return replace(run, generator=run.generator or whole[seed].generator)

    results: dict = {}
    for name in ["nothing", *(args.without or list(changes)[1:])]:
        with ExitStack() as patches:
            for target in (key for key in changes[name] if "." in key):
                patches.enter_context(patch(target, changes[name][target]))
            runs = [run_without(name, seed) for seed in args.seed]
            results |= evaluate({f"without {name}": runs}, dataset["test"])
        if name != "nothing":
            print_table(compare({x: results[x] for x in ("without nothing", f"without {name}")}))


if __name__ == "__main__":
    main()
