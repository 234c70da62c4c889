"""Both of the paper's claims, on the scenes, where code can check what is true.

python -m benchmarks.directions
"""

from pathlib import Path

from benchmarks.common import captioning_steps, plain_captioner, score_table, trained, tuned
from config import PLAIN, PRESETS
from console import Parser, command
from data import load_dataset

_CAPTION_KEYS = ("objects_named", "true_captions", "div2", "cider_avg")
_PAINTING_KEYS = ("objects_1", "objects_5", "fid_1", "fid_5")


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="(default: runs)")
    out = parser.parse_args().out
    preset = PRESETS["scenes"]
    dataset = load_dataset(preset)
    both = trained(out / "scenes", "--task", "both")

    # Trained alone, a direction gets the steps that it has in the run of both.
    captioning = captioning_steps(preset)
    flags = ["--task", "i2t", "--transformer-steps", captioning]
    baseline = plain_captioner(trained(out / "baseline", *flags, "--unlikelihood", 0))
    captioners = {"baseline": baseline, "unlikelihood": plain_captioner(both)}
    score_table(captioners, dataset["test"], _CAPTION_KEYS)

    flags = ["--task", "t2i", "--transformer-steps", preset.transformer_steps - captioning]
    painters = {
        "both directions": tuned(both, task="t2i"),
        "both directions, `--plain`": tuned(both, task="t2i", **PLAIN),
        "trained on one caption": trained(out / "one-caption", *flags, "--prompt-captions", 1),
    }
    score_table(painters, dataset["test"], _PAINTING_KEYS)


if __name__ == "__main__":
    main()
