"""The bookkeeping of a training stage: progress, the log, checkpoints, and resuming from them."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from console import RANK, WORLD_SIZE, InputError, note
from files import write, write_tensors
from run_folder import Run, read_tensors, reading

SAVE_SECONDS = 60


class Stage:
    """`for step in stage:` gives the steps still to do, and saves `parts` as it goes. Sampling loads `parts[name]`."""

    def __init__(self, run: Run, name: str, steps: int, **parts: nn.Module | Optimizer) -> None:
        self.folder, self.seed, self.name, self.parts = run.folder, run.config.seed, name, parts
        self.checkpoint = run.folder / f"{name}.checkpoint.safetensors"
        self.step, self.steps, self.log = 0, min(steps, run.config.steps or steps), ""
        self.recent: dict[str, list[float]] = defaultdict(list)
        if self.checkpoint.exists():
            self.load()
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

    def load(self) -> None:
        with reading(path := self.checkpoint):
            states: dict[str, dict[int, dict[str, Tensor]]] = {part: defaultdict(dict) for part in self.parts}
            for name, tensor in read_tensors(path).items():
                part, index, key = name.split("/")
                states[part][int(index)][key] = tensor
            for part, holder in self.parts.items():
                optimizer = isinstance(holder, Optimizer)
                holder.load_state_dict(holder.state_dict() | {"state": states[part]} if optimizer else states[part][0])
            metadata = safe_open(path, "pt").metadata()
            self.step, self.log = int(metadata["step"]), metadata["log"]
