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

import os
import zlib
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from cli import sample_input, sample_output
from cli.sample_input import MOST, PICTURE_SUFFIXES
from confidence import confidence_of
from config import CAPTIONS, CELLS, MASK, by_format
from console import InputError, command
from decode import fill_picture, write_in_turn
from edit import Box, close_up, insisting, mask_box, paste_box, photo_tokens
from figures import enlarged
from files import open_photo, to_image, to_pixels, to_rgb
from files.batches import photo_batches
from noise import Noise, photo_keys
from prompts import BLANK, encode, encode_templates, fill_in, listed, note_losses
from run_folder import SHIPPED, Run, load_run

# Image to text


def caption(
    run: Run,
    image: Image.Image | str | os.PathLike,
    n: int = 5,
    *,
    given: Sequence[str] = (),
    seed: int = 0,
) -> list[str]:
    """`n` captions that differ from each other and from `given`, or `given`'s [MASK]s filled in.

    Past as many captions as a caption has tokens, some may repeat.
    """
    if isinstance(image, str | os.PathLike):
        image = open_photo(Path(image))
    if not isinstance(image, Image.Image):
        raise InputError(f"a photo is a path or a Pillow image, not {type(image).__name__}")
    pixels = to_pixels(to_rgb(image), run.config.side)
    note_losses(run, listed(given))
    return describe(run, [pixels], n, given, seed, trace=False)[0]


def describe(
    run: Run, pixels: list[Tensor], n: int, given: Sequence[str], seed: int, trace: bool
) -> list[list[str]]:
    """`caption` for a batch of photos. With `trace`, every step is shown."""
    run.require("i2t")
    features = run.backbone.grid(torch.stack(pixels)).float()
    return caption_features(run, features, n, listed(given), seed, trace)


def caption_features(
    run: Run, features: Tensor, n: int, given: Sequence[str], seed: int, trace: bool = False
) -> list[list[str]]:
    """Grid features (B, 64, F) -> each photo's captions. Those `given` whole are the history."""
    if not 1 <= n <= MOST:
        raise InputError(f"a photo gets from 1 to {MOST} captions, not {n}")
    history = encode(run, [text for text in given if BLANK not in text])
    templates = [text for text in given if BLANK in text]
    blanks = torch.full((n, run.config.length), MASK, device=run.device)
    starts = encode_templates(run, templates) if templates else blanks

    rows = len(features)
    steps = write(run, features, history.repeat(rows, 1, 1), starts.repeat(rows, 1, 1), seed)
    if trace:
        sample_output.show_steps(run, steps)
    written = steps[:, :, -1]  # (B, n, L)
    if templates:
        return [fill_in(run, templates, ids) for ids in written[:, starts == MASK].tolist()]
    return [[run.vocabulary.decode(ids) for ids in photo] for photo in written.tolist()]


def write(run: Run, features: Tensor, given: Tensor, starts: Tensor, seed: int) -> Tensor:
    """Each step of each caption, (B, n, steps, L)."""
    is_word = run.vocabulary.is_word().to(run.device)
    noise = Noise(seed, photo_keys(features))
    return write_in_turn(run.transformer, features, given, starts, is_word, run.config, noise)


# Text to image


def paint(run: Run, captions: str | Sequence[str], *, seed: int = 0) -> Image.Image:
    """A picture from one to five captions."""
    note_losses(run, listed(captions), painting=True)
    _, picture = paint_steps(run, listed(captions), seed)
    return to_image(picture)


def paint_steps(
    run: Run, captions: Sequence[str], seed: int, *, start: Tensor | None = None, key: int = 0
) -> tuple[Tensor, Tensor]:
    """The visual tokens after each step, (steps, 64), and the picture, (3, S, S).

    Cells that `start`, (1, 64), does not mask stay. `seed` and `key` choose the noise. The prompt
    does not, so that changing a word changes little else.
    """
    run.require("t2i")
    if not 1 <= len(captions) <= CAPTIONS:
        raise InputError(f"a painting takes one to {CAPTIONS} captions, not {len(captions)}")
    if start is None:
        start = torch.full((1, CELLS), MASK, device=run.device)
    text = encode(run, captions)[None]
    steps, pictures = paint_batch(run, start, text, Noise(seed, text.new_tensor([key])))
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


def name_key(name: str) -> int:
    """Noise of its own for each of many paintings, or those with one prompt would be one."""
    return zlib.crc32(ascii(name).encode())


def repaint(
    run: Run, photo: Image.Image, box: Box, captions: Sequence[str], seed: int
) -> tuple[Tensor, Tensor]:
    """Not in the paper: `paint_steps`, from a close-up whose box alone is masked. See edit.py."""
    part, box = close_up(run, photo, box)
    start = mask_box(photo_tokens(run, part), box)
    return paint_steps(insisting(run), captions, seed, start=start)


# The commands


def caption_files(run: Run, args: Namespace) -> None:
    """--image: caption every photo that can be read, and end in an error if some cannot."""
    run.require("i2t")
    files = sample_input.photos_to_caption(run, args)
    n = args.n or CAPTIONS
    records = []
    for paths, pixels in photo_batches(files, run.config.side):
        features = run.backbone.grid(pixels).float()
        captions = caption_features(run, features, n, args.text, args.seed, args.trace)
        confidence = confidence_of(run, features, captions)
        batch = sample_output.as_records(paths, captions, confidence)
        sample_output.print_records(batch, args.json, named=len(files) > 1)
        records += batch

    if sample_input.asks_for_figure(run, files, args.out):
        _, picture = paint_steps(run, records[0]["captions"][:CAPTIONS], args.seed)
        sample_output.save_figure(args.out, records[0], picture)
    elif args.out and records:
        sample_output.save_records(args.out, records)
    if len(records) < len(files):
        raise InputError(f"{len(files) - len(records)} of {len(files)} photos could not be read")


def paint_text(run: Run, args: Namespace) -> None:
    """--text: candidates side by side, whose seeds count up from --seed."""
    size, seeds = sample_input.plan_paintings(run, args)
    if getattr(args, "edit", None):
        photo = open_photo(args.edit)
        painted = [repaint(run, photo, args.box, args.text, seed) for seed in seeds]
        wholes = [enlarged(picture, size) for _, picture in painted]
        images = [paste_box(run, whole, photo, args.box) for whole in wholes]
    else:
        painted = [paint_steps(run, args.text, seed) for seed in seeds]
        images = [enlarged(picture, size) for _, picture in painted]
    sample_output.save_row(args.out, images)
    if args.trace:
        sample_output.save_trace(sample_input.trace_path(args.out), run, painted)


def paint_file(run: Run, args: Namespace) -> None:
    """--text-file: a painting for each line."""
    size = sample_input.painting_size(run, args)
    lines = sample_input.lines_to_paint(run, args)
    for path, line in tqdm(lines.items(), "paintings", delay=3):
        _, picture = paint_steps(run, line.captions, args.seed, key=_line_key(run, line.name))
        sample_output.save_marked(path, enlarged(picture, size))


def _line_key(run: Run, name: str) -> int:
    return name_key(name)


def _reconstruct(run: Run, args: Namespace) -> None:
    """--edit alone: the photo, beside what the generator makes of its own tokens."""
    size = sample_input.plan_reconstruction(run, args)
    photo = open_photo(args.edit)
    cells = photo_tokens(run, photo)
    picture = render(run, cells, Noise(args.seed, cells.new_zeros(1)))[0]
    sample_output.save_row(args.out, [photo.resize((size, size)), enlarged(picture, size)])


@command()
def main() -> None:
    args = sample_input.parse_arguments(__doc__)
    run = load_run(args.run or SHIPPED, args.device)
    sample_input.apply_flags(run, args)
    if args.image:
        caption_files(run, args)
    elif args.text:
        paint_text(run, args)
    elif args.edit:
        _reconstruct(run, args)
    else:
        paint_file(run, args)


# ---- Runs of formats 1 and 2 write, paint and edit as they did. ----

from older import sampling as _older  # noqa: E402

write = by_format(write, _older.write)
paint_batch = by_format(paint_batch, _older.paint_batch)
paste_box = by_format(paste_box, _older.paste_box)
_line_key = by_format(_line_key, _older.line_key)

__all__ = [
    "load_run", "caption", "paint", "InputError",  # all that most programs need
    "describe", "caption_features", "write", "encode", "note_losses",
    "paint_steps", "paint_batch", "render", "name_key", "repaint",
    "caption_files", "paint_text", "paint_file", "main", "PICTURE_SUFFIXES",
]  # fmt: skip

if __name__ == "__main__":
    main()
