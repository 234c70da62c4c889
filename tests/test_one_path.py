"""The code that a student reads is the code that runs."""

import ast
import inspect
import io
import json
import sys
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import fields
from graphlib import TopologicalSorter
from pathlib import Path
from unittest.mock import patch

import pytest
from conftest import ROOT, TINY, call
from PIL import Image

import decode
import model
from config import CELLS, PAD, PRESETS, Config
from older.settings import AIDS, OlderSettings

OLDER_SETTINGS = sorted(OlderSettings.__annotations__)
PHOTOS = [f"cache/scenes/{number}.png" for number in range(4)]
PROMPT = "a red circle at the top left"
# With less training, every caption is one word over and over, whatever is broken.
LONGER = ["--steps", 0, "--transformer-steps", 60, "--learning-rate", 0.02, "--gan-steps", 1]


def train(folder, *flags):
    with patch("train.report"):
        call("train", *TINY, *flags, "--out", folder)


def sample(folder):
    """What the default commands make of some photos, and of a text."""
    with redirect_stdout(io.StringIO()) as printed:
        call("sample", "--run", folder, "--image", *PHOTOS, "--json")
    captions = [json.loads(line)["captions"] for line in printed.getvalue().splitlines()]
    call("sample", "--run", folder, "--text", PROMPT, "--out", folder / "painting.png")
    return {"captions": captions, "painting": Image.open(folder / "painting.png").tobytes()}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One working directory for all the runs here, so that they share their cached features."""
    return tmp_path_factory.mktemp("one-path")


@pytest.fixture(scope="module")
def unbroken(home):
    with chdir(home):
        train(home / "unbroken", *LONGER)
        return sample(home / "unbroken")


@pytest.fixture
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


# Break a taught function, and the results change.
#
# Each break wraps the real function, and draws the same random numbers. So nothing but the
# function's own work can make the difference.


def hide_every_word(real, tokens, *args, **keywords):
    hidden = real(tokens, *args, **keywords)
    return hidden if tokens.shape[-1] == CELLS else tokens != PAD


def hide_every_cell(real, tokens, *args, **keywords):
    return real(tokens, *args, **keywords) | (tokens.shape[-1] == CELLS)


def zero(real, *args):
    return 0 * real(*args)


def zero_likelihood(real, *args):
    likelihood, unlikelihood = real(*args)
    return 0 * likelihood, unlikelihood


def train_without_history(real, transformer, features, text, config):
    return real(lambda image, shown: transformer(image, shown[:, -1:]), features, text, config)


def write_without_history(real, transformer, features, history, *args):
    return real(transformer, features, history[:, :0], *args)


def one_pass(real, predict, tokens, steps):
    return real(predict, tokens, 1)


def negate(real, *args):
    return -real(*args)


FORWARD = model.UnifiedTransformer, "forward"
BOTH = "captions painting"
IN_TRAINING = {
    "the masking of words": (model, "random_mask", hide_every_word, "captions"),
    "the masking of cells": (model, "random_mask", hide_every_cell, "painting"),
    "the captioning loss": (model, "captioning_loss", zero_likelihood, "captions"),
    "the painting loss": (model, "painting_loss", zero, "painting"),
    "unlikelihood": (model, "unlikelihood", zero, "captions"),
    "the history": (model, "captioning_loss", train_without_history, "captions"),
    "the forward pass": (*FORWARD, negate, BOTH),
}
IN_DECODING = {
    "the history": (decode, "fill_caption", write_without_history, "captions"),
    "the schedule": (decode, "schedule", zero, BOTH),
    "mask-predict": (decode, "mask_predict", one_pass, BOTH),
    "the forward pass": (*FORWARD, negate, BOTH),
}


@contextmanager
def broken(owner, name, wrapper):
    """As if its source were edited: it changes for the files that import it, too."""
    real = getattr(owner, name)
    importers = [sys.modules[module] for module in SOURCES if module in sys.modules]
    with pytest.MonkeyPatch.context() as monkeypatch:
        for holder in (owner, *importers):
            if getattr(holder, name, None) is real:
                monkeypatch.setattr(holder, name, lambda *a, **k: wrapper(real, *a, **k))
        yield


def changed(results, unbroken):
    return {name for name in results if results[name] != unbroken[name]}


def test_with_nothing_broken_nothing_changes(unbroken, at_home, tmp_path):
    train(tmp_path / "run", *LONGER)
    assert sample(tmp_path / "run") == unbroken


@pytest.mark.parametrize("part", IN_TRAINING)
def test_breaking_a_part_of_training_changes_the_default_results(part, unbroken, at_home, tmp_path):
    *what, results = IN_TRAINING[part]
    with broken(*what):
        train(tmp_path / "run", *LONGER)
    assert changed(sample(tmp_path / "run"), unbroken) >= set(results.split())


@pytest.mark.parametrize("part", IN_DECODING)
def test_breaking_a_part_of_decoding_changes_the_default_results(part, unbroken, at_home, home):
    *what, results = IN_DECODING[part]
    with broken(*what):
        assert changed(sample(home / "unbroken"), unbroken) == set(results.split())


# Trace the commands.


@contextmanager
def traced():
    """Gathers the functions of ours that are called, each as "file.py:name"."""
    for script in ("train", "sample", "evaluate"):
        __import__(script)  # what a module runs when it is imported does not count
    codes, names = set(), set()
    sys.setprofile(lambda frame, event, _: event == "call" and codes.add(frame.f_code))
    try:
        yield names
    finally:
        sys.setprofile(None)
    files = {str(file) for file in SOURCES.values()}
    names.update(name_of(code) for code in codes if code.co_filename in files)


def name_of(code):
    return f"{Path(code.co_filename).relative_to(ROOT).as_posix()}:{code.co_qualname}"


def functions_in(code):
    """Every function that the code defines, at any depth."""
    for inner in filter(inspect.iscode, code.co_consts):
        if inner.co_flags & inspect.CO_OPTIMIZED and inner.co_name.isidentifier():
            yield name_of(inner)
        yield from functions_in(inner)


def of_older(names):
    return {name for name in names if name.startswith("older/")}


@pytest.mark.parametrize("preset", PRESETS)
def test_the_default_commands_run_all_of_the_model_and_decoder_and_nothing_older(
    preset, at_home, tmp_path
):
    taught = set()
    for file in (SOURCES["model"], SOURCES["decode"]):
        taught.update(functions_in(compile(file.read_bytes(), file, "exec")))
    assert {"model.py:Layer.forward", "decode.py:fill_caption.<locals>.predict"} < taught

    with traced() as called:
        train(tmp_path / "run", "--preset", preset, "--steps", PRESETS[preset].paint_every)
        sample(tmp_path / "run")
    assert taught - called == set()
    assert of_older(called) == set()


def test_no_other_command_on_a_new_run_calls_anything_older(cli, tiny_run, own_photos, photo):
    with traced() as called:
        cli("train", "--init", tiny_run, "--data", own_photos, "--steps", 1, "--limit", 2)
        with patch("train.report"):
            cli("train", "--resume", "--steps", 2)
        cli("run_folder", "runs/mine", "run")
        cli("evaluate", "--run", "run", "--data", own_photos, "--plain")
        cli("sample", "--run", "run", "--image", photo, "--text", "a [MASK] moon", "--trace")
        box = ["--box", 0, 0, 1, 0.5]
        cli("sample", "--run", "run", "--edit", photo, *box, "--text", PROMPT, "--out", "x.png")
    assert "start.py:inherit" in called
    assert of_older(called) == set()


def test_the_tracer_does_see_an_older_run_go_through_older(cli, photo):
    with traced() as called:
        cli("sample", "--run", ROOT / "tests" / "format_2" / "full", "--image", photo, "--n", 1)
    assert "older/decoding.py:mask_predict" in of_older(called)
    assert "decode.py:mask_predict" not in called


# The presets


def test_presets_differ_only_in_numbers_pretrained_parts_and_the_optimizer():
    for field in fields(Config):
        values = {getattr(preset, field.name) for preset in PRESETS.values()}
        is_number = all(type(value) in (int, float) for value in values)
        is_free = is_number or field.name in ("backbone", "weights", "bert", "optimizer")
        assert len(values) == 1 or (is_free and field.name not in OLDER_SETTINGS), field.name


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_a_preset_has_todays_model_and_writes_captions_with_no_aid(preset):
    assert not preset.is_older
    assert preset.order == "confidence"
    assert not any(getattr(preset, name) for name in ("diversity", "caption_temperature", *AIDS))


@pytest.mark.parametrize("script", ["train", "sample", "evaluate"])
def test_the_settings_of_older_runs_are_not_in_the_help(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        call(script, "--help")
    words = set(capsys.readouterr().out.replace("[", " ").split())
    assert "--guidance" in words and "attention" in OLDER_SETTINGS
    assert words & {"--" + name.replace("_", "-") for name in OLDER_SETTINGS} == set()


# Read the source.


def find_sources():
    """Each source file, by its module's name."""
    files = [*ROOT.glob("*.py"), *ROOT.glob("[!.]*/*.py")]
    names = (".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files)
    sources = dict(zip((name.removesuffix(".__init__") for name in names), files, strict=True))
    return {name: file for name, file in sources.items() if file.parent.name != "tests"}


SOURCES = find_sources()


def nodes_of(module):
    """All of them: those in functions and under `if TYPE_CHECKING` too."""
    return list(ast.walk(ast.parse(SOURCES[module].read_bytes())))


def imported_names(module):
    """What it imports, in full: `from files import write` gives "files.write"."""
    for node in nodes_of(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module}: a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_of(module):
    """The modules of ours that its imports run. Its own package has begun to run already."""
    found = set()
    for name in imported_names(module):
        package = name.partition(".")[0]
        found.add(name if name in SOURCES else name.rpartition(".")[0])
        if package != module.partition(".")[0]:
            found.add(package)
    return found & SOURCES.keys()


def test_no_imports_go_in_a_circle():
    graph = {module: imports_of(module) for module in SOURCES}
    order = list(TopologicalSorter(graph).static_order())  # or it raises, and names the circle
    assert order.index("config") < order.index("model") < order.index("train")


def test_older_imports_neither_todays_model_nor_its_decoder_even_by_way_of_others():
    routes = {module: module for module in SOURCES if module.partition(".")[0] == "older"}
    waiting = list(routes)
    for module in waiting:
        for imported in imports_of(module) - routes.keys():
            routes[imported] = f"{routes[module]} -> {imported}"
            waiting.append(imported)
    assert "config" in routes
    assert [routes[module] for module in ("model", "decode") if module in routes] == []


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def names_defined_in(module):
    names = set()
    for node in nodes_of(module):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(getattr(node, "id", "") or getattr(node, "attr", ""))
    return names


def test_a_name_with_an_underscore_is_used_in_its_own_file_alone():
    private = set(filter(is_private, set().union(*map(names_defined_in, SOURCES))))
    reached = set()
    for module in SOURCES:
        ours = [name for name in imported_names(module) if name.partition(".")[0] in SOURCES]
        reached |= {f"{module}: {name}" for name in ours if any(map(is_private, name.split(".")))}
        for node in nodes_of(module):
            if isinstance(node, ast.Attribute) and node.attr in private:
                is_module = ast.unparse(node.value) in SOURCES
                if is_module or node.attr not in names_defined_in(module):
                    reached.add(f"{module}: {ast.unparse(node)}")
    assert private
    assert not reached, "\n".join(sorted(reached))
