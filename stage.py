"""The bookkeeping of a training stage: progress, the log, checkpoints, and resuming from them."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from console import RANK, WORLD_SIZE, InputError, note
from files import write, write_tensors
from run_folder import read_tensors, reading

SAVE_SECONDS = 60


class Stage:
    """`for step in stage:` gives the steps that are still to do, and saves as it goes.

    `parts` are the networks and optimizers to checkpoint. `parts[name]` is the one that sampling loads.
    """

    def __init__(self, folder: Path, name: str, steps: int, seed: int, parts: dict[str, nn.Module | Optimizer]) -> None:
        self.folder, self.name, self.steps, self.seed, self.parts = folder, name, steps, seed, parts
        self.checkpoint = folder / f"{name}.checkpoint.safetensors"
        self.step = 0
        self.history: list[dict[str, float]] = []
        self.recent: dict[str, list[float]] = defaultdict(list)
        if self.checkpoint.exists():
            self.load()
            note(f"{name}: {self.step} of {steps} steps were already done")

    def __iter__(self) -> Iterator[int]:
        saved = time.monotonic()
        with tqdm(desc=self.name, initial=self.step, total=self.steps, disable=RANK > 0, mininterval=1) as bar:
            while self.step < self.steps:
                # Seeded by its number, a step does the same whether or not the run was interrupted.
                torch.manual_seed((self.seed + 1) * 1_000_003 + self.step * WORLD_SIZE + RANK)
                yield self.step
                self.step += 1
                bar.update()
                if self.step % max(1, self.steps // 100) == 0 or self.step == self.steps:
                    means = {name: round(sum(values) / len(values), 4) for name, values in self.recent.items()}
                    self.history.append({"step": self.step, **means})
                    self.recent.clear()
                    bar.set_postfix({name: f"{mean:.2f}" for name, mean in means.items()}, refresh=False)
                if self.step < self.steps and time.monotonic() - saved > SAVE_SECONDS:
                    self.save()
                    saved = time.monotonic()
        self.save()

    def log(self, losses: dict[str, Tensor]) -> None:
        values = torch.stack(list(losses.values())).detach().float()
        if WORLD_SIZE > 1:
            dist.all_reduce(values)  # so that every process stops if one of them must
        for name, value in zip(losses, values.tolist(), strict=True):
            if not math.isfinite(value):
                raise self.diverged(f"the {name} loss")
            self.recent[name].append(value / WORLD_SIZE)

    def diverged(self, what: str) -> InputError:
        return InputError(
            f"{self.folder}: {what} became NaN or infinite at {self.name} step {self.step}; "
            "the last good save is kept; try a lower learning rate"
        )

    def save(self) -> None:
        if RANK > 0:
            return
        tensors = {}
        for part, holder in self.parts.items():
            state = holder.state_dict()
            if isinstance(holder, Optimizer):
                state = {f"{i}/{key}": value for i, slots in state["state"].items() for key, value in slots.items()}
            tensors |= {f"{part}/{key}": value for key, value in state.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise self.diverged("a weight")
        write_tensors(self.checkpoint, tensors, {"step": str(self.step), "history": json.dumps(self.history)})
        write_tensors(self.folder / f"{self.name}.safetensors", self.parts[self.name].state_dict())
        write(self.folder / f"{self.name}.log.jsonl", "".join(json.dumps(row) + "\n" for row in self.history).encode())

    def load(self) -> None:
        with reading(self.checkpoint) as path:
            tensors, metadata = read_tensors(path), safe_open(path, "pt").metadata()
            self.step, self.history = int(metadata["step"]), json.loads(metadata["history"])
            for part, holder in self.parts.items():
                state = {key.split("/", 1)[1]: value for key, value in tensors.items() if key.startswith(f"{part}/")}
                if isinstance(holder, Optimizer):
                    slots: dict[int, dict[str, Tensor]] = defaultdict(dict)
                    for key, value in state.items():
                        index, slot = key.split("/")
                        slots[int(index)][slot] = value
                    holder.load_state_dict(holder.state_dict() | {"state": slots})
                else:
                    holder.load_state_dict(state)
