"""On the scenes: does training both directions help either, and do five captions paint better than one?

python -m benchmarks.directions
"""

import json
from pathlib import Path

from benchmarks.common import header, row, trained
from config import PRESETS
from console import Parser
from data import load_dataset
from evaluate import evaluate


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs"), help="where the runs go (default: runs)"
    )
    out, preset = parser.parse_args().out, PRESETS["scenes"]
    painting = (
        preset.transformer_steps // preset.paint_every
    )  # alone, a direction gets the steps that it has in both
    runs: dict[str, list[object]] = {
        "scenes": ["--task", "both"],
        "captions-only": [
            "--task",
            "i2t",
            "--transformer-steps",
            preset.transformer_steps - painting,
        ],
        "paintings-only": ["--task", "t2i", "--transformer-steps", painting],
        "one-caption": ["--task", "t2i", "--transformer-steps", painting, "--prompt-captions", 1],
    }
    keys = ("true_captions", "div2", "cider_avg", "objects_1", "objects_5", "fid_1", "fid_5")
    header("run", "val_caption", "val_paint", *keys)
    for name, flags in runs.items():
        run = trained(out / name, *flags)
        log = json.loads((run.folder / "transformer.log.jsonl").read_bytes().splitlines()[-1])
        scores = evaluate(run, load_dataset(run.config)["test"])
        row(
            name,
            *(str(log.get(key, "")) for key in ("val_caption", "val_paint")),
            *(scores.get(k, "") for k in keys),
        )


if __name__ == "__main__":
    main()
