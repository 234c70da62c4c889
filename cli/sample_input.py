"""sample.py's command line: what it is asked, and what to refuse before any long work.

Programs also hand in a Namespace of their own, which may lack --size and --edit.
"""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from PIL import Image

import figures
from cli.decoding import add_decoding_flags, with_decoding_flags
from cli.ignored import Work, captioning_work, note_ignored, painting_work
from config import CAPTIONS, GRID
from console import InputError, Parser, note, number
from data import Photo, read_captions
from files import MAX_PIXELS, find_photos, open_photo
from files.datasets import dataset_folder
from files.outputs import require_safe
from files.writes import LONGEST_SIDE
from prompts import BLANK, note_losses
from run_folder import Run, newest_run

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
MOST = 1000  # captions of a photo, or paintings of a prompt: more is a slip of the finger
_MOST_ON_SHEET = 200  # photos; the sheet is then 35,000 pixels high
_LARGEST = 4096  # side of an enlarged painting, which is then 50 MB in memory


def parse_arguments(description: str | None) -> Namespace:
    parser = Parser(description)
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend", "default": []}
    add("--image", type=Path, metavar="PHOTO_OR_FOLDER", help="photos to caption", **many)
    add("--text", metavar="CAPTION", help="captions to paint; see above", **many)
    add("--text-file", type=Path, metavar="FILE", help="captions to paint, as --json prints them")
    add("--edit", type=Path, metavar="PHOTO", help="a photo to paint again from its own tokens")
    sides = ("LEFT", "TOP", "RIGHT", "BOTTOM")
    share = number(float, 0, 1)
    add("--box", type=share, nargs=4, metavar=sides, help="what --text repaints, from 0 to 1")
    add("--out", type=Path, help="the file to write; with --text-file, a folder")
    add("--run", type=Path, help="a run's folder (default: the shipped model)")
    add("--n", type=number(int, 1, MOST), help="captions (default: 5) or paintings (default: 1)")
    add("--size", type=number(int, GRID, _LARGEST), metavar="PIXELS", help="enlarge paintings")
    add("--trace", action="store_true", help="show each step; a painting's go in OUT-trace.png")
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
    if args.text and not args.image and (args.n or 1) * (args.size or 0) ** 2 > MAX_PIXELS:
        parser.error(f"--n and --size ask for more than {MAX_PIXELS // 10**6} megapixels")
    suffixes = (*PICTURE_SUFFIXES, ".jsonl") if args.image else PICTURE_SUFFIXES
    if args.text_file:
        if args.out.is_file():
            parser.error(f"{args.out} is a file, and --text-file needs a folder")
    elif args.out and (args.out.is_dir() or args.out.suffix.lower() not in suffixes):
        parser.error(f"{args.out}: --out must be a file that ends in {', '.join(suffixes)}")
    return args


def apply_flags(run: Run, args: Namespace) -> None:
    """Lay the flags over the run's settings, and say what will not be used as it was meant."""
    if not args.run:
        note(f"using the shipped model; for your own, add --run {newest_run() or 'FOLDER'}")
    task = "i2t" if args.image else "t2i"
    run.require(task)
    args.image = _photos(args)  # so that a folder is searched once
    saved = run.config
    run.config = with_decoding_flags(saved, args, task)
    note_ignored(args, [(saved, run.config, _work(run, args))])
    note_losses(run, args.text, painting=not args.image)


def _work(run: Run, args: Namespace) -> set[Work]:
    """What the command will do, as far as flags care."""
    if args.text_file:
        return painting_work(run.config) | {Work.PAINTING_FILES}
    if args.edit and not args.text:
        return {Work.PICTURES, Work.PAINTING_FILES}
    if not args.image:
        return painting_work(run.config) | {Work.PAINTING_FILES, Work.PAINTING_TEXT}

    templates = sum(BLANK in text for text in args.text)
    new = 0 if templates else args.n or CAPTIONS
    work = captioning_work(run.config, captions=len(args.text) + new)
    if new:
        work |= {Work.NEW_CAPTIONS}
    if asks_for_figure(run, args.image, args.out):
        work |= painting_work(run.config)
    return work


# --image


def photos_to_caption(run: Run, args: Namespace) -> list[Path]:
    files = _photos(args)
    if len(files) == 1:
        open_photo(files[0])  # if it cannot be read, that is the error
    if asks_for_figure(run, files, args.out):
        run.require("t2i")
    if is_picture(args.out):
        if len(files) > _MOST_ON_SHEET:
            raise InputError(f"{args.out}: a sheet holds {_MOST_ON_SHEET} photos, not {len(files)}")
        captions = sum(BLANK in text for text in args.text) or args.n or CAPTIONS
        _require_room(args.out, len(files) * captions * figures.LINE_HEIGHT)
    if args.out:
        require_safe(files, args.out)
    return files


def _photos(args: Namespace) -> list[Path]:
    return [file for path in args.image for file in find_photos(path)]


def is_picture(out: Path | None) -> bool:
    return out is not None and out.suffix.lower() in PICTURE_SUFFIXES


def asks_for_figure(run: Run, files: list[Path], out: Path | None) -> bool:
    """One photo gets the paper's figure, if the run paints. Several get a contact sheet."""
    return is_picture(out) and len(files) == 1 and run.config.task != "i2t"


# --text and --edit


def painting_size(run: Run, args: Namespace) -> int:
    return getattr(args, "size", None) or run.config.picture_size


def plan_paintings(run: Run, args: Namespace) -> tuple[int, range]:
    """The candidates' size and seeds."""
    size = painting_size(run, args)
    count = args.n or 1
    _require_room(args.out, count * (size + figures.HAIRLINE) - figures.HAIRLINE)
    photos = [args.edit] if getattr(args, "edit", None) else []
    require_safe(photos, args.out, [trace_path(args.out)] if args.trace else [])
    return size, range(args.seed, args.seed + count)


def plan_reconstruction(run: Run, args: Namespace) -> int:
    """The size of its pictures."""
    require_safe([args.edit], args.out)
    return painting_size(run, args)


def trace_path(out: Path) -> Path:
    return out.with_stem(out.stem + "-trace")


def _require_room(out: Path, side: int) -> None:
    """For a picture that will have a side of at least this many pixels."""
    kind = Image.registered_extensions().get(out.suffix.lower(), "")
    if side > LONGEST_SIDE.get(kind, side):
        raise InputError(
            f"{out}: the picture needs {side} pixels, and {kind} holds "
            f"{LONGEST_SIDE[kind]} a side at most; save it as .png"
        )


# --text-file


def lines_to_paint(run: Run, args: Namespace) -> dict[Path, Photo]:
    """Where each line's painting goes, and the line with as many captions as a prompt holds."""
    photos = read_captions(args.text_file)
    lines: dict[Path, Photo] = {}
    for photo in photos:
        path = args.out / (Path(photo.name).stem + ".png")
        if not Path(photo.name).stem:
            raise InputError(f"{args.text_file}: {photo.name!r} is no name for a painting")
        if path in lines:
            raise InputError(
                f"{args.text_file}: the painting of {photo.name} would overwrite {path}"
            )
        lines[path] = replace(photo, captions=photo.captions[:CAPTIONS])
    homes = (Path(), dataset_folder(args.text_file))  # where the lines' own photos may be
    inputs = [home / photo.name for home in homes for photo in photos]
    require_safe([args.text_file, *inputs], None, list(lines))

    many = sum(len(photo.captions) > CAPTIONS for photo in photos)
    if many:
        note(f"{many} photos have more than {CAPTIONS} captions; the first {CAPTIONS} are used")
    note_losses(run, [text for line in lines.values() for text in line.captions], painting=True)
    return lines
