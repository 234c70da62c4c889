"""A run -> the paper's table: diversity and accuracy of captions, and paintings from one caption and from five."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from tqdm import tqdm

import figures
import metrics
from config import CAPTIONS
from console import InputError, Parser, command, number
from data import SPLITS, Photo, load_dataset
from decode import Dice, paint_cells, render, write_captions
from features import cached, extract
from files import open_photo, to_pixels, write_image
from run_folder import SHIPPED, Run, load_run
from sample import caption, paint
from scenes import make_scene
from text import MASK, pad, split_words

BATCH = 32


def caption_all(run: Run, files: list[Path]) -> list[list[str]]:
    """Five captions for each cached photo."""
    captions = []
    for start in tqdm(range(0, len(files), BATCH), "captions", delay=2, leave=False):
        features = cached(files[start : start + BATCH], "features").to(run.device)
        masks = torch.full((len(features), CAPTIONS, run.config.length), MASK, device=run.device)
        text = write_captions(run, features, masks[:, :0], masks, seed=0)[:, :, -1]
        captions += [[run.vocabulary.decode(ids) for ids in photo] for photo in text.tolist()]
    return captions


def paint_all(run: Run, photos: list[Photo], count: int) -> Tensor:
    """A painting from each photo's first `count` human captions: (photos, 3, S, S), from 0 to 255."""
    pictures = []
    for start in tqdm(range(0, len(photos), BATCH), "paintings", delay=2, leave=False):
        prompts = [[run.vocabulary.encode(text) for text in p.captions[:count]] for p in photos[start : start + BATCH]]
        text = torch.stack([pad(prompt, run.config.length, rows=count) for prompt in prompts]).to(run.device)
        dice = Dice(0, text)
        pictures.append((255 * render(run, paint_cells(run, text, dice)[:, -1], dice)).round().byte().cpu())
    return torch.cat(pictures)


def evaluate(run: Run, photos: list[Photo], network: str | None = None) -> dict[str, float | str]:
    config = run.config
    scenes = [] if config.data else [make_scene(int(photo.name)) for photo in photos]
    photos, files = extract(photos, config, run.device)
    if not photos:
        raise InputError(f"{config.data}: no readable photo is in this split")
    scores: dict[str, float | str] = {"images": len(photos)}
    if config.task != "t2i":
        captions = caption_all(run, files)
        scores |= metrics.score_captions(captions, [photo.captions for photo in photos])
        if scenes:
            truths = (scene.is_true(text) for scene, texts in zip(scenes, captions, strict=True) for text in texts)
            scores["true_captions"] = 100 * fmean(truths)
    if config.task != "i2t" and len(photos) > 1:
        network = network or ("random" if config.weights == "random" else "resnet50")
        judge = metrics.Judge(network, run.device, len(photos))
        real = judge.features(torch.stack([to_pixels(open_photo(photo.path), config.picture_size) for photo in photos]))
        for count in (1, CAPTIONS):
            pictures = paint_all(run, photos, count)
            scores[f"fid_{count}"] = metrics.frechet_distance(real, judge.features(pictures))
            if scenes:
                shown = (scene.objects_shown(picture / 255) for scene, picture in zip(scenes, pictures, strict=True))
                scores[f"objects_{count}"] = 100 * fmean(shown)
        scores["network"] = judge.name
    return {key: scores[key] for key in metrics.LABELS if key in scores}


def report(run: Run, photos: list[Photo], kind: str) -> None:
    """How training ends: what was learned, and what to try next."""
    task, photos = run.config.task, extract(photos[:100], run.config, run.device)[0]
    image, prompts = open_photo(photos[0].path), [" ".join(split_words(text)) for text in photos[0].captions]
    captions = prompts[:CAPTIONS] if task == "t2i" else caption(run, image)
    figure = figures.paper_figure(image, captions, None if task == "i2t" else paint(run, captions))
    write_image(run.folder / "figure.png", figures.row([figure, *map(figures.curves, run.folder.glob("*.log.jsonl"))]))
    scores = evaluate(run, photos)
    print(f"Saved {run.folder}. Its scores on {kind} photos:")
    metrics.print_scores(scores, as_json=False)
    print(f"\n{'The' if task == 't2i' else 'Its'} captions for {photos[0].path}:", *captions, sep="\n  ")
    print(f"\nLook at {run.folder / 'figure.png'}, then try:")
    sample = "thousand-words-sample" if "thousand-words" in Path(sys.argv[0]).name else "python sample.py"
    flags = {"i2t": ["--image", str(photos[0].path)], "t2i": ["--text", *prompts[:3], "--out", "painting.png"]}
    for direction in flags if task == "both" else [task]:
        print(" ", sample, shlex.join(["--run", str(run.folder), *flags[direction]]))


@command()
def main() -> None:
    add = (parser := Parser(__doc__)).add_argument
    add("--run", type=Path, default=SHIPPED, help="a run's folder (default: the shipped model)")
    add("--data", help="a caption file or a dataset's folder (default: the run's)")
    add("--images", help="the photos' folder (default: the run's, or beside --data)")
    add("--split", choices=SPLITS, default="test", help="which photos (default: test)")
    add("--limit", type=number(int, 1), help="take this many photos of the split (default: the run's)")
    add("--network", help=metrics.NETWORK_HELP)
    add("--json", action="store_true", help="print one JSON object (default: a table)")
    args = parser.parse_args()
    run = load_run(args.run, args.device)
    run.require("i2t" if run.config.task == "i2t" else "t2i")
    config = replace(run.config, data=args.data, images="", limit=0) if args.data else run.config
    if config.data and not Path(config.data).exists():
        raise InputError(f"{config.data}: the dataset is not here; name it with --data")
    run.config = replace(config, images=args.images or config.images, limit=args.limit or config.limit)
    metrics.print_scores(evaluate(run, load_dataset(run.config)[args.split], args.network), args.json)


if __name__ == "__main__":
    main()
