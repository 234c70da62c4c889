"""A flag for each setting. This file is handed the settings, and imports none."""

import argparse
import math
import os
from dataclasses import Field, field, fields
from typing import Any

from console import note, number

_LARGEST = 2**31  # of any setting. Past it, PyTorch overflows in ways of its own

# The sections of --help. A newcomer needs only the first, which train.py's own flags join.
_SECTIONS = {
    "": "task data backbone init limit steps unlikelihood",
    "data and randomness": "images seed",
    "photos -> features -> visual tokens": "weights photo_size clusters pixel_weight colour_weight",
    "captions -> tokens": "bert words length",
    "the Transformer": """layers width heads seen_cells dropout feature_dropout smoothing
        transformer_steps paint_every prompt_captions batch_size accumulate optimizer
        learning_rate weight_decay""",
    "the GAN": """picture_size gan_width gan_view gan_steps gan_warmup gan_batch_size
        generator_rate discriminator_rate""",
    "decoding (the run's defaults for sample.py and evaluate.py)": """caption_steps order
        caption_temperature diversity paint_steps paint_temperature guidance""",
}


def setting(
    default: Any, help: str, low: float = 0, high: float = math.inf, choices: tuple | None = None
) -> Any:
    """A field of Config, with what its flag needs."""
    parse = str if isinstance(default, str) else number(type(default), low, min(high, _LARGEST))
    checks = {"type": parse, "choices": choices}
    return field(default=default, metadata={"help": help, "checks": checks})


def add_flags(
    presets: dict[str, Any], parser: argparse.ArgumentParser, names: tuple[str, ...] = ()
) -> None:
    """Add --preset, --random-weights, and a flag for each setting (or for those in `names`)."""
    entries = {entry.name: entry for entry in fields(presets["laptop"]) if entry.metadata}
    entries = {name: entries[name] for name in names or entries}
    sections = {title: parser.add_argument_group(title) if title else parser for title in _SECTIONS}
    for title, members in _SECTIONS.items():
        for name in members.split():
            if name in entries:
                entry = entries.pop(name)
                _add_flag(sections[title], entry, _help(entry, presets))
    for entry in entries.values():  # what is in no section is for older runs
        _add_flag(parser, entry, argparse.SUPPRESS)
    parser.add_argument(
        "--preset",
        choices=presets,
        help="sizes and schedules (default: scenes; with --data, laptop)",
    )
    sections["data and randomness"].add_argument(
        "--random-weights", action="store_true", help="download nothing (default: pretrained)"
    )


def _help(entry: Field, presets: dict[str, Any]) -> str:
    values = {name: getattr(preset, entry.name) for name, preset in presets.items()}
    default = ", ".join(f"{name} {value}" for name, value in values.items())
    if len(set(values.values())) == 1:
        default = str(values["laptop"]) or "none"
    return f"{entry.metadata['help']} (default: {default})"


def _add_flag(section: Any, entry: Field, help: str) -> None:
    options = entry.metadata["checks"]
    if entry.name == "data":
        options = options | {"nargs": "+", "action": _Datasets, "metavar": "PATH"}
    section.add_argument(flag_of(entry.name), help=help, **options)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Datasets(argparse.Action):
    """--data A B C, or --data A --data B C, sets `data` to A and `more_data` to (B, C)."""

    def __call__(self, parser: Any, args: Any, paths: Any, flag: Any = None) -> None:
        if args.data:
            paths = [args.data, *args.more_data, *paths]
        args.data = paths[0]
        args.more_data = tuple(os.path.abspath(path) for path in paths[1:])


def given_settings(args: argparse.Namespace, names: list[str], named_weights: tuple) -> dict:
    """The settings that the command line names. Paths are made absolute, to be found anywhere."""
    values = {name: getattr(args, name, None) for name in names}
    given = {name: value for name, value in values.items() if value is not None}
    paths = ["data", "images", "init"]
    if args.weights not in named_weights:
        paths.append("weights")
    for name in paths:
        if given.get(name):
            given[name] = os.path.abspath(given[name])
    if args.random_weights:
        for name in ("weights", "bert"):
            if given.get(name, "random") != "random":
                note(f"{flag_of(name)} has no effect with --random-weights")
        given |= {"weights": "random", "bert": "random"}
    return given
