"""A caption file or a folder -> photos on disk in their splits, prompts, or results to score."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from support import captions as formats
from support.captions import PHOTO_SUFFIX, SPLIT_CALLED, NoCaptions, Row
from support.files import InputError, note

SPLITS = ("train", "val", "test")  # each is held out more strictly than the one before


def read_dataset(path: Path, images: str = "") -> list[Row]:
    """A row for each photo on disk, with all its captions and the split that is declared for it."""
    rows, home = _read(path, images)
    root = Path(images) if images else path if path.is_dir() else home
    while re.search(r"(?i)[/\\](annotations(_trainval\d+)?|flickr8k_text)$", os.path.abspath(root)):
        root = Path(os.path.normpath(root / ".."))  # these unpack beside the photos' folders
    places = {key: row.name for key, row in rows.items() if os.path.isfile(root / row.name)}
    if len(places) < len(rows):
        places = _match(rows, filter(PHOTO_SUFFIX.search, _files(root))) | places
    _count_lost(rows, places, f"are missing or ambiguous under {root} (see --images)")
    joined = _join((places[key], row) for key, row in rows.items() if key in places)
    photos = [replace(row, path=root / place) for place, row in joined.items()]
    return photos if any(row.split for row in photos) else _with_splits(photos, home)


def _with_splits(photos: list[Row], home: Path) -> list[Row]:
    """Flickr8k's lists give the splits, or else folders do, if every photo is under one."""
    listed: dict[str, str] = {}
    for name in ("train", "dev", "test"):
        for file in home.glob(f"Flickr_8k.{name}Images.txt"):
            listed |= dict.fromkeys(formats.read_text(file).split(), SPLIT_CALLED[name])
    if listed:
        _count_lost([row.path.name for row in photos], listed, f"are in no list of {home}")
        photos = [row for row in photos if row.path.name in listed]
        return [replace(row, split=listed[row.path.name]) for row in photos]
    folders = [os.path.abspath(row.path).split(os.sep)[:-1] for row in photos]
    shared = len(os.path.commonprefix(folders))  # a dataset may well lie in a folder called "test"
    splits = _splits_named([parts[shared:] for parts in folders])
    return [replace(row, split=split) for row, split in zip(photos, splits, strict=True)]


def _splits_named(paths: Iterable[Iterable[str]]) -> list[str]:
    """The split that each path names, as "val2017/" and "my_test_set/" do. All do, or none."""
    splits = []
    for parts in paths:
        words = (re.findall("[a-z]+", part.lower()) for part in parts)
        named = ({SPLIT_CALLED[word] for word in each if word in SPLIT_CALLED} for each in words)
        splits.append(next((each.pop() for each in named if len(each) == 1), ""))
    return splits if all(splits) and len(set(splits)) > 1 else [""] * len(splits)


def find_photos(path: Path) -> list[Path]:
    """The photos in and under a folder. Anything else is taken to be a photo."""
    if not path.is_dir():
        return [path]
    if photos := [path / place for place in _files(path) if PHOTO_SUFFIX.search(place)]:
        return photos
    raise InputError(f"{path}: no photos in this folder")


def _files(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    """The sorted paths from a folder to its files, but for hidden ones, runs and cached scenes."""
    run = rb'\{\s*"format": \d+,\s*"settings"'
    is_run = any(re.match(run, file.read_bytes()) for file in folder.glob("config.json"))
    if above and (is_run or folder.match("cache/scenes*") or folder.resolve() in above):
        return []  # the last is a link to a folder that it lies in
    places = []
    for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):
        if os.path.isdir(f"{folder}/{name}"):
            places += [f"{name}/{end}" for end in _files(folder / name, (*above, folder.resolve()))]
        else:
            places.append(name)
    return places


def _match(names: Iterable[str], paths: Iterable[str]) -> dict[str, str]:
    """Each name's path: the same, or else the one that ends so, or else the one that ends alike."""
    by_end = defaultdict(list)
    folders: set[str] = set()
    for path in paths:
        folders.update(_parts(path)[:-1])
        for parts in {_parts(path), _parts(PHOTO_SUFFIX.sub("", path))}:
            for start in range(len(parts) + 1):
                by_end[("/", *parts)[start:]].append(path)
    claims: dict[str, dict[str, int]] = defaultdict(dict)  # 0 the same, 1 ends so, 2 ends alike
    for name in names:
        parts = ("/", *_parts(name))
        start = next((start for start in range(len(parts)) if parts[start:] in by_end), 0)
        fits = by_end.get(parts[start:], [])
        # Where there are photos in june/, a missing june/1.jpg is not july/1.jpg.
        if len(fits) == 1 and folders.intersection(parts[:start][-1:]) <= set(_parts(fits[0])):
            claims[fits[0]][name] = min(start, 2)
    found: dict[str, str] = {}
    for path, ways in claims.items():
        best = min(ways.values())
        if best < 2 or len(ways) == 1:  # to end alike is enough only if no other row does
            found |= {name: path for name in ways if ways[name] == best}
    return found


def _parts(path: str) -> tuple[str, ...]:
    """As file systems compare them that ignore case, and how an accent is written."""
    return tuple(unicodedata.normalize("NFC", path).casefold().split("/"))


def _stem(path: str) -> str:
    return _parts(PHOTO_SUFFIX.sub("", path))[-1]


def _count_lost(names: Collection[str], found: dict, cause: str) -> None:
    lost = [name for name in names if name not in found]
    if len(lost) == len(names):
        raise InputError(f"all photos, such as {lost[0]}, {cause}")
    if lost:
        note(f"skipped {len(lost)} photos, such as {lost[0]}, that {cause}")


def _join(rows: Iterable[tuple[str, Row]]) -> dict[str, Row]:
    """One row for each key. A photo that is in two splits must not be trained on."""
    joined: dict[str, Row] = {}
    for key, row in rows:
        first = joined.setdefault(key, Row(row.name, [], id=row.id))
        first.captions += row.captions
        first.split = max(first.split, row.split, key=("", *SPLITS).index)
    return joined


def _read(path: Path, images: str = "", results: bool = False) -> tuple[dict[str, Row], Path]:
    """A row for each name, and the caption file's folder."""
    if path.is_dir():
        rows, home = _read_folder(path, images)
    else:
        rows, home = formats.read_rows(path, results), path.parent
    if not rows:
        raise InputError(f"{path}: no captions here; a table needs the columns image and caption")
    for row in rows:
        row.name = unicodedata.normalize("NFC", posixpath.normpath(row.name))
        if row.split not in ("", *SPLITS):
            raise InputError(f"{path}: {row.name} is in split {row.split!r}, not one of {SPLITS}")
    # Where train.csv and test.csv both have a 0.png, they mean train/0.png and test/0.png.
    uses = Counter(name for name, split in {(row.name, row.split) for row in rows} if split)
    keys = [f"{row.split}/{row.name}" if uses[row.name] > 1 else row.name for row in rows]
    return _join(zip(keys, rows, strict=True)), home


def _read_folder(folder: Path, images: str) -> tuple[list[Row], Path]:
    """A published layout, or else the one caption file, or else a text file for each photo."""
    places = _files(folder)
    photos = list(filter(PHOTO_SUFFIX.search, _files(Path(images)) if images else places))
    stems = set(map(_stem, photos))
    files = [Path(place) for place in places if not PHOTO_SUFFIX.search(place)]
    sidecars = stems - {*SPLIT_CALLED, "captions", "metadata"}  # p.json tells of p.png alone
    files = [file for file in files if file.suffix != ".json" or _stem(file.stem) not in sidecars]
    for standing in (
        r"dataset_(coco|flickr\w+)\.json",
        r"captions_[a-z]+\d{4}\.json|flickr8k\.token\.txt|.*\.token",
        r"(captions|metadata)\.(csv|tsv|jsonl?|txt)|results\.csv",
        r"(?!references\.jsonl).*\.(csv|tsv|jsonl?)",  # but not the one that evaluate.py writes
    ):
        tables = {}
        for file in (file for file in files if re.fullmatch(standing, file.name.lower())):
            is_named = file.stem.lower() == "captions"
            try:
                rows = formats.read_rows(folder / file, skip_ours=True)
            except NoCaptions as error:
                if is_named:
                    raise
                note(f"passed over {error}")
                continue
            of_photos = (PHOTO_SUFFIX.search(row.name) or _stem(row.name) in stems for row in rows)
            if rows and (is_named or any(of_photos)):  # {"name": "toys"} also reads as a row
                tables[file] = rows
        if tables:
            return _join_tables(folder, tables), folder / min(tables).parent
    texts = [file for file in files if _stem(file.stem) in stems]
    return _read_text_files(folder, texts, photos), folder


def _join_tables(folder: Path, tables: dict[Path, list[Row]]) -> list[Row]:
    """Several files are one dataset if each has a split of its own, or as metadata.* a folder."""
    splits = _splits_named(file.parts for file in tables)
    homes = {file.parent for file in tables if file.stem.lower() == "metadata"}
    names = ", ".join(map(str, tables))
    years = set(re.findall(r"201[47]\.json", names))  # COCO 2017 trains on what 2014 holds out
    if len(tables) > max(len(homes), len(set(splits))) or len(years) > 1:
        raise InputError(f"{folder}: several caption files ({names}); name one, or move one away")
    for (file, rows), split in zip(tables.items(), splits, strict=True):
        is_apart = file.parent.name.lower() == "annotations" or ".token" in file.suffixes
        for row in rows:
            row.name = row.name if is_apart else posixpath.join(file.parent.as_posix(), row.name)
            row.split = row.split or split
    return [row for rows in tables.values() for row in rows]


def _read_text_files(folder: Path, files: list[Path], photos: list[str]) -> list[Row]:
    """A text file's path, less its suffix, names its photo. Beside .caption, .txt holds tags."""
    twins = {file.with_suffix(".txt") for file in files if file.suffix.lower() == ".caption"}
    suffixes = (".caption", ".txt") if twins.isdisjoint(files) else (".caption",)
    lines = {}
    for file in (file for file in files if file.suffix.lower() in suffixes):
        name = file.with_suffix("").as_posix()
        lines[name] = formats.read_lines(folder / file, of_one_photo=True)
    found: dict[str, str] = {}
    for name, photo in _match(filter(lines.get, lines), photos).items():
        if lines[found.setdefault(photo, name)] != lines[name]:
            raise InputError(f"{folder}: both {found[photo]} and {name} caption {photo}; keep one")
    if lines:
        _count_lost(photos, found, f"have no text file that is theirs alone in {folder}")
    return [Row(photo, lines[found[photo]]) for photo in photos if photo in found]


def read_prompts(path: Path) -> dict[str, list[str]]:
    """Each painting's file name and its captions, from a dataset or a .txt with a prompt a line."""
    try:
        rows, _ = _read(path)
    except NoCaptions as error:
        prompts = formats.read_lines(path, of_one_photo=False) if path.suffix == ".txt" else []
        of_a_table = r'(?im)\.(jpe?g|png)\b|^\S*\d[,;|][^\s\d]|\S\t+\S|^\W*(prompt|caption)s?$|^\["'
        if not prompts or re.search(of_a_table, formats.read_text(path)):
            raise InputError(f"{error}, nor is it a .txt with only a prompt on each line") from None
        return {f"{number:04}.png": [prompt] for number, prompt in enumerate(prompts, 1)}
    uses = Counter(_parts(Path(name).stem) for name in rows)
    paintings = {}
    for number, (name, row) in enumerate(rows.items(), 1):
        stem = Path(name).stem
        stem = f"{Path(name).parent.name}-{stem}" if uses[_parts(stem)] > 1 else stem
        stem = re.sub(r"[\0-\x1f:\ud800-\udfff]", "_", stem).lstrip(".-") or str(number)
        while _parts(stem) in paintings:
            stem += f"-{number}"
        paintings[_parts(stem)] = (f"{stem}.png", row.captions)
    return dict(paintings.values())


def read_scored(
    captions: Path, references: Path | None
) -> tuple[list[list[str]], list[list[str]] | None]:
    """The captions to score, and the references of the same photos in the same order."""
    results, _ = _read(captions, results=True)
    if references is None:
        return [row.captions for row in results.values()], None
    theirs, _ = _read(references)
    # COCO's results name a photo by the id that the references declare.
    ids = Counter(row.id for name, row in theirs.items() if row.id != name)
    by_id = {row.id: name for name, row in theirs.items() if ids[row.id] == 1}
    pairs = by_id if any(ids[name] for name in results) else _match(results, theirs)
    _count_lost(results, pairs, f"have no references of their own in {references}")
    paired = [(row, theirs[pairs[name]]) for name, row in results.items() if name in pairs]
    return [row.captions for row, _ in paired], [row.captions for _, row in paired]
