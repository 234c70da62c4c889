"""What each aid to captioning buys: a run with none, with one at a time, and with its defaults.

python -m benchmarks.aids --data flickr8k
"""

from pathlib import Path

from benchmarks.common import _plain_captioner, _score_table, tuned
from config import Config
from console import Parser, command
from data import load_dataset
from run_folder import SHIPPED, load_run

_KEYS = ("words", "div1", "div2", "cider_best", "cider_avg", "flawed")
_AIDS = ("diversity", "grounding", "fluency")
_PHOTOS = 200  # of the validation split


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", required=True, help="a dataset; its validation split is scored")
    parser.add_argument("--run", type=Path, default=SHIPPED, help="(default: the shipped model)")
    args = parser.parse_args()
    run = tuned(load_run(args.run, args.device), task="i2t")
    plain = _plain_captioner(run)

    runs = {"`--plain`": plain}
    for aid in _AIDS:
        amount = getattr(run.config, aid) or getattr(Config(), aid)  # one that is off is tried too
        runs[f"with `--{aid} {amount:g}` alone"] = tuned(plain, **{aid: amount})
    runs["the run's defaults"] = run
    _score_table(runs, load_dataset(Config(data=args.data))["val"][:_PHOTOS], _KEYS)


if __name__ == "__main__":
    main()
