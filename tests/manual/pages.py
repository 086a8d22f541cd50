"""Runs the examples of a page of the manual: in order, in one folder and with one set of variables.

`python` blocks are executed. In `sh` blocks, `tensorgraft` commands run, and any other command must name
things that exist. Files and variables that a page takes for granted come from `stand_ins.py`.
A comment on the line before a block changes this:

    <!-- not run: it downloads a model -->
    <!-- quoted from src/tensorgraft/errors.py -->
"""

import contextlib
import re
import shlex
import tomllib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tensorgraft.cli.main import app
from tensorgraft.runtime.device import resolve
from tests.manual import stand_ins

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
ALL = [Path("README.md"), *sorted(path.relative_to(ROOT) for path in ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?( *)```(\w*)\n(.*?)^\2```$", re.MULTILINE | re.DOTALL)
_FIRST_READ = (Path("README.md"), Path("docs/quick-start.md"))  # these take no variable for granted
_OPTIONAL = ("keras", "tensorflow", "torch", "triton")


@dataclass(frozen=True)
class Example:
    language: str
    code: str
    note: str
    line: int


def text(page):
    return (ROOT / page).read_text()


def prose(page):
    return _BLOCK.sub("", text(page))


def examples(page):
    source = text(page)
    for found in _BLOCK.finditer(source):
        note, indent, language, code = found.groups("")
        code = re.sub(f"(?m)^{indent}", "", code)
        yield Example(language, code, note, source.count("\n", 0, found.start(4)))


# Left to itself, Ray would start with its defaults, so these pages run beside the tests' own cluster.
WITH_RAY = [page for page in ALL if any(re.search(r"\bray\.", e.code) for e in examples(page))]


def run(page, folder):
    scope = {} if page in _FIRST_READ else stand_ins.Variables()
    with contextlib.chdir(folder):
        for example in examples(page):
            try:
                _run(example, page, scope)
            except ModuleNotFoundError as error:
                if error.name not in _OPTIONAL:
                    raise
                pytest.skip(f"from line {example.line} it needs {error.name}")


def _run(example, page, scope):
    code = example.code
    if example.note.startswith("quoted from "):
        assert code in (ROOT / example.note.removeprefix("quoted from ")).read_text()
    elif example.note.startswith("not run: "):
        if example.language == "python":
            compile(code, page, "exec")
    elif example.language == "python":
        if 'backend="tensorgraft"' in code and not metadata.entry_points(group="torch_dynamo_backends"):
            pytest.skip("PyTorch finds the backend by name only once tensorgraft is installed")
        stand_ins.provide(code, page)
        exec(compile("\n" * example.line + _for_this_machine(code), ROOT / page, "exec"), scope)
    elif example.language == "sh":
        for line in code.replace("\\\n", "").splitlines():
            _command(line, page)
    else:
        assert not re.match(r"tensorgraft \w|python ", code), f"Mark the block at line {example.line} as sh."


def _for_this_machine(code):
    return code if resolve("auto").gpu else re.sub(r'(?<=")cuda(?=")|(?<=--device )cuda', "cpu", code)


def _command(line, page):
    words = shlex.split(_for_this_machine(line), comments=True)
    match [word for word in words if not re.fullmatch(r"[A-Z_]+=.*", word)]:
        case []:
            pass
        case ["tensorgraft", *arguments]:
            stand_ins.provide(re.sub(r"-o \S+", "", line), page)
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.output}"
        case ["make", target, *_]:
            assert f"\n{target}:" in text("Makefile"), line
        case ["pip", "install", *_]:
            extras = {name for names in re.findall(r"\.\[(.*?)\]", line) for name in names.split(",")}
            assert extras <= PROJECT["project"]["optional-dependencies"].keys(), line
        case ["python", "-m", module, *_]:
            assert any(
                Path(ROOT, module.replace(".", "/") + end).exists() for end in (".py", "/__main__.py")
            ), line
        case ["python", script, *arguments]:
            assert all(f'"{word}"' in text(script) for word in arguments if word.startswith("--")), line
            assert (ROOT / script).exists(), line
        case ["pytest", *arguments]:
            assert all((ROOT / word).exists() for word in arguments if word.startswith("tests")), line
        case ["serve", "run", "--app-dir", folder, target, *arguments]:
            module, function = target.split(":")
            names = [f"def {function}(", *(f'"{word.partition("=")[0]}"' for word in arguments)]
            assert all(name in text(f"{folder}/{module}.py") for name in names), line
        case _:
            pytest.fail(f"Nothing checks the command: {line}")
