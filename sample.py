"""Use a trained run: a photo -> different captions, and captions -> a picture. See decode.py.

python sample.py --image x.jpg                           five captions
python sample.py --image x.jpg --out figure.png          the photo, its captions and what they paint
python sample.py --image FOLDER --out sheet.png          a contact sheet; or --out captions.jsonl
python sample.py --image x.jpg --text "a dog runs"       captions that differ from yours
python sample.py --image x.jpg --text "a [MASK] runs"    yours, filled in
python sample.py --text "a dog" "snow" --out dog.png     a painting
python sample.py --text-file captions.jsonl --out DIR    a painting for each line
python sample.py --edit x.jpg --out tokens.png           the photo, beside what its tokens keep
python sample.py --edit x.jpg --box 0 0.5 1 1 --text "snow" --out edited.png
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

import figures
from cli.decoding import add_decoding_flags, with_decoding_flags
from config import (
    CAPTIONS,
    CELLS,
    GRID,
    MASK,
    SPECIAL,
    by_format,
)
from console import InputError, Parser, command, note, number
from data import read_captions
from decode import fill_picture, write_in_turn
from files import (
    MAX_PIXELS,
    find_photos,
    open_photo,
    to_image,
    to_pixels,
    to_rgb,
    write_image,
)
from files import outputs as _outputs
from files.batches import photo_batches
from noise import Noise, photo_keys
from run_folder import SHIPPED, Run, load_run, newest_run
from text import pad

__all__ = ["InputError", "caption", "load_run", "paint"]  # what to call from Python

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
_BLANK = "[MASK]"
_MOST = 1000  # captions of a photo, or paintings of a prompt
_MOST_ON_SHEET = 200  # photos; the sheet is then 35,000 pixels high
_LARGEST = 4096  # side of an enlarged painting
_MOST_NAMED = 30  # unknown words in a note


def caption(
    run: Run, image: Image.Image, n: int = 5, *, given: Sequence[str] = (), seed: int = 0
) -> list[str]:
    """`n` captions that differ from each other and from `given`, or `given`'s [MASK]s filled in."""
    pixels = to_pixels(to_rgb(image), run.config.side)
    return describe(run, [pixels], n, given, seed, trace=False)[0]


def paint(run: Run, captions: str | Sequence[str], *, seed: int = 0) -> Image.Image:
    """A picture from one to five captions."""
    _, picture = paint_steps(run, _listed(captions), seed)
    return to_image(picture)


def _listed(captions: str | Sequence[str]) -> Sequence[str]:
    return [captions] if isinstance(captions, str) else captions


# Image to text


def describe(
    run: Run, pixels: list[Tensor], n: int, given: Sequence[str], seed: int, trace: bool
) -> list[list[str]]:
    """`caption` for a batch of photos. With `trace`, every step is shown."""
    run.require("i2t")
    features = run.backbone.grid(torch.stack(pixels)).float()
    return caption_features(run, features, n, _listed(given), seed, trace)


def caption_features(
    run: Run, features: Tensor, n: int, given: Sequence[str], seed: int, trace: bool = False
) -> list[list[str]]:
    if not 1 <= n <= _MOST:
        raise InputError(f"a photo gets from 1 to {_MOST} captions, not {n}")
    templates = [text for text in given if _BLANK in text]
    history = encode(run, [text for text in given if _BLANK not in text])
    starts = torch.full((n, run.config.length), MASK, device=run.device)
    if templates:
        starts = encode(run, templates, blanks=True)
        if (starts == MASK).sum() < " ".join(templates).count(_BLANK):
            raise InputError(f"a {_BLANK} lies beyond a caption's {run.config.length} tokens")

    rows = len(features)
    steps = write(run, features, history.repeat(rows, 1, 1), starts.repeat(rows, 1, 1), seed)
    if trace:
        _show_steps(run, steps)
    written = steps[:, :, -1]  # (B, n, L)
    if templates:
        return [_fill_in(run, templates, ids) for ids in written[:, starts == MASK].tolist()]
    return [[run.vocabulary.decode(ids) for ids in photo] for photo in written.tolist()]


def write(run: Run, features: Tensor, given: Tensor, starts: Tensor, seed: int) -> Tensor:
    """Each step of each caption, (B, n, steps, L)."""
    is_word = run.vocabulary.is_word().to(run.device)
    noise = Noise(seed, photo_keys(features))
    return write_in_turn(run.transformer, features, given, starts, is_word, run.config, noise)


def _fill_in(run: Run, templates: list[str], ids: list[int]) -> list[str]:
    """The user's own words stay as typed, whether the model knows them or not."""
    words = (run.vocabulary.tokens[i] for i in ids)
    filled = []
    for template in templates:
        first, *rest = template.split(_BLANK)
        filled.append(first + "".join(next(words) + part for part in rest))
    return filled


def _show_steps(run: Run, steps: Tensor) -> None:
    for states in steps.flatten(0, 1).tolist():
        for step, ids in enumerate(states, 1):
            note(f"step {step:>2}: {run.vocabulary.decode(ids).replace(_BLANK, '_')}")
            if MASK not in ids:
                break


@torch.inference_mode()
def confidence_of(run: Run, features: Tensor, captions: list[list[str]]) -> Tensor:
    """Not in the paper: how far the photo alone bears each caption out, (B, n) from 0 to 1.

    One pass over a blank caption tells how often the model expects each word. A caption's
    confidence is the mean of that over its words, with rare words weighted up as in CIDEr-D.
    """
    length = run.config.length
    usual = int(run.transformer.lengths[0])
    blank = torch.full((len(features), 1, usual), MASK, device=run.device)
    p = run.transformer.predict_words(features, blank).softmax(1)
    expected = p.unflatten(0, (len(features), usual)).sum(1).clamp(max=1).cpu()  # (B, V)
    rarity = -torch.from_numpy(run.phrases.frequency).float().log()  # (V,)
    rarity[: len(SPECIAL)] = 0

    encoded = [[run.vocabulary.encode(text) for text in photo] for photo in captions]
    ids = torch.stack([pad(photo, length) for photo in encoded])  # (B, n, L)
    support = expected.gather(1, ids.flatten(1)).view_as(ids)
    weights = rarity[ids].square()
    return (weights * support).sum(2) / weights.sum(2).clamp(min=1e-6)


# Text to image


def paint_steps(run: Run, captions: Sequence[str], seed: int) -> tuple[Tensor, Tensor]:
    """The visual tokens after each step, (steps, 64), and the picture, (3, S, S)."""
    return _repaint(run, torch.full((1, CELLS), MASK, device=run.device), captions, seed)


def _repaint(run: Run, start: Tensor, captions: Sequence[str], seed: int) -> tuple[Tensor, Tensor]:
    """Paint the masked cells of `start`, (1, 64): all of them, or those of a box in a photo."""
    run.require("t2i")
    if not 1 <= len(captions) <= CAPTIONS:
        raise InputError(f"a painting takes one to {CAPTIONS} captions, not {len(captions)}")
    text = encode(run, captions)[None]
    # One seed is the same noise for every prompt, so that changing a word changes little else.
    steps, pictures = paint_batch(run, start, text, Noise(seed, text.new_zeros(1)))
    return steps[0], pictures[0]


def paint_batch(run: Run, start: Tensor, text: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    """The visual tokens after each step, (B, steps, 64), and the pictures, (B, 3, S, S)."""
    steps = fill_picture(run.transformer, start, text, run.config, noise)
    return steps, render(run, steps[:, -1], noise)


@torch.inference_mode()
def render(run: Run, cells: Tensor, noise: Noise) -> Tensor:
    """Visual tokens (B, 64) -> pictures (B, 3, S, S), from 0 to 1."""
    assert run.generator, "checked by Run.require"
    size = run.config.picture_size
    return run.generator(cells, noise.normal(1, size, size)).clamp(0, 1)


def _photo_tokens(run: Run, image: Image.Image) -> Tensor:
    """A photo's own visual tokens, (1, 64)."""
    features = run.backbone.grid(to_pixels(image, run.config.side)[None]).float().cpu()
    picture = to_pixels(image, run.config.picture_size)[None] / 255
    return run.codebook.quantize(features, picture).to(run.device)


def _mask_box(cells: Tensor, box: Sequence[float]) -> Tensor:
    """Mask every cell that the box touches. It is in shares of the photo."""
    left, top, right, bottom = (GRID * share for share in box)
    grid = cells.view(-1, GRID, GRID).clone()
    grid[:, math.floor(top) : math.ceil(bottom), math.floor(left) : math.ceil(right)] = MASK
    return grid.flatten(1)


# The user's words


def encode(run: Run, captions: Sequence[str], blanks: bool = False) -> Tensor:
    """The user's captions as (N, L) ids. With `blanks`, each "[MASK]" becomes a masked token."""
    rows = []
    for text in captions:
        first, *rest = text.split(_BLANK) if blanks else [text]
        ids = run.vocabulary.encode(first)
        for part in rest:
            ids += [MASK, *run.vocabulary.encode(part)]
        if not ids:
            raise InputError(f"the caption {text!r} has no words")
        rows.append(ids)
    return pad(rows, run.config.length).to(run.device)


def note_losses(run: Run, captions: Sequence[str]) -> None:
    """Say what the model will not see of the user's captions."""
    vocabulary = run.vocabulary
    words = [word for text in captions for word in vocabulary.split(text.replace(_BLANK, " "))]
    unknown = [word for word in dict.fromkeys(words) if word not in vocabulary.spelling]
    if unknown:
        more = " ..." if len(unknown) > _MOST_NAMED else ""
        note(f"words that this model does not know: {', '.join(unknown[:_MOST_NAMED])}{more}")
    cut = sum(len(vocabulary.encode(text)) > run.config.length for text in captions)
    if cut:
        note(f"{cut} captions are longer than {run.config.length} tokens, and are cut")


# The commands


def caption_files(run: Run, args: argparse.Namespace) -> None:
    """Caption every photo that can be read, and exit with an error if some cannot."""
    run.require("i2t")
    files = [file for path in args.image for file in find_photos(path)]
    draws = args.out and args.out.suffix.lower() in PICTURE_SUFFIXES
    if draws and len(files) > _MOST_ON_SHEET:
        raise InputError(f"{args.out}: a sheet holds {_MOST_ON_SHEET} photos, not {len(files)}")
    if args.out:
        _outputs.require_no_loss(args.out, files)
    if len(files) == 1:
        open_photo(files[0])  # if it cannot be read, that is the error

    records = []
    for paths, pixels in photo_batches(files, run.config.side):
        features = run.backbone.grid(pixels).float()
        captions = caption_features(
            run, features, args.n or CAPTIONS, args.text, args.seed, args.trace
        )
        confidence = confidence_of(run, features, captions).tolist()
        for path, texts, numbers in zip(paths, captions, confidence, strict=True):
            rounded = [round(value, 2) for value in numbers]
            records.append({"image": str(path), "captions": texts, "confidence": rounded})
            _print_record(records[-1], args.json, named=len(files) > 1)

    if args.out and records:
        if not draws:
            _outputs.write_records(args.out, records)
        elif len(files) > 1 or run.config.task == "i2t":
            write_image(args.out, _contact_sheet(records))
        else:
            written = captions[0]
            painting = paint(run, written[:CAPTIONS], seed=args.seed)
            write_image(args.out, figures.paper_figure(open_photo(files[0]), written, painting))
        note(f"wrote {args.out}")
    if len(records) < len(files):
        raise InputError(f"{len(files) - len(records)} of {len(files)} photos could not be read")


def _print_record(record: dict, as_json: bool, named: bool) -> None:
    if as_json:
        print(json.dumps(record), flush=True)
    elif named:
        print(f"{record['image']}:", *record["captions"], sep="\n  ", flush=True)
    else:
        print(*record["captions"], sep="\n", flush=True)


def _contact_sheet(records: list[dict]) -> Image.Image:
    rows: list[list] = []
    for record in records:
        path = Path(record["image"])
        photo = open_photo(path)
        photo.thumbnail((figures.SIDE, figures.SIDE))
        pairs = zip(record["confidence"], record["captions"], strict=True)
        rows.append([photo, [f"{value:.2f}  {text}" for value, text in pairs], [path.name]])
    return figures.sheet(rows, ["photo", "confidence and caption", "file"])


def _enlarged(picture: Tensor, args: argparse.Namespace) -> Image.Image:
    """--size adds pixels, and no detail."""
    image = to_image(picture)
    size = getattr(args, "size", None) or image.width
    return image.resize((size, size), Image.Resampling.BICUBIC)


def paint_text(run: Run, args: argparse.Namespace) -> None:
    """Paint --text, or repaint the --box of --edit. Candidates' seeds count up from --seed."""
    start = torch.full((1, CELLS), MASK, device=run.device)
    if getattr(args, "edit", None):
        start = _mask_box(_photo_tokens(run, open_photo(args.edit)), args.box)
    seeds = range(args.seed, args.seed + (args.n or 1))
    painted = [_repaint(run, start, args.text, seed) for seed in seeds]
    write_image(args.out, figures.row([_enlarged(picture, args) for _, picture in painted], gap=2))
    print(args.out)
    if args.trace:
        strips = [figures.filling_in(run.codebook.patches, *each) for each in painted]
        path = args.out.with_stem(args.out.stem + "-trace")
        write_image(path, figures.column(strips))
        print(path)


def _reconstruct(run: Run, args: argparse.Namespace) -> None:
    """The photo, beside what the generator makes of its own tokens."""
    photo = open_photo(args.edit)
    cells = _photo_tokens(run, photo)
    painting = _enlarged(render(run, cells, Noise(args.seed, cells.new_zeros(1)))[0], args)
    write_image(args.out, figures.row([photo.resize(painting.size), painting], gap=2))
    print(args.out)


def paint_file(run: Run, args: argparse.Namespace) -> None:
    photos = read_captions(args.text_file)
    sizes = (run.config.picture_size, getattr(args, "size", None))
    paths = _outputs.painting_paths(
        [photo.name for photo in photos], args.text_file, args.out, sizes
    )
    many = sum(len(photo.captions) > CAPTIONS for photo in photos)
    if many:
        note(f"{many} photos have more than {CAPTIONS} captions; the first {CAPTIONS} are used")
    prompts = [photo.captions[:CAPTIONS] for photo in photos]
    note_losses(run, [text for prompt in prompts for text in prompt])
    for path, prompt in zip(tqdm(paths, "paintings", delay=3), prompts, strict=True):
        _, picture = paint_steps(run, prompt, args.seed)
        write_image(path, _enlarged(picture, args))
        print(path)


def _parse_arguments() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--image", type=Path, nargs="+", metavar="PHOTO_OR_FOLDER", help="photos to caption")
    add("--text", nargs="+", default=[], metavar="CAPTION", help="captions to paint; see above")
    add("--text-file", type=Path, metavar="FILE", help="captions to paint, as --json prints them")
    add("--edit", type=Path, metavar="PHOTO", help="a photo to paint again from its own tokens")
    sides = ("LEFT", "TOP", "RIGHT", "BOTTOM")
    share = number(float, 0, 1)
    add("--box", type=share, nargs=4, metavar=sides, help="what --text repaints, from 0 to 1")
    add("--out", type=Path, help="the file to write; with --text-file, a folder")
    add("--run", type=Path, help="a run's folder (default: the shipped model)")
    add("--n", type=number(int, 1, _MOST), help="captions (default: 5) or paintings (default: 1)")
    add("--size", type=number(int, GRID, _LARGEST), metavar="PIXELS", help="enlarge paintings")
    add("--trace", action="store_true", help="show each step; a painting's go in OUT-trace.png")
    add("--json", action="store_true", help="print one JSON line a photo (default: plain text)")
    add_decoding_flags(parser)
    args = parser.parse_args()

    sources = [args.image, args.text_file, args.edit]
    if (
        sum(map(bool, sources)) > 1
        or not (any(sources) or args.text)
        or (args.text and args.text_file)
    ):
        parser.error("give --image, --text or both, or else --text-file or --edit")
    if bool(args.box) != bool(args.edit and args.text):
        parser.error("to repaint part of a photo, give all of --edit, --box and --text")
    if args.box and not (args.box[0] < args.box[2] and args.box[1] < args.box[3]):
        parser.error("--box needs LEFT less than RIGHT, and TOP less than BOTTOM")
    if not args.image and not args.out:
        parser.error("painting needs --out")
    if args.size and (args.n or 1) * args.size**2 > MAX_PIXELS:
        parser.error(f"--n and --size ask for more than {MAX_PIXELS // 10**6} megapixels")
    suffixes = (*PICTURE_SUFFIXES, ".jsonl") if args.image else PICTURE_SUFFIXES
    if args.text_file:
        if args.out.is_file():
            parser.error(f"{args.out} is a file, and --text-file needs a folder")
    elif args.out and (args.out.is_dir() or args.out.suffix.lower() not in suffixes):
        parser.error(f"{args.out}: --out must be a file that ends in {', '.join(suffixes)}")
    return args


@command()
def main() -> None:
    args = _parse_arguments()
    run = load_run(args.run or SHIPPED, args.device)
    if not args.run:
        note(f"using the shipped model; for your own, add --run {newest_run() or 'FOLDER'}")
    task = "i2t" if args.image else "t2i"
    run.config = with_decoding_flags(run.config, args, task)
    run.require(task)
    note_losses(run, args.text)
    if args.edit:
        _outputs.require_no_loss(args.out, [args.edit])

    if args.image:
        caption_files(run, args)
    elif args.text:
        paint_text(run, args)
    elif args.edit:
        _reconstruct(run, args)
    else:
        paint_file(run, args)


# ---- Runs of formats 1 and 2 are decoded in their own way. ----

from older import sampling as _older  # noqa: E402

write = by_format(write, _older.write)
paint_batch = by_format(paint_batch, _older.paint_batch)

if __name__ == "__main__":
    main()
