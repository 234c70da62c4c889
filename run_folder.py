"""A run is a folder: its settings and words as JSON, and its tensors as safetensors.

python run_folder.py RUN EXPORTED    copy one in half precision, without checkpoints or paths
"""

import json
import os
import re
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from config import NAMED_WEIGHTS, Config
from data import Dataset, Photo, Vocabulary
from features import Backbone, Codebook, load_backbone, thumbnail
from gan import Generator
from model import Transformer
from support import devices, files, flags, photos
from support.checkpoints import load_weights, read_metadata, read_tensors, reading, write_tensors
from support.files import InputError

SHIPPED = Path(__file__).parent / "pretrained"
_FORMAT = 5


@dataclass
class Run:
    folder: Path
    config: Config
    device: torch.device
    vocabulary: Vocabulary
    counts: Tensor  # (V,), how often the training captions used each word
    codebook: Codebook
    transformer: Transformer
    generator: Generator | None  # None until the GAN has been trained

    @cached_property
    def backbone(self) -> Backbone:
        """Loaded on first use, so that painting downloads nothing."""
        return load_backbone(self.config, self.device)

    def read(self, image: Image.Image) -> Tensor:
        """A photo's features, (1, 64, F). In a batch, their rounding would depend on the others."""
        return self.backbone.grid(photos.to_pixels(image, self.config.side)[None])

    @property
    def word_frequency(self) -> Tensor:
        """Each word's share of all, (V,). One use is added, so that none is impossible."""
        return (1 + self.counts) / self.counts.sum().clamp(min=1)

    def require(self, task: str) -> None:
        if self.config.task not in (task, "both"):
            cannot = "cannot caption" if task == "i2t" else "cannot paint"
            raise InputError(f"{self.folder}: {cannot}, as it had --task {self.config.task}")
        if task == "t2i" and self.generator is None:
            raise InputError(f"{self.folder}: has no generator yet; go on with train.py --resume")


def save_untrained(run: Run) -> None:
    """A new run's files. Training then replaces the two networks' weights as it goes."""
    folder = run.folder
    words = {word: [word] for word in run.vocabulary.words}  # each is spelled in one token
    files.write(folder / "vocabulary.json", json.dumps(words).encode())
    write_tensors(folder / "phrases.safetensors", {"counts": run.counts})
    write_tensors(folder / "codebook.safetensors", vars(run.codebook))
    if run.generator:
        write_tensors(folder / "generator.safetensors", run.generator.state_dict(), step="0")
    # The Transformer goes last: once it is there, the folder can be opened.
    write_tensors(folder / "transformer.safetensors", run.transformer.state_dict(), step="0")


def load_run(
    folder: str | Path = SHIPPED, device: str | None = None, to_train: bool = False
) -> Run:
    """Open a trained run; by default the shipped model, on the best device here."""
    folder = find_run(folder)
    read_saved(folder)
    if steps_done(folder, "transformer") == 0:
        raise InputError(f"{folder}: no trained transformer.safetensors; try train.py --resume")
    run = open_run(folder, devices.choose_device(device), to_train)
    if progress := unfinished(run):
        files.note(progress)
    return run


def open_run(folder: Path, device: torch.device, to_train: bool = False) -> Run:
    """Formats 1 and 2 have another Transformer, which `to_train` turns into today's."""
    saved = read_saved(folder)
    config = read_config(folder)
    words = _read_json(folder / "vocabulary.json")
    phrases = read_tensors(folder / "phrases.safetensors")
    codebook = Codebook(**read_tensors(folder / "codebook.safetensors"))
    weights = read_tensors(folder / "transformer.safetensors")
    if saved["format"] >= 3:
        vocabulary, counts = Vocabulary(words), phrases["counts"]
        transformer = Transformer(config, len(vocabulary.tokens), len(codebook.centroids))
        load_weights(transformer, weights, folder / "transformer.safetensors")
    else:
        from support import legacy

        parts: Any = legacy.load(saved, config, words, phrases, weights, to_train)
        config, vocabulary, counts, transformer = parts

    generator = None
    if (path := folder / "generator.safetensors").exists():
        codes = torch.zeros(len(codebook.centroids), config.width)
        generator = Generator(config, codes, codebook.patches).to(device).eval()
        load_weights(generator, read_tensors(path), path)
    transformer.to(device).eval()
    return Run(folder, config, device, vocabulary, counts, codebook, transformer, generator)


def find_run(folder: str | Path) -> Path:
    """`pretrained` names the shipped run from any working directory."""
    folder = Path(folder)
    is_shipped = folder.parts[:1] == ("pretrained",) and not folder.exists()
    return SHIPPED.parent / folder if is_shipped else folder


def runs_in(folder: Path) -> list[Path]:
    """A folder of runs stands for them all, as those of several seeds do. A run, for itself."""
    inside = sorted(path.parent for path in folder.glob("*/config.json"))
    return [folder] if (folder / "config.json").exists() or not inside else inside


def steps_done(folder: Path, network: str) -> int | None:
    """None if the folder does not say, as an export of an older format does not."""
    if not (folder / f"{network}.safetensors").exists():
        return 0
    for name in (f"{network}.safetensors", f"{network}.checkpoint.safetensors"):
        if step := read_metadata(folder / name).get("step"):
            return int(step)
    # Where no file says, this bias does: it is zero only until the first step.
    bias = read_tensors(folder / f"{network}.safetensors").get("norm_in.bias", torch.ones(1))
    return None if bias.any() else 0


def unfinished(run: Run) -> str:
    for network, steps in run.config.stages.items():
        done = steps_done(run.folder, network)
        if done is not None and done < steps:
            return f"{run.folder}: unfinished, its {network} stands at step {done} of {steps}"
    return ""


# Settings


def write_config(folder: Path, config: Config, dataset: str) -> None:
    _write_saved(folder, {"format": _FORMAT, "settings": asdict(config), "dataset": dataset})


def _write_saved(folder: Path, saved: dict) -> None:
    files.write(folder / "config.json", json.dumps(saved, indent=2).encode() + b"\n")


def _read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def read_saved(folder: Path) -> dict:
    path = folder / "config.json"
    if not path.is_file():
        first = runs_in(folder)[0]
        advice = f"; name one of its runs, such as {first}" if first != folder else ""
        raise InputError(f"{folder}: not a run, as it has no config.json{advice}")
    saved = _read_json(path)
    if not isinstance(saved, dict) or "settings" not in saved:
        raise InputError(f"{path}: not the settings of a run")
    if saved.get("format") not in range(1, _FORMAT + 1):
        raise InputError(f"{path}: format {saved.get('format')} is unknown; update the code")
    return saved


_RETIRED = {  # settings of formats 1 to 4
    *("attention", "history", "spared_words", "standardise", "cell_masking", "cell_sharing"),
    *("fluency", "grounding", "composition", "format_1"),
    *("mirror", "order", "diversity", "caption_guidance"),
}
_BEFORE = {  # what those runs did before a setting came to be
    **{"more_data": (), "colour_weight": 1.0, "optimizer": "adamw", "gan_view": 0},
    **{"close_up": 0.0, "history_ratio": 1.0, "plain": False},
}


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    saved = read_saved(folder)
    settings = saved["settings"]
    if saved["format"] < _FORMAT:
        kept = {name: value for name, value in settings.items() if name not in _RETIRED}
        settings = _BEFORE | {"views": 2 if settings.get("mirror") else 1} | kept
    defaults = asdict(Config())
    if unknown := ", ".join(sorted(settings.keys() - defaults.keys())):
        advice = "put it back in config.py, or delete its line here"
        raise InputError(f"{path}: this code does not know the setting {unknown}; {advice}")
    for name in sorted(defaults.keys() - settings.keys()):
        files.note_once(f"{path}: lacks the setting {name}, which is taken as {defaults[name]}")
    settings = defaults | settings
    if settings["weights"] not in NAMED_WEIGHTS:  # a file, which an exported run holds itself
        settings["weights"] = os.path.abspath(folder / settings["weights"])
    return Config(**settings | {"more_data": tuple(settings["more_data"])})


# What a run has trained on


def dataset_digest(dataset: Dataset) -> str:
    """It changes with any photo, caption or split."""
    rows = [[s, p.digest, _digest(p.captions)] for s in dataset for p in dataset[s]]
    return _digest(sorted(rows))


def saved_dataset_digest(folder: Path) -> str:
    rows = _recorded(folder)
    return _digest(sorted(rows)) if rows else read_saved(folder).get("dataset", "")


def _digest(values: list) -> str:
    return files.digest(json.dumps(values).encode())


def _recorded(folder: Path) -> list[list[str]]:
    """Formats 2 to 4 listed each photo's split and digests."""
    record = _read_json(folder / "dataset.json") if (folder / "dataset.json").exists() else {}
    return [[row["split"], row["picture"], row["captions"]] for row in record.values()]


class Seen:
    """The photos that some runs and their ancestors trained on, none of which may be scored.

    A photo is known by its bytes, or else by one of its captions together with its thumbnail.
    """

    def __init__(self, *folders: Path) -> None:
        self.digests: set[int] = set()
        self.thumbnails: dict[int, set[bytes]] = {}  # by a caption's digest
        for folder in folders:
            self._read(folder)

    def _read(self, folder: Path) -> None:
        if (path := folder / "fingerprints.safetensors").exists():
            stored = {name: tensor.tolist() for name, tensor in read_tensors(path).items()}
            self.digests.update(stored["seen"])
            rows = zip(stored.get("captions", []), stored.get("thumbnails", []), strict=True)
            for caption, small in rows:
                self.thumbnails.setdefault(caption, set()).add(bytes(small))
        elif (folder / "config.json").exists():  # then its parent's are in the parent's folder
            self.digests.update(_number(row[1]) for row in _recorded(folder) if row[0] == "train")
            parent = read_saved(folder)["settings"].get("init")
            if parent and Path(parent).resolve() != folder.resolve():
                self._read(find_run(parent))
        else:
            files.note_once(f"{folder}: a parent that is gone, so its photos may pass for unseen")

    def add(self, photo: Photo, small: Tensor) -> None:
        self.digests.add(_number(photo.digest))
        thumbnails = self.thumbnails.setdefault(_of_captions(photo.captions[:1]), set())
        thumbnails.add(bytes(small.flatten().tolist()))

    def has(self, photo: Photo, image: Image.Image) -> bool:
        # Runs of format 4 kept a digest of each set of several captions too.
        if {_number(photo.digest), _of_captions(photo.captions)} & self.digests:
            return True
        rows = [row for c in photo.captions for row in self.thumbnails.get(_of_captions([c]), ())]
        known = torch.tensor(np.frombuffer(b"".join(rows), np.uint8)).view(-1, 1, 3, 4, 4)
        own = thumbnail(image).int()
        distances = (known - torch.stack([own, own.flip(2)])).abs().amax((2, 3, 4))
        return bool((distances <= 8).any())  # levels. Copies lie within that, and others past 20

    def save(self, folder: Path) -> None:
        rows = [(text, row) for text, rows in self.thumbnails.items() for row in sorted(rows)]
        tensors = {
            "seen": torch.tensor(sorted(self.digests), dtype=torch.long),
            "captions": torch.tensor([text for text, _ in rows], dtype=torch.long),
            "thumbnails": torch.tensor([list(row) for _, row in rows], dtype=torch.uint8),
        }
        write_tensors(folder / "fingerprints.safetensors", tensors)


def _number(digest: str) -> int:
    return int.from_bytes(bytes.fromhex(digest)[:8], signed=True)


def _of_captions(captions: list[str]) -> int:
    """The same whatever the captions' order, case, spacing and punctuation."""
    letters = {re.sub(r"[\W_]", "", caption.casefold()) for caption in captions}
    return _number(files.digest("\n".join(sorted(letters)).encode()))


def export(folder: Path, destination: Path) -> None:
    """Others have other paths, so only their last names go with the run."""
    if destination.is_file() or any(destination.glob("*")):
        raise InputError(f"{destination}: not empty, and a run is never overwritten")
    saved = read_saved(folder)
    settings = saved["settings"]
    if settings["weights"] not in NAMED_WEIGHTS:  # the run cannot read photos without that file
        backbone = folder / settings["weights"]
        settings["weights"] = "backbone" + backbone.suffix
        files.write(destination / settings["weights"], backbone.read_bytes())
    settings |= {name: Path(settings.get(name, "")).name for name in ("data", "init")}
    settings["more_data"] = [Path(path).name for path in settings.get("more_data", ())]
    settings["images"] = ""
    _write_saved(destination, saved)

    Seen(folder).save(destination)
    for name in ("vocabulary.json", "phrases.safetensors"):
        files.write(destination / name, (folder / name).read_bytes())
    for name in ("codebook", "generator", "transformer"):
        if (path := folder / f"{name}.safetensors").exists():
            done = steps_done(folder, name)
            metadata = {} if done is None else {"step": str(done)}
            write_tensors(destination / path.name, read_tensors(path, torch.half), **metadata)


@files.command()
def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("run", type=Path, help="the run to copy")
    parser.add_argument("destination", type=Path, help="a new folder")
    args = parser.parse_args()
    export(load_run(args.run, "cpu").folder, args.destination)
    print(files.printable(args.destination))


if __name__ == "__main__":
    main()
