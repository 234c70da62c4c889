"""Small painters on photos, at one budget: what five captions, captioning and two departures buy.

python -m benchmarks.painters --data flickr8k
python -m benchmarks.painters --data flowers --run pretrained/flowers --quick

All of them use one run's visual tokens and generator, so only the Transformers differ.
"""

from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

from config import CAPTIONS

import evaluate
import sample
from benchmarks.common import (
    BRIEF,
    Row,
    header,
    patched,
    result_table,
    row,
    trained_transformer,
    tuned,
)
from data import load_dataset
from extras.comparison import Result
from recipes.colours import standing_out
from run_folder import SHIPPED, Run, load_run
from support.console import Parser, command, flag_of
from support.prompts import encode_prompt

_STEPS = 500  # of painting: five minutes on one core
_LENT = ("backbone", "photo_size", "picture_size", "length")  # settings that go with the tokens
_SCORED = 300  # validation photos
_COLOURS = ("red", "orange", "yellow", "green", "blue", "purple", "pink")
_CLOTHED = ("a boy in a {} jacket", "a woman in a {} top", "a girl in a {} dress")
_SEEDS = 5  # paintings of each, in each colour
_FIVE = "one to five captions"
_ONE = "one caption"
_ROWS: dict[str, Row] = {
    _FIVE: ({}, ()),
    _ONE: ({}, ("--prompt-captions", 1)),
    "no position bias": ({"model._BIAS_GAIN": 0}, ()),
    "uniform masking": ({"model._CELL_SKEW": 1.0}, ()),
    "captioning too": (
        {},
        ("--task", "both", "--paint-every", 2, "--transformer-steps", 2 * _STEPS),
    ),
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
        text = encode_prompt(painter, [prompt.format(colour)])
        _, [picture] = sample.paint_pictures(painter, text, seed)
        amounts = {name: standing_out(picture.cpu(), name) for name in _COLOURS}
        right.append(all(amounts[colour] > amounts[name] for name in _COLOURS if name != colour))
    return 100 * fmean(right)


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a dataset's folder")
    add("--run", type=Path, default=SHIPPED, help="lends its tokens (default: the shipped model)")
    add("--quick", action="store_true", help="only the paper's comparison (default: every row)")
    add("--out", type=Path, default=Path("runs/painters"), help="(default: runs/painters)")
    args = parser.parse_args()
    lender = load_run(args.run, "cpu")
    budget = ["--data", args.data, "--task", "t2i", "--transformer-steps", _STEPS, *BRIEF]
    for setting in _LENT:
        budget += [flag_of(setting), getattr(lender.config, setting)]

    results = {}
    colours = {}
    for name in (_FIVE, _ONE) if args.quick else _ROWS:
        changes, flags = _ROWS[name]
        with patched(changes):
            folder = args.out / Path(args.data).name / name.replace(" ", "-")
            painter = tuned(trained_transformer(folder, lender, *budget, *flags), task="t2i")
            photos = load_dataset(painter.config)["val"][:_SCORED]
            results[name] = [evaluate.measure(painter, photos)]
            if not args.quick:
                colours[name] = _right_colours(painter)

    one = list(map(_as_trained, results[_ONE]))
    result_table(
        {"trained and prompted with one": one, "five": results[_FIVE]}, ("fid_5", "nearer_5")
    )
    result_table(results, ("fid_1", "fid_5", "nearer_1", "nearer_5"))
    if colours:
        header("painter", "clothes of the right colour, percent")
        for name, percent in colours.items():
            row(name, percent)


if __name__ == "__main__":
    main()
