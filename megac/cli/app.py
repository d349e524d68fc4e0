"""The commands, and the one place where an error becomes a message."""

import io
import sys

import typer

from megac import __version__
from megac.cli import build, doctor, measure, profile, serve, talk, terminal, tune
from megac.errors import MegacError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    build.compile,
    talk.generate,
    talk.chat,
    serve.serve,
    measure.verify,
    build.validate,
    measure.bench,
    profile.profile,
    tune.tune,
    tune.space,
    tune.evaluate,
    doctor.doctor,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"megac {__version__}")
        raise typer.Exit


@app.callback()
def _root(_: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version.")) -> None:
    """Compile a HuggingFace causal language model into one persistent CUDA kernel."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes any script, whatever the terminal takes
    try:
        with terminal.visible_warnings():
            app(prog_name="megac")
    except MegacError as error:
        sys.exit(f"{type(error).__name__}: {terminal.visible(error)}")
