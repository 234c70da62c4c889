"""What fine-tuning teaches with its default settings: a new domain, a new name, and nothing new.

python -m benchmarks.fine_tuning DATASETS    DATASETS holds flowers/, flickr8k/ and coco/
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from config import CAPTIONS, Config

import evaluate
from benchmarks.common import header, result_table, row, score_table, trained, tuned
from data import load_dataset, split_words
from run_folder import SHIPPED, Run, load_run
from support.console import Parser, command
from support.copies import Dataset
from support.readers.records import Photo
from support.writes import write

_FLOWERS = 150
_DOGS = 24
_KNOWN = 30
_NAME = "biscuit"  # which the shipped model does not know
_DOG = re.compile(r"(\b(a|the) ((?!and |with |a )\w+ ){0,3}?)?\bdog\b")  # with its adjectives
_COLOURS = frozenset(
    """red orange yellow green blue purple pink white black brown violet lavender lilac gold golden
    peach magenta maroon burgundy cream gray grey tan beige""".split()  # noqa: SIM905
)


def _fine_tuned(folder: Path, photos: list[Photo]) -> Run:
    """As a user would, with no splits and no settings."""
    lines = [{"image": str(p.path.absolute()), "captions": p.captions[:CAPTIONS]} for p in photos]
    file = folder.with_suffix(".jsonl")
    write(file, "\n".join(map(json.dumps, lines)).encode())
    return trained(folder, "--init", SHIPPED, "--data", file)


def _has_false_colour(caption: str, references: list[str]) -> bool:
    return bool(_COLOURS.intersection(split_words(caption)) - {*split_words(" ".join(references))})


def _false_colours(photos: list[Photo], captions: list[list[str]]) -> float:
    pairs = zip(photos, captions, strict=True)
    return 100 * fmean(_has_false_colour(text, p.captions) for p, five in pairs for text in five)


def _new_domain(out: Path, parent: Run, flowers: Dataset) -> Run:
    train = flowers["train"]
    run = _fine_tuned(out / "flowers", train[:: len(train) // _FLOWERS][:_FLOWERS])
    photos = flowers["test"][::2]
    results = {
        "before": [evaluate.measure(parent, photos)],
        "after": [evaluate.measure(run, photos)],
    }
    result_table(results, ("cider_avg", "div2", "flawed", "fid_5", "nearer_5"))
    header("captions", "with a colour that no reference has, percent")
    row("after", _false_colours(photos, results["after"][0].captions))
    return run


def _shipped_flowers(photos: list[Photo]) -> None:
    result = evaluate.measure(tuned(load_run(SHIPPED / "flowers", "cpu"), task="i2t"), photos)
    of_people = []
    for photo in photos:
        for index, text in enumerate(photo.captions):
            others = photo.captions[:index] + photo.captions[index + 1 :]
            of_people.append(_has_false_colour(text, others))
    result_table({"pretrained/flowers": [result]}, ("cider_avg", "div2", "flawed"))
    header("captions", "with a colour that no reference has, percent")
    row("pretrained/flowers", _false_colours(photos, result.captions))
    row("people, each against the others", 100 * fmean(of_people))


def _named_dogs(photos: list[Photo]) -> list[Photo]:
    dogs = [p for p in photos if all("dog" in split_words(text) for text in p.captions)]
    return [replace(p, captions=[_DOG.sub(_NAME, t.lower(), 1) for t in p.captions]) for p in dogs]


def _new_name(out: Path, flickr: Dataset) -> None:
    run = _fine_tuned(out / "name", _named_dogs(flickr["val"])[:_DOGS])
    captions = evaluate.measure(tuned(run, task="i2t"), _named_dogs(flickr["test"])).captions
    header(f"{len(captions)} other photos of a dog", "captions with its name, percent")
    row("after", 100 * fmean(_NAME in text for five in captions for text in five))


@command()
def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("datasets", type=Path, help="the folder of the datasets")
    add("--out", type=Path, default=Path("runs/fine-tuning"), help="(default: runs/fine-tuning)")
    args = parser.parse_args()
    paths = ("flowers", "flickr8k", "coco/dataset_coco.json")
    flowers, flickr, coco = (load_dataset(Config(data=str(args.datasets / p))) for p in paths)
    parent = load_run(SHIPPED, "cpu")
    of_flowers = _new_domain(args.out, parent, flowers)
    _new_name(args.out, flickr)

    everyday = [photo for photos in coco.values() for photo in photos]
    runs = {
        "before": parent,
        f"after {_KNOWN} of their like": _fine_tuned(args.out / "known", everyday[:_KNOWN]),
        "after the flowers": of_flowers,
    }
    captioners = {name: tuned(run, task="i2t") for name, run in runs.items()}
    score_table(captioners, everyday[_KNOWN:], ("cider_avg", "div2", "flawed"))
    _shipped_flowers(flowers["test"][::2])


if __name__ == "__main__":
    main()
