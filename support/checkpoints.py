"""A stage of training on disk: its log, its weights, and all that resuming it needs."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from config import Config

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from support.console import RANK, WORLD_SIZE, InputError, failing_as, note
from support.tensors import read_metadata, read_tensors, write_tensors
from support.writes import write

_SAVE_SECONDS = 60  # the most work that a kill can lose
_LOG_LINES = 100  # in a stage's log, however long the stage
_SEED_STRIDE = 1_000_003  # a prime above any number of steps, so that runs share no step's seed


def reading(path: Path) -> AbstractContextManager:
    """Whatever goes wrong in making sense of a run's file is told as that file's fault."""
    if not path.exists():
        raise InputError(f"{path}: missing; if training was stopped, go on with train.py --resume")
    return failing_as(f"{path}: damaged, or not of this run ({{cause}})")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One training at a time. The system holds the lock, so a killed one leaves none behind."""
    from filelock import FileLock, Timeout  # a slow import

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        message = f"{folder}: another training is writing here; name another --out"
        raise InputError(message) from None
    with held:
        for leftover in folder.glob(".*.partial"):  # of a write that was killed
            leftover.unlink()
        yield


def planned_steps(config: Config) -> dict[str, int]:
    """The steps of each stage, by the name of the network that it trains."""
    gan_steps = 0 if config.task == "i2t" else config.gan_steps
    stages = {"transformer": config.transformer_steps, "generator": gan_steps}
    return {name: min(steps, config.steps or steps) for name, steps in stages.items()}


def saved_step(folder: Path, name: str) -> int | None:
    """The step at which a network's weights were saved. None if nothing in the folder says."""
    if not (folder / f"{name}.safetensors").exists():
        return 0
    for path in (folder / f"{name}.safetensors", folder / f"{name}.checkpoint.safetensors"):
        with failing_as(f"{path}: damaged ({{cause}})"):
            metadata = read_metadata(path) if path.exists() else {}
            if "step" in metadata:
                return int(metadata["step"])
    return None


class Checkpoint:
    """A stage's step, log and `parts`, as they were last saved. Sampling loads `parts[name]`."""

    def __init__(
        self, folder: Path, config: Config, name: str, parts: dict[str, nn.Module | Optimizer]
    ) -> None:
        self.folder = folder
        self.seed = config.seed
        self.name = name
        self.parts = parts
        self.path = folder / f"{name}.checkpoint.safetensors"
        self.step = 0
        self.steps = planned_steps(config)[name]
        self.log = ""
        self.recent: dict[str, list[float]] = defaultdict(list)
        self.saved_at = time.monotonic()
        if self.path.exists():
            self._restore()

    def _restore(self) -> None:
        with reading(self.path):
            states: dict[str, dict] = {part: defaultdict(dict) for part in self.parts}
            for path, tensor in read_tensors(self.path).items():
                part, index, key = path.split("/")
                states[part][int(index)][key] = tensor
            for part, holder in self.parts.items():
                if isinstance(holder, Optimizer):
                    holder.load_state_dict(holder.state_dict() | {"state": states[part]})
                else:
                    holder.load_state_dict(states[part][0])
            metadata = read_metadata(self.path)
            self.step = int(metadata["step"])
            self.log = metadata["log"]
        note(f"{self.name}: {self.step} of {self.steps} steps were already done")
        if saved_step(self.folder, self.name) != self.step:  # a kill came between the two files
            self._save_weights()

    def steps_left(self) -> Iterator[int]:
        """Seeded by its number, a step does the same whether or not the run was interrupted.

        Now and then, and after the last step, the losses are logged and the parts are saved.
        """
        todo = range(self.step, self.steps)
        bar = tqdm(todo, self.name, self.steps, initial=self.step, disable=RANK > 0, mininterval=1)
        for step in bar:
            torch.manual_seed((self.seed + 1) * _SEED_STRIDE + step * WORLD_SIZE + RANK)
            yield step
            self.step += 1
            is_last = self.step == self.steps
            if is_last or self.step % max(1, self.steps // _LOG_LINES) == 0:
                self.log += self._log_line(self.step)
                bar.set_postfix(self._means(), refresh=False)
                self.recent.clear()
            if is_last or time.monotonic() - self.saved_at > _SAVE_SECONDS:
                self._save()

    def record(self, losses: dict[str, Tensor]) -> None:
        """Keep the losses for the log. One that is not finite stops the run."""
        means = torch.stack([loss.detach().float() for loss in losses.values()]) / WORLD_SIZE
        if WORLD_SIZE > 1:
            torch.distributed.all_reduce(means)  # so that every process stops if one of them must
        self._require_finite(f"the {' or '.join(losses)} loss", [means])
        for name, value in zip(losses, means.tolist(), strict=True):
            self.recent[name].append(value)

    def _means(self) -> dict[str, float]:
        return {name: round(sum(x) / len(x), 3) for name, x in self.recent.items()}

    def _log_line(self, step: int) -> str:
        return json.dumps({"step": step, **self._means()}) + "\n"

    def write_log(self, with_this_step: bool = False) -> None:
        log = self.log + (self._log_line(self.step + 1) if with_this_step else "")
        write(self.folder / f"{self.name}.log.jsonl", log.encode())

    def _require_finite(self, what: str, tensors: list[Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise InputError(
                f"{self.folder}: {what} became NaN or infinite at {self.name} step {self.step}; "
                "the last good save is kept; try a lower learning rate"
            )

    def _save(self) -> None:
        tensors: dict[str, Tensor] = {}
        for part, holder in self.parts.items():
            state = holder.state_dict()
            groups = state["state"] if isinstance(holder, Optimizer) else {0: state}
            for index, group in groups.items():
                tensors |= {f"{part}/{index}/{key}": value for key, value in group.items()}
        self._require_finite("a weight", list(tensors.values()))
        if RANK == 0:
            write_tensors(self.path, tensors, {"step": str(self.step), "log": self.log})
        self._save_weights()
        self.saved_at = time.monotonic()

    def _save_weights(self) -> None:
        if RANK == 0:
            self.write_log()
            weights = self.parts[self.name].state_dict()
            path = self.folder / f"{self.name}.safetensors"
            write_tensors(path, weights, {"step": str(self.step)})
