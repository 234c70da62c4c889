"""Small painters on photos, at one budget: what five captions, captioning and two departures buy.

python -m benchmarks.painters --data flickr8k

All of them use the shipped model's visual tokens and generator, so only the Transformers differ.
"""

import os
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

import evaluate
import sample
from benchmarks.common import Row, header, patched, result_table, row, trained_transformer, tuned
from comparison import Result
from config import CAPTIONS, PRESETS
from console import Parser, command
from data import load_dataset
from recipes.colours import standing_out
from run_folder import SHIPPED, Run, load_run

_STEPS = 500  # of painting: five minutes on one core
_BUDGET = replace(PRESETS["laptop"], task="t2i", backbone="siglip", transformer_steps=_STEPS)
_SCORED = 300  # validation photos
_COLOURS = ("red", "orange", "yellow", "green", "blue", "purple", "pink")
_CLOTHED = ("a boy in a {} jacket", "a woman in a {} top", "a girl in a {} dress")
_SEEDS = 5  # paintings of each, in each colour
_FIVE = "one to five captions"
_ONE = "one caption"
_ROWS: dict[str, Row] = {
    _FIVE: ({}, {}),
    _ONE: ({}, {"prompt_captions": 1}),
    "no liking for near tokens": ({"model.Nearness.forward": lambda *_: 0}, {}),
    "uniform masking": ({"model.CELL_SKEW": 1.0}, {}),
    "captioning too": ({}, {"task": "both", "paint_every": 2, "transformer_steps": 2 * _STEPS}),
}


def _as_trained(one: Result) -> Result:
    """The paper's baseline is prompted with one caption. Its scores, in the columns for five."""
    return replace(
        one,
        per_photo={f"nearer_{CAPTIONS}": one.per_photo["nearer_1"]},
        overall={f"fid_{CAPTIONS}": one.overall["fid_1"]},
        features={"real": one.features["real"], f"fid_{CAPTIONS}": one.features["fid_1"]},
    )


def _right_colours(painter: Run) -> float:
    """How often, in percent, the clothes' colour is the one that stands out most. Chance is 14."""
    right = []
    for colour, prompt, seed in product(_COLOURS, _CLOTHED, range(_SEEDS)):
        _, picture = sample.paint_steps(painter, [prompt.format(colour)], seed)
        shares = {name: standing_out(picture.cpu(), name) for name in _COLOURS}
        right.append(all(shares[colour] > shares[name] for name in _COLOURS if name != colour))
    return 100 * fmean(right)


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a dataset's folder")
    add("--run", type=Path, default=SHIPPED, help="lends its tokens (default: the shipped model)")
    add("--out", type=Path, default=Path("runs/painters"), help="(default: runs/painters)")
    args = parser.parse_args()
    lender = load_run(args.run, args.device)
    config = replace(_BUDGET, data=os.path.abspath(args.data))
    photos = load_dataset(config)["val"][:_SCORED]

    results = {}
    header("painter", "clothes of the right colour, %")
    for name, (changes, settings) in _ROWS.items():
        with patched(changes | {"features.Codebook.fit": lambda *_: lender.codebook}):
            run = trained_transformer(args.out, name, replace(config, **settings), lender.device)
            painter = replace(tuned(run, task="t2i"), generator=lender.generator)
            results[name] = evaluate.measure(painter, photos)
            row(name, _right_colours(painter))
    result_table(results, ("fid_1", "fid_5", "nearer_1", "nearer_5"))
    papers = {"trained and prompted with one": _as_trained(results[_ONE]), "five": results[_FIVE]}
    result_table(papers, ("fid_5", "nearer_5"))


if __name__ == "__main__":
    main()
