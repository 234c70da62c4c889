"""Settings as flags: all of them for train.py, and those of decoding for the other commands."""

import argparse
import math
import os
from dataclasses import Field, fields, replace

from config import MOST_STEPS, NAMED_WEIGHTS, PLAIN, PRESETS, Config

from run_folder import Run
from support.console import flag_of, note, number

_LARGEST = 2**31  # of any setting. Past it, PyTorch overflows in ways of its own
_MOST_RANDOM = 100  # of a temperature or a penalty: far past where captions turn to nonsense
# The sections of --help, each by its first setting. A newcomer needs only those before them.
_SECTIONS = {
    "backbone": "photos -> features -> visual tokens",
    "bert": "captions -> tokens",
    "layers": "the Transformer",
    "picture_size": "the GAN",
    "caption_steps": "decoding (the run's defaults for sample.py and evaluate.py)",
}
CAPTION_FLAGS = ("history_ratio", "order", "diversity", "caption_guidance")
_SEVERAL = {"data": "PATH", "seed": "SEED"}


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--preset", choices=PRESETS, help="sizes and steps (default: scenes; with --data, laptop)")
    add("--random-weights", action="store_true", help="download nothing (default: pretrained)")
    for entry in fields(Config):
        if entry.name in _SECTIONS:
            add = parser.add_argument_group(_SECTIONS[entry.name]).add_argument
        if entry.metadata:
            add(flag_of(entry.name), help=_help(entry), **_options(entry))


def _help(entry: Field) -> str:
    values = {name: getattr(preset, entry.name) for name, preset in PRESETS.items()}
    default = ", ".join(f"{name} {value}" for name, value in values.items())
    if len(set(values.values())) == 1:
        default = str(entry.default) or "none"
    return f"{entry.metadata['help']} (default: {default})"


def _options(entry: Field) -> dict:
    kind = type(entry.default)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    low = entry.metadata.get("low", 0)
    high = min(entry.metadata.get("high", math.inf), _LARGEST)
    options: dict = {"type": str if kind is str else number(kind, low, high)}
    if entry.name in _SEVERAL:
        return options | {"nargs": "+", "action": "extend", "metavar": _SEVERAL[entry.name]}
    return options | {"choices": entry.metadata["choices"] or None}


def given_settings(args: argparse.Namespace) -> dict:
    """The settings that the command line names, but for --seed. Paths are made absolute."""
    names = [entry.name for entry in fields(Config) if entry.metadata and entry.name != "seed"]
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if args.data:
        first, *more = map(os.path.abspath, args.data)
        given |= {"data": first, "more_data": tuple(more)}
    for name in ("images", "init", *(() if args.weights in NAMED_WEIGHTS else ("weights",))):
        if given.get(name):
            given[name] = os.path.abspath(given[name])
    if args.random_weights:
        for name in ("weights", "bert"):
            if given.get(name, "random") != "random":
                note(f"{flag_of(name)} has no effect with --random-weights")
            given[name] = "random"
    return given


def add_decoding_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("decoding (the defaults are the run's)").add_argument
    amount = number(float, 0, _MOST_RANDOM)
    add("--plain", action="store_true", help="the paper's arg-max, with no guidance or penalty")
    add("--steps", type=number(int, 1, MOST_STEPS), metavar="K", help="mask-predict steps")
    add("--history-ratio", type=number(float, 0, 1), help="of them, that sample and see history")
    add("--order", choices=("confidence", "left"), help="which words are unmasked first")
    add("--temperature", type=amount, help="randomness; 0 takes the arg-max")
    add("--seed", type=number(int), help="seed of the randomness (default: 0)")
    add("--diversity", type=amount, help="how far used words are avoided; 2 is wild")
    add("--guidance", type=amount, help="how hard painting follows the prompt")
    add("--caption-guidance", type=amount, help="how hard captioning follows the photo")


def with_decoding_flags(config: Config, args: argparse.Namespace, task: str) -> Config:
    """--steps and --temperature are for the directions of `task`. A flag overrules --plain."""
    flags = {name: getattr(args, name) for name in (*CAPTION_FLAGS, "guidance")}
    if task != "t2i":
        flags |= {"caption_steps": args.steps, "caption_temperature": args.temperature}
    if task != "i2t":
        flags |= {"paint_steps": args.steps, "paint_temperature": args.temperature}
    given = {name: value for name, value in flags.items() if value is not None}
    return replace(config, **(PLAIN | given if args.plain else given))


def unread_decoding_flags(runs: list[Run], captions: bool, paints: bool) -> list[str]:
    unread = [] if captions else list(CAPTION_FLAGS)
    if captions and all(run.decoder for run in runs):  # whose mask-predict has neither
        unread += ["history_ratio", "caption_guidance"]
    if not paints:
        unread.append("guidance")
        if not any(run.config.caption_temperature or run.config.diversity for run in runs):
            unread.append("seed")
    return unread
