"""What the benchmarks share: training a run once, scoring it, timing, and printing a table."""

import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from config import PRESETS

import evaluate
import train
from extras.comparison import Result, compare
from run_folder import Run, load_run, read_config
from support.checkpoints import planned_steps, saved_step
from support.console import InputError, Parser
from support.flags import add_settings, given_settings
from support.readers.records import Photo
from support.tables import LABELS, as_text

Row = tuple[dict[str, Any], tuple]  # what is patched, and the flags that train.py gets
# The `laptop` preset, made to suit a run of a few minutes.
BRIEF = (
    *("--layers", 3, "--batch-size", 32, "--smoothing", 0.1, "--paint-temperature", 0.9),
    *("--history-ratio", 1, "--caption-temperature", 0, "--feature-dropout", 0),
)
NO_WAITING = {"sample.has_surer_rival": lambda _, __, masked: masked & ~masked}
SEEDS = (0, 1, 2)
_GIGABYTE = 2**30 if sys.platform == "darwin" else 2**20  # in the unit of the system's ru_maxrss


def trained(folder: Path, *flags: object) -> Run:
    """Run train.py with these flags, in this process. Called again, it goes on where it stopped."""
    arguments = [str(flag) for flag in flags]
    if (folder / "config.json").exists():
        _require_same_settings(folder, arguments)
        stages = planned_steps(read_config(folder))
        if all(saved_step(folder, name) == steps for name, steps in stages.items() if steps):
            return load_run(folder, "cpu")
        arguments.append("--resume")
    command = ["train.py", "--out", str(folder), *arguments]
    with patch("sys.argv", command), redirect_stdout(sys.stderr):  # which keeps the tables clean
        train.main()
    return load_run(folder, "cpu")


def trained_transformer(folder: Path, lender: Run, *flags: object) -> Run:
    """The Transformer alone. It borrows the visual tokens and the generator of `lender`."""
    skipped = {name: lambda *_: None for name in ("train.train_gan", "evaluate.report")}
    with patched(skipped | {"features.Codebook.fit": lambda *_: lender.codebook}):
        return replace(trained(folder, *flags), generator=lender.generator)


def scenes_runs(out: Path, seeds: Iterable[int] = SEEDS) -> list[Run]:
    """The README's run, for each seed."""
    return [trained(out / "both" / str(seed), "--task", "both", "--seed", seed) for seed in seeds]


def _require_same_settings(folder: Path, arguments: list[str]) -> None:
    parser = Parser("")
    add_settings(parser)
    args = parser.parse_args(arguments)
    wanted = given_settings(args)
    if not args.init:  # or else the other settings are its parent's
        preset = asdict(PRESETS[args.preset or ("laptop" if args.data else "scenes")])
        if args.data:  # a small dataset shortens the preset's schedules
            del preset["transformer_steps"], preset["gan_steps"]
        wanted = preset | wanted
    if args.seed:
        [wanted["seed"]] = args.seed
    saved = asdict(read_config(folder))
    for name, value in wanted.items():
        if saved[name] != value:
            raise InputError(
                f"{folder}: its {name} is {saved[name]!r}, and this benchmark's is {value!r}; "
                "move it away, or name another --out"
            )


@contextmanager
def patched(changes: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, change in changes.items():
            stack.enter_context(patch(name, change))
        yield


def tuned(run: Run, **settings: Any) -> Run:
    """The same weights with other decoding settings."""
    return replace(run, config=replace(run.config, **settings))


def score_table(runs: dict[str, Run], photos: list[Photo], keys: tuple[str, ...]) -> None:
    """A row for each run, as evaluate.py scores it."""
    result_table({name: [evaluate.measure(run, photos)] for name, run in runs.items()}, keys)


def result_table(results: dict[str, list[Result]], keys: tuple[str, ...]) -> None:
    """A row for each name's seeds. ± is half the 95% interval of its difference from the first."""
    records = compare(list(results.items()))
    header(f"{records[0]['images']} photos", *(LABELS[key] for key in keys))
    for record in records:
        row(record["run"], *(_cell(record, key) if key in record else "" for key in keys))


def _cell(record: dict, key: str) -> str:
    score = as_text(key, record[key])
    difference = record.get("differences", {}).get(key)
    if not difference or not difference["interval"]:
        return score
    low, high = difference["interval"]
    return f"{score} ± {as_text(key, (high - low) / 2)}"


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median time. With several repeats, one more goes first as a warm-up."""
    times = []
    for _ in range(repeats + (repeats > 1)):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times[-repeats:])


def peak_gigabytes(who: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(who).ru_maxrss / _GIGABYTE


def row(*cells: object) -> None:
    """A row of a Markdown table."""
    texts = [f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")
