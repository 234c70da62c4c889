"""train.py's command line: which runs it trains, on what, and what it refuses before the work."""

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from config import PRESETS, Config

from data import Vocabulary, load_dataset
from extras import fine_tuning
from run_folder import (
    Run,
    find_run,
    has_begun,
    load_run,
    newest_run,
    read_config,
    require_empty,
    runs_in,
    write_config,
)
from support.checkpoints import locked, saved_step
from support.console import RANK, InputError, Parser, flag_of, note, note_unread
from support.copies import Dataset
from support.dataset_record import read_record, resumed_dataset
from support.devices import barrier
from support.flags import CAPTION_FLAGS, add_settings, given_settings

_Plan = tuple[Path, Config, Dataset]

_FULL_DATASET = 6000  # photos that the presets' schedules suit; fewer shrink them in proportion
_LEAST_SCHEDULE = 1 / 30  # of a preset's steps, below which a new model learns nothing
_EXAMPLES = 3  # captions shown before training
_LENGTHS = ("transformer_steps", "gan_steps")
_RATES = ("learning_rate", "generator_rate", "discriminator_rate")
_FREE_ON_RESUME = {"data", "more_data", "images", "steps", *_LENGTHS, *_RATES}
_TAKEN = "go on with --resume, or name another --out"
_OF_CAPTIONING = ("unlikelihood", "seen_cells", "feature_dropout", "caption_steps", *CAPTION_FLAGS)
_OF_PAINTING = ("prompt_captions", "paint_steps", "guidance", "gan_steps", "gan_width")


def parse_arguments(description: str | None) -> Namespace:
    parser = Parser(description)
    parser.usage = "%(prog)s [--task {both,i2t,t2i}] [--data PATH ...] [--out RUN] [more options]"
    parser.add_argument("--out", type=Path, metavar="RUN", help="(default: runs/<dataset>)")
    parser.add_argument("--resume", action="store_true", help="go on with --out, or the newest run")
    parser.add_argument("--compile", action="store_true", help="use torch.compile (default: off)")
    add_settings(parser)
    return parser.parse_args()


def plan(args: Namespace) -> list[_Plan]:
    """Each run's folder, settings and photos."""
    if args.init:
        args.init = str(find_run(args.init))
    given = given_settings(args)
    plans = _resumed_runs(args, given) if args.resume else _new_runs(args, given)
    folder, config, dataset = plans[0]
    if config.width % config.heads:
        raise InputError(f"--width {config.width} is no multiple of --heads {config.heads}")

    unread = {"t2i": [*_OF_CAPTIONING, "paint_every"], "i2t": [*_OF_PAINTING, "paint_every"]}
    note_unread(args, *unread.get(config.task, []), *([] if config.data else ["images"]))
    note_unread(args, *(["photo_size"] if config.backbone == "siglip" else []))
    _tell_what_was_understood(folder, config, dataset)
    return plans


def _new_runs(args: Namespace, given: dict) -> list[_Plan]:
    folder = args.out or _free_folder(Path(given.get("data", "scenes")))
    require_empty(folder, _TAKEN)
    parent = _parent(args, given) if args.init else None
    config = preset = PRESETS[args.preset or ("laptop" if args.data else "scenes")]
    task = given.get("task", (parent.config if parent else preset).task)
    if task != "i2t" and given.get("gan_steps") == 0 and not (parent and parent.generator):
        raise InputError("--gan-steps 0 leaves nothing to paint with; use --task i2t")

    dataset = load_dataset(replace(preset, **given))
    photos = len(dataset["train"])
    if parent:
        config = fine_tuning.settings(parent.config, preset, photos)
    elif args.data and args.preset != "paper":
        fraction = min(max(photos / _FULL_DATASET, _LEAST_SCHEDULE), 1)
        steps: dict = {name: math.ceil(fraction * getattr(preset, name)) for name in _LENGTHS}
        config = replace(preset, **steps)
    config = replace(config, **given)

    seeds = list(dict.fromkeys(args.seed or [config.seed]))
    folders = [folder / str(seed) for seed in seeds] if len(seeds) > 1 else [folder]
    return [(f, replace(config, seed=s), dataset) for f, s in zip(folders, seeds, strict=True)]


def _parent(args: Namespace, given: dict) -> Run:
    parent = load_run(args.init, "cpu", to_train=True)
    parent.require()
    parent.note_progress()
    if args.preset:
        note("--preset sets only the number of steps with --init: the rest is that run's")
    _require_kept(parent.folder, parent.config, given, set(fine_tuning.INHERITED))
    return parent


def _resumed_runs(args: Namespace, given: dict) -> list[_Plan]:
    note_unread(args, "preset")
    out = args.out or newest_run(given.get("data", ""))
    if not out:
        of_data = f"of {given['data']} " if "data" in given else ""
        raise InputError(f"runs/: no run {of_data}to resume; name its folder with --out")
    saved = {folder: read_config(folder) for folder in runs_in(out)}
    seeds = sorted(config.seed for config in saved.values())
    if args.seed and sorted(set(args.seed)) != seeds:
        raise InputError(
            f"{out}: trained with --seed {' '.join(map(str, seeds))}, which cannot change"
        )

    plans = []
    for folder, config in saved.items():
        if has_begun(folder):
            _require_checkpoints(folder, config)
            _require_kept(folder, config, given, set(given) - _FREE_ON_RESUME)
        config = replace(config, **given)
        if has_begun(folder) and read_record(folder):
            whole = load_dataset(replace(config, limit=0) if config.data else config)
            dataset = resumed_dataset(folder, whole, is_limited=config.limit > 0)
        else:
            dataset = load_dataset(config)
            if has_begun(folder):
                note(f"{folder} has no dataset.json, so a change to its photos would not show")
        plans.append((folder, config, dataset))
    return plans


def _require_checkpoints(folder: Path, config: Config) -> None:
    """Without its checkpoint a stage would begin at step 0, and replace the trained weights."""
    run = load_run(folder, "cpu")
    is_parents = config.init and not saved_step(folder, "generator")
    trained = {"transformer": not run.untrained, "generator": run.generator and not is_parents}
    for name in trained:
        if trained[name] and not (folder / f"{name}.checkpoint.safetensors").exists():
            raise InputError(
                f"{folder}: trained, and has no {name}.checkpoint.safetensors to go on from; "
                f"to train it further, use --init {folder}"
            )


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


def _tell_what_was_understood(folder: Path, config: Config, dataset: Dataset) -> None:
    """A misread dataset should show now, and not after an hour."""
    photos = [photo for split in dataset.values() for photo in split]
    for how in dict.fromkeys(photo.source for photo in photos if photo.source):
        note(how)
    for split, its_photos in dataset.items():
        count = sum(len(photo.captions) for photo in its_photos)
        note(f"{split}: {len(its_photos)} photos, {count} captions")

    train = dataset["train"]
    if not train:
        raise InputError(f"{config.data}: no photo is in the training split")
    captions = [caption for photo in train for caption in photo.captions]
    source = folder if has_begun(folder) else config.init
    known = load_run(source, "cpu", to_train=True).vocabulary if source else Vocabulary()
    vocabulary = known.extended(captions, config.words)
    cut = sum(len(vocabulary.encode(caption)) > config.length for caption in captions)
    if cut:
        note(f"{cut} of {len(captions)} captions are cut to --length {config.length}")
    if config.task != "t2i" and len(captions) == len(train):
        note("no photo has two captions, so the model cannot learn to make its five differ")
    note("captions as the model will see them:")
    for photo in train[:: max(1, len(train) // _EXAMPLES)][:_EXAMPLES]:
        ids = vocabulary.encode(photo.captions[0])[: config.length]
        note(f"  {photo.name}: {' '.join(vocabulary.tokens[i] for i in ids)}")


@contextmanager
def claim(plans: list[_Plan], resume: bool) -> Iterator[None]:
    """Lock the folders, and write all settings first, so that --resume knows of every seed."""
    barrier()  # every process has seen the folders as they were
    with ExitStack() as locks:
        for folder, config, _ in plans if RANK == 0 else []:
            locks.enter_context(locked(folder))
            if not resume:
                require_empty(folder, _TAKEN)
            write_config(folder, config)
        barrier()
        yield
