"""What sample.py prints and saves."""

import json
from pathlib import Path

from PIL import Image
from torch import Tensor

import figures
from cli.sample_input import is_picture
from config import MASK
from console import note, printable
from files import open_photo, to_image, write_image
from files.outputs import mark, write_records
from prompts import BLANK
from run_folder import Run

_DECIMALS = 2  # of a confidence, which is a rough guide


def show_steps(run: Run, steps: Tensor) -> None:
    """Each caption as it fills in. `steps` is (B, n, steps, L)."""
    for states in steps.flatten(0, 1).tolist():
        for step, ids in enumerate(states, 1):
            note(f"step {step:>2}: {run.vocabulary.decode(ids).replace(BLANK, '_')}")
            if MASK not in ids:
                break


def as_records(paths: list[Path], captions: list[list[str]], confidence: Tensor) -> list[dict]:
    records = []
    for path, texts, numbers in zip(paths, captions, confidence.tolist(), strict=True):
        rounded = [round(value, _DECIMALS) for value in numbers]
        records.append({"image": str(path), "captions": texts, "confidence": rounded})
    return records


def print_records(records: list[dict], as_json: bool, named: bool) -> None:
    for record in records:
        captions = map(printable, record["captions"])
        if as_json:
            print(json.dumps(record), flush=True)
        elif named:
            print(f"{printable(record['image'])}:", *captions, sep="\n  ", flush=True)
        else:
            print(*captions, sep="\n", flush=True)
        repeats = len(record["captions"]) - len(set(record["captions"]))
        if repeats:
            note(f"{record['image']}: {repeats} captions are repeats; try --temperature 0.5")


def save_records(out: Path, records: list[dict]) -> None:
    if is_picture(out):
        write_image(out, _contact_sheet(records))
    else:
        write_records(out, records)
    note(f"wrote {out}")


def _contact_sheet(records: list[dict]) -> Image.Image:
    rows: list[list] = []
    for record in records:
        path = Path(record["image"])
        photo = open_photo(path)
        photo.thumbnail((figures.SIDE, figures.SIDE))
        pairs = zip(record["confidence"], record["captions"], strict=True)
        lines = [f"{value:.{_DECIMALS}f}  {text}" for value, text in pairs]
        rows.append([photo, lines, [path.name]])
    return figures.sheet(rows, ["photo", "confidence and caption", "file"])


def save_figure(out: Path, record: dict, picture: Tensor) -> None:
    photo = open_photo(Path(record["image"]))
    write_image(out, figures.paper_figure(photo, record["captions"], to_image(picture)))
    note(f"wrote {out}")


def save_row(out: Path, images: list[Image.Image]) -> None:
    write_image(out, figures.row(images, figures.HAIRLINE))
    print(printable(str(out)))


def save_trace(path: Path, run: Run, painted: list[tuple[Tensor, Tensor]]) -> None:
    strips = [figures.filling_in(run.codebook.patches, *each) for each in painted]
    save_marked(path, figures.column(strips))


def save_marked(path: Path, image: Image.Image) -> None:
    """For a picture whose name we chose."""
    write_image(path, image)
    mark(path)
    print(printable(str(path)))
