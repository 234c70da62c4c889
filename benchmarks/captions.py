"""The paper's table: a baseline and the unlikelihood loss at equal budget, and what a sceptic would ask.

python -m benchmarks.captions --data flickr8k/
"""

from pathlib import Path
from statistics import fmean

import numpy as np

import figures
from benchmarks.common import header, row, trained, tuned
from console import Parser
from data import load_dataset
from evaluate import caption_all
from features import extract
from files import write_image
from metrics import cider_d, div_n, ptb_tokenize, score_captions
from run_folder import Run, load_run
from text import split_words

DANGLING = split_words(
    "a an the of in on at to with and is are his her their its for from while into"
)


def interval(values: np.ndarray) -> str:
    """The mean over photos, and half the width of its 95% bootstrap interval."""
    means = np.random.default_rng(0).choice(values, (2000, len(values))).mean(1)
    return f"{values.mean():.1f} ± {np.ptp(np.percentile(means, [2.5, 97.5])) / 2:.1f}"


def is_flawed(run: Run, caption: str) -> bool:
    """A doubled word, a broken word piece, or an ending such as "on a"."""
    words = caption.split()
    doubled = any(a == b for a, b in zip(words, words[1:], strict=False))
    return (
        not words
        or doubled
        or words[-1] in DANGLING
        or not set(words) <= run.vocabulary.spelling.keys()
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--data", required=True, help="a dataset's folder")
    parser.add_argument(
        "--steps", type=int, default=1000, help="training steps of each model (default: 1000)"
    )
    parser.add_argument(
        "--photos", type=int, default=500, help="test photos to score (default: 500)"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/captions"), help="(default: runs/captions)"
    )
    args = parser.parse_args()
    flags = ["--task", "i2t", "--data", args.data, "--transformer-steps", args.steps]
    baseline = tuned(
        trained(args.out / "baseline", *flags, "--unlikelihood", 0), diversity=0, grounding=0
    )
    method = tuned(
        trained(args.out / "unlikelihood", *flags, "--unlikelihood", 5), diversity=0, grounding=0
    )
    shipped, dataset = load_run(device="cpu"), load_dataset(baseline.config)
    photos, files = extract(dataset["test"][: args.photos], baseline.config, baseline.device)
    references = [[ptb_tokenize(text) for text in photo.captions] for photo in photos]
    seen = {" ".join(split_words(text)) for photo in dataset["train"] for text in photo.captions}

    def score(name: str, run: Run, files: list[Path] = files) -> tuple[float, float]:
        captions = caption_all(run, files)
        tokens = [[ptb_tokenize(text) for text in photo] for photo in captions]
        div1, div2 = (np.array([div_n(photo, n) for photo in tokens]) for n in (1, 2))
        cider, every = (
            np.array(cider_d(tokens, references)),
            [text for photo in captions for text in photo],
        )
        row(
            name,
            fmean(len(words) for photo in tokens for words in photo),
            *map(interval, (div1, div2, cider[:, cider.mean(0).argmax()], cider.mean(1))),
            100 * fmean(text not in seen for text in every),
            100 * fmean(is_flawed(run, text) for text in every),
            100 * fmean(len(set(photo)) < len(photo) for photo in captions),
        )
        return div2.mean(), cider.mean()

    # Find, on the validation photos, the temperature at which the baseline is as diverse as the method.
    val = extract(dataset["val"][:100], baseline.config, baseline.device)[1]
    goal, low, high = score_captions(caption_all(method, val))["div2"], 0.0, 1.0
    for _ in range(6):
        heat = (low + high) / 2
        reached = score_captions(caption_all(tuned(baseline, caption_temperature=heat), val))[
            "div2"
        ]
        low, high = (heat, high) if reached < goal else (low, heat)

    columns = (
        "words",
        "Div-1",
        "Div-2",
        "best CIDEr-D",
        "average CIDEr-D",
        "new %",
        "flawed %",
        "repeats %",
    )
    header(f"{args.steps} steps each", *columns)
    plain = score("baseline", baseline)
    sampled = score(
        f"baseline at temperature {heat:.2f}", tuned(baseline, caption_temperature=heat)
    )
    paper = score("unlikelihood 5", method)
    dials = {name: getattr(shipped.config, name) for name in ("diversity", "grounding")}
    score("baseline, default `--grounding`", tuned(baseline, grounding=dials["grounding"]))
    pushed = score("baseline, default `--grounding` and `--diversity`", tuned(baseline, **dials))
    score("unlikelihood 5, default `--grounding` and `--diversity`", tuned(method, **dials))

    header("shipped model", *columns)
    default, steps = shipped.config.diversity, shipped.config.caption_steps
    ours = score("default", shipped)
    score("shown the wrong photo", shipped, files[1:] + files[:1])
    score("`--grounding 0`", tuned(shipped, grounding=0))
    score("`--fluency 0`", tuned(shipped, fluency=0))
    dial = [
        score(f"`--diversity {x:g}`", tuned(shipped, diversity=x))
        for x in (0, default / 2, default * 2)
    ]
    by_steps = [
        (k, score(f"`--steps {k}`", tuned(shipped, caption_steps=k))[1])
        for k in (1, 2, 4, 8)
        if k != steps
    ]
    lines = {
        "shipped": sorted([ours, *dial]),
        "unlikelihood": [plain, paper],
        "temperature": [plain, sampled],
    }
    plots = [
        figures.plot("average CIDEr-D by Div-2", lines | {"decoding alone": [plain, pushed]}),
        figures.plot(
            "average CIDEr-D by steps", {"shipped": sorted([(steps, ours[1]), *by_steps])}
        ),
    ]
    write_image(args.out / "trade-off.png", figures.row(plots))


if __name__ == "__main__":
    main()
