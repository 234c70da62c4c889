"""A run, and all that is read from or written to its folder: settings, weights, checkpoints and logs.

`python run_folder.py RUN DESTINATION` copies one in half precision and without checkpoints, as `pretrained/` is.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from config import Config
from console import RANK, WORLD_SIZE, InputError, Parser, choose_device, command, failing_as, note
from features import Backbone, Codebook, grid_backbone
from files import write, write_tensors
from gan import Generator
from model import Transformer
from phrases import Phrases
from text import Vocabulary

FORMAT = 1
SAVE_SECONDS = 60
SHIPPED = Path(__file__).parent / "pretrained"


@dataclass
class Run:
    folder: Path
    config: Config
    device: torch.device
    vocabulary: Vocabulary
    phrases: Phrases
    codebook: Codebook
    transformer: Transformer
    generator: Generator | None  # None until the GAN has been trained

    @cached_property
    def backbone(self) -> Backbone:
        """Loaded on first use, so that painting downloads nothing."""
        return grid_backbone(self.config, self.device)

    def require(self, task: str) -> None:
        if self.config.task not in (task, "both"):
            verb = "caption" if task == "i2t" else "paint"
            raise InputError(f"{self.folder}: trained with --task {self.config.task}, so it cannot {verb}")
        if task == "t2i" and self.generator is None:
            raise InputError(f"{self.folder}: no generator.safetensors yet; finish the run with train.py --resume")


def reading(path: Path) -> AbstractContextManager:
    """Whatever goes wrong in making sense of a run's file is told as that file's fault."""
    if not path.exists():
        raise InputError(f"{path}: missing; if training was interrupted, go on with train.py --resume")
    return failing_as(f"{path}: damaged, or not of this run ({{cause}})")


def read_tensors(path: Path) -> dict[str, Tensor]:
    tensors = load(path.read_bytes())
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def write_config(folder: Path, config: Config) -> None:
    write(folder / "config.json", json.dumps({"format": FORMAT, "settings": asdict(config)}, indent=2).encode() + b"\n")


def read_config(folder: Path) -> Config:
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder}: not a run folder (no config.json in it)")
    with reading(path := folder / "config.json"):
        saved = json.loads(path.read_bytes())
        if saved["format"] > FORMAT:
            raise InputError(f"{path}: format {saved['format']} is newer than this code's ({FORMAT}); update the code")
        return Config(**saved["settings"])


def save_run(run: Run, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """The Transformer goes last: once it is there, the folder can be loaded."""
    write_config(folder, run.config)
    write(folder / "vocabulary.json", json.dumps(run.vocabulary.spelling).encode())
    parts = {"phrases": {"triples": run.phrases.triples.int()}, "codebook": vars(run.codebook)}
    parts |= {"generator": run.generator.state_dict()} if run.generator else {}
    for name, tensors in (parts | {"transformer": run.transformer.state_dict()}).items():
        tensors = {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}
        write_tensors(folder / f"{name}.safetensors", tensors)


def load_run(folder: str | Path = SHIPPED, device: str | None = None) -> Run:
    """Open a run folder; by default the shipped model, on the best device here."""
    folder, where = Path(folder), choose_device(device)
    config = read_config(folder)
    with reading(path := folder / "vocabulary.json"):
        vocabulary = Vocabulary(json.loads(path.read_bytes()))
    with reading(path := folder / "phrases.safetensors"):
        phrases = Phrases(read_tensors(path)["triples"].long(), len(vocabulary.tokens))
    with reading(path := folder / "codebook.safetensors"):
        codebook = Codebook(**read_tensors(path))
    with reading(path := folder / "transformer.safetensors"):
        words, codes = (torch.zeros(len(rows), config.width) for rows in (vocabulary.tokens, codebook.centroids))
        transformer = Transformer(config, words, codes, codebook.centroids.shape[1] - codebook.patches.shape[1])
        transformer.load_state_dict(read_tensors(path))
    generator = None
    if (path := folder / "generator.safetensors").exists():
        with reading(path):
            generator = Generator(config, codes, codebook.patches).to(where).eval()
            generator.load_state_dict(read_tensors(path))
    return Run(folder, config, where, vocabulary, phrases, codebook, transformer.to(where).eval(), generator)


def newest_run(data: str | None = None) -> Path | None:
    folders = (f.parent for f in Path("runs").glob("*/config.json") if not data or read_config(f.parent).data == data)
    return max(folders, key=lambda folder: folder.stat().st_mtime, default=None)


def require_empty(folder: Path, advice: str) -> None:
    if folder.is_file():
        raise InputError(f"{folder}: this is a file, and a run needs a folder")
    if any(folder.glob("[!.]*")):
        raise InputError(f"{folder}: not empty, and a run is never overwritten; {advice}")


class Stage:
    """`for step in stage:` gives the steps still to do, and saves `parts` as it goes. Sampling loads `parts[name]`."""

    def __init__(self, run: Run, name: str, steps: int, **parts: nn.Module | Optimizer) -> None:
        self.folder, self.seed, self.name, self.parts = run.folder, run.config.seed, name, parts
        self.checkpoint = run.folder / f"{name}.checkpoint.safetensors"
        self.step, self.steps, self.log = 0, min(steps, run.config.steps or steps), ""
        self.recent: dict[str, list[float]] = defaultdict(list)
        if not self.checkpoint.exists():
            return
        with reading(self.checkpoint):
            states: dict[str, dict[int, dict[str, Tensor]]] = {part: defaultdict(dict) for part in parts}
            for path, tensor in read_tensors(self.checkpoint).items():
                part, index, key = path.split("/")
                states[part][int(index)][key] = tensor
            for part, holder in parts.items():
                optimizer = isinstance(holder, Optimizer)
                holder.load_state_dict(holder.state_dict() | {"state": states[part]} if optimizer else states[part][0])
            metadata = safe_open(self.checkpoint, "pt").metadata()
            self.step, self.log = int(metadata["step"]), metadata["log"]
        note(f"{name}: {self.step} of {self.steps} steps were already done")

    def __iter__(self) -> Iterator[int]:
        saved, todo = time.monotonic(), range(self.step, self.steps)
        for step in (bar := tqdm(todo, self.name, self.steps, initial=self.step, disable=RANK > 0, mininterval=1)):
            # Seeded by its number, a step does the same whether or not the run was interrupted.
            torch.manual_seed((self.seed + 1) * 1_000_003 + step * WORLD_SIZE + RANK)
            yield step
            self.step = step + 1
            if self.step % max(1, self.steps // 100) == 0 or self.step == self.steps:
                means = {name: round(sum(values) / len(values), 3) for name, values in self.recent.items()}
                self.log += json.dumps({"step": self.step, **means}) + "\n"
                self.recent.clear()
                bar.set_postfix(means, refresh=False)
            if self.step < self.steps and time.monotonic() - saved > SAVE_SECONDS:
                self.save()
                saved = time.monotonic()
        self.save()

    def total(self, losses: dict[str, Tensor]) -> Tensor:
        """Log the losses, and return their sum."""
        values = torch.stack([loss.float() for loss in losses.values()])
        means = values.detach() / WORLD_SIZE
        if WORLD_SIZE > 1:
            torch.distributed.all_reduce(means)  # so that every process stops if one of them must
        self.require_finite(f"the {' or '.join(losses)} loss", [means])
        for name, value in zip(losses, means.tolist(), strict=True):
            self.recent[name].append(value)
        return values.sum()

    def require_finite(self, what: str, tensors: list[Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            where = f"{self.folder}: {what} became NaN or infinite at {self.name} step {self.step}"
            raise InputError(f"{where}; the last good save is kept; try a lower learning rate")

    def save(self) -> None:
        tensors: dict[str, Tensor] = {}
        for part, holder in self.parts.items():
            groups = holder.state_dict()["state"] if isinstance(holder, Optimizer) else {0: holder.state_dict()}
            tensors |= {f"{part}/{i}/{key}": value for i, group in groups.items() for key, value in group.items()}
        self.require_finite("a weight", list(tensors.values()))
        if RANK == 0:
            write_tensors(self.checkpoint, tensors, {"step": str(self.step), "log": self.log})
            write_tensors(self.folder / f"{self.name}.safetensors", self.parts[self.name].state_dict())
            write(self.folder / f"{self.name}.log.jsonl", self.log.encode())


@command()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="the run to copy")
    parser.add_argument("destination", type=Path, help="a new folder")
    args = parser.parse_args()
    require_empty(args.destination, "name another folder")
    run = load_run(args.run, args.device)
    run.config = replace(run.config, data=Path(run.config.data).name, images="")  # others have other paths
    save_run(run, args.destination, torch.float16)
    print(f"{args.destination}: {sum(file.stat().st_size for file in args.destination.iterdir()) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
