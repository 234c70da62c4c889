"""The command lines of evaluate.py and metrics.py: what they score, and what they write."""

import itertools
import json
import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median_low

import data
import evaluate
import metrics
from config import Config
from evaluate import Column
from extras.comparison import Result, compare, print_table
from run_folder import SHIPPED, Run, Seen, find_run, load_run, runs_in, unfinished
from support import datasets, devices, figures, files, flags, photos
from support.files import InputError, note

_NETWORK = "inception (the standard FID), its weights' file, or random (default: resnet50)"
_PAPER = [  # its Table 1, on MS-COCO
    {
        "run": "paper's baseline",
        "div1": 23.4,
        "div2": 28.3,
        "cider_best": 107.4,
        "cider_avg": 100.6,
    },
    {"run": "paper's method", "div1": 40.2, "div2": 53.2, "cider_best": 101.7, "cider_avg": 80.0},
]


def run_command(description: str | None) -> None:
    parser = flags.Parser(description)
    add = parser.add_argument
    many: dict = {"nargs": "+", "action": "extend"}
    add("--run", type=Path, help="runs, or folders of seeds (default: the shipped model)", **many)
    add("--data", help="caption files or datasets' folders (default: the first run's)", **many)
    add("--images", help="the photos' folder (default: the run's, or beside --data)")
    add("--split", choices=(*datasets.SPLITS, "all"), default="test", help="(default: test)")
    add("--limit", type=flags.number(int, 1), help="photos to take (default: the run's)")
    add("--task", choices=("i2t", "t2i"), help="score one direction (default: all that a run has)")
    add("--network", help=_NETWORK)
    add("--json", action="store_true", help="print a JSON line for each column")
    add("--out", type=Path, metavar="DIR", help="save the scores, captions and pictures here")
    flags.add_decoding(parser, nargs="+")
    args = parser.parse_args()

    methods = [_method(find_run(folder), args.device) for folder in args.run or [SHIPPED]]
    source = _source(methods[0].seeds[0].config, args)
    columns = [each for method in methods for each in _decodings(method, source, args)]
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        names = ["scores", "references", *(f"captions-{n + 1}" for n in range(len(columns)))]
        files.refuse_inputs([args.out / f"{name}.jsonl" for name in names], source.datasets)
    chosen = _photos_to_score(methods, source, args)
    if len(chosen) < 2 and all(column.seeds[0].config.task == "t2i" for column in columns):
        raise InputError(f"{chosen[0].path}: the Frechet distance needs at least two photos")
    results = evaluate.evaluate(columns, chosen, args.network, args.seed)

    records = compare(results, timed=len(columns) > len(methods))
    for record, (name, seeds) in zip(records, columns, strict=True):
        seen = Seen(*(run.folder for run in seeds))
        if not seen.digests:
            note(f"{name} has no record of what it trained on, which may include these photos")
            continue
        new = evaluate.unseen(chosen, seen) if args.split == "train" else chosen
        record["trained_on"] = len(chosen) - len(new)
    if args.json:
        print(*map(json.dumps, records), sep="\n")
    else:
        print_table(records + _PAPER if args.plain and "div2" in records[0] else records)
    if args.out:
        _save(args.out, methods, [(name, seeds[0]) for name, seeds in results], records)


def _method(folder: Path, device: str | None) -> Column:
    """A mean over different or unfinished experiments would pass for that of one."""
    seeds = [load_run(run, device) for run in runs_in(folder)]
    first = vars(seeds[0].config)
    for run in seeds if len(seeds) > 1 else []:
        if progress := unfinished(run):
            raise InputError(f"{progress}; go on with train.py --resume --out {folder}")
        for name, value in vars(run.config).items():
            if name != "seed" and value != first[name]:
                raise InputError(f"{folder}: its runs differ in {name}; name each after --run")
    return Column(str(folder), seeds)


def _source(config: Config, args: Namespace) -> Config:
    if args.data:
        config = Config(data=args.data[0], more_data=tuple(args.data[1:]))
    for path in config.datasets:
        if not os.path.exists(path):
            raise InputError(f"{path}: the dataset is not here; name it with --data")
    return replace(config, images=args.images or config.images, limit=args.limit or config.limit)


def _decodings(method: Column, source: Config, args: Namespace) -> list[Column]:
    """A column for each combination of the decoding flags' values."""
    given = flags.given(args, ["steps", "temperature", *flags.DECODING])
    values = [x if isinstance(x, list) else [x] for x in given.values()]
    varied = [name for name, x in zip(given, values, strict=True) if len(x) > 1]
    columns = []
    for combination in itertools.product(*values):
        settings = dict(zip(given, combination, strict=True))
        seeds: list[Run] = [
            evaluate.for_scoring(run, source.data, args.task) for run in method.seeds
        ]
        for run in seeds:
            run.config = flags.with_decoding(run.config, settings, run.config.task)
        shown = [f"{flags.flag(name)} {settings[name]}" for name in varied]
        columns.append(Column(" ".join([method.name, *shown]), seeds))
    return columns


def _photos_to_score(methods: list[Column], source: Config, args: Namespace) -> list[data.Photo]:
    """The split, less what any run has trained on. New data that declares none is all tested."""
    folders = [run.folder for method in methods for run in method.seeds]
    seen = Seen() if args.split == "train" else Seen(*folders)
    several = []
    candidates = 0
    for dataset in data.read_datasets(source):
        is_undeclared = args.data and not any(photo.split for photo in dataset)
        takes_all = args.split == "all" or (args.split == "test" and is_undeclared)
        pool = dataset if takes_all else data.join([data.hold_out(dataset)])[args.split]
        kept = evaluate.unseen(pool, seen, source.limit)
        candidates += len(pool[: source.limit or None])
        several.append({"train": [], "val": [], "test": kept})
    chosen = data.join(several)["test"]
    if not chosen:
        where = f"{source.data or 'the scenes'}: the {args.split} split"
        raise InputError(f"{where} has no photo that is new to these runs; name other --data")
    if len(chosen) < candidates:
        note(f"left out {candidates - len(chosen)} photos: trained on, repeated or unreadable")
    return chosen


def _save(
    folder: Path, methods: list[Column], shown: list[tuple[str, Result]], records: list[dict]
) -> None:
    """Of a folder of seeds, the first one's captions and paintings are shown."""
    scored = shown[0][1].photos
    references = [{"image": os.path.abspath(p.path), "captions": p.captions} for p in scored]
    tables = {"scores": records, "references": references}
    for number, (_, result) in enumerate(shown, 1):
        rows = zip(references, result.captions, result.confidence, strict=False)
        if lines := [row | {"captions": texts, "confidence": x} for row, texts, x in rows]:
            tables[f"captions-{number}"] = lines
    for path in folder.glob("captions-[1-9].jsonl"):
        if path.stem not in tables:  # it would pass for one of these results
            note(f"the earlier {path} is now {files.back_up(path)}")
    for name, lines in tables.items():
        with files.output(folder / f"{name}.jsonl") as file:
            file.writelines(map(files.json_line, lines))
    figures.save(evaluate.sheet(shown), folder / "sheet.png")
    logged = {name: [run.folder for run in seeds] for name, seeds in methods}
    if any(any(run.glob("*.log.jsonl")) for runs in logged.values() for run in runs):
        figures.save(figures.curves(logged), folder / "curves.png")
    note(f"wrote {', '.join(tables)} and pictures to {folder}")


def run_metrics_command(description: str | None) -> None:
    parser = flags.Parser(description)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--captions", type=Path, metavar="FILE", help="sample.py's JSON lines, or COCO results")
    add("--fid", type=Path, nargs=2, metavar="DIR", help="two folders of pictures to compare")
    add = parser.add_argument
    add("--references", type=Path, metavar="FILE", help="human captions (default: only Div-n)")
    add("--network", default="resnet50", help=_NETWORK)
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    if args.captions:
        captions, references = datasets.read_scored(args.captions, args.references)
        per_photo = metrics.score_captions(captions, references)
        scores = {"images": len(captions)} | {key: fmean(x) for key, x in per_photo.items()}
        if references and len(references) == 1:
            note("CIDEr-D is 0 for one photo: it weighs n-grams by their rarity among photos")
    else:
        scores = _distance(args)
    print(json.dumps(scores)) if args.json else print_table([scores])


def _distance(args: Namespace) -> dict:
    """Both sets are brought down to the smaller one's usual size."""
    sets = []
    for folder in args.fid:
        opened = photos.open_photos(datasets.find_photos(folder))
        sets.append({path: min(image.size) for path, image in opened})
        if len(sets[-1]) < 2:  # one has no covariance
            raise InputError(f"{folder}: the Frechet distance needs at least two pictures")
    size = min(299, *(median_low(sides.values()) for sides in sets))  # no network looks at more
    extractor = evaluate.FeatureExtractor(args.network, devices.choose_device(args.device))
    a, b = (extractor.features(map(photos.open_photo, paths), size) for paths in sets)
    note(f"compared {len(a)} pictures with {len(b)}; fewer pictures give a larger distance")
    return {"fid": metrics.frechet_distance(a, b), "network": extractor.name}
