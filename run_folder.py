"""A run: everything that sampling needs but the backbone's weights, and the folder that holds it.

`python run_folder.py RUN DESTINATION` copies one in half precision and without checkpoints, as `pretrained/` is.
"""

import json
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor

from config import Config
from console import InputError, Parser, choose_device, command, failing_as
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
    parts = {"pairs": {"counts": run.pairs.counts.int()}, "codebook": vars(run.codebook)}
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
    with reading(path := folder / "pairs.safetensors"):
        pairs = WordPairs(read_tensors(path)["counts"].long())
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
    return Run(folder, config, where, vocabulary, pairs, codebook, transformer.to(where).eval(), generator)


def newest_run(pattern: str = "*") -> Path | None:
    folders = (file.parent for file in Path("runs").glob(f"{pattern}/config.json"))
    return max(folders, key=lambda folder: folder.stat().st_mtime, default=None)


def require_empty(folder: Path, advice: str) -> None:
    if folder.is_file():
        raise InputError(f"{folder}: this is a file, and a run needs a folder")
    if any(folder.glob("[!.]*")):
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
