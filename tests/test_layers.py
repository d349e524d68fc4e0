"""Each folder imports only from those before it, and knows nothing of what is not its job."""

import ast
from pathlib import Path

import pytest

import megac

ALLOWED = {
    "ir": set(),
    "quantise": {"ir", "torch"},
    "models": {"ir", "quantise", "torch", "transformers"},
    "schedule": {"ir"},
    "validator": {"ir"},
    "codegen": {"ir", "validator", "cuda"},
    "runtime": {"ir", "quantise", "validator", "codegen", "torch", "cuda"},
}


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports(folder):
    imported = set()
    for path in (Path(megac.__file__).parent / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            imported |= {name.removeprefix("megac.").split(".")[0] for name in names}
    assert imported & {*ALLOWED, "torch", "transformers", "cuda", "generation", "measure", "tuning", "cli"} <= {
        folder,
        *ALLOWED[folder],
    }
