"""The decoding flags, which sample.py and evaluate.py share."""

import argparse
from dataclasses import replace

from cli.settings import flag_of
from config import MOST_STEPS, PLAIN, Config
from console import note, number
from older.settings import AIDS


def add_decoding_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("decoding (the defaults are the run's)").add_argument
    amount = number(float, 0, 100)  # far past where captions turn to nonsense
    add("--plain", action="store_true", help="the paper's arg-max, with no guidance or penalty")
    add("--steps", type=number(int, 1, MOST_STEPS), metavar="K", help="mask-predict steps")
    add("--order", choices=("confidence", "left"), help="which words are settled first")
    add("--temperature", type=amount, help="randomness; 0 takes the arg-max")
    add("--seed", type=number(int), default=0, help="seed of the randomness (default: 0)")
    add("--diversity", type=amount, help="how far used words are avoided; 2 is wild")
    add("--guidance", type=amount, help="how hard painting follows the prompt")
    for name in AIDS:
        add(flag_of(name), type=amount, help=argparse.SUPPRESS)


def with_decoding_flags(config: Config, args: argparse.Namespace, task: str) -> Config:
    """--steps and --temperature are for the directions of `task`. A flag overrules --plain."""
    flags = {name: getattr(args, name) for name in ("order", "diversity", "guidance", *AIDS)}
    if task != "t2i":
        flags |= {"caption_steps": args.steps, "caption_temperature": args.temperature}
    if task != "i2t":
        flags |= {"paint_steps": args.steps, "paint_temperature": args.temperature}
    given = {name: value for name, value in flags.items() if value is not None}
    return replace(config, **(PLAIN | given if args.plain else given))


def note_older_aids(config: Config, given: dict) -> None:
    """For train.py, where the aids are settings to save."""
    for name in AIDS:
        if name in given and not config.is_older:
            note(f"{flag_of(name)} has no effect: it is an aid for runs of releases 0.1 and 0.2")
