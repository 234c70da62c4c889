"""How training ends: a figure, the scores, an example, and what to try next."""

import sys
from dataclasses import replace
from pathlib import Path

from torch import Tensor

import figures
from cli.evaluate_output import print_table
from comparison import Result, compare
from config import CAPTIONS
from console import printable, shell_line
from files import open_photo, to_image, write_image
from run_folder import Run, load_run

_SUGGESTED_PROMPTS = 3  # enough to paint most of a scene, in a command that fits a line or two


def example_captions(run: Run, result: Result) -> list[str]:
    """The first photo's: the run's own, or the true ones if it writes none."""
    return result.captions[0] if result.captions else _true_captions(run, result)


def _true_captions(run: Run, result: Result) -> list[str]:
    return [" ".join(run.vocabulary.split(text)) for text in result.photos[0].captions[:CAPTIONS]]


def save_figure(run: Run, result: Result, picture: Tensor | None) -> None:
    photo = open_photo(result.photos[0].path)
    painting = None if picture is None else to_image(picture)
    figure = figures.paper_figure(photo, example_captions(run, result), painting)
    curves = [figures.curves(log) for log in sorted(run.folder.glob("*.log.jsonl"))]
    write_image(run.folder / "figure.png", figures.row([figure, *curves]))


def parent_of(run: Run) -> Run | None:
    """The weights that fine-tuning began from, to be decoded and scored just as `run` is."""
    if not run.config.init or not Path(run.config.init, "config.json").exists():
        return None
    parent = load_run(run.config.init, str(run.device))
    task = run.config.task if parent.config.task == "both" else parent.config.task
    parent.config = replace(run.config, task=task if parent.generator else "i2t")
    return parent


def print_report(run: Run, result: Result, before: Result | None, kind: str) -> None:
    results = [result]
    if before:
        results = [replace(before, name="before"), replace(result, name="after")]
    print(printable(f"Saved {run.folder}. Its scores on {kind} photos:"))
    print_table(compare(results))

    whose = "Its" if result.captions else "The"
    lines = ["", f"{whose} captions for {result.photos[0].path}:"]
    lines += [f"  {text}" for text in example_captions(run, result)]
    lines += ["", f"Look at {run.folder / 'figure.png'}, then try:"]
    lines += [f"  {shell_line(words)}" for words in _commands_to_try(run, result)]
    print(*map(printable, lines), sep="\n")


def _commands_to_try(run: Run, result: Result) -> list[list[str]]:
    installed = "thousand-words" in Path(sys.argv[0]).name
    script = ["thousand-words-sample"] if installed else ["python", "sample.py"]
    script += ["--run", str(run.folder)]
    commands = []
    if run.config.task != "t2i":
        commands.append([*script, "--image", str(result.photos[0].path)])
    if run.config.task != "i2t":
        prompts = _true_captions(run, result)[:_SUGGESTED_PROMPTS]
        commands.append([*script, "--text", *prompts, "--out", "painting.png"])
    return commands
