"""The paper's table from the shipped weights, with no training: two baselines, and fewer passes.

python -m benchmarks.shipped --data coco/dataset_coco.json --tune-on everyday

`--data` is scored whole, so it must be photos that the model has not trained on.
"""

from config import PLAIN, Config

import evaluate
from benchmarks.common import NO_WAITING, patched, result_table, tuned
from data import load_dataset
from run_folder import SHIPPED, Run, load_run
from support.console import Parser, command
from support.readers.records import Photo

_KEYS = ("words", "div1", "div2", "cider_best", "cider_avg", "flawed")
_PASSES = (4, 2, 1)
_HOTTEST = 4.0  # at which the planned words are all but random
_HALVINGS = 7  # of the range of temperatures, which finds one to within 0.03


def _as_diverse(baseline: Run, method: Run, photos: list[Photo]) -> Run:
    """The baseline, sampled at the temperature that gives it the method's Div-2 on `photos`."""
    goal = evaluate.measure(method, photos).scores["div2"]
    low = 0.0
    high = _HOTTEST
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        sampled = tuned(baseline, caption_temperature=middle)
        if evaluate.measure(sampled, photos).scores["div2"] < goal:
            low = middle
        else:
            high = middle
    return tuned(baseline, caption_temperature=round((low + high) / 2, 2))


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", required=True, help="a dataset to score, all its splits")
    parser.add_argument("--tune-on", required=True, help="its validation photos set a temperature")
    args = parser.parse_args()
    photos = [photo for split in load_dataset(Config(data=args.data)).values() for photo in split]
    method = tuned(load_run(SHIPPED, args.device), task="i2t")
    baseline = tuned(load_run(SHIPPED / "baseline", args.device), task="i2t")
    sampled = _as_diverse(baseline, method, load_dataset(Config(data=args.tune_on))["val"])

    runs = {"pretrained": method, "pretrained/baseline": baseline}
    runs |= {f"{name}, `--plain`": tuned(run, **PLAIN) for name, run in runs.items()}
    runs[f"the baseline at temperature {sampled.config.caption_temperature}"] = sampled
    runs |= {f"pretrained, {steps}-pass": tuned(method, caption_steps=steps) for steps in _PASSES}
    runs["pretrained, every pass alike"] = tuned(method, history_ratio=1, caption_temperature=0)
    results = {name: [evaluate.measure(run, photos)] for name, run in runs.items()}
    with patched({"sample._REPETITION_PENALTY": 0}):
        results["pretrained, no repetition penalty"] = [evaluate.measure(method, photos)]
    with patched(NO_WAITING):
        name = f"pretrained, {_PASSES[0]}-pass"
        results[f"{name}, no rival waits"] = [evaluate.measure(runs[name], photos)]
    result_table(results, _KEYS)


if __name__ == "__main__":
    main()
