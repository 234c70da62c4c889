"""What the benchmarks share: training a run once, scoring it, timing, and printing a table."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

import comparison
import evaluate
import metrics
import train
from config import PLAIN, Config, add_settings, chosen_settings
from console import InputError, Parser
from data import Photo, load_dataset
from run_folder import Run, load_run, read_config

Row = tuple[dict[str, Any], dict[str, Any]]  # what is patched, and which settings change
ROOT = Path(__file__).parent.parent
_HOTTEST = 2.0  # no useful caption is sampled above this temperature
_HALVINGS = 6  # of the range of temperatures, which finds one to within 0.03


def trained(folder: Path, *flags: object) -> Run:
    """Train a run with these flags of train.py. A second call goes on where the first stopped."""
    arguments = [str(flag) for flag in flags]
    if (folder / "config.json").exists():
        _require_same_settings(folder, arguments)
        arguments.append("--resume")
    if not (folder / "figure.png").exists():  # the last thing that training writes
        command = [sys.executable, str(ROOT / "train.py"), "--out", str(folder), *arguments]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return load_run(folder, "cpu")


def _require_same_settings(folder: Path, arguments: list[str]) -> None:
    parser = Parser("")
    add_settings(parser)
    preset, given = chosen_settings(parser.parse_args(arguments))
    wanted = asdict(preset) | given
    if "data" in given:  # a small dataset shortens the preset's schedules
        for name in {"transformer_steps", "gan_steps"} - set(given):
            del wanted[name]
    saved = asdict(read_config(folder))
    for name, value in wanted.items():
        if saved[name] != value:
            raise InputError(
                f"{folder}: its {name} is {saved[name]!r}, and this benchmark's is {value!r}; "
                "move it away, or name another --out"
            )


def trained_transformer(out: Path, name: str, config: Config, device: torch.device) -> Run:
    """The Transformer alone, in this process. A second call goes on where the first stopped."""
    folder = out / name.replace(" ", "-").replace("'", "")
    run, examples, val = train.prepare(folder, config, load_dataset(config), device)
    train.train_transformer(run, examples, val)
    return run


@contextmanager
def patched(changes: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, change in changes.items():
            stack.enter_context(patch(name, change))
        yield


def tuned(run: Run, **settings: Any) -> Run:
    """The same weights with other decoding settings."""
    return replace(run, config=replace(run.config, **settings))


def plain_captioner(run: Run) -> Run:
    return tuned(run, task="i2t", **PLAIN)


def as_diverse(baseline: Run, method: Run, photos: list[Photo]) -> Run:
    """The baseline, sampled at the temperature that gives it the method's Div-2 on `photos`."""

    def div2(run: Run) -> float:
        return float(evaluate.evaluate(run, photos)["div2"])

    goal = div2(method)
    low = 0.0
    high = _HOTTEST
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if div2(tuned(baseline, caption_temperature=middle)) < goal:
            low = middle
        else:
            high = middle
    return tuned(baseline, caption_temperature=round((low + high) / 2, 2))


def score_table(runs: dict[str, Run], photos: list[Photo], keys: tuple[str, ...]) -> list[dict]:
    """A row for each run, as evaluate.py scores it."""
    results = {name: evaluate.measure(run, photos) for name, run in runs.items()}
    result_table(results, keys)
    return [result.scores for result in results.values()]


def result_table(results: dict[str, comparison.Result], keys: tuple[str, ...]) -> None:
    """± is on a score's difference from the first row."""
    first = next(iter(results.values()))
    header(f"{len(first.photos)} photos", *(metrics.LABELS[key] for key in keys))
    for name, result in results.items():
        intervals = {} if result is first else comparison.intervals(first, result)
        cells = []
        for key in keys:
            cell = metrics.as_text(key, result.scores.get(key, ""))
            if key in intervals:
                low, high = intervals[key]
                cell += f" ± {metrics.as_text(key, (high - low) / 2)}"
            cells.append(cell)
        row(name, *cells)


def captioning_steps(config: Config) -> int:
    """Those of a run of both directions: the equal budget for a run that only captions."""
    return config.transformer_steps - config.transformer_steps // config.paint_every


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median time. With several repeats, one more goes first as a warm-up."""
    times = []
    for _ in range(repeats + (repeats > 1)):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times[-repeats:])


def peak_gigabytes(who: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(who).ru_maxrss / (2**30 if os.uname().sysname == "Darwin" else 2**20)


def row(*cells: object) -> None:
    """A row of a Markdown table."""
    texts = [f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")
