"""evaluate.py's command line: which runs it scores, on which photos, and what it writes."""

import json
import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from config import Config

from data import read_datasets
from extras.comparison import Result
from run_folder import SHIPPED, Run, find_run, load_run, runs_in, seen_by
from support import reports
from support.console import InputError, Parser, note, note_unread, number
from support.copies import join_datasets
from support.dataset_record import Record, as_recorded, read_record
from support.distance_networks import NETWORK_HELP
from support.fingerprints import unseen
from support.flags import add_decoding_flags, unread_decoding_flags, with_decoding_flags
from support.readers.records import Photo
from support.readers.splits import SPLITS
from support.tables import print_table
from support.writes import is_ours, remove_ours, require_writable, save

_Rows = list[tuple[str, list[Run]]]
_RESULTS = re.compile(r"captions-[1-9][0-9]*\.jsonl|curves\.png")  # which not every command writes


def parse_arguments(description: str | None) -> Namespace:
    parser = Parser(description)
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend"}
    add("--run", type=Path, help="runs, or folders of seeds (default: the shipped model)", **many)
    add("--data", help="caption files or datasets' folders (default: the first run's)", **many)
    add("--images", help="the photos' folder (default: the run's, or beside --data)")
    add("--split", choices=SPLITS, default="test", help="which photos (default: test)")
    add("--limit", type=number(int, 1), help="photos to take of the split (default: the run's)")
    add("--task", choices=("i2t", "t2i"), help="score one direction (default: all that a run has)")
    add("--network", help=NETWORK_HELP)
    add("--json", action="store_true", help="print a JSON line for each run (default: a table)")
    add("--out", type=Path, metavar="DIR", help="save the scores, captions and pictures here")
    add_decoding_flags(parser)
    args = parser.parse_args()
    if args.out and args.out.is_file():
        parser.error(f"{args.out}: this is a file, and --out needs a folder")
    return args


def plan(args: Namespace) -> tuple[_Rows, list[Photo]]:
    """The runs, with the flags laid over their settings, and the photos to score."""
    folders = [find_run(folder) for folder in args.run or [SHIPPED]]
    rows = [(str(f), [load_run(seed, args.device) for seed in runs_in(f)]) for f in folders]
    runs = [run for _, seeds in rows for run in seeds]
    for name, seeds in rows:
        _require_one_method(name, seeds)
    data = _chosen_data(runs[0].config, args)
    for run in runs:
        task = args.task or run.config.task
        if task == "both" and run.generator is None:  # stopped before its GAN
            task = "i2t"
        run.require("i2t" if task == "i2t" else "t2i")
        run.note_progress()
        run.config = with_decoding_flags(replace(run.config, data=data.data, task=task), args, task)

    tasks = {run.config.task for run in runs}
    paints = tasks != {"i2t"}
    unread = unread_decoding_flags(runs, tasks != {"t2i"}, paints)
    note_unread(args, *unread, *([] if paints else ["network"]), *([] if data.data else ["images"]))
    photos = _photos_to_score(runs, data, args.split)
    if args.out:
        outputs = [args.out / name for name in _output_names(rows)]
        to_remove = filter(is_ours, _earlier_results(args.out))
        require_writable([*outputs, *to_remove], inputs=data.datasets)
    return rows, photos


def _require_one_method(name: str, seeds: list[Run]) -> None:
    """The mean of different experiments would pass for that of one."""
    first, *others = (vars(replace(run.config, seed=0)) for run in seeds)
    for settings in others:
        for setting in first:
            if settings[setting] != first[setting]:
                raise InputError(
                    f"{name}: its runs differ in {setting}, and not only in their seed; "
                    "name each one after --run"
                )


def _chosen_data(config: Config, args: Namespace) -> Config:
    if args.data:
        first, *more = args.data
        config = replace(config, data=first, more_data=tuple(more), images="", limit=0)
    for path in config.datasets:
        if not Path(path).exists():
            raise InputError(f"{path}: the dataset is not here; name it with --data")
    return replace(config, images=args.images or config.images, limit=args.limit or config.limit)


def _photos_to_score(runs: list[Run], data: Config, split: str) -> list[Photo]:
    """The split as the runs recorded it, without what any of them has trained on."""
    record: Record = {}
    for run in runs:
        record |= {name: x for name, x in read_record(run.folder).items() if name not in record}
    seen = set() if split == "train" else set().union(*(seen_by(run.folder) for run in runs))

    datasets = []
    left_out = 0
    for dataset in read_datasets(data):
        known, others = as_recorded(record, dataset)
        has_splits = any(photo.split for photos in dataset.values() for photo in photos)
        if split == "test" and not has_splits:  # none need be kept back to train on
            new = sorted((p for photos in others.values() for p in photos), key=lambda p: p.name)
            others = {"train": [], "val": [], "test": new}
        dataset = {name: known[name] + others[name] for name in SPLITS}
        kept = unseen(dataset[split], seen)
        left_out += len(dataset[split]) - len(kept)
        datasets.append(dataset | {split: kept})

    photos = join_datasets(datasets, data.limit)[split]
    if left_out and not photos:
        raise InputError(
            f"{data.data}: a run has trained on all {left_out} photos of the {split} split, "
            "or on their captions; name other --data"
        )
    if left_out:
        note(f"left out {left_out} photos: a run has trained on them, or on their captions")
    return photos


def _output_names(rows: _Rows) -> list[str]:
    names = ["scores.jsonl", "references.jsonl", "sheet.png"]
    for index, (_, seeds) in enumerate(rows, 1):
        if seeds[0].config.task != "t2i":
            names.append(f"captions-{index}.jsonl")
    if any(reports.logs(run.folder) for _, seeds in rows for run in seeds):
        names.append("curves.png")
    return names


def _earlier_results(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*")) if _RESULTS.fullmatch(path.name)]


def finish(
    args: Namespace, rows: _Rows, results: list[tuple[str, list[Result]]], records: list[dict]
) -> None:
    photos = results[0][1][0].photos
    for (name, seeds), record in zip(rows, records, strict=True):
        seen = set().union(*(seen_by(run.folder) for run in seeds))
        if not seen:
            note(f"{name} has no record of what it trained on, which may include these photos")
            continue
        record["trained_on"] = len(photos) - len(unseen(photos, seen))
        if record["trained_on"]:
            note(f"{name} trained on {record['trained_on']} of these {len(photos)} photos")
    if args.json:
        print(*map(json.dumps, records), sep="\n")
    else:
        print_table(records)
    if args.out:
        _save(args.out, rows, [(name, seeds[0]) for name, seeds in results], records)


def _save(folder: Path, rows: _Rows, shown: list[tuple[str, Result]], records: list[dict]) -> None:
    """Of a folder of seeds, the first one's captions and paintings are shown."""
    names = _output_names(rows)
    remove_ours(path for path in _earlier_results(folder) if path.name not in names)

    photos = shown[0][1].photos
    save(folder / "scores.jsonl", records)
    save(folder / "references.jsonl", _lines(photos, [photo.captions for photo in photos]))
    for index, (_, result) in enumerate(shown, 1):
        if result.captions:
            save(folder / f"captions-{index}.jsonl", _lines(result.photos, result.captions))
    save(folder / "sheet.png", reports.sheet(shown))
    if "curves.png" in names:
        folders = [(name, [run.folder for run in seeds]) for name, seeds in rows]
        save(folder / "curves.png", reports.curves(folders))
    note(f"wrote {', '.join(names)} to {folder}")


def _lines(photos: list[Photo], captions: list[list[str]]) -> list[dict]:
    pairs = zip(photos, captions, strict=True)
    return [{"image": photo.name, "captions": texts} for photo, texts in pairs]
