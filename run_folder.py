"""A run: everything that sampling needs but the backbone's weights, and the folder that holds it.

To copy a run in half precision and without its checkpoints, as `pretrained/` is:

    python run_folder.py RUN DESTINATION
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from config import Config
from console import InputError, Parser, choose_device, command
from features import Backbone, Codebook, grid_backbone
from files import write, write_tensors
from gan import Generator
from model import Transformer
from pairs import WordPairs
from text import Vocabulary

FORMAT = 1
SHIPPED = Path(__file__).parent / "pretrained"


@dataclass
class Run:
    folder: Path
    config: Config
    device: torch.device
    vocabulary: Vocabulary
    pairs: WordPairs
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


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Whatever goes wrong in making sense of a run's file is told as that file's fault."""
    try:
        yield path
    except FileNotFoundError:
        raise InputError(f"{path}: missing; if training was interrupted, go on with train.py --resume") from None
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:100]
        raise InputError(f"{path}: damaged, or not of this run ({type(error).__name__}: {cause})") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    tensors = load(path.read_bytes())
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def write_config(folder: Path, config: Config) -> None:
    write(folder / "config.json", json.dumps({"format": FORMAT, "settings": asdict(config)}, indent=2).encode() + b"\n")


def read_config(folder: Path) -> Config:
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder}: not a run folder (no config.json in it)")
    with reading(folder / "config.json") as path:
        saved = json.loads(path.read_bytes())
        if saved["format"] > FORMAT:
            raise InputError(f"{path}: format {saved['format']} is newer than this code's ({FORMAT}); update the code")
        return Config(**saved["settings"])


def save_run(run: Run, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """The Transformer goes last: once it is there, the folder can be loaded."""
    write_config(folder, run.config)
    write(folder / "vocabulary.json", json.dumps(run.vocabulary.spelling).encode())
    parts = {"pairs": {"counts": run.pairs.counts.int()}, "codebook": vars(run.codebook)}
    if run.generator:
        parts["generator"] = run.generator.state_dict()
    for name, tensors in (parts | {"transformer": run.transformer.state_dict()}).items():
        tensors = {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}
        write_tensors(folder / f"{name}.safetensors", tensors)


def load_run(folder: str | Path = SHIPPED, device: str | None = None) -> Run:
    """Open a run folder; by default the shipped model, on the best device here."""
    folder, where = Path(folder), choose_device(device)
    config = read_config(folder)
    with reading(folder / "vocabulary.json") as path:
        vocabulary = Vocabulary(json.loads(path.read_bytes()))
    with reading(folder / "pairs.safetensors") as path:
        pairs = WordPairs(read_tensors(path)["counts"].long())
    with reading(folder / "codebook.safetensors") as path:
        codebook = Codebook(**read_tensors(path))
    with reading(folder / "transformer.safetensors") as path:
        state = read_tensors(path)
        words, codes = (torch.zeros(len(rows), config.width) for rows in (vocabulary.tokens, codebook.centroids))
        transformer = Transformer(config, words, codes, codebook.feature_size)
        transformer.load_state_dict(state)
    generator = None
    if (folder / "generator.safetensors").exists():
        with reading(folder / "generator.safetensors") as path:
            generator = Generator(config, codes, codebook.patches).to(where).eval()
            generator.load_state_dict(read_tensors(path))
    return Run(folder, config, where, vocabulary, pairs, codebook, transformer.to(where).eval(), generator)


def newest_run(pattern: str = "*") -> Path | None:
    configs = Path("runs").glob(f"{pattern}/config.json")
    return max((file.parent for file in configs), key=lambda folder: folder.stat().st_mtime, default=None)


def require_empty(folder: Path, advice: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file, and a run needs a folder")
    if folder.exists() and any(not file.name.startswith(".") for file in folder.iterdir()):
        raise InputError(f"{folder}: not empty, and a run is never overwritten; {advice}")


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
