"""The commands, and the one place where an error becomes a message."""

import sys

import typer

from megac import __version__
from megac.cli import build, doctor, run
from megac.errors import MegacError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (build.compile, run.generate, run.verify, build.validate, run.bench, doctor.doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"megac {__version__}")
        raise typer.Exit


@app.callback()
def _root(_: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version.")) -> None:
    """Compile a HuggingFace causal language model into one persistent CUDA kernel."""


def main() -> None:
    try:
        app(prog_name="megac")
    except MegacError as error:
        sys.exit(f"{type(error).__name__}: {error}")
