"""The paper's table on real photos: likelihood alone, with unlikelihood, and with a temperature.

python -m benchmarks.captions --data flickr8k                       then with one aid at a time
python -m benchmarks.captions --data flickr8k --backbone siglip
"""

from pathlib import Path

import figures
from benchmarks.common import _as_diverse, _plain_captioner, _score_table, trained, tuned
from config import PRESETS, Config
from console import Parser, command
from data import load_dataset
from files import write_image

_KEYS = ("words", "div1", "div2", "cider_best", "cider_avg", "flawed")
_TUNING_PHOTOS = 200  # of the validation split, on which the temperature is chosen
_AIDS = ("fluency", "grounding", "diversity")


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--data", nargs="+", required=True, help="datasets to train on; the first is scored")
    add("--backbone", default=PRESETS["laptop"].backbone, help="(default: %(default)s)")
    add("--steps", type=int, default=1000, help="training steps of each model (default: 1000)")
    add("--photos", type=int, default=500, help="test photos to score (default: 500)")
    add("--out", type=Path, default=Path("runs/captions"), help="(default: runs/captions)")
    args = parser.parse_args()

    flags = ["--task", "i2t", "--data", *args.data, "--backbone", args.backbone]
    flags += ["--transformer-steps", args.steps]
    papers = PRESETS["paper"].unlikelihood
    baseline = _plain_captioner(trained(args.out / "baseline", *flags, "--unlikelihood", 0))
    method = _plain_captioner(trained(args.out / "unlikelihood", *flags, "--unlikelihood", papers))
    dataset = load_dataset(Config(data=baseline.config.data))
    sampled = _as_diverse(baseline, method, dataset["val"][:_TUNING_PHOTOS])

    runs = {
        "baseline": baseline,
        f"baseline at temperature {sampled.config.caption_temperature}": sampled,
        f"unlikelihood {papers:g}": method,
    }
    for aid in _AIDS:
        amount = getattr(Config(), aid)
        runs[f"unlikelihood {papers:g}, `--{aid} {amount:g}`"] = tuned(method, **{aid: amount})
    scores = _score_table(runs, dataset["test"][: args.photos], _KEYS)

    points = [(each["div2"], each["cider_avg"]) for each in scores]
    lines = {"temperature": [points[0], points[1]], "unlikelihood": [points[0], points[2]]}
    write_image(args.out / "trade-off.png", figures.plot("average CIDEr-D by Div-2", lines))


if __name__ == "__main__":
    main()
