"""sample.py's command line: what it is asked, what it refuses before the work, what it writes."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
from PIL import Image, ImageOps
from tqdm import tqdm

import sample
from config import CAPTIONS, GRID
from extras import confidence, editing, trace
from run_folder import SHIPPED, Run, load_run
from support import datasets, figures, files, flags, photos, words
from support.files import InputError, note, printable

_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")


def _parse_arguments(description: str | None) -> Namespace:
    parser = flags.Parser(description)
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend", "default": []}
    add("--image", type=Path, metavar="PHOTO_OR_FOLDER", help="photos to caption", **many)
    add("--text", metavar="CAPTION", help="to paint; with --image, to differ from or fill", **many)
    add("--text-file", type=Path, metavar="FILE", help="a painting for each line or photo")
    add("--edit", type=Path, metavar="PHOTO", help="a photo to paint again from its own tokens")
    sides = ("LEFT", "TOP", "RIGHT", "BOTTOM")
    add("--box", type=flags.number(float, 0, 1), nargs=4, metavar=sides, help="from 0 to 1")
    add("--out", type=Path, help="the file to write; with --text-file, a folder")
    add("--run", type=Path, help="a run's folder (default: the shipped model)")
    add("--n", type=flags.number(int, 1, 1000), help="captions (default: 5) or paintings (1)")
    add("--size", type=flags.number(int, GRID, 4096), metavar="PIXELS", help="the longer side")
    add("--trace", action="store_true", help="show why, here and in OUT-trace.png")
    add("--json", action="store_true", help="print one JSON line a photo")
    flags.add_decoding(parser)
    args = parser.parse_args()

    sources = sum(map(bool, [args.image, args.text_file, args.edit]))
    if sources > 1 or not (sources or args.text) or (args.text and args.text_file):
        parser.error("give --image, --text or both, or else --text-file or --edit")
    if bool(args.box) != bool(args.edit and args.text):
        parser.error("to repaint part of a photo, give all of --edit, --box and --text")
    if args.text_file and (args.n or args.trace):
        parser.error("--text-file paints each prompt once, and takes neither --n nor --trace")
    if not args.image and not args.out:
        parser.error("painting needs --out")
    if args.out and not args.text_file:
        suffixes = (*_PICTURES, ".jsonl") if args.image else _PICTURES
        if args.out.is_dir() or args.out.suffix.lower() not in suffixes:
            parser.error(f"{args.out}: --out must be a file that ends in {', '.join(suffixes)}")
    return args


def run_command(description: str | None) -> None:
    args = _parse_arguments(description)
    run = load_run(args.run or SHIPPED, args.device)
    if not args.run:
        note("using the shipped model; for your own, add --run FOLDER")
    run.require("i2t" if args.image else "t2i")
    run.config = flags.with_decoding(run.config, vars(args))
    args.text = words.checked(args.text, run.vocabulary, run.config.length)
    if args.text_file:
        return _paint_file(run, args)

    trace_path = args.out and args.out.with_name(f"{args.out.stem}-trace.png")
    outputs = [path for path in (args.out, args.trace and trace_path) if path]
    files.refuse_inputs(outputs, [*args.image, args.edit or ""])
    traces: list[Image.Image] = []
    try:
        if args.image:
            _caption(run, args, traces, {path.resolve() for path in outputs})
        else:
            figures.save(figures.table([list(_paint(run, args, traces))]), args.out)
            print(printable(args.out))
    finally:
        if traces and args.out:
            figures.save(figures.column(traces), trace_path)
            note(f"wrote {trace_path}")


def _caption(run: Run, args: Namespace, traces: list[Image.Image], outputs: set[Path]) -> None:
    """Caption every photo that can be read, and end in an error if some cannot."""
    found = [path for named in args.image for path in datasets.find_photos(named)]
    paths = [path for path in found if path.resolve() not in outputs]
    is_sheet = args.out and args.out.suffix.lower() in _PICTURES
    if is_sheet and len(paths) > 200:
        raise InputError(f"{args.out}: a sheet holds 200 photos, not {len(paths)}; use .jsonl")
    if len(paths) == 1:
        photos.open_photo(paths[0])  # if it cannot be read, that is the error

    records = []
    with files.output(args.out) if args.out and not is_sheet else nullcontext() as file:
        for record in _captioned(run, args, paths, traces):
            records.append(record)
            if file:
                file.write(files.json_line(record))
                file.flush()
            lines = [f"{record['image']}:"] * (len(paths) > 1) + record["captions"]
            lines = [json.dumps(record)] if args.json else list(map(printable, lines))
            print(*lines, sep="\n  " if len(paths) > 1 else "\n", flush=True)
    if is_sheet and records:
        figures.save(_sheet(run, records, args.seed), args.out)
    if len(records) < len(paths) or not paths:
        raise InputError(f"{len(paths) - len(records)} of {len(paths)} photos could not be read")


def _captioned(
    run: Run, args: Namespace, paths: list[Path], traces: list[Image.Image]
) -> Iterator[dict]:
    n = args.n or CAPTIONS
    opened = photos.open_photos(tqdm(paths, "photos", delay=3))
    while read := [(path, run.read(image)) for path, image in islice(opened, sample.BATCH)]:
        features = torch.cat([grid for _, grid in read])
        captions = sample.caption_all(run, features, n, args.text, args.seed)
        scores = confidence.confidence_of(run, features, captions)
        for (path, grid), texts, numbers in zip(read, captions, scores, strict=True):
            if max(numbers) < confidence.LOST and not args.text:
                note(f"{path}: unlike the photos that this model knows, so distrust its captions")
            if args.trace:
                traces.append(trace.of_captions(run, path, grid, n, args.text, args.seed))
            yield {"image": str(path), "captions": texts, "confidence": numbers}


def _sheet(run: Run, records: list[dict], seed: int) -> Image.Image:
    """A row for each photo. One photo alone gets the paper's figure, with a painting."""
    rows: list[list] = []
    for record in records:
        photo = photos.open_photo(record["image"])
        photo.thumbnail((256, 256))
        pairs = zip(record["confidence"], record["captions"], strict=True)
        lines = [f"{number:.2f}  {text}" for number, text in pairs]
        rows.append([photo, lines, [Path(record["image"]).name]])
    if len(rows) > 1 or run.config.task == "i2t" or not run.generator:
        return figures.sheet(rows, ["photo", "confidence and caption", "file"])
    rows[0][2] = sample.paint(run, records[0]["captions"][:CAPTIONS], seed=seed)
    return figures.sheet(rows, ["photo", "confidence and caption", "painted from those"])


def _paint(run: Run, args: Namespace, traces: list[Image.Image]) -> Iterator[Image.Image]:
    """Paintings or edits, whose seeds count up from --seed; or a photo and what its tokens keep."""
    shape = (args.size or run.config.picture_size,) * 2
    if not args.text:
        photo = photos.open_photo(args.edit)
        cells = editing.photo_tokens(run, photo)
        [image] = sample.render(run, cells, sample.Noise(args.seed, [0], run.device))
        traces += [trace.of_tokens(run, photo, cells[0], image)] if args.trace else []
        yield from (photo.resize(shape), image.resize(shape))
        return
    words.require_paintable(args.text, run.vocabulary)
    if args.box:
        photo = photos.open_transparent(args.edit)
        photo = ImageOps.contain(photo, shape) if args.size else photo
    for seed in range(args.seed, args.seed + (args.n or 1)):
        noise = sample.Noise(seed, [0], run.device)
        with trace.painting(run, traces) if args.trace else nullcontext():
            if args.box:
                image = editing.edit(run, photo, args.box, args.text, noise)
            else:
                image = sample.paint_all(run, [args.text], noise)[0].resize(shape)
        yield image


def _paint_file(run: Run, args: Namespace) -> None:
    prompts = {name: x[:CAPTIONS] for name, x in datasets.read_prompts(args.text_file).items()}
    words.checked([text for x in prompts.values() for text in x], run.vocabulary, run.config.length)
    for prompt in prompts.values():
        words.require_paintable(prompt, run.vocabulary)
    for name, prompt in tqdm(prompts.items(), "paintings", delay=3):
        noise = sample.Noise(args.seed, [name], run.device)  # or equal prompts would be one picture
        [image] = sample.paint_all(run, [prompt], noise)
        figures.save(image.resize((args.size or image.width,) * 2), args.out / name)
        print(printable(args.out / name))
