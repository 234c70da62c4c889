"""What the commands write for people, and guards that it never replaces something of theirs."""

import json
from pathlib import Path

from console import InputError
from files.photos import open_photo
from files.writes import write


def require_no_loss(out: Path, photos: list[Path]) -> None:
    """`out` may replace an earlier result, but not a photo, nor captions that people wrote."""
    if not out.exists():
        return
    if any(photo.exists() and out.samefile(photo) for photo in photos):
        raise InputError(f"{out}: it is being read, so --out must be another file than that photo")
    if out.suffix.lower() == ".jsonl":
        lines = out.read_bytes().splitlines()
        if not all(b'"confidence"' in line for line in lines if line.strip()):
            raise InputError(f"{out}: holds captions that are not a model's; name another --out")


def write_records(path: Path, records: list[dict]) -> None:
    """JSON lines in UTF-8. A byte of a file's name that is not UTF-8 becomes a JSON escape."""
    lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in records]
    write(path, "".join(lines).encode(errors="backslashreplace"))


def painting_paths(
    names: list[str], caption_file: Path, folder: Path, sizes: tuple[int | None, ...]
) -> list[Path]:
    """Where each photo's painting goes. A square of one of `sizes` there is an earlier painting."""
    paths: dict[Path, str] = {}
    for name in names:
        path = folder / (Path(name).stem + ".png")
        photos = [Path(name).resolve(), (caption_file.parent / name).resolve()]
        is_foreign = path.exists() and open_photo(path).size not in [(side, side) for side in sizes]
        if is_foreign or path in paths or path.resolve() in photos:
            raise InputError(f"{caption_file}: the painting of {name} would overwrite {path}")
        paths[path] = name
    return list(paths)


def require_own_folder(folder: Path, mark: str) -> None:
    """A folder of results may be new, empty, or one that an earlier call left its `mark` in."""
    if folder.is_file():
        raise InputError(f"{folder}: this is a file, and --out needs a folder")
    ours = ("sheet.png", "references.jsonl", "captions-*.jsonl")
    if not (folder / mark).exists() and any(any(folder.glob(name)) for name in ours):
        raise InputError(
            f"{folder}: holds files that the results would replace; name another --out"
        )
