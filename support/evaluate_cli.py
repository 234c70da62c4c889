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
from extras.comparison import Result, compare, print_table
from run_folder import SHIPPED, Run, Seen, find_run, load_run, runs_in, unfinished
from support import datasets, devices, figures, files, flags, photos
from support.files import InputError, note

_Columns = dict[str, list[Run]]  # each one's seeds
_CAPTIONS = "captions-[1-9]*.jsonl"  # in --out, a file for each column
_NETWORK = "inception (the standard FID), its weights' file, or random (default: resnet50)"
_PAPER = [  # its Table 1, on MS-COCO
    {"run": "paper baseline", "div1": 23.4, "div2": 28.3, "cider_best": 107.4, "cider_avg": 100.6},
    {"run": "paper method", "div1": 40.2, "div2": 53.2, "cider_best": 101.7, "cider_avg": 80.0},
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

    methods: _Columns = {}
    for number, folder in enumerate(map(find_run, args.run or [SHIPPED]), 1):
        name = f"{folder} ({number})" if str(folder) in methods else str(folder)
        methods[name] = _seeds(folder, args.device)
    runs = list(itertools.chain(*methods.values()))
    source = _source(runs[0].config, args)
    columns = _columns(methods, source, args)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        ours = [args.out / "scores.jsonl", args.out / "references.jsonl", *args.out.glob(_CAPTIONS)]
        files.refuse_inputs(ours, source.datasets)
    chosen = _photos_to_score(runs, source, args)
    if len(chosen) < 2 and all(seeds[0].config.task == "t2i" for seeds in columns.values()):
        raise InputError(f"{chosen[0].path}: the Frechet distance needs at least two photos")
    results = evaluate.evaluate(columns, chosen, args.network, args.seed)

    records = compare(results, timed=len(columns) > len(methods))
    for record, (name, seeds) in zip(records, columns.items(), strict=True):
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
        _save(args.out, methods, {name: seeds[0] for name, seeds in results.items()}, records)


def _seeds(folder: Path, device: str | None) -> list[Run]:
    """A mean over different or unfinished experiments would pass for that of one."""
    seeds = [load_run(run, device) for run in runs_in(folder)]
    first = vars(seeds[0].config)
    for run in seeds if len(seeds) > 1 else []:
        if progress := unfinished(run):
            raise InputError(f"{progress}; go on with train.py --resume --out {folder}")
        for name, value in vars(run.config).items():
            if name != "seed" and value != first[name]:
                raise InputError(f"{folder}: its runs differ in {name}; name each after --run")
    return seeds


def _source(config: Config, args: Namespace) -> Config:
    if args.data:
        config = Config(data=args.data[0], more_data=tuple(args.data[1:]))
    for path in config.datasets:
        if not os.path.exists(path):
            raise InputError(f"{path}: the dataset is not here; name it with --data")
    return replace(config, images=args.images or config.images, limit=args.limit or config.limit)


def _columns(methods: _Columns, source: Config, args: Namespace) -> _Columns:
    """A column for each method and each combination of the decoding flags' values."""
    names = ["steps", "temperature", *flags.DECODING]
    lists = {name: x for name in names if isinstance(x := getattr(args, name), list)}
    columns: _Columns = {}
    for method, *values in itertools.product(methods, *lists.values()):
        chosen = dict(zip(lists, values, strict=True))
        varied = [f"{flags.flag(name)} {chosen[name]}" for name in lists if len(lists[name]) > 1]
        column = columns[" ".join([method, *varied])] = []
        for run in methods[method]:
            is_partial = run.config.task == "both" and not run.generator
            task = args.task or ("i2t" if is_partial else run.config.task)
            run.require("i2t" if task == "both" else task)
            config = flags.with_decoding(run.config, vars(args) | chosen)
            column.append(replace(run, config=replace(config, data=source.data, task=task)))
    return columns


def _photos_to_score(runs: list[Run], source: Config, args: Namespace) -> list[data.Photo]:
    """The split, less what any run has trained on. New data that declares none is all tested."""
    seen = Seen() if args.split == "train" else Seen(*(run.folder for run in runs))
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


def _save(folder: Path, methods: _Columns, shown: dict[str, Result], records: list[dict]) -> None:
    """Of a folder of seeds, the first one's captions and paintings are shown."""
    scored = shown[records[0]["run"]].photos
    references = [{"image": os.path.abspath(p.path), "captions": p.captions} for p in scored]
    tables = {"scores": records, "references": references}
    for number, result in enumerate(shown.values(), 1):
        rows = zip(references, result.captions, result.confidence, strict=False)
        if lines := [row | {"captions": texts, "confidence": x} for row, texts, x in rows]:
            tables[f"captions-{number}"] = lines
    for path in folder.glob(_CAPTIONS):
        if path.stem not in tables:  # it would pass for one of these results
            note(f"the earlier {path} is now {files.back_up(path)}")
    for name, lines in tables.items():
        with files.output(folder / f"{name}.jsonl") as file:
            file.writelines(map(files.json_line, lines))
    figures.save(evaluate.sheet(shown, scored), folder / "sheet.png")
    logged = {name: [run.folder for run in seeds] for name, seeds in methods.items()}
    logs = (log for runs in logged.values() for run in runs for log in run.glob("*.log.jsonl"))
    if any(map(os.path.getsize, logs)):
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
