"""sample.py's command line: what it is asked, what it refuses before the work, what it writes."""

import json
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from config import CAPTIONS, GRID

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from extras import editing
from run_folder import Run, newest_run
from support import figures, prompts
from support.console import InputError, Parser, note, note_unread, number, printable
from support.flags import add_decoding_flags, unread_decoding_flags, with_decoding_flags
from support.photos import MAX_PIXELS, open_photo, open_photos, to_pixels
from support.readers.folders import find_photos
from support.readers.prompts import read_prompts
from support.readers.records import Photo
from support.writes import require_room, require_writable, save

BATCH = 32  # photos decoded at once, which keeps a CPU's multipliers busy
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
_MOST_ON_SHEET = 200  # photos; the sheet is then 35,000 pixels high
_MOST_TRACED = 50  # captions or paintings in a trace's picture, which is then about as high
_LARGEST = 4096  # side of an enlarged painting, which is then 50 MB in memory
_DECIMALS = 2  # of a confidence, which is a rough guide


def parse_arguments(description: str | None) -> Namespace:
    parser = Parser(description)
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend", "default": []}
    add("--image", type=Path, metavar="PHOTO_OR_FOLDER", help="photos to caption", **many)
    add("--text", metavar="CAPTION", help="captions to paint; see above", **many)
    add("--text-file", type=Path, metavar="FILE", help="captions to paint, as --json prints them")
    add("--edit", type=Path, metavar="PHOTO", help="a photo to paint again from its own tokens")
    sides = ("LEFT", "TOP", "RIGHT", "BOTTOM")
    fraction = number(float, 0, 1)
    add("--box", type=fraction, nargs=4, metavar=sides, help="what --text repaints, from 0 to 1")
    add("--out", type=Path, help="the file to write; with --text-file, a folder")
    add("--run", type=Path, help="a run's folder (default: the shipped model)")
    add("--n", type=number(int, 1, prompts.MOST), help="captions (default: 5) or paintings (1)")
    add("--size", type=number(int, GRID, _LARGEST), metavar="PIXELS", help="the longer side")
    add("--trace", action="store_true", help="show why, here and in OUT-trace.png")
    add("--json", action="store_true", help="print one JSON line a photo (default: plain text)")
    add_decoding_flags(parser)
    args = parser.parse_args()

    sources = sum(map(bool, [args.image, args.text_file, args.edit]))
    if sources > 1 or not (sources or args.text) or (args.text and args.text_file):
        parser.error("give --image, --text or both, or else --text-file or --edit")
    if bool(args.box) != bool(args.edit and args.text):
        parser.error("to repaint part of a photo, give all of --edit, --box and --text")
    if args.box and not (args.box[0] < args.box[2] and args.box[1] < args.box[3]):
        parser.error("--box needs LEFT less than RIGHT, and TOP less than BOTTOM")
    if not args.image and not args.out:
        parser.error("painting needs --out")
    suffixes = (*_PICTURES, ".jsonl") if args.image else _PICTURES
    if args.text_file:
        if args.out.is_file():
            parser.error(f"{args.out} is a file, and --text-file needs a folder")
    elif args.out and (args.out.is_dir() or args.out.suffix.lower() not in suffixes):
        parser.error(f"{args.out}: --out must be a file that ends in {', '.join(suffixes)}")
    return args


def plan(run: Run, args: Namespace) -> None:
    """Lay the flags over the run's settings, complete `args`, and refuse what would fail later."""
    if not args.run:
        note(f"using the shipped model; for your own, add --run {newest_run() or 'FOLDER'}")
    task = "i2t" if args.image else "t2i"
    run.require(task)
    run.note_progress()
    run.config = with_decoding_flags(run.config, args, task)
    prompts.checked(run, args.text, painting=not args.image)
    if args.image:
        _plan_captions(run, args)
    else:
        _plan_paintings(run, args)
    args.seed = args.seed or 0
    if args.out and not args.text_file:
        if args.trace and args.n * max(1, len(args.image)) > _MOST_TRACED:
            raise InputError(f"{_trace_path(args)}: holds {_MOST_TRACED} results at most")
        outputs = [args.out, _trace_path(args)] if args.trace else [args.out]
        require_writable(outputs, inputs=[*args.image, args.edit])


def _trace_path(args: Namespace) -> Path:
    return args.out.with_name(f"{args.out.stem}-trace.png")


# --image


def _plan_captions(run: Run, args: Namespace) -> None:
    args.image = [file for path in args.image for file in find_photos(path)]
    if len(args.image) == 1:
        open_photo(args.image[0])  # if it cannot be read, that is the error
    templates = prompts.templates_in(args.text)
    paints = asks_for_figure(run, args)
    unread = unread_decoding_flags([run], captions=True, paints=paints)
    note_unread(args, "size", *unread, *(["n"] if templates else []))
    args.n = len(templates) or args.n or CAPTIONS
    if paints:
        run.require("t2i")
    if _is_picture(args.out):
        photos = len(args.image)
        if photos > _MOST_ON_SHEET:
            raise InputError(f"{args.out}: a sheet holds {_MOST_ON_SHEET} photos, not {photos}")
        require_room(args.out, photos * args.n * figures.LINE_HEIGHT)


def _is_picture(out: Path | None) -> bool:
    return out is not None and out.suffix.lower() in _PICTURES


def asks_for_figure(run: Run, args: Namespace) -> bool:
    """One photo gets the paper's figure, if the run paints. Several get a contact sheet."""
    return _is_picture(args.out) and len(args.image) == 1 and run.config.task != "i2t"


def photo_batches(paths: list[Path], size: int) -> Iterator[tuple[list[Path], Tensor]]:
    """The photos that can be read, and their pixels, (B, 3, size, size)."""
    for start in tqdm(range(0, len(paths), BATCH), "photos", delay=3):
        opened = open_photos(paths[start : start + BATCH])
        batch = [(path, to_pixels(image, size)) for path, image in opened]
        if batch:
            yield [path for path, _ in batch], torch.stack([pixels for _, pixels in batch])


def print_captions(
    args: Namespace, paths: list[Path], captions: list[list[str]], confidence: Tensor
) -> list[dict]:
    """Returns the photos' JSON lines."""
    records = []
    for path, texts, numbers in zip(paths, captions, confidence.tolist(), strict=True):
        rounded = [round(value, _DECIMALS) for value in numbers]
        records.append({"image": str(path), "captions": texts, "confidence": rounded})
        if args.json:
            print(json.dumps(records[-1]), flush=True)
        elif len(args.image) > 1:
            print(*map(printable, [f"{path}:", *texts]), sep="\n  ", flush=True)
        else:
            print(*map(printable, texts), sep="\n", flush=True)
        repeats = len(texts) - len(set(texts))
        if repeats:
            note(f"{path}: {repeats} captions are repeats; try a higher --temperature")
    return records


def save_captions(
    args: Namespace, records: list[dict], painting: Image.Image | None, traces: list[Image.Image]
) -> None:
    if not (args.out and records):
        return
    if painting:
        photo = open_photo(args.image[0])
        save(args.out, figures.paper_figure(photo, records[0]["captions"], painting))
    else:
        save(args.out, _contact_sheet(records) if _is_picture(args.out) else records)
    note(f"wrote {args.out}")
    if traces:
        save(_trace_path(args), figures.column(traces))
        note(f"wrote {_trace_path(args)}")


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


# --text, --text-file and --edit


def _plan_paintings(run: Run, args: Namespace) -> None:
    """Sets `args.shape`, the width and height of each picture."""
    unread = ["json", *unread_decoding_flags([run], captions=False, paints=True)]
    if args.text_file:
        unread += ["n", "trace"]
    elif not args.text:
        unread += ["n", "plain", "steps", "temperature", "guidance"]
    note_unread(args, *unread)
    args.n = (args.text and args.n) or 1

    args.shape = (args.size or run.config.picture_size,) * 2
    if args.box:
        own = open_photo(args.edit).size
        scale = (args.size or max(own)) / max(own)
        args.shape = tuple(max(1, round(scale * side)) for side in own)
        editing.require_pixels(run, args.box, args.shape)
    width, height = args.shape
    if args.n * width * height > MAX_PIXELS:
        raise InputError(f"--n and --size ask for more than {MAX_PIXELS // 10**6} megapixels")
    require_room(args.out, max(height, args.n * (width + figures.HAIRLINE) - figures.HAIRLINE))


def lines_to_paint(run: Run, args: Namespace) -> Iterable[tuple[Path, Photo]]:
    """Where each line's painting goes, and the line with as many captions as a prompt holds."""
    photos = read_prompts(args.text_file)
    lines = {
        args.out / name: replace(p, captions=p.captions[:CAPTIONS]) for name, p in photos.items()
    }
    require_writable(lines)
    many = sum(len(photo.captions) > CAPTIONS for photo in photos.values())
    if many:
        note(f"{many} photos have more than {CAPTIONS} captions; the first {CAPTIONS} are used")
    prompts.checked(run, [text for line in lines.values() for text in line.captions], painting=True)
    return tqdm(lines.items(), "paintings", delay=3)


def save_paintings(args: Namespace, images: list[Image.Image], traces: list[Image.Image]) -> None:
    resized = [image.resize(args.shape) for image in images]
    save_picture(args.out, figures.row(resized, figures.HAIRLINE))
    if traces:
        save_picture(_trace_path(args), figures.column(traces))


def save_picture(path: Path, image: Image.Image) -> None:
    save(path, image)
    print(printable(str(path)))
