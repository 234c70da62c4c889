"""Use a trained run: a photo -> different captions, and captions -> a picture. The loop is in decode.py.

python sample.py --image x.jpg                          five captions
python sample.py --image x.jpg --out figure.png         the photo, its captions and what they paint
python sample.py --image x.jpg --text "a dog runs"      captions that differ from yours
python sample.py --image x.jpg --text "a [MASK] runs"   yours, filled in
python sample.py --text "a dog" "snow" --out dog.png    a painting
python sample.py --text-file captions.jsonl --out DIR   a painting for each line
"""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

import figures
from config import CAPTIONS
from console import InputError, Parser, command, note, number
from data import read_captions
from decode import Dice, paint_cells, render, write_captions
from files import find_photos, open_photo, open_photos, to_image, to_pixels, to_rgb, write_image
from run_folder import SHIPPED, Run, load_run, newest_run
from text import MASK, pad, split_words

__all__ = ["InputError", "caption", "load_run", "paint"]  # what to call from Python
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")


def caption(run: Run, image: Image.Image, n: int = 5, *, given: Sequence[str] = (), seed: int = 0) -> list[str]:
    """`n` captions that differ from each other and from `given`. If those hold a [MASK], they are filled in instead."""
    return describe(run, [to_pixels(to_rgb(image), run.config.photo_size)], n, given, seed, trace=False)[0]


def paint(run: Run, captions: str | Sequence[str], *, seed: int = 0) -> Image.Image:
    """A picture from one to five captions."""
    return to_image(paint_steps(run, [captions] if isinstance(captions, str) else captions, seed)[1])


def encode(run: Run, captions: Sequence[str], blanks: bool = False) -> Tensor:
    """The user's captions as (N, L) ids. With `blanks`, each "[MASK]" becomes a masked token."""
    rows = []
    for text in captions:
        parts = text.split("[MASK]") if blanks else [text]
        rows.append([token for part in parts for token in (*run.vocabulary.encode(part), MASK)][:-1])
        if not rows[-1]:
            raise InputError(f"the caption {text!r} has no words")
    return pad(rows, run.config.length).to(run.device)


def note_losses(run: Run, captions: Sequence[str]) -> None:
    """Say what the model will not see of the user's captions."""
    words = dict.fromkeys(word for text in captions for word in split_words(text.replace("[MASK]", " ")))
    if unknown := [word for word in words if word not in run.vocabulary.spelling]:
        note(f"words that this model does not know: {', '.join(unknown[:30])}{' ...' * (len(unknown) > 30)}")
    if cut := sum(len(run.vocabulary.encode(text)) > run.config.length for text in captions):
        note(f"{cut} captions are longer than {run.config.length} tokens, and are cut")


def describe(run: Run, pixels: list[Tensor], n: int, given: Sequence[str], seed: int, trace: bool) -> list[list[str]]:
    run.require("i2t")
    text = encode(run, given, blanks=True)
    blanked = (text == MASK).any(1)
    templates = [words for words in given if "[MASK]" in words]
    if sum(words.count("[MASK]") for words in templates) > (text == MASK).sum():
        raise InputError(f"a [MASK] lies beyond the {run.config.length} tokens of a caption; shorten it")
    starts = text[blanked] if templates else torch.full((n, run.config.length), MASK, device=run.device)
    features = run.backbone.grid(torch.stack(pixels)).float()
    history, batch = text[~blanked].repeat(len(pixels), 1, 1), starts.repeat(len(pixels), 1, 1)
    steps = write_captions(run, features, history, batch, seed)  # (B, n, steps, L)
    for states in steps.flatten(0, 1).tolist() if trace else []:
        for step, ids in enumerate(states, 1):
            note(f"step {step:>2}: {run.vocabulary.decode(ids).replace('[MASK]', '_')}")
    if not templates:
        return [[run.vocabulary.decode(ids) for ids in photo] for photo in steps[:, :, -1].tolist()]

    def fill(template: str, filled: list[int]) -> str:  # the user's own words stay as typed, known or not
        return re.sub(r"\[MASK\]", lambda _: run.vocabulary.tokens[filled.pop(0)], template).replace(" ##", "")

    blanks = steps[:, :, -1, :][:, starts == MASK].tolist()
    return [[fill(template, filled) for template in templates] for filled in blanks]


def paint_steps(run: Run, captions: Sequence[str], seed: int) -> tuple[Tensor, Tensor]:
    """The visual tokens after each step, (steps, 64), and the picture, (3, S, S)."""
    run.require("t2i")
    if not 1 <= len(captions) <= CAPTIONS:
        raise InputError(f"a painting takes one to {CAPTIONS} captions, not {len(captions)}")
    text = encode(run, captions)[None]
    dice = Dice(seed, text)
    cells = paint_cells(run, text, dice)
    return cells[0], render(run, cells[:, -1], dice)[0]


def caption_files(run: Run, args: argparse.Namespace) -> None:
    """Caption every photo that can be read, and exit with an error if some cannot."""
    files = [file for path in args.image for file in find_photos(path)]
    if args.out and (len(files) > 1 or args.out.resolve() == files[0].resolve()):
        raise InputError(f"{args.out}: the figure is of one photo, and must be another file than that photo")
    done = 0
    for start in tqdm(range(0, len(files), 32), "captions", delay=3):
        opened = open_photos(files[start : start + 32]) if len(files) > 1 else [(files[0], open_photo(files[0]))]
        batch = [(file, to_pixels(image, run.config.photo_size)) for file, image in opened]
        pixels, done = [photo for _, photo in batch], done + len(batch)
        results = describe(run, pixels, args.n or CAPTIONS, args.text, args.seed, args.trace) if batch else []
        for (file, _), captions in zip(batch, results, strict=True):
            plain = "\n  ".join([f"{file}:", *captions]) if len(files) > 1 else "\n".join(captions)
            print(json.dumps({"image": str(file), "captions": captions}) if args.json else plain, flush=True)
    if done < len(files):
        raise InputError(f"{len(files) - done} of {len(files)} photos could not be read")
    if args.out:
        painting = paint(run, results[0][:CAPTIONS], seed=args.seed)
        write_image(args.out, figures.paper_figure(open_photo(files[0]), results[0], painting))
        note(f"wrote {args.out}")


def paint_text(run: Run, args: argparse.Namespace) -> None:
    """Candidates stand side by side, with seeds that count up from --seed."""
    painted = [paint_steps(run, args.text, args.seed + index) for index in range(args.n or 1)]
    write_image(args.out, figures.row([to_image(picture) for _, picture in painted], gap=2))
    print(args.out)
    if args.trace:
        strips = [figures.filling_in(run.codebook.patches, *each) for each in painted]
        write_image(path := args.out.with_stem(args.out.stem + "-trace"), figures.column(strips))
        print(path)


def paint_file(run: Run, args: argparse.Namespace) -> None:
    prompts, homes = dict[Path, list[str]](), (Path(), args.text_file.parent)  # where the photos themselves may be
    for photo in read_captions(args.text_file):
        path = args.out / (Path(photo.name).stem + ".png")
        foreign = path.exists() and open_photo(path).size != (run.config.picture_size,) * 2  # not an earlier painting
        if foreign or path in prompts or path.resolve() in [(top / photo.name).resolve() for top in homes]:
            raise InputError(f"{args.text_file}: the painting of {photo.name} would overwrite {path}")
        prompts[path] = photo.captions
    if many := sum(len(captions) > CAPTIONS for captions in prompts.values()):
        note(f"{many} photos have more than {CAPTIONS} captions; the first {CAPTIONS} are used")
    note_losses(run, [text for captions in prompts.values() for text in captions[:CAPTIONS]])
    for path, captions in tqdm(prompts.items(), "paintings", delay=3):
        write_image(path, paint(run, captions[:CAPTIONS], seed=args.seed))
        print(path)


@command()
def main() -> None:
    add = (parser := Parser(__doc__)).add_argument
    add("--image", type=Path, nargs="+", metavar="PHOTO_OR_FOLDER", help="photos to caption")
    add("--text", nargs="+", default=[], metavar="CAPTION", help="captions to paint; with --image, see above")
    add("--text-file", type=Path, metavar="FILE", help="a caption file, such as --json prints, to paint")
    add("--out", type=Path, help="the picture to write; with --text-file, a folder")
    add("--run", type=Path, help="a run's folder (default: the shipped model)")
    add("--n", type=number(int, 1), help="new captions (default: 5), or paintings of --text (default: 1)")
    add("--steps", type=number(int, 1, 1000), metavar="K", help="mask-predict steps (default: the run's)")
    add("--diversity", type=number(float, 0, 100), help="0 is safe and may repeat, 2 is wild (default: the run's)")
    add("--temperature", type=number(float, 0, 100), help="randomness; 0 takes the arg-max (default: the run's)")
    add("--guidance", type=number(float, 0, 100), help="how hard painting follows the prompt (default: the run's)")
    add("--seed", type=number(int), default=0, help="seed of the randomness (default: 0)")
    add("--trace", action="store_true", help="show each step of --image, or of --text in OUT-trace.png (default: off)")
    add("--json", action="store_true", help="print one JSON line a photo (default: plain text)")
    args = parser.parse_args()
    if bool(args.image or args.text) == bool(args.text_file):
        parser.error("give --image, --text or both, or else --text-file")
    if not args.image and not args.out:
        parser.error("painting needs --out")
    if args.text_file and args.out.is_file():
        parser.error(f"{args.out} is a file, and --text-file needs a folder")
    if args.out and not args.text_file and (args.out.is_dir() or args.out.suffix.lower() not in PICTURE_SUFFIXES):
        parser.error(f"{args.out}: --out must be a file that ends in {', '.join(PICTURE_SUFFIXES)}")

    run = load_run(args.run or SHIPPED, args.device)
    if not args.run:
        note(f"using the shipped model, trained on Flickr8k; for your own, add --run {newest_run() or 'FOLDER'}")
    direction = "caption" if args.image else "paint"
    settings = {f"{direction}_steps": args.steps, f"{direction}_temperature": args.temperature}
    settings |= {"diversity": args.diversity, "guidance": args.guidance}
    run.config = replace(run.config, **{name: value for name, value in settings.items() if value is not None})
    run.require("t2i" if args.out else "i2t")
    note_losses(run, args.text)
    (caption_files if args.image else paint_text if args.text else paint_file)(run, args)


if __name__ == "__main__":
    main()
