"""The paper's table on real photos: likelihood alone, with unlikelihood, and with a temperature.

python -m benchmarks.captions --data flickr8k everyday --backbone siglip
"""

from pathlib import Path

import figures
from benchmarks.common import as_diverse, plain_captioner, score_table, trained
from config import PRESETS, Config
from console import Parser, command
from data import load_dataset
from files import write_image

_KEYS = ("words", "div1", "div2", "cider_best", "cider_avg", "flawed")
_TUNING_PHOTOS = 200  # of the validation split, on which the temperature is chosen


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--data", nargs="+", required=True, help="datasets to train on; the first is scored")
    add("--backbone", default=PRESETS["laptop"].backbone, help="(default: %(default)s)")
    add("--steps", type=int, default=900, help="training steps of each model (default: 900)")
    add("--photos", type=int, default=500, help="test photos to score (default: 500)")
    add("--out", type=Path, default=Path("runs/captions"), help="(default: runs/captions)")
    args = parser.parse_args()

    flags = ["--task", "i2t", "--data", *args.data, "--backbone", args.backbone]
    flags += ["--transformer-steps", args.steps]
    baseline = plain_captioner(trained(args.out / "baseline", *flags, "--unlikelihood", 0))
    dataset = load_dataset(Config(data=baseline.config.data))

    runs = {"baseline": baseline}
    for preset in ("laptop", "paper"):
        weight = PRESETS[preset].unlikelihood
        folder = args.out / f"unlikelihood-{weight:g}"
        method = plain_captioner(trained(folder, *flags, "--unlikelihood", weight))
        sampled = as_diverse(baseline, method, dataset["val"][:_TUNING_PHOTOS])
        runs[f"unlikelihood {weight:g}"] = method
        runs[f"baseline at temperature {sampled.config.caption_temperature}"] = sampled
    scores = score_table(runs, dataset["test"][: args.photos], _KEYS)

    points = [(each["div2"], each["cider_avg"]) for each in scores]
    lines = {"temperature": points[::2], "unlikelihood": [points[0], *points[1::2]]}
    write_image(args.out / "trade-off.png", figures.plot("average CIDEr-D by Div-2", lines))


if __name__ == "__main__":
    main()
