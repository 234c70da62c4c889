"""The paper's table from the shipped weights, with no training: two baselines, and fewer passes.

python -m benchmarks.shipped --data coco/dataset_coco.json --tune-on everyday

`--data` is scored whole, so it must be photos that the model has not trained on.
"""

import evaluate
from benchmarks.common import as_diverse, patched, result_table, tuned
from benchmarks.departures import NO_WAITING
from config import Config
from console import Parser, command
from data import load_dataset
from run_folder import SHIPPED, load_run

_KEYS = ("words", "div1", "div2", "cider_best", "cider_avg", "flawed")
_PASSES = (4, 2, 1)


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", required=True, help="a dataset to score, all its splits")
    parser.add_argument("--tune-on", required=True, help="its validation photos set a temperature")
    args = parser.parse_args()
    photos = [photo for split in load_dataset(Config(data=args.data)).values() for photo in split]
    method = tuned(load_run(SHIPPED, args.device), task="i2t")
    baseline = tuned(load_run(SHIPPED / "baseline", args.device), task="i2t")
    sampled = as_diverse(baseline, method, load_dataset(Config(data=args.tune_on))["val"])

    runs = {"pretrained": method, "pretrained/baseline": baseline}
    runs[f"the baseline at temperature {sampled.config.caption_temperature}"] = sampled
    runs |= {f"pretrained, {steps}-pass": tuned(method, caption_steps=steps) for steps in _PASSES}
    results = {name: evaluate.measure(run, photos) for name, run in runs.items()}
    with patched(NO_WAITING):
        for name in ("pretrained", f"pretrained, {_PASSES[0]}-pass"):
            results[f"{name}, no rival waits"] = evaluate.measure(runs[name], photos)
    result_table(results, _KEYS)


if __name__ == "__main__":
    main()
