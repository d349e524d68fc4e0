"""The docs' examples run as they are written, and their links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

from tests import real

PAGES = [real.ROOT / "README.md", *sorted((real.ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:megac's kernel")
@pytest.mark.parametrize(
    "page", ["README.md", "docs/usage.md", "docs/generate.md", "docs/adapters.md", "docs/speculation.md"]
)
def test_the_examples_run_in_the_kernel(page, capsys):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (real.ROOT / page).read_text(), re.DOTALL):
        exec(example, names)
        assert capsys.readouterr().out.strip()
    assert "model" in names


@pytest.mark.slow
def test_the_example_for_several_ranks_runs_under_torchrun(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (real.ROOT / "docs/parallel.md").read_text(), re.DOTALL)
    (tmp_path / "program.py").write_text(example)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(real.ROOT)}
    command = [sys.executable, *torchrun, tmp_path / "program.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.count("The capital of France is Paris") == 1, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
