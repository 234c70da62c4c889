"""Every public name, call and flag of a release still works. `surface/snapshot.py` listed them."""

import json
from functools import reduce
from importlib import import_module
from inspect import isclass

import pytest
from conftest import ROOT
from surface.snapshot import flags, parameters, plain

RELEASES = {
    path.stem: json.loads(path.read_bytes()) for path in sorted(ROOT.glob("tests/surface/*.json"))
}
# Where two releases differ in a constant, the later one holds.
LATEST = {key: entry for release in RELEASES.values() for key, entry in release["names"].items()}
MOVING = {"run_folder:FORMAT"}
GROWING = {  # they may gain entries
    "config:INHERITED",
    "config:PRESETS",  # only the presets' names are recorded
    "data:CAPTION_COLUMNS",
    "data:IMAGE_COLUMNS",
    "data:SPLIT_ALIASES",
    "metrics:LABELS",
}
each_release = pytest.mark.parametrize("release", RELEASES)
MISSING = object()


def find(key):
    module, _, path = key.partition(":")
    return reduce(lambda x, name: getattr(x, name, MISSING), path.split("."), import_module(module))


def released(release, kind):
    """(key, what was recorded, today's object) for each name that has `kind` and still exists."""
    entries = RELEASES[release]["names"].items()
    found = [(key, entry[kind], find(key)) for key, entry in entries if kind in entry]
    return [each for each in found if each[2] is not MISSING]


def parse(signature):
    """The names that go by place, those that go by keyword, the defaults, and "*" and "**"."""
    places, keywords, defaults, stars = [], [], {}, set()
    by_place = True
    for text in signature:
        name, _, default = text.partition("=")
        if name == "/":
            keywords.clear()
        elif name.startswith("*"):
            by_place = False
            stars |= {"*" * name.count("*")} if name != "*" else set()
        else:
            places += [name] if by_place else []
            keywords.append(name)
            defaults[name] = default
    return places, keywords, defaults, stars


def accepts(new, old):
    """Whether each call that fits `old` fits `new`, and gives each parameter the same value."""
    places, keywords, defaults, stars = parse(new)
    old_places, old_keywords, old_defaults, old_stars = parse(old)
    return (
        (places if "*" in old_stars else places[: len(old_places)]) == old_places
        and set(old_keywords) <= set(keywords)
        and old_stars <= stars
        and all(defaults[name] == value for name, value in old_defaults.items() if value)
        and all(value for name, value in defaults.items() if name not in old_defaults)
    )


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 c=2 d=3 **more", True),
        ("a b=1 d * c=2", False),
        ("a d=3 b=1 * c=2", False),
        ("x b=1 * c=2", False),
        ("a / b=1 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=0 * c=2", False),
        ("a b * c=2", False),
        ("a b=1", False),
    ],
)
def test_a_signature_may_only_gain_what_is_optional(new, accepted):
    assert accepts(new.split(), ["a", "b=1", "*", "c=2"]) == accepted


@each_release
def test_every_name_is_still_there(release):
    assert [key for key in RELEASES[release]["names"] if find(key) is MISSING] == []


@each_release
def test_import_star_still_gives_every_name(release):
    lost = []
    for module, names in RELEASES[release]["star"].items():
        given = {}
        exec(f"from {module} import *", given)
        lost += [f"{module}:{name}" for name in names if name not in given]
    assert lost == []


@each_release
def test_every_call_is_still_accepted(release):
    calls = {key: (parameters(new, ROOT), old) for key, old, new in released(release, "call")}
    assert {key: pair for key, pair in calls.items() if not accepts(*pair)} == {}


@each_release
def test_every_class_keeps_its_base_and_its_fields(release):
    for key, base, new in released(release, "class"):
        assert isclass(new) and base in [each.__name__ for each in new.__mro__], key
    for key, fields, new in released(release, "fields"):
        assert set(fields) <= set(new.__dataclass_fields__), key


def test_every_constant_keeps_its_value():
    expected, today = {}, {}
    for key, entry in LATEST.items():
        old = entry.get("value", "...")
        if old == "..." or key in MOVING:
            continue
        new = plain(find(key), ROOT)
        if key in GROWING and isinstance(new, dict):
            new = {name: value for name, value in new.items() if name in old}
        elif key in GROWING:
            new = [value for value in new if value in old]
        expected[key], today[key] = old, new
    assert today == expected


def takes(new, old):
    """Whether a flag still takes all that it took."""
    wider = {1: ["?", "+", "*"], "+": ["*"], "?": ["*"], 0: ["?", "*"]}.get(old["nargs"], [])
    return new["nargs"] in [old["nargs"], *wider] and (
        "choices" not in new or set(old.get("choices", [MISSING])) <= set(new["choices"])
    )


@each_release
def test_every_flag_is_still_accepted_and_no_other_is_required(release):
    old = RELEASES[release]["flags"]
    commands = {key.split()[0] for key in old}
    new = {f"{name} {flag}": entry for name in commands for flag, entry in flags(name).items()}
    assert [key for key in old if key not in new or not takes(new[key], old[key])] == []
    required = [{key for key in each if "required" in each[key]} for each in (new, old)]
    assert required[0] <= required[1]
