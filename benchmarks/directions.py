"""Both of the paper's claims on the scenes, where code can check what is true, over three seeds.

python -m benchmarks.directions
python -m benchmarks.directions --null    how often the baseline seems to differ from itself
"""

import itertools
from pathlib import Path
from statistics import fmean

from config import PLAIN, PRESETS

import evaluate
from benchmarks.common import header, result_table, row, scenes_runs, trained_transformer, tuned
from data import load_dataset
from extras.comparison import Result, compare
from run_folder import Run
from support.console import Parser, command
from train import task_at

_PRESET = PRESETS["scenes"]
# Trained alone, a direction gets the steps that it has in the run of both.
_PAINTING = sum(task_at(step, _PRESET) == "t2i" for step in range(_PRESET.transformer_steps))
_CAPTIONING = _PRESET.transformer_steps - _PAINTING
BASELINE = ("--task", "i2t", "--transformer-steps", _CAPTIONING, "--unlikelihood", 0)
_ONE_CAPTION = ("--task", "t2i", "--transformer-steps", _PAINTING, "--prompt-captions", 1)
_NULL_SEEDS = range(12)  # which can be drawn into two sets of three in many ways


def _alone(folder: Path, lenders: list[Run], flags: tuple) -> list[Run]:
    seeds = {lender.config.seed: lender for lender in lenders}
    return [trained_transformer(folder / str(s), seeds[s], *flags, "--seed", s) for s in seeds]


def _scored(runs: list[Run], **settings: object) -> list[Result]:
    photos = load_dataset(_PRESET)["test"]
    return [evaluate.measure(tuned(run, **settings), photos) for run in runs]


def _claims(out: Path) -> None:
    both = scenes_runs(out)
    baselines = _alone(out / "baseline", both, BASELINE)
    for suffix, decoding in {"": {}, ", `--plain`": PLAIN}.items():
        captioners = {
            f"baseline{suffix}": _scored(baselines, **decoding),
            f"unlikelihood{suffix}": _scored(both, task="i2t", **decoding),
        }
        result_table(captioners, ("objects_named", "true_captions", "div2", "cider_avg"))

    painters = {
        "both directions": _scored(both, task="t2i"),
        "both directions, `--plain`": _scored(both, task="t2i", **PLAIN),
        "trained on one caption": _scored(_alone(out / "one-caption", both, _ONE_CAPTION)),
    }
    result_table(painters, ("objects_1", "objects_5", "fid_1", "fid_5"))


def _null(out: Path) -> None:
    """Every comparison here is of a method with itself, so a 95% interval should miss 0 in 5%."""
    [lender] = scenes_runs(out, seeds=[0])
    folder = out / "baseline-null"
    runs = [
        trained_transformer(folder / str(s), lender, *BASELINE, "--seed", s) for s in _NULL_SEEDS
    ]
    results = _scored(runs)
    header("seeds on each side", "rows", "that exclude 0, percent")
    for size in (1, 3):
        excludes_zero = []
        for start, stride in itertools.product(_NULL_SEEDS, (1, 2, 5)):
            drawn = [results[(start + stride * k) % len(results)] for k in range(2 * size)]
            _, second = compare([("a", drawn[:size]), ("b", drawn[size:])])
            intervals = [each["interval"] for each in second["differences"].values()]
            excludes_zero += [not low <= 0 <= high for low, high in intervals]
        row(size, len(excludes_zero), 100 * fmean(excludes_zero))


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--null", action="store_true", help="compare the baseline with itself, over fresh seeds")
    add("--out", type=Path, default=Path("runs/seeds"), help="(default: runs/seeds)")
    args = parser.parse_args()
    if args.null:
        _null(args.out)
    else:
        _claims(args.out)


if __name__ == "__main__":
    main()
