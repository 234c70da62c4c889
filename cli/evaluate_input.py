"""evaluate.py's command line: which runs to score, on what, and what to refuse before that."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import metrics
from cli.decoding import add_decoding_flags, with_decoding_flags
from cli.evaluate_output import files_to_replace
from cli.ignored import Work, captioning_work, note_ignored, painting_work
from cli.records import as_recorded
from config import CAPTIONS, Config
from console import InputError, Parser, number
from data import SPLITS, Dataset, Photo, caption_files, load_dataset
from files.outputs import require_safe
from files.runs import read_record
from run_folder import Run


def parse_arguments(description: str | None) -> Namespace:
    parser = Parser(description)
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend"}
    add("--run", type=Path, help="runs to compare (default: the shipped model)", **many)
    add("--data", help="caption files or datasets' folders (default: the first run's)", **many)
    add("--images", help="the photos' folder (default: the run's, or beside --data)")
    add("--split", choices=SPLITS, default="test", help="which photos (default: test)")
    add("--limit", type=number(int, 1), help="photos to take of the split (default: the run's)")
    add("--task", choices=("i2t", "t2i"), help="score one direction (default: all that a run has)")
    add("--network", help=metrics.NETWORK_HELP)
    add("--json", action="store_true", help="print a JSON line for each run (default: a table)")
    add("--out", type=Path, metavar="DIR", help="save the scores, the captions and a sheet here")
    add_decoding_flags(parser)
    args = parser.parse_args()
    if args.out and args.out.is_file():
        parser.error(f"{args.out}: this is a file, and --out needs a folder")
    return args


def plan(runs: list[Run], args: Namespace) -> list[Photo]:
    """Lay the flags over each run's settings, and return the photos to score."""
    data = _chosen_data(runs[0].config, args)
    uses = []
    for run in runs:
        saved = run.config
        task = args.task or saved.task
        run.require("i2t" if task == "i2t" else "t2i")
        run.config = with_decoding_flags(replace(saved, data=data.data, task=task), args, task)
        uses.append((saved, run.config, _work(run.config)))
    note_ignored(args, uses)

    dataset = load_dataset(data)
    for run in runs:
        read_record(run.folder)  # if it is damaged, that shows before the work
    if not args.data:
        dataset = as_recorded(runs[0].folder, dataset)
    if args.out:
        require_safe(_inputs(data, dataset), None, files_to_replace(args.out, runs))
    return dataset[args.split]


def _chosen_data(config: Config, args: Namespace) -> Config:
    if args.data:
        first, *more = args.data
        config = replace(config, data=first, more_data=tuple(more), images="", limit=0)
    for path in _datasets(config):
        if not path.exists():
            raise InputError(f"{path}: the dataset is not here; name it with --data")
    return replace(config, images=args.images or config.images, limit=args.limit or config.limit)


def _datasets(config: Config) -> list[Path]:
    return [Path(path) for path in (config.data, *config.more_data) if path]


def _inputs(config: Config, dataset: Dataset) -> list[Path]:
    """The datasets' photos and caption files."""
    inputs = [photo.path for photos in dataset.values() for photo in photos]
    for path in _datasets(config):
        inputs += caption_files(path) if path.is_dir() else [path]
    return inputs


def _work(config: Config) -> set[Work]:
    """What scoring a run will do, as far as flags care."""
    work = {Work.SCORES}
    if config.data:
        work |= {Work.DATASET}
    if config.task != "t2i":
        work |= captioning_work(config, CAPTIONS)
    if config.task != "i2t":
        work |= painting_work(config) | {Work.PAINTING_SCORES}
    return work
