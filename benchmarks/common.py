"""What the benchmarks share: training a run once, timing, and printing a table."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

from run_folder import Run, load_run

ROOT = Path(__file__).parent.parent


def trained(folder: Path, *flags: object) -> Run:
    """Train a run with these flags of train.py. A second call goes on from where the first stopped."""
    flags += ("--resume",) if (folder / "config.json").exists() else ()
    if not (folder / "figure.png").exists():  # the last thing that training writes
        command = [sys.executable, str(ROOT / "train.py"), "--out", str(folder), *map(str, flags)]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return load_run(folder, "cpu")


def tuned(run: Run, **settings: float) -> Run:
    """The same weights with other decoding settings."""
    return replace(run, config=replace(run.config, **settings))  # type: ignore[arg-type]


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
    print(
        "|",
        " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")
