"""Each part of the package imports only the parts and the large libraries that its job needs."""

import ast
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import megac

PACKAGE = Path(megac.__file__).parent
LIBRARIES = {"torch", "transformers", "cuda", "peft"}

_MODELS = {"ir", "quantise", "torch", "transformers"}
_PLANNING = {"ir", "schedule", "validator"}
_RUNNING = _PLANNING | _MODELS | {"codegen", "runtime", "engine", "models.live", "models.trace", "models.drafters"}

# A part is a folder with all that no other line names, or a file at the root. Any may import these first two.
ALLOWED = {
    "errors": set(),
    "collector": set(),
    "stops": set(),
    "ir": set(),
    "quantise": {"ir", "torch"},
    "models": set(),
    "models.live": {"torch", "transformers"},
    "models.trace": _MODELS | {"models.live"},
    "models.load": _MODELS | {"models.live", "models.trace", "peft"},
    "models.drafters": _MODELS | {"models.live", "models.trace", "models.load"},
    "schedule": {"ir"},
    "validator": {"ir"},
    "codegen": {"ir", "validator", "cuda"},
    "runtime": {"ir", "quantise", "validator", "codegen", "torch", "cuda"},
    "compiler": _PLANNING,
    "compiler.options": {"ir", "torch"},
    "compiler.__init__": {"api"},  # for old pickles
    "engine": _PLANNING | {"quantise", "codegen", "runtime", "torch"},
    "generation": _RUNNING | {"compiler.options", "models.load"},
    "serve": _RUNNING | {"compiler.options", "generation", "stops"},
    "measure": _RUNNING | {"compiler.options", "generation", "serve", "models.load"},
    "tuning": _RUNNING | {"compiler", "generation", "measure"},
    "api": _RUNNING | {"compiler", "compiler.options", "generation", "models.load"},
    "__init__": {"api"},
    "cli": _RUNNING
    | {"compiler", "compiler.options", "generation", "serve", "measure", "tuning", "models.load", "api", "stops"},
    "__main__": {"cli"},
}


def part_of(module):
    """Of a dotted name within the package; or None for one of the package's own attributes."""
    parts = [part for part in ALLOWED if f"{module}.".startswith(f"{part}.")]
    return max(parts, key=len, default="api" if module in ("compile", "last_call", "warm_up") else None)


def imported_by(path, package):
    inside = ".".join(path.relative_to(package.parent).parent.parts)
    tree = ast.parse(path.read_text())
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []  # it never runs
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), inside)
            names = [f"{origin}.{alias.name}" for alias in node.names]
        for first, _, rest in (name.partition(".") for name in names):
            yield part_of(rest) if first == "megac" else first if first in LIBRARIES else None


def faults(package):
    found = []
    for path in sorted(package.rglob("*.py")):
        module = ".".join(path.relative_to(package).with_suffix("").parts)
        if (part := part_of(module)) is None:
            found.append(f"{module} is in no known part")
        else:
            barred = set(imported_by(path, package)) - ALLOWED[part] - {part, "errors", "collector", None}
            found += [f"{module} imports {name}" for name in sorted(barred)]
    return found


def test_imports():
    assert faults(PACKAGE) == []


def test_the_engine_loads_no_transformers():
    script = "import sys, megac.engine.session, megac.engine.warm; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent).returncode == 0


def test_the_rules_allow_no_cycle():
    assert set(TopologicalSorter(ALLOWED).static_order()) == ALLOWED.keys() | LIBRARIES


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("validator/races.py", "from megac.schedule.waits import add_waits", "validator.races imports schedule"),
        ("validator/races.py", "from megac import schedule", "validator.races imports schedule"),
        ("validator/races.py", "from ..schedule import waits", "validator.races imports schedule"),
        ("runtime/cpu.py", "def later():\n    import transformers.utils", "runtime.cpu imports transformers"),
        ("runtime/cpu.py", "from megac import compile", "runtime.cpu imports api"),
        ("models/trace/rules.py", "from megac.models import load", "models.trace.rules imports models.load"),
        ("generation/past.py", "import megac.tuning.study", "generation.past imports tuning"),
        ("engine/pool.py", "from megac.models.trace import Traced", "engine.pool imports models.trace"),
        ("ir/deeper/new.py", "import torch", "ir.deeper.new imports torch"),
        ("novel/new.py", "", "novel.new is in no known part"),
    ],
)
def test_a_planted_import_is_found(tmp_path, file, line, fault):
    package = shutil.copytree(PACKAGE, tmp_path / "megac", ignore=shutil.ignore_patterns("__pycache__", "templates"))
    (package / file).parent.mkdir(exist_ok=True)
    with (package / file).open("a") as source:
        source.write(f"\n{line}\n")
    assert faults(package) == [fault]


@pytest.mark.slow
def test_a_new_kind_of_op_is_a_type_error_wherever_it_is_not_handled(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "megac", ignore=shutil.ignore_patterns("__pycache__", "templates"))
    ops = package / "ir/ops.py"
    novel = "@dataclass(frozen=True)\nclass Novel:\n    label: str\n    output: str\n\n\nOp = Novel | "
    ops.write_text(ops.read_text().replace("\nOp = ", f"\n{novel}").replace("\nWork = ", "\nWork = Novel | "))
    shutil.copy(PACKAGE.parent / "pyproject.toml", tmp_path)
    lines = subprocess.run([sys.executable, "-m", "mypy"], cwd=tmp_path, capture_output=True, text=True).stdout
    named = {line.partition(".py:")[0] for line in lines.splitlines() if '"unhandled" has incompatible type' in line}
    assert {Path(path).relative_to("megac").as_posix() for path in named} == {
        *("ir/ops", "schedule/place", "schedule/roll", "validator/form", "validator/footprint"),
        *("codegen/ops", "runtime/cpu_tasks", "runtime/prefill/plan", "compiler/fingerprint"),
    }
