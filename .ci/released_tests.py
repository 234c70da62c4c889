"""Run each release's own tests on the working tree, but for those in outside_the_promise.txt.

python .ci/released_tests.py                     every release
python .ci/released_tests.py 0.2 -k sample -x    one release; the other arguments go to pytest
"""

import ast
import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASES = {"0.1": "96a16c5", "0.2": "8d54d77"}
REASONS = ("patches our insides", "uses a private name", "pins", "expects a wrong result")
ROOT = Path(__file__).resolve().parent.parent
LIST = ROOT / ".ci" / "outside_the_promise.txt"


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def read_list() -> dict[str, set[str]]:
    """The ids of the tests that are outside the promise, by release."""
    outside: dict[str, set[str]] = {release: set() for release in RELEASES}
    for number, line in enumerate(LIST.read_text(encoding="utf-8").splitlines(), 1):
        if not line.strip() or line.startswith("#"):
            continue
        release, test, why = [*line.split(maxsplit=2), "", ""][:3]
        reason, _, what = why.partition(": ")
        if release not in RELEASES or reason not in REASONS or not what:
            sys.exit(f"{LIST.name}, line {number}: not RELEASE TEST REASON: WHAT, with {REASONS}")
        outside[release].add(test)
    return outside


def lay_out(release: str, folder: Path) -> None:
    """Today's files, with the release's tests in place of today's."""
    names = git("ls-files", "-z", "--cached", "--others", "--exclude-standard").decode()
    for name in names.split("\0"):
        if (ROOT / name).is_file() and not name.startswith("tests/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    with tarfile.open(fileobj=io.BytesIO(git("archive", RELEASES[release], "tests"))) as archive:
        archive.extractall(folder, filter="data")


def is_private(path: str) -> bool:
    return path == "siglip" or any(part.startswith("_") for part in path.split("."))


def without_private_names(node: ast.Import | ast.ImportFrom) -> str:
    """The import as one line, with a mock for each private name, so that its file still loads."""
    module = getattr(node, "module", None)
    statements = []
    for alias in node.names:
        if is_private(f"{module}.{alias.name}" if module else alias.name):
            mock = "__import__('unittest.mock').mock.MagicMock()"
            statements.append(f"{alias.asname or alias.name} = {mock}")
        else:
            statements.append(
                (f"from {module} " if module else "") + f"import {ast.unparse(alias)}"
            )
    return "; ".join(statements)


def prune(file: Path, outside: set[str]) -> set[str]:
    """Blank out the listed tests, and return their ids. Every other line keeps its number."""
    source = file.read_text(encoding="utf-8")
    lines = source.split("\n")
    found = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            first, text = node.lineno, without_private_names(node)
        elif isinstance(node, ast.FunctionDef) and f"{file.name}::{node.name}" in outside:
            found.add(f"{file.name}::{node.name}")
            first, text = min(each.lineno for each in (node, *node.decorator_list)), ""
        else:
            continue
        last = node.end_lineno or first
        lines[first - 1 : last] = [text] + [""] * (last - first)
    file.write_text("\n".join(lines), encoding="utf-8")
    return found


def main() -> None:
    chosen = [word for word in sys.argv[1:] if word in RELEASES] or list(RELEASES)
    options = [word for word in sys.argv[1:] if word not in RELEASES]
    outside = read_list()
    with tempfile.TemporaryDirectory() as scratch:
        for release in chosen:
            folder = Path(scratch, release)
            lay_out(release, folder)
            missing = set(outside[release])
            for file in folder.glob("tests/test_*.py"):
                missing -= prune(file, outside[release])
            if missing:
                sys.exit(f"{LIST.name}: release {release} has no {', '.join(sorted(missing))}")

        failed = []
        for release in chosen:
            print(f"Release {release}'s tests, less {len(outside[release])} listed", flush=True)
            command = [sys.executable, "-m", "pytest", "--quiet", "-rfEs", *options]
            if subprocess.run(command, cwd=Path(scratch, release)).returncode:
                failed.append(release)
    if failed:
        sys.exit(f"the tests of release {' and '.join(failed)} do not pass")


if __name__ == "__main__":
    main()
