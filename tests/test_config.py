"""The presets, the one path that they all take, and the layout of the source."""

import ast
import inspect
import runpy
import sys
from dataclasses import fields
from graphlib import TopologicalSorter
from pathlib import Path

from config import PRESETS, Config

import pytest
from conftest import ROOT, TINY

# A script may import, by whatever route, only those before it.
SCRIPTS = [
    *("config", "model", "gan", "data", "features", "metrics"),
    *("run_folder", "sample", "evaluate", "train"),
]
FILES = [*ROOT.glob("*.py"), *ROOT.glob("extras/*.py"), *ROOT.glob("support/**/*.py")]
SOURCES = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in FILES}


def test_a_bare_config_is_the_laptop_preset():
    assert PRESETS["laptop"] == Config()


def test_presets_differ_only_in_numbers_pretrained_parts_and_the_optimizer():
    for field in fields(Config):
        values = {getattr(preset, field.name) for preset in PRESETS.values()}
        is_number = all(isinstance(value, int | float) for value in values)
        is_free = is_number or field.name in ("backbone", "weights", "bert", "optimizer")
        assert is_free or len(values) == 1, field.name


def test_the_help_gives_each_presets_default(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("train", "--help")
    words = " ".join(capsys.readouterr().out.split())
    assert all(f"{name} {preset.clusters}" in words for name, preset in PRESETS.items())


def functions_in(code):
    """Every function that the code defines, at any depth."""
    for inner in filter(inspect.iscode, code.co_consts):
        if inner.co_flags & inspect.CO_OPTIMIZED and inner.co_name.isidentifier():
            yield Path(inner.co_filename).name, inner.co_qualname
        yield from functions_in(inner)


@pytest.mark.usefixtures("no_report", "quick_resnets")
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_runs_all_of_the_model_the_gan_and_mask_predict(cli, preset):
    taught = set()
    for file in (SOURCES["model"], SOURCES["gan"], SOURCES["sample"]):
        taught.update(functions_in(compile(file.read_bytes(), file, "exec")))
    for_programs = ("caption", "paint")
    for_other_flags = ("_paint_text", "_paint_lines", "_reconstruct")
    taught -= {("sample.py", name) for name in (*for_programs, *for_other_flags)}

    codes = set()
    short = ["--limit", 2, "--steps", 6, "--gan-steps", 1, "--gan-warmup", 0]
    sys.setprofile(lambda frame, event, _: event == "call" and codes.add(frame.f_code))
    try:
        cli("train", *TINY, "--preset", preset, *short, "--out", "run")
        cli("sample", "--run", "run", "--image", "cache/scenes/0.png", "--n", 2, "--out", "x.png")
    finally:
        sys.setprofile(None)
    ours = [code for code in codes if Path(code.co_filename).parent == ROOT]
    assert taught - {(Path(code.co_filename).name, code.co_qualname) for code in ours} == set()
    assert not [code for code in codes if Path(code.co_filename).parent.name == "legacy"]


# The layout


def imported_names(module):
    """In full, and those inside functions too: `from data import pad` gives "data.pad"."""
    for node in ast.walk(ast.parse(SOURCES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module}: a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def packages_of(module):
    return {name.partition(".")[0] for name in imported_names(module)}


def imports_of(module):
    names = (
        name if name in SOURCES else name.rpartition(".")[0] for name in imported_names(module)
    )
    return set(names) & SOURCES.keys()


def test_there_are_ten_scripts_at_the_top():
    assert sorted(file.stem for file in ROOT.glob("*.py")) == sorted(SCRIPTS)


@pytest.mark.parametrize("module", ["model", "gan"])
def test_the_networks_import_torch_and_config_alone(module):
    assert packages_of(module) - sys.stdlib_module_names == {"torch", "config"}


def test_no_import_goes_in_a_circle_or_points_up_the_layout():
    graph = {module: imports_of(module) for module in SOURCES}
    reached = {}
    for module in TopologicalSorter(graph).static_order():  # or it raises, and names the circle
        reached[module] = graph[module].union(*(reached[other] for other in graph[module]))
        assert packages_of(module).isdisjoint({"benchmarks", "recipes", "tests"}), module
    for place, script in enumerate(SCRIPTS):
        assert reached[script].isdisjoint(SCRIPTS[place:]), script
    assert "model" in reached["train"] - reached["metrics"]


def test_a_name_with_an_underscore_stays_in_its_own_file():
    for module in SOURCES:
        ours = [name for name in imported_names(module) if name.rpartition(".")[0] in SOURCES]
        assert not [name for name in ours if "._" in name], module


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("version", [(3, 9), (3, 10)], ids=str)
def test_an_old_python_ends_in_one_line_before_torch_is_imported(monkeypatch, script, version):
    for module in (script, "config"):
        ast.parse(SOURCES[module].read_bytes(), feature_version=version)
    monkeypatch.delitem(sys.modules, "config")
    with monkeypatch.context() as old, pytest.raises(SystemExit) as stop:
        for package in packages_of(script) - sys.stdlib_module_names - {"config"}:
            old.setitem(sys.modules, package, None)  # so that importing it fails
        old.setattr(sys, "version_info", version)
        runpy.run_path(str(SOURCES[script]))
    assert stop.value.code == "error: thousand-words needs Python 3.11 or later"
