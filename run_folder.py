"""A run is a folder: its settings and words as JSON, and its tensors as safetensors.

python run_folder.py RUN EXPORTED    copy one in half precision, without checkpoints or paths
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from config import CELLS, NAMED_WEIGHTS, Config

import torch
from torch import Tensor

from data import Vocabulary
from extras.siglip import SigLIP
from features import Backbone, Codebook, grid_backbone
from gan import Generator
from model import Transformer
from support.checkpoints import planned_steps, reading, saved_step
from support.console import InputError, Parser, command, command_line, failing_as, note, printable
from support.devices import choose_device
from support.fingerprints import FINGERPRINTS, read_fingerprints, write_fingerprints
from support.tensors import read_metadata, read_tensors, write_tensors
from support.writes import write

SHIPPED = Path(__file__).parent / "pretrained"
_FORMAT = 4
_LAST_LEGACY_FORMAT = 2  # up to which runs have another Transformer
_ONLY_IN_FORMAT_3 = (  # settings that none of its runs reads
    *("attention", "history", "spared_words", "standardise", "cell_masking", "cell_sharing"),
    *("fluency", "grounding", "composition", "format_1"),
)
# The settings that format 4 added, with the values at which they change nothing.
_ADDED_IN_FORMAT_4: dict = {
    "mirror": False,
    "history_ratio": 1.0,
    "caption_guidance": 0.0,
    "plain": False,
}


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
    untrained: bool = False  # the Transformer has not taken a step in this run
    decoder: Any = None  # a run with another Transformer brings its own mask-predict

    @cached_property
    def backbone(self) -> Backbone | SigLIP:
        """Loaded on first use, so that painting downloads nothing."""
        return grid_backbone(self.config, self.device, self.download_advice)

    @property
    def download_advice(self) -> str:
        if self.config.backbone == "siglip":
            return "--run pretrained/resnet is a lighter model, which does not need SigLIP"
        return "this run reads photos with it, so try again with a network"

    def require(self, task: str = "") -> None:
        """The run must have trained, and for this task if one is named."""
        if self.untrained:
            raise InputError(
                f"{self.folder}: untrained, since it stopped before its first checkpoint; "
                "go on with train.py --resume"
            )
        if task and self.config.task not in (task, "both"):
            verb = "caption" if task == "i2t" else "paint"
            raise InputError(
                f"{self.folder}: trained with --task {self.config.task}, so it cannot {verb}"
            )
        if task == "t2i" and self.generator is None:
            raise InputError(
                f"{self.folder}: no generator.safetensors yet; finish it with train.py --resume"
            )

    def note_progress(self) -> None:
        """A run that was stopped halfway opens, and must not pass for a finished one."""
        for name, steps in planned_steps(self.config).items():
            step = saved_step(self.folder, name)
            if step is not None and step < steps:
                note(f"{self.folder}: unfinished, its {name} stands at step {step} of {steps}")


def word_frequency(counts: Tensor) -> Tensor:
    """Each word's fraction of all, (V,). One use is added, so that none is impossible."""
    return (1 + counts.double()) / counts.sum().clamp(min=1)


# Settings


def write_config(folder: Path, config: Config) -> None:
    _write_saved(folder, {"format": _FORMAT, "settings": asdict(config)})


def _write_saved(folder: Path, saved: dict) -> None:
    write(folder / "config.json", json.dumps(saved, indent=2).encode() + b"\n")


def _read_saved(folder: Path) -> dict:
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(f"{folder}: not a run folder (no config.json in it)")
    with reading(path):
        saved = json.loads(path.read_bytes())
        if saved["format"] > _FORMAT:
            raise InputError(
                f"{path}: format {saved['format']} is newer than this code's ({_FORMAT}); "
                "update the code"
            )
        return {"format": saved["format"], "settings": dict(saved["settings"])}


def read_config(folder: Path) -> Config:
    """The settings of a run that today's code can go on training."""
    saved = _read_saved(folder)
    settings = saved["settings"]
    if saved["format"] <= _LAST_LEGACY_FORMAT:
        raise InputError(
            f"{folder}: a run of format {saved['format']} cannot be resumed; start today's model "
            f"from it with: {command_line('train', '--init', folder, *_data_flag(settings))}"
        )
    if saved["format"] == 3:
        settings = {name: x for name, x in settings.items() if name not in _ONLY_IN_FORMAT_3}
    return _as_config(folder, settings)


def _data_flag(settings: dict) -> list[str]:
    datasets = [settings.get("data", ""), *settings.get("more_data", ())]
    images = ["--images", settings["images"]] if settings.get("images") else []
    return ["--data", *datasets, *images] if datasets[0] else []


def _as_config(folder: Path, settings: dict) -> Config:
    path = folder / "config.json"
    unknown = sorted(settings.keys() - {entry.name for entry in fields(Config)})
    if unknown:
        raise InputError(
            f"{path}: this code does not know the setting {', '.join(unknown)}; "
            "put it back in config.py, or delete its line here to open the run without it"
        )
    with reading(path):
        config = Config(**_ADDED_IN_FORMAT_4 | settings)
        if config.weights not in NAMED_WEIGHTS:  # a file, which an exported run holds itself
            config = replace(config, weights=os.path.abspath(folder / config.weights))
        return replace(config, more_data=tuple(config.more_data))


# Saving and loading


def save_untrained(run: Run, seen: set[int]) -> None:
    """All of a new run's files. Training then replaces the two networks' weights as it goes."""
    folder = run.folder
    write_config(folder, run.config)
    words = {word: [word] for word in run.vocabulary.words}  # each is spelled in one token
    write(folder / "vocabulary.json", json.dumps(words).encode())
    write_tensors(folder / "phrases.safetensors", {"counts": run.counts})
    write_tensors(folder / "codebook.safetensors", vars(run.codebook))
    write_fingerprints(folder, seen)
    if run.generator:
        write_tensors(folder / "generator.safetensors", run.generator.state_dict(), {"step": "0"})
    # The Transformer goes last: once it is there, the folder can be loaded.
    marks = {"step": "0", "untrained": "yes"}
    write_tensors(folder / "transformer.safetensors", run.transformer.state_dict(), marks)


def has_begun(folder: Path) -> bool:
    return (folder / "transformer.safetensors").exists()


def find_run(folder: str | Path) -> Path:
    """`pretrained` names the shipped run from any working directory."""
    folder = Path(folder)
    if folder.parts[:1] == ("pretrained",) and not folder.exists():
        return SHIPPED.joinpath(*folder.parts[1:])
    return folder


def load_run(
    folder: str | Path = SHIPPED, device: str | None = None, *, to_train: bool = False
) -> Run:
    """Open a run folder; by default the shipped model, on the best device here."""
    folder = find_run(folder)
    where = choose_device(device)
    saved = _read_saved(folder)
    with reading(folder / "vocabulary.json"):
        words = dict(json.loads((folder / "vocabulary.json").read_bytes()))
    phrases, centroids, weights = (
        _read(folder / f"{name}.safetensors") for name in ("phrases", "codebook", "transformer")
    )
    with reading(folder / "codebook.safetensors"):
        codebook = Codebook(**centroids)

    decoder = None
    parts: Any
    with failing_as(f"{folder}: its files are damaged, or not all of one run ({{cause}})"):
        if saved["format"] > _LAST_LEGACY_FORMAT:
            config = read_config(folder)
            vocabulary = Vocabulary(words)
            counts = phrases["counts"].view(len(vocabulary.tokens))
            parts = vocabulary, counts, _transformer(config, len(counts), codebook, weights)
        else:
            from support.legacy import loading  # the one door to formats 1 and 2

            config = _as_config(folder, loading.settings(saved))
            *parts, decoder = loading.load(saved, config, words, phrases, weights)
            if to_train:
                config, *parts = loading.migrate(config, *parts)
                decoder = None
    vocabulary, counts, transformer = parts
    transformer.to(where).eval()

    # Where there is no mark, a layer norm's bias tells: it is zero only until the first step.
    is_marked = "untrained" in read_metadata(folder / "transformer.safetensors")
    untrained = is_marked or not transformer.norm_in.bias.any()
    generator = _generator(folder / "generator.safetensors", config, codebook, where)
    run = Run(folder, config, where, vocabulary, counts, codebook, transformer, generator)
    return replace(run, untrained=untrained, decoder=decoder)


def _read(path: Path) -> dict[str, Tensor]:
    with reading(path):
        return read_tensors(path)


def _transformer(
    config: Config, words: int, codebook: Codebook, weights: dict[str, Tensor]
) -> Transformer:
    """It is built from tensors that give only their shapes: the saved weights replace them."""
    image_tokens = CELLS + (config.backbone == "siglip")  # which has one for the whole photo
    feature_size = codebook.centroids.shape[1] - codebook.patches.shape[1]
    transformer = Transformer(
        config,
        words=torch.zeros(words, config.width),
        codes=torch.zeros(len(codebook.centroids), config.width),
        features=torch.zeros(1, image_tokens, feature_size),
        lengths=torch.zeros(config.length, dtype=torch.long),
    )
    transformer.load_state_dict(weights)
    return transformer


def _generator(
    path: Path, config: Config, codebook: Codebook, device: torch.device
) -> Generator | None:
    if not path.exists():
        return None
    with reading(path):
        codes = torch.zeros(len(codebook.centroids), config.width)
        generator = Generator(config, codes, codebook.patches)
        generator.load_state_dict(read_tensors(path))
    return generator.to(device).eval()


def seen_by(folder: Path) -> set[int]:
    """Fingerprints of all that the run and its ancestors have trained on."""
    seen: set[int] = set()
    lineage: list[Path] = []
    while folder not in lineage and (folder / "config.json").exists():
        lineage.append(folder)
        seen |= read_fingerprints(folder)
        if not (folder / FINGERPRINTS).exists():  # which would hold its ancestors' too
            parent = Path(_read_saved(folder)["settings"].get("init") or folder)
            if not parent.exists() and SHIPPED.name in parent.parts:  # of another installation
                parent = SHIPPED.joinpath(*parent.parts[parent.parts.index(SHIPPED.name) + 1 :])
            folder = parent
    return seen


def runs_in(folder: Path) -> list[Path]:
    """A folder of runs stands for them all, as those of several seeds do. A run, for itself."""
    inside = sorted(path.parent for path in folder.glob("*/config.json"))
    return [folder] if (folder / "config.json").exists() or not inside else inside


def newest_run(data: str = "") -> Path | None:
    """What in runs/ was last written to; with `data`, the last of that dataset."""
    written: dict[Path, float] = {}
    for folder in Path("runs").glob("*/"):
        for run in runs_in(folder):
            with suppress(InputError):  # a damaged run does not stand in the way of the others
                if data in ("", _read_saved(run)["settings"].get("data")):
                    written[folder] = max(written.get(folder, 0), run.stat().st_mtime)
    return max(written, key=lambda folder: written[folder], default=None)


def require_empty(folder: Path, advice: str) -> None:
    if folder.is_file():
        raise InputError(f"{folder}: this is a file, and a run needs a folder")
    if any(folder.glob("[!.]*")):
        raise InputError(f"{folder}: not empty, and a run is never overwritten; {advice}")


def export(folder: Path, destination: Path) -> None:
    """Others have other paths, so only their last names go with the run."""
    saved = _read_saved(folder)
    settings = saved["settings"]
    if settings["weights"] not in NAMED_WEIGHTS:  # the run cannot read photos without that file
        backbone = folder / settings["weights"]
        settings["weights"] = "backbone" + backbone.suffix
        write(destination / settings["weights"], backbone.read_bytes())
    settings["data"] = Path(settings["data"]).name
    settings["more_data"] = [Path(path).name for path in settings.get("more_data", ())]
    settings["images"] = ""
    settings["init"] = Path(settings.get("init", "")).name
    _write_saved(destination, saved)

    write_fingerprints(destination, seen_by(folder))
    for name in ("vocabulary.json", "phrases.safetensors"):
        write(destination / name, (folder / name).read_bytes())
    for name in ("codebook", "generator", "transformer"):
        path = folder / f"{name}.safetensors"
        if path.exists():
            step = saved_step(folder, name)
            marks = None if step is None else {"step": str(step)}
            write_tensors(destination / path.name, read_tensors(path, torch.float16), marks)


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="the run to copy")
    parser.add_argument("destination", type=Path, help="a new folder")
    args = parser.parse_args()
    require_empty(args.destination, "name another folder")
    run = load_run(args.run, args.device)
    run.require()
    run.note_progress()
    export(run.folder, args.destination)
    size = sum(file.stat().st_size for file in args.destination.iterdir())
    print(printable(f"{args.destination}: {size / 1e6:.1f} MB"))


if __name__ == "__main__":
    main()
