"""Tensors on disk, which never hold a pickle, and a stage of training that can be resumed."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from support.devices import WORLD_SIZE
from support.files import RANK, InputError, write

_SAVE_SECONDS = 60  # the most work that a kill can lose


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: damaged ({error})") from None


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write(path, save(on_cpu, metadata))


def read_tensors(path: Path, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Read whole, and not mapped: Windows cannot replace a file that is still mapped."""
    with reading(path):
        tensors = load(path.read_bytes())
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}


def read_metadata(path: Path) -> dict[str, str]:
    with reading(path):
        return (safe_open(path, "pt").metadata() or {}) if path.exists() else {}


def load_weights(module: nn.Module, state: dict, source: Path | str, assign: bool = False) -> None:
    try:
        module.load_state_dict(state, assign=assign)
    except RuntimeError as error:  # torch's account of the names or shapes that differ
        raise InputError(f"{source}: {' '.join(str(error).split())[:300]}") from None


class Checkpoint:
    """A stage's step, log and `parts`, as they were last saved. Sampling loads `parts[name]`."""

    def __init__(self, folder: Path, name: str, parts: dict[str, nn.Module | Optimizer]) -> None:
        self.folder = folder
        self.name = name
        self.parts = parts
        self.path = folder / f"{name}.checkpoint.safetensors"
        metadata = read_metadata(self.path)
        self.step = int(metadata.get("step", 0))
        self.lines = metadata.get("log", "")
        self.recent: dict[str, list[Tensor]] = defaultdict(list)
        for loss, values in json.loads(metadata.get("recent", "{}")).items():
            self.recent[loss] = list(torch.tensor(values))
        self.saved_at = time.monotonic()
        if self.step:
            self._restore()

    def _restore(self) -> None:
        states: dict[str, dict] = {part: defaultdict(dict) for part in self.parts}
        for name, tensor in read_tensors(self.path).items():
            part, index, key = name.split("/")
            states[part][int(index)][key] = tensor
        for part, holder in self.parts.items():
            if isinstance(holder, Optimizer):
                holder.load_state_dict(holder.state_dict() | {"state": states[part]})
            else:
                load_weights(holder, states[part][0], self.path)
        self.save(self.step)  # a kill may have come between its files

    def steps_until(self, last: int) -> tqdm:
        """The steps still to take, counted from 1, with a progress bar."""
        todo = range(self.step + 1, last + 1)
        self.bar = tqdm(todo, self.name, last, initial=self.step, disable=RANK > 0, mininterval=1)
        return self.bar

    def record(self, losses: dict[str, Tensor]) -> None:
        """Losses are not read until they are logged, since a GPU would have to wait for that."""
        for name, loss in losses.items():
            self.recent[name].append(loss.detach().float())

    def log(self, step: int) -> None:
        """A line of each loss's mean since the last line."""
        means = {name: round(fmean(map(float, x)), 3) for name, x in self.recent.items()}
        self.recent.clear()
        self.lines += json.dumps({"step": step, **means}) + "\n"
        self.bar.set_postfix(means, refresh=False)

    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at > _SAVE_SECONDS

    def save(self, step: int) -> None:
        tensors: dict[str, Tensor] = {}
        for part, holder in self.parts.items():
            state = holder.state_dict()
            groups = state["state"] if isinstance(holder, Optimizer) else {0: state}
            for index, group in groups.items():
                tensors |= {f"{part}/{index}/{key}": value for key, value in group.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            advice = f"--resume --out {self.folder} from its last good save, at a lower rate"
            raise InputError(f"{self.folder}: the {self.name} diverged by step {step}; {advice}")
        if RANK == 0:
            recent = json.dumps({name: list(map(float, x)) for name, x in self.recent.items()})
            write_tensors(self.path, tensors, step=str(step), log=self.lines, recent=recent)
            weights = self.parts[self.name].state_dict()
            write_tensors(self.folder / f"{self.name}.safetensors", weights, step=str(step))
            write(self.folder / f"{self.name}.log.jsonl", self.lines.encode())
        self.saved_at = time.monotonic()


def step_seed(seed: int, step: int) -> int:
    """Seeded by its number, a step does the same whether or not the run was interrupted."""
    return (seed * WORLD_SIZE + RANK + 1) * 1_000_003 + step  # a prime above any number of steps
