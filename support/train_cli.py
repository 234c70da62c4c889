"""train.py's command line: which runs it trains, what it refuses before the work, its report."""

import itertools
import math
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock

import evaluate
import run_folder
from config import NAMED_WEIGHTS, PRESETS, Config
from data import Dataset, load_dataset
from extras import comparison, fine_tuning
from run_folder import Run, steps_done
from support import devices, flags, words
from support.files import RANK, InputError, note, printable

_Plan = tuple[Path, Config, Dataset]


def parse_arguments(description: str | None) -> Namespace:
    parser = flags.Parser(description)
    parser.usage = "%(prog)s [--task {both,i2t,t2i}] [--data PATH ...] [--out RUN] [more options]"
    add = parser.add_argument
    add("--out", type=Path, metavar="RUN", help="(default: runs/<dataset>)")
    add("--resume", action="store_true", help="go on with --out, or the newest run")
    add("--preset", choices=PRESETS, help="sizes and steps (default: scenes; with --data, laptop)")
    add("--random-weights", action="store_true", help="--weights random --bert random: no download")
    add("--compile", action="store_true", help="use torch.compile on the Transformer's blocks")
    for name, setting in flags.SETTINGS.items():
        several = {"nargs": "+", "action": "extend"} if name in ("data", "seed") else {}
        add(flags.flag(name), **flags.options(setting, **several))
    return parser.parse_args()


def runs_to_train(args: Namespace, device: torch.device) -> Iterator[_Plan]:
    """All their settings are written first, so that --resume knows of every seed."""
    given = flags.given(vars(args), [name for name in flags.SETTINGS if name != "seed"])
    if args.data:
        first, *more = map(os.path.abspath, args.data)
        given |= {"data": first, "more_data": tuple(more)}
    if args.init:
        given["init"] = os.path.abspath(run_folder.find_run(args.init))
    for name in ("images", "weights"):
        if given.get(name) and given[name] not in NAMED_WEIGHTS:
            given[name] = os.path.abspath(given[name])
    if args.random_weights:
        given = {"weights": "random", "bert": "random"} | given
    plans = _resumed_runs(args, given) if args.resume else _new_runs(args, given)
    if plans:
        _describe(*plans[0], device)

    devices.barrier()  # every process has seen the folders as they were
    with ExitStack() as locks:
        for folder, config, dataset in plans if RANK == 0 else []:
            folder.mkdir(parents=True, exist_ok=True)
            locks.enter_context(FileLock(folder / ".lock").acquire(blocking=False))  # or OSError
            if not args.resume:
                _require_empty(folder)
            run_folder.write_config(folder, config, run_folder.dataset_digest(dataset))
        yield from plans


def _require_empty(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise InputError(f"{folder}: not empty; go on with --resume, or name another --out")


def _new_runs(args: Namespace, given: dict) -> list[_Plan]:
    data = Path(given.get("data", "scenes"))
    name = data.name if data.is_dir() else data.stem
    free = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    folder = args.out or next(path for path in free if not path.exists())
    _require_empty(folder)

    config = preset = PRESETS[args.preset or ("laptop" if args.data else "scenes")]
    parent = _parent(Path(given["init"]), given) if args.init else None
    dataset = load_dataset(replace(preset, **given))
    photos = len(dataset["train"])
    if parent:
        config = fine_tuning.settings(parent.config, preset, photos)
    elif args.data and args.preset != "paper":  # schedules suit 6,000 photos, and shrink with fewer
        ratio = min(max(photos, 200) / 6000, 1)
        config = replace(config, transformer_steps=math.ceil(ratio * config.transformer_steps))
        config = replace(config, gan_steps=math.ceil(ratio * config.gan_steps))
    config = flags.with_settings(config, given)
    if config.width % config.heads:
        raise InputError(f"--width {config.width} is no multiple of --heads {config.heads}")
    if config.task != "i2t" and not config.gan_steps and not (parent and parent.generator):
        raise InputError("--gan-steps 0 leaves nothing to paint with; use --task i2t")

    seeds = list(dict.fromkeys(args.seed or [config.seed]))
    folders = [folder / str(seed) for seed in seeds] if len(seeds) > 1 else [folder]
    return [(f, replace(config, seed=s), dataset) for f, s in zip(folders, seeds, strict=True)]


def _parent(folder: Path, given: dict) -> Run:
    parent = run_folder.load_run(folder, "cpu", to_train=True)
    if parent.config.data and "data" not in given:
        raise InputError(f"{folder}: a model of photos; name those to fine-tune on with --data")
    _require_kept(folder, parent.config, given, given.keys() & fine_tuning.INHERITED)
    return parent


def _require_kept(folder: Path, config: Config, new: dict, names: set[str], why: str = "") -> None:
    for name in sorted(names):
        if new[name] != (kept := getattr(config, name)):
            raise InputError(f"{folder}: {flags.flag(name)} {kept} cannot change{why}")


_MAY_CHANGE = {  # while their stage has steps left. The first sets its length
    "transformer": ("transformer_steps", "learning_rate", "batch_size", "accumulate"),
    "generator": ("gan_steps", "generator_rate", "discriminator_rate", "gan_batch_size"),
}


def _resumed_runs(args: Namespace, given: dict) -> list[_Plan]:
    if args.preset:
        note("--resume keeps the run's own settings, whatever --preset says")
    plans = []
    for folder in run_folder.runs_in(args.out or _newest_run(given.get("data"))):
        anew = f"train it further with --init {folder} --data PATH"
        if run_folder.read_saved(folder)["format"] < 3:
            raise InputError(f"{folder}: too old to resume; {anew}")
        before = run_folder.read_config(folder)
        config = flags.with_settings(before, given)
        if args.seed and config.seed not in args.seed:
            _require_kept(folder, before, {"seed": args.seed[0]}, {"seed"})
        has_begun = (folder / "transformer.safetensors").exists()
        goes_on = not has_begun or _has_steps_left(folder, before, config, anew)
        dataset = load_dataset(config)
        digest = run_folder.saved_dataset_digest(folder)
        if has_begun and digest and digest != run_folder.dataset_digest(dataset):
            raise InputError(f"{folder}: a photo, caption or split has changed; undo it, or {anew}")
        if goes_on:
            plans.append((folder, config, dataset))
        else:
            note(f"{folder}: has finished, and stays as it is")
    return plans


def _newest_run(data: str | None) -> Path:
    """Or its folder of seeds, if it is one of several."""
    runs = [path.parent for path in Path("runs").glob("**/config.json")]
    for run in sorted(runs, key=os.path.getmtime, reverse=True):
        saved = run_folder.read_saved(run)["settings"]
        is_export = steps_done(run, "transformer") != 0 and not any(run.glob("*.checkpoint.*"))
        if data in (None, saved["data"]) and not is_export:
            return run.parent if len(run.parts) > 2 and run.name == str(saved["seed"]) else run
    raise InputError("runs/: no such run to resume; name its folder with --out")


def _has_steps_left(folder: Path, before: Config, config: Config, anew: str) -> bool:
    """A run's settings stay a true record of it, so a flag that would do nothing is refused."""
    free = {"data", "more_data", "images"}
    ends = ""
    for stage, names in _MAY_CHANGE.items():
        done = steps_done(folder, stage)
        if done is None:  # in format 3, a parent's generator, or else an export
            done = int(stage == "transformer")
        if done and not (folder / f"{stage}.checkpoint.safetensors").exists():
            raise InputError(f"{folder}: has no checkpoint to resume; {anew}")
        limit = "steps" if 0 < config.steps < getattr(config, names[0]) else names[0]
        if done < config.stages[stage]:
            free |= {"steps", *names}
        elif done:
            ends += f"; its {stage} has reached {flags.flag(limit)} {getattr(config, limit)}"
    _require_kept(folder, before, vars(config), vars(config).keys() - free, ends)
    return "steps" in free


def _describe(folder: Path, config: Config, dataset: Dataset, device: torch.device) -> None:
    """A misread dataset, or the wrong PyTorch for a GPU, should show now and not after an hour."""
    note(f"training {folder} on the device {device}")
    for split, photos in dataset.items():
        note(f"{split}: {len(photos)} photos, {sum(len(p.captions) for p in photos)} captions")
    train = dataset["train"]
    if not train:
        raise InputError(f"{config.data}: no photo is in the training split")
    for photo in train[:: len(train) // 3 + 1]:
        note(f"  {photo.name}: {words.join(words.split(photo.captions[0]))}")
    lengths = [len(words.split(caption)) for photo in train for caption in photo.captions]
    if long := sum(length > config.length for length in lengths):
        note(f"{long} captions are longer than --length {config.length}, and are cut or left out")
    if config.task != "t2i" and len(lengths) == len(train):
        note("no photo has two captions, so the model cannot learn to make its five differ")


def report(run: Run, dataset: Dataset) -> None:
    """What was learned, on 100 photos."""
    held_out = evaluate.unseen(dataset["val"], run_folder.Seen(run.folder), limit=100)
    photos = held_out or evaluate.unseen(dataset["train"], run_folder.Seen(), limit=100)
    results = evaluate.evaluate({"": [run]}, photos)
    kind = "held-out" if held_out else "training"
    print(printable(f"Saved {run.folder}. Its scores on {kind} photos:"))
    comparison.print_table(comparison.compare(results))

    [result] = results[""]
    lines = ["", f"Look at {run.folder / 'figure.png'}, then try:"]
    is_installed = Path(sys.argv[0]).name.startswith("thousand-words")
    sample = "thousand-words-sample" if is_installed else "python sample.py"
    sample += " --run " + shlex.quote(str(run.folder))
    if result.captions:
        lines = ["", f"Its captions for {photos[0].path}:", *result.captions[0], *lines]
        lines.append(f"  {sample} --image {shlex.quote(str(photos[0].path))}")
    if result.paintings:
        prompt = [words.join(words.split(text)) for text in photos[0].captions[:3]]
        lines.append(f"  {sample} --text {shlex.join(prompt)} --out painting.png")
    print(*map(printable, lines), sep="\n")
