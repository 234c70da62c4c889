"""A run, and all that is read from or written to its folder: settings, weights and checkpoints.

`python run_folder.py RUN DESTINATION` copies one in half precision and without checkpoints, as
`pretrained/` is.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from borrowed.siglip import SigLIP
from config import CELLS, NAMED_WEIGHTS, Config, by_format
from console import (
    RANK,
    WORLD_SIZE,
    InputError,
    Parser,
    choose_device,
    command,
    failing_as,
    note,
    printable,
)
from features import Backbone, Codebook, grid_backbone
from files import write, write_tensors
from gan import Generator
from model import UnifiedTransformer
from older import loading as older
from text import Vocabulary

FORMAT = 3
SAVE_SECONDS = 60
SHIPPED = Path(__file__).parent / "pretrained"
_LOG_LINES = 100  # in a stage's log, however long the stage
_SEED_STRIDE = 1_000_003  # a prime above any number of steps, so that runs share no step's seed


@dataclass
class WordCounts:
    """How often the training captions used each word. Older runs count phrases of three."""

    counts: Tensor  # (V,)

    @cached_property
    def frequency(self) -> np.ndarray:
        """Each word's share of all, (V,). One use is added, so that none is impossible."""
        return ((1 + self.counts.double()) / self.counts.sum().clamp(min=1)).numpy()


@dataclass
class Run:
    folder: Path
    config: Config
    device: torch.device
    vocabulary: Vocabulary
    phrases: WordCounts
    codebook: Codebook
    transformer: UnifiedTransformer
    generator: Generator | None  # None until the GAN has been trained
    untrained: bool = False  # the Transformer has not taken a step in this run

    def __post_init__(self) -> None:
        if isinstance(self.transformer, older.Transformer):  # a program may build one from a preset
            self.config = replace(self.config, unified=False)

    @cached_property
    def backbone(self) -> Backbone | SigLIP:
        """Loaded on first use, so that painting downloads nothing."""
        return grid_backbone(self.config, self.device, self.download_advice)

    @property
    def download_advice(self) -> str:
        if self.config.backbone == "siglip":
            return "--run pretrained/resnet is a lighter model, which does not need SigLIP"
        return "this run reads photos with it, so try again with a network"

    def require(self, task: str) -> None:
        self.require_trained()
        if self.config.task not in (task, "both"):
            verb = "caption" if task == "i2t" else "paint"
            raise InputError(
                f"{self.folder}: trained with --task {self.config.task}, so it cannot {verb}"
            )
        if task == "t2i" and self.generator is None:
            raise InputError(
                f"{self.folder}: no generator.safetensors yet; finish it with train.py --resume"
            )

    def require_trained(self) -> None:
        if self.untrained:
            raise InputError(
                f"{self.folder}: untrained, since it stopped before its first checkpoint; "
                "go on with train.py --resume"
            )


def reading(path: Path) -> AbstractContextManager:
    """Whatever goes wrong in making sense of a run's file is told as that file's fault."""
    if not path.exists():
        raise InputError(f"{path}: missing; if training was stopped, go on with train.py --resume")
    return failing_as(f"{path}: damaged, or not of this run ({{cause}})")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read whole, and not mapped: Windows cannot replace a file that is still mapped."""
    return _as_type(load(path.read_bytes()), torch.float32)


def _as_type(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def write_config(folder: Path, config: Config) -> None:
    settings = asdict(config)
    del settings["unified"]  # the format says it
    format = older.FORMAT if config.is_older else FORMAT
    text = json.dumps({"format": format, "settings": settings}, indent=2)
    write(folder / "config.json", text.encode() + b"\n")


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(f"{folder}: not a run folder (no config.json in it)")
    with reading(path):
        saved = json.loads(path.read_bytes())
        if saved["format"] > FORMAT:
            raise InputError(
                f"{path}: format {saved['format']} is newer than this code's ({FORMAT}); "
                "update the code"
            )
        config = Config(**saved["settings"], unified=saved["format"] > older.FORMAT)
        if saved["format"] == 1:  # for the settings that it lacks, Config's defaults are right
            config = replace(config, format_1=True)
        if config.weights not in NAMED_WEIGHTS:  # a file, which an exported run holds itself
            config = replace(config, weights=os.path.abspath(folder / config.weights))
        return replace(config, more_data=tuple(config.more_data))


def save_run(run: Run, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    write_config(folder, run.config)
    write(folder / "vocabulary.json", json.dumps(run.vocabulary.spelling).encode())
    write_tensors(folder / "phrases.safetensors", _phrase_tensors(run))
    write_tensors(folder / "codebook.safetensors", _as_type(vars(run.codebook), dtype))
    if run.generator:
        write_tensors(folder / "generator.safetensors", _as_type(run.generator.state_dict(), dtype))
    # The Transformer goes last: once it is there, the folder can be loaded.
    weights = {name: x.to(dtype) for name, x in run.transformer.state_dict().items()}
    mark = {"untrained": "yes"} if run.untrained else None
    write_tensors(folder / "transformer.safetensors", weights, mark)


def _phrase_tensors(run: Run) -> dict[str, Tensor]:
    return {"counts": run.phrases.counts}


def _read_phrases(config: Config, saved: dict[str, Tensor], words: int) -> WordCounts:
    return WordCounts(saved["counts"].view(words))


def _empty_transformer(
    config: Config, words: Tensor, codes: Tensor, feature_size: int
) -> UnifiedTransformer:
    tokens = CELLS + (config.backbone == "siglip")  # which has one for the whole photo
    features = torch.zeros(1, tokens, feature_size)
    lengths = torch.zeros(config.length, dtype=torch.long)
    return UnifiedTransformer(config, words, codes, features, lengths)


def find_run(folder: str | Path) -> Path:
    """`pretrained` names the shipped run from any working directory."""
    folder = Path(folder)
    if folder.parts[:1] == ("pretrained",) and not folder.exists():
        return SHIPPED.joinpath(*folder.parts[1:])
    return folder


def load_run(folder: str | Path = SHIPPED, device: str | None = None) -> Run:
    """Open a run folder; by default the shipped model, on the best device here."""
    folder = find_run(folder)
    where = choose_device(device)
    config = read_config(folder)

    path = folder / "vocabulary.json"
    with reading(path):
        vocabulary = Vocabulary(json.loads(path.read_bytes()), config.format_1)
    path = folder / "phrases.safetensors"
    with reading(path):
        phrases = _read_phrases(config, read_tensors(path), len(vocabulary.tokens))
    path = folder / "codebook.safetensors"
    with reading(path):
        codebook = Codebook(**read_tensors(path))
        feature_size = codebook.centroids.shape[1] - codebook.patches.shape[1]

    # These give only their shapes: the saved weights replace them.
    words = torch.zeros(len(vocabulary.tokens), config.width)
    codes = torch.zeros(len(codebook.centroids), config.width)
    path = folder / "transformer.safetensors"
    with reading(path):
        transformer = _empty_transformer(config, words, codes, feature_size)
        transformer.load_state_dict(read_tensors(path))
        # Format 1 has no mark, but a layer norm's bias is zero only until the first step.
        untrained = "untrained" in read_metadata(path) or not transformer.norm_in.bias.any()
    transformer.to(where).eval()

    generator = None
    path = folder / "generator.safetensors"
    if path.exists():
        with reading(path):
            generator = Generator(config, codes, codebook.patches).to(where).eval()
            generator.load_state_dict(read_tensors(path))
    return Run(
        folder, config, where, vocabulary, phrases, codebook, transformer, generator, untrained
    )


def newest_run(data: str | None = None) -> Path | None:
    """The run in runs/ that was last written to; with `data`, the last one of that dataset."""
    datasets = {}
    for path in Path("runs").glob("*/config.json"):
        with suppress(InputError):  # a damaged run does not stand in the way of the others
            datasets[path.parent] = read_config(path.parent).data
    folders = [folder for folder in datasets if not data or datasets[folder] == data]
    return max(folders, key=lambda folder: folder.stat().st_mtime, default=None)


def has_begun(folder: Path) -> bool:
    return (folder / "transformer.safetensors").exists()


def require_empty(folder: Path, advice: str) -> None:
    if folder.is_file():
        raise InputError(f"{folder}: this is a file, and a run needs a folder")
    if any(folder.glob("[!.]*")):
        raise InputError(f"{folder}: not empty, and a run is never overwritten; {advice}")


def require_checkpoints(folder: Path) -> None:
    """Without its checkpoint a stage would begin at step 0, and replace the trained weights."""
    run = load_run(folder, "cpu")
    is_parents = run.config.init and not (folder / "generator.log.jsonl").exists()
    trained = {"transformer": not run.untrained, "generator": run.generator and not is_parents}
    for name in trained:
        if trained[name] and not (folder / f"{name}.checkpoint.safetensors").exists():
            raise InputError(
                f"{folder}: trained, and has no {name}.checkpoint.safetensors to go on from; "
                f"to train it further, use --init {folder}"
            )


class Checkpoint:
    """The state of one stage of training: its step, its log, and `parts`.

    `parts[name]` is the network that sampling loads.
    """

    def __init__(self, run: Run, name: str, steps: int, **parts: nn.Module | Optimizer) -> None:
        self.folder = run.folder
        self.name = name
        self.parts = parts
        self.checkpoint = run.folder / f"{name}.checkpoint.safetensors"
        self.step = 0
        self.steps = min(steps, run.config.steps or steps)
        self.log = ""
        self.recent: dict[str, list[float]] = defaultdict(list)
        self.saved_at = time.monotonic()

    def restore(self) -> None:
        """Put the parts back as they were last saved, if they ever were."""
        if not self.checkpoint.exists():
            return
        with reading(self.checkpoint):
            states: dict[str, dict] = {part: defaultdict(dict) for part in self.parts}
            for path, tensor in read_tensors(self.checkpoint).items():
                part, index, key = path.split("/")
                states[part][int(index)][key] = tensor
            for part, holder in self.parts.items():
                if isinstance(holder, Optimizer):
                    holder.load_state_dict(holder.state_dict() | {"state": states[part]})
                else:
                    holder.load_state_dict(states[part][0])
            metadata = read_metadata(self.checkpoint)
            self.step = int(metadata["step"])
            self.log = metadata["log"]
        note(f"{self.name}: {self.step} of {self.steps} steps were already done")
        self.save_weights()  # a kill may have come between the checkpoint and these

    def steps_left(self) -> tqdm:
        todo = range(self.step, self.steps)
        self.bar = tqdm(
            todo, self.name, self.steps, initial=self.step, disable=RANK > 0, mininterval=1
        )
        return self.bar

    def record(self, losses: dict[str, Tensor]) -> None:
        """Keep the losses for the log. One that is not finite stops the run."""
        means = torch.stack([loss.detach().float() for loss in losses.values()]) / WORLD_SIZE
        if WORLD_SIZE > 1:
            torch.distributed.all_reduce(means)  # so that every process stops if one of them must
        self.require_finite(f"the {' or '.join(losses)} loss", [means])
        for name, value in zip(losses, means.tolist(), strict=True):
            self.recent[name].append(value)

    def end_step(self) -> None:
        """Count the step. Now and then, and after the last one, log and save."""
        self.step += 1
        is_last = self.step == self.steps
        if is_last or self.step % max(1, self.steps // _LOG_LINES) == 0:
            means = {name: round(sum(x) / len(x), 3) for name, x in self.recent.items()}
            self.log += json.dumps({"step": self.step, **means}) + "\n"
            self.recent.clear()
            self.bar.set_postfix(means, refresh=False)
        if is_last or time.monotonic() - self.saved_at > SAVE_SECONDS:
            self.save()

    def require_finite(self, what: str, tensors: list[Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise InputError(
                f"{self.folder}: {what} became NaN or infinite at {self.name} step {self.step}; "
                "the last good save is kept; try a lower learning rate"
            )

    def save(self) -> None:
        tensors: dict[str, Tensor] = {}
        for part, holder in self.parts.items():
            state = holder.state_dict()
            groups = state["state"] if isinstance(holder, Optimizer) else {0: state}
            for index, group in groups.items():
                tensors |= {f"{part}/{index}/{key}": value for key, value in group.items()}
        self.require_finite("a weight", list(tensors.values()))
        if RANK == 0:
            write_tensors(self.checkpoint, tensors, {"step": str(self.step), "log": self.log})
        self.save_weights()
        self.saved_at = time.monotonic()

    def save_weights(self) -> None:
        if RANK == 0:
            weights = self.parts[self.name].state_dict()
            write_tensors(self.folder / f"{self.name}.safetensors", weights)
            write(self.folder / f"{self.name}.log.jsonl", self.log.encode())


def seed_step(seed: int, step: int) -> None:
    """Seeded by its number, a step does the same whether or not the run was interrupted."""
    torch.manual_seed((seed + 1) * _SEED_STRIDE + step * WORLD_SIZE + RANK)


def _export(run: Run, destination: Path) -> None:
    """Others have other paths, so only their last names go with the run."""
    run.require_trained()
    config = run.config
    if Path(config.weights).is_absolute():  # the run cannot read photos without that file
        copy = "backbone" + Path(config.weights).suffix
        write(destination / copy, Path(config.weights).read_bytes())
        config = replace(config, weights=copy)
    config = replace(
        config,
        data=Path(config.data).name,
        more_data=tuple(Path(path).name for path in config.more_data),
        images="",
        init=Path(config.init).name,
    )
    save_run(replace(run, config=config), destination, torch.float16)


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="the run to copy")
    parser.add_argument("destination", type=Path, help="a new folder")
    args = parser.parse_args()
    require_empty(args.destination, "name another folder")
    _export(load_run(args.run, args.device), args.destination)
    size = sum(file.stat().st_size for file in args.destination.iterdir())
    print(printable(f"{args.destination}: {size / 1e6:.1f} MB"))


# ---- Runs of formats 1 and 2, and a class that release 0.1 offered here. ----

_phrase_tensors = by_format(_phrase_tensors, older.phrase_tensors)
_read_phrases = by_format(_read_phrases, older.read_phrases)
_empty_transformer = by_format(_empty_transformer, older.Transformer)


class Stage(Checkpoint):
    """Release 0.1's checkpoint, which restores, seeds and saves by itself."""

    def __init__(self, run: Run, name: str, steps: int, **parts: nn.Module | Optimizer) -> None:
        super().__init__(run, name, steps, **parts)
        self.seed = run.config.seed
        self.restore()

    def __iter__(self) -> Iterator[int]:
        for step in self.steps_left():
            seed_step(self.seed, step)
            yield step
            self.end_step()

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        self.record(losses)
        return torch.stack([loss.float() for loss in losses.values()]).sum()


if __name__ == "__main__":
    main()
