"""The flags that the commands share. Each setting of `Config` is one, with no list kept by hand."""

import argparse
from collections.abc import Callable
from dataclasses import Field, fields, replace
from typing import Any, NoReturn

from config import PLAIN, PRESETS, Config
from support.files import InputError

SETTINGS = {entry.name: entry for entry in fields(Config) if entry.name != "more_data"}
DECODING = list(SETTINGS)[list(SETTINGS).index("caption_steps") :]


class Parser(argparse.ArgumentParser):
    """An argument parser that has --device, and whose errors are one line."""

    def __init__(self, description: str | None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter)
        self.add_argument("--device", help="cpu, cuda or mps (default: the best one here)")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def number(kind: type, low: float = 0, high: float = 2**31) -> Callable[[str], float]:
    """An argparse type for a number from `low` to `high`."""

    def parse(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is out of range ({low} to {high})")
        return kind(text)

    parse.__name__ = kind.__name__  # argparse quotes it: "invalid int value"
    return parse


def options(setting: Field, **more: Any) -> dict[str, Any]:
    """What `add_argument` needs for a setting."""
    kind = type(setting.default)
    values = {name: getattr(preset, setting.name) for name, preset in PRESETS.items()}
    others = [f"{name} {value}" for name, value in values.items() if value != setting.default]
    default = "; ".join([str(setting.default) or "none", *others])
    help = f"{setting.metadata.get('help', '')} (default: {default})"
    if kind is bool:
        return {"help": help, "action": argparse.BooleanOptionalAction}
    bounds = {name: x for name, x in setting.metadata.items() if name in ("low", "high")}
    parse = str if kind is str else number(kind, **bounds)
    return {"help": help, "type": parse, "choices": setting.metadata.get("choices") or None, **more}


def add_decoding(parser: Parser, **more: Any) -> None:
    add = parser.add_argument_group("decoding (a run's own settings replace these defaults)")
    add.add_argument("--seed", type=number(int), default=0, help="of the noise (default: 0)")
    for short in ("steps", "temperature"):
        help = f"--caption-{short} or --paint-{short}, or both"
        add.add_argument(flag(short), **options(SETTINGS[f"paint_{short}"], help=help, **more))
    for name in DECODING:
        add.add_argument(flag(name), **options(SETTINGS[name], **more))


def given(values: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: values[name] for name in names if values.get(name) is not None}


def with_settings(config: Config, settings: dict[str, Any]) -> Config:
    """--plain stands for several settings, which their own flags overrule."""
    return replace(config, **PLAIN | settings if settings.get("plain") else settings)


def with_decoding(config: Config, args: dict[str, Any]) -> Config:
    """--steps and --temperature are for both directions, unless one has a flag of its own."""
    shared = {f"{a}_{b}": args[b] for a in ("caption", "paint") for b in ("steps", "temperature")}
    return with_settings(config, given(shared, DECODING) | given(args, DECODING))
