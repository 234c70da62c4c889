"""Write down a release's public names and flags, for test_surface.py to hold today's code to.

    python tests/surface/snapshot.py CHECKOUT_OF_96a16c5 > tests/surface/0.1.json
    python tests/surface/snapshot.py CHECKOUT_OF_8d54d77 > tests/surface/0.2.json

A module's names are those that it defines or lists in `__all__`, and those that it takes from
another of the project's if the release's tests or docs use them from there. Of `benchmarks/`, only
what the tests import counts.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

# ---- Describing what is there. The test does the same to today's code. ----


def plain(value, root):
    """A constant as JSON holds it. A type or another object, which has no such form, is `...`."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, re.Pattern):
        # Which characters are marks depends on the Unicode version, and so on Python's.
        pattern = re.sub(r"(?:[^\0-\x7f]-?)+", "...", value.pattern)
        return {"pattern": pattern, "flags": value.flags}
    if isinstance(value, Path):
        return (value.relative_to(root) if value.is_absolute() else value).as_posix()
    if isinstance(value, dict):
        return {str(key): plain(each, root) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, list | tuple):
        return [plain(each, root) for each in value]
    if isinstance(value, range) or type(value).__name__ == "Tensor":
        return repr(value)
    return "..."


def parameters(function, root):
    """A signature as it is written: ["run", "n=5", "*", "seed=0"]."""
    written = []
    for parameter in inspect.signature(function).parameters.values():
        kind = parameter.kind
        if kind == parameter.KEYWORD_ONLY and not any(each[0] == "*" for each in written):
            written.append("*")
        text = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(kind, "")
        text += parameter.name
        if parameter.default is not parameter.empty:
            text += f"={plain(parameter.default, root)!r}"
        if kind == parameter.POSITIONAL_ONLY:
            written = [*written[:-1], text, "/"]
        else:
            written.append(text)
    return written


class _Parsing(Exception):
    """Stops a command when its parser is complete."""


def flags(command):
    """Each flag's nargs, choices and whether it is required. Positionals go by their places."""

    def stop(parser, *_, **__):
        raise _Parsing(parser)

    try:
        with patch.object(argparse.ArgumentParser, "parse_args", stop):
            import_module(command).main()
    except _Parsing as parsing:
        actions = parsing.args[0]._actions
    positionals = [action for action in actions if not action.option_strings]
    found = {}
    for action in actions:
        entry = {"nargs": 1 if action.nargs is None else action.nargs}
        if action.choices:
            entry["choices"] = list(action.choices)
        if action.required:
            entry["required"] = True
        for flag in action.option_strings or [f"positional {positionals.index(action) + 1}"]:
            found[flag] = entry
    return found


# ---- Choosing what is public. ----


def is_ours(thing, root):
    file = getattr(sys.modules.get(thing.__module__), "__file__", None)
    return bool(file) and Path(file).is_relative_to(root)


def describe(name, thing, root):
    """The entries of one name: its own, and for a class those of its public members."""
    if inspect.isfunction(inspect.unwrap(thing)):
        return {name: {"call": parameters(thing, root)}}
    if not (type(thing) is type and is_ours(thing, root)):
        return {name: {"value": plain(thing, root)}}
    members = {key for base in thing.__mro__ if is_ours(base, root) for key in vars(base)}
    entry = {"class": [base.__name__ for base in thing.__mro__ if not is_ours(base, root)][0]}
    if "__init__" in members:
        entry["call"] = parameters(thing, root)
    if dataclasses.is_dataclass(thing):
        entry["fields"] = [field.name for field in dataclasses.fields(thing)]
    entries = {name: entry}
    for key in sorted(members - set(entry.get("fields", []))):
        if not key.startswith("_") or key in ("__call__", "__iter__", "__len__", "__getitem__"):
            entries |= describe(f"{name}.{key}", getattr(thing, key), root)
    return entries


def used_names(root):
    """Every (module, name) that the release's tests and docs import or spell as module.name."""
    used = set()
    for pattern in ("tests/*.py", "README.md", "docs/*.md", "pretrained/*.md"):
        for file in root.glob(pattern):
            text = file.read_text(encoding="utf-8")
            used |= set(re.findall(r"(?<![\w.])(\w+)\.(\w+)", text))
            for module, names in re.findall(r"from ([\w.]+) import (\([^)]*\)|.*)", text):
                used |= {(module, name) for name in re.findall(r"\w+", names)}
    return used


def public_names(module, root, used):
    defined, imported = set(getattr(module, "__all__", [])), set()
    for node in ast.parse(Path(module.__file__).read_bytes()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                defined |= {each.id for each in ast.walk(target) if isinstance(each, ast.Name)}
        elif isinstance(node, ast.ImportFrom):
            source = root / node.module.split(".")[0]
            if source.is_dir() or source.with_suffix(".py").exists():
                imported |= {alias.asname or alias.name for alias in node.names}
    if module.__name__.startswith("benchmarks."):
        defined, imported = set(), defined
    names = defined | {name for name in imported if (module.__name__, name) in used}
    return sorted(name for name in names if not name.startswith("_"))


def main():
    root = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(root))
    used = used_names(root)
    modules = {path.stem for path in root.glob("*.py")} | {"files"}
    modules |= {module for module, _ in used if module.startswith("benchmarks.")}
    surface = {"names": {}, "star": {}, "flags": {}}
    for title in sorted(modules):
        module = import_module(title)
        names = public_names(module, root, used)
        for name in names:
            surface["names"] |= describe(f"{title}:{name}", getattr(module, name), root)
        if names:
            surface["star"][title] = [x for x in names if x in getattr(module, "__all__", names)]
        if "main" in names:
            surface["flags"] |= {f"{title} {flag}": x for flag, x in flags(title).items()}

    sections = []
    for title, entries in surface.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in entries.items())
        sections.append(f' "{title}": {{\n{lines}\n }}')
    print("{\n" + ",\n".join(sections) + "\n}")


if __name__ == "__main__":
    main()
