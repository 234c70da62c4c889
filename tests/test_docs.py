"""The docs cannot drift: their commands run, and what they name exists."""

import functools
import inspect
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from conftest import ROOT, TINY

import sample
from extras.scenes import Scene

PAGES = [ROOT / "README.md", ROOT / "pretrained" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
METHOD = ROOT / "docs" / "method.md"
SCRIPTS = {path.stem for path in ROOT.glob("*.py")}
COMMANDS = ["train", "sample", "evaluate", "metrics", "data", "run_folder"]
each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix()
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def help_of(module, capsys, cli):
    with pytest.raises(SystemExit, match="0"):
        cli(module, "--help")
    return capsys.readouterr().out


@pytest.fixture
def examples(cli, monkeypatch, no_report, quick_resnets):
    """The files that the docs speak of, with a tiny run in the shipped model's place."""
    rows = [f"{number}.jpg,{text}" for number in range(8) for text in Scene(number).references()]
    rows += [f"{number}.jpg,a daisy flower in the snow" for number in range(8)]
    for folder in map(Path, ("mine", "flickr8k", "flowers", "everyday", "coco", "coco40k")):
        folder.mkdir()
        for number in range(8):
            Scene(number).draw().save(folder / f"{number}.jpg")
        (folder / ("dataset_coco.json" if folder.name == "coco" else "captions.csv")).write_text(
            "\n".join(["image,caption", *rows])
        )
    chinese = ["image\tcaption", *(f"{number}.jpg\t一个红色的圆。" for number in range(8))]
    Path("flickr8k/chinese.tsv").write_text("\n".join(chinese), encoding="utf-8")
    shutil.copy("mine/0.jpg", "x.jpg")
    cli("train", *TINY, "--data", "mine", "--steps", 2, "--out", tiny_run := Path("tiny"))
    for run in ("pretrained", "pretrained/baseline", "pretrained/resnet", "pretrained/flowers"):
        shutil.copytree(tiny_run, run)
    monkeypatch.setattr("support.sample_cli.SHIPPED", tiny_run)
    monkeypatch.setattr("support.evaluate_cli.SHIPPED", tiny_run)
    monkeypatch.setattr(sample.load_run, "__defaults__", (tiny_run, "cpu", False))


@each_page
def test_the_commands_run_with_their_own_flags_over_tiny_defaults(page, examples, cli):
    shell = "".join(blocks(page, "bash")).replace("\\\n", " ")
    commands = re.findall(r"(python|torchrun \S+ \d) (\w+)\.py(.*)", shell)
    assert len(commands) == len(re.findall(r"^[^#\n]*\w\.py", shell, re.MULTILINE))
    for program, script, rest in commands:
        own, _, output = rest.partition(" > ")
        small = {"train": [*TINY, "--steps", "2"], "metrics": ["--network", "random"]}
        defaults = [] if "--resume" in own else small.get(script, [])
        arguments = [*defaults, *shlex.split(own, comments=True)]
        if program != "python":
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
            subprocess.run([*torchrun, "--standalone", ROOT / "train.py", *arguments], check=True)
        elif output:
            Path(output).write_text(cli(script, *arguments).out)
        else:
            cli(script, *arguments)
    for code in blocks(page, "python") if page != METHOD else []:  # whose code is quoted
        exec(code, {})


def test_the_kept_exercise_works_as_it_is_written(tiny_run):
    for name in [*(f"{script}.py" for script in SCRIPTS), "extras", "support"]:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, name)
    *_, setting, use = blocks(METHOD, "diff")
    for path, diff in [(Path("config.py"), setting), (Path("sample.py"), use)]:
        old, new = ("".join(re.findall(f"(?m)^[ {sign}](.*\n)", diff)) for sign in "-+")
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))
    [training, scoring] = blocks(METHOD, "console")[0].replace("$ python", "").splitlines()
    subprocess.run([sys.executable, *training.split(), *TINY], check=True)
    table = subprocess.check_output([sys.executable, *scoring.split()], text=True)
    assert "--schedule cosine" in table and "--schedule linear" in table


@each_page
def test_every_function_test_file_and_link_exists(page):
    text = page.read_text(encoding="utf-8")
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/*.py"))
    for name in re.findall(r"`([\w./]+)`", text):
        module, *attributes = name.split(".")
        if name.endswith(".py"):
            assert (ROOT / name).is_file(), name
        elif name.startswith("test_"):
            assert f"def {name}(" in tests, name
        elif module in SCRIPTS and attributes not in ([], ["json"], ["safetensors"]):
            functools.reduce(getattr, attributes, import_module(module))
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (link or page.name)
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), anchor
    for name in re.findall(r"-m benchmarks\.(\w+)", text):
        assert (ROOT / "benchmarks" / f"{name}.py").is_file(), name


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) - {"--nproc-per-node"}


def commands_in(text):
    scripts = re.findall(rf"\b({'|'.join(COMMANDS)})\.py", text)
    return {*scripts, *re.findall(r"-m (benchmarks\.\w+)", text)}


@each_page
def test_every_flag_exists_and_belongs_to_the_command_of_its_line(page, capsys, cli):
    @functools.cache
    def known(command):
        if command in COMMANDS:
            return flags_in(help_of(command, capsys, cli))
        return flags_in((ROOT / f"{command.replace('.', '/')}.py").read_text(encoding="utf-8"))

    text = page.read_text(encoding="utf-8").partition("## An idea of your own")[0]  # adds a flag
    for part in [text, *re.findall(r"(?:\w+\.py|-m benchmarks\.\w+) --[^`\n]*", text)]:
        commands = commands_in(part).union(COMMANDS if part is text else [])
        assert not flags_in(part).difference(*map(known, commands)), part


def quotations(language):
    """Each block of the walk, with the function last named before it, and its source."""
    text = METHOD.read_text(encoding="utf-8")
    for block in re.finditer(rf"```{language}\n(.*?)```", text, re.DOTALL):
        names = re.findall(r"`((?:model|sample)\.(?!py)[\w.]+)`", text[: block.start()])
        module, *attributes = names[-1].split(".")
        function = functools.reduce(getattr, attributes, import_module(module))
        yield block[1], function, inspect.getsource(function)


def stripped(code):
    return "".join(f"\n{line.strip()}" for line in code.strip().splitlines()) + "\n"


def test_the_walk_quotes_the_real_functions():
    quoted = list(quotations("python"))
    assert len(quoted) >= 6
    for block, function, source in quoted:
        for passage in block.split("\n...\n"):
            assert stripped(passage) in stripped(source), function.__name__


def test_each_exercise_changes_one_real_line():
    for block, _, source in list(quotations("diff"))[:5]:
        old, _ = (line[1:] for line in block.splitlines())
        assert source.count(old) == 1, old
