"""train.py's command line: which run to train, on what, and what to refuse before any long work."""

import argparse
import math
from dataclasses import replace
from pathlib import Path

from cli.decoding import note_older_aids
from cli.ignored import note_ignored_settings
from cli.records import as_recorded
from cli.settings import flag_of
from config import INHERITED, Config, add_settings, chosen_settings
from console import InputError, Parser, note
from data import Dataset, load_dataset
from files.runs import require_same_dataset
from older import settings as older
from run_folder import (
    find_run,
    has_begun,
    load_run,
    newest_run,
    read_config,
    require_checkpoints,
    require_empty,
)
from start import learn_words

_FULL_DATASET = 6000  # photos that the presets' schedules suit; fewer shrink them in proportion
_LEAST_SCHEDULE = 1 / 30  # of a preset's steps, from nothing. Tuning so long would wreck a run
_TUNING_RATE = 1 / 4  # of the parent's learning rate, so that what it knows is not washed out
_EXAMPLES = 3  # captions shown before training
_LENGTHS = ("transformer_steps", "gan_steps")
_RATES = ("learning_rate", "generator_rate", "discriminator_rate")
_FREE_ON_RESUME = {"data", "more_data", "images", "steps", *_LENGTHS, *_RATES}


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    parser.usage = "%(prog)s [--task {both,i2t,t2i}] [--data PATH ...] [--out RUN] [more options]"
    add_settings(parser)
    parser.add_argument("--out", type=Path, metavar="RUN", help="(default: runs/<dataset>)")
    parser.add_argument("--resume", action="store_true", help="go on with --out, or the newest run")
    speed = parser.add_argument_group("speed")
    speed.add_argument("--compile", action="store_true", help="use torch.compile (default: off)")
    return parser.parse_args()


def plan(args: argparse.Namespace) -> tuple[Path, Config, Dataset]:
    """The run's folder, settings and photos. What can be refused is, before any long work."""
    if args.init:
        args.init = str(find_run(args.init))
    preset, given = chosen_settings(args)
    if args.resume:
        if args.preset:
            note("--preset has no effect with --resume: the run keeps its own settings")
        return _plan_resume(args.out, given)

    folder = args.out or _free_folder(Path(given.get("data", "scenes")))
    require_empty(folder, "go on with --resume, or name another --out")
    config = replace(preset, **given)
    lengths = {name: getattr(preset, name) for name in _LENGTHS}
    if args.init:
        parent = load_run(args.init, "cpu")
        parent.require_trained()
        if args.preset:
            note("--preset sets only the number of steps with --init: the rest is that run's")
        kept = INHERITED if parent.config.is_older else (*INHERITED, *older.TODAY, "seen_cells")
        _require_kept(parent.folder, parent.config, given, set(kept))
        if parent.config.is_older:
            preset = Config(**older.PRESETS[args.preset or ("laptop" if args.data else "scenes")])
            lengths = {name: getattr(preset, name) for name in _LENGTHS}
        config = replace(_to_fine_tune(parent.config), **given)
        if (config.attention == "causal") != (parent.config.attention == "causal"):
            note(f"{parent.folder} has {parent.config.attention} attention, and must relearn words")
        if parent.generator:  # its visual tokens stay, so it still paints them
            lengths["gan_steps"] = 0
            config = replace(config, gan_steps=given.get("gan_steps", 0))
    if config.task != "i2t" and not config.gan_steps and lengths["gan_steps"]:
        raise InputError("--gan-steps 0 leaves nothing to paint with; use --task i2t")

    note_older_aids(config, given)
    note_ignored_settings(config, given)
    side = math.isqrt(config.seen_cells)
    if config.is_older:
        note("this trains the model of release 0.2, and not today's: see docs/older-runs.md")
    elif side**2 != config.seen_cells:
        note(f"--seen-cells {config.seen_cells} is read as {side} x {side}")

    dataset = load_dataset(config)
    if config.data and args.preset != "paper":
        least = 0 if args.init and not config.is_older else _LEAST_SCHEDULE
        share = min(max(len(dataset["train"]) / _FULL_DATASET, least), 1)
        shortened = {name: math.ceil(share * steps) for name, steps in lengths.items()}
        config = replace(config, **(shortened | given))
    return folder, config, dataset


def _plan_resume(out: Path | None, given: dict) -> tuple[Path, Config, Dataset]:
    folder = out or newest_run(given.get("data"))
    if not folder:
        of_data = f"of {given['data']} " if "data" in given else ""
        raise InputError(f"runs/: no run {of_data}to resume; name its folder with --out")
    saved = read_config(folder)
    if has_begun(folder):
        require_checkpoints(folder)
        free = _FREE_ON_RESUME if saved.is_older else _FREE_ON_RESUME | set(older.AIDS)
        _require_kept(folder, saved, given, set(given) - free)
    config = replace(saved, **given)
    note_ignored_settings(config, given)
    note_older_aids(config, given)
    dataset = load_dataset(config)
    if has_begun(folder):
        dataset = as_recorded(folder, dataset)
        require_same_dataset(folder, dataset)
    return folder, config, dataset


def _to_fine_tune(parent: Config) -> Config:
    rate = parent.learning_rate * _TUNING_RATE
    fresh = replace(parent, data="", more_data=(), images="", limit=0, steps=0)
    return replace(fresh, learning_rate=rate, format_1=False)


def _require_kept(folder: Path, saved: Config, given: dict, names: set[str]) -> None:
    for name in sorted(names & set(given)):
        if given[name] != getattr(saved, name):
            flag = f"{flag_of(name)} {getattr(saved, name)}"
            raise InputError(f"{folder}: trained with {flag}, which cannot change")


def _free_folder(data: Path) -> Path:
    """runs/<dataset>, or else runs/<dataset>-2, and so on."""
    name = data.name if data.is_dir() else data.stem
    folder = Path("runs", name)
    count = 1
    while folder.exists():
        count += 1
        folder = Path("runs", f"{name}-{count}")
    return folder


def tell_what_was_understood(folder: Path, config: Config, dataset: Dataset) -> None:
    """A misread dataset should show now, and not after an hour."""
    photos = [photo for split in dataset.values() for photo in split]
    for source in dict.fromkeys(photo.source for photo in photos if photo.source):
        note(source)
    for split, its_photos in dataset.items():
        count = sum(len(photo.captions) for photo in its_photos)
        note(f"{split}: {len(its_photos)} photos, {count} captions")

    train = dataset["train"]
    captions = [caption for photo in train for caption in photo.captions]
    if has_begun(folder):
        vocabulary = load_run(folder, "cpu").vocabulary
    else:
        parent = load_run(config.init, "cpu") if config.init else None
        vocabulary = learn_words(config, captions, parent)
    cut = sum(len(vocabulary.encode(caption)) > config.length for caption in captions)
    if cut:
        note(
            f"{cut} of {len(captions)} captions are longer than {config.length} tokens, and are cut"
        )
    if config.task != "t2i" and len(captions) == len(train) and not config.init:
        note("no photo has two captions, so the model cannot learn to make its five differ")
    note("captions as the model will see them:")
    spread = train[:: max(1, len(train) // _EXAMPLES)]
    for photo in spread[:_EXAMPLES]:
        ids = vocabulary.encode(photo.captions[0])[: config.length]
        note(f"  {photo.name}: {' '.join(vocabulary.tokens[i] for i in ids)}")
