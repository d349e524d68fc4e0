"""`megac bench --serve`."""

from dataclasses import asdict
from typing import Any

import typer
from rich.console import Console
from rich.table import Column, Table

from megac.cli import shared, terminal
from megac.cli.serve import check_extra, with_default_format
from megac.errors import InputError

_WAITS = ("first token", "longest stall")  # The other figures are times between tokens.


def bench_server(recipe: shared.Recipe, context: int, requests: int, as_json: bool) -> None:
    """The weights are stored as `megac serve` would store them. Exits with 1 if a request went wrong."""
    check_extra()
    from megac.measure.serving import bench_serving
    from megac.models.load import load_tokenizer

    try:
        tokenizer = load_tokenizer(recipe.source())
    except InputError:
        if not recipe.random_weights:
            raise
        terminal.progress("there is no tokenizer, so one of random words stands in")
        tokenizer = None
    recipe = with_default_format(recipe)
    result = bench_serving(recipe.compiled(), tokenizer, context, requests, terminal.progress)
    if as_json:
        given = {"model": recipe.model, "random_weights": recipe.random_weights, "quantize": recipe.quantize}
        terminal.show_json(given | asdict(result))
    else:
        _show(recipe, result)
    raise typer.Exit(bool(result.soak and result.soak.wrong))


def _show(recipe: shared.Recipe, result: Any) -> None:
    (first, last), weights = (
        result.positions,
        f"{'random ' * recipe.random_weights}{recipe.quantize or 'plain'} weights",
    )
    terminal.show(f"{recipe.model}, {weights}, on {result.gpu}, positions {first} to {last}\n{result.parity}")
    table = Table("ms", *(Column(name, justify="right") for name in ("generate()", "steps", "over HTTP", "steps")))
    for name in sorted(result.generate_ms | result.server_ms, key=_WAITS.__contains__):
        cells = []
        for side in result.generate_ms, result.server_ms:
            steps = f"{side[name] / side['one stream']:.3f}" if name in side and name not in _WAITS else ""
            cells += [f"{side[name]:.3f}" if name in side else "", steps]
        table.add_row(name, *cells)
    Console(markup=False, emoji=False).print(table)
    if soak := result.soak:
        kinds = ", ".join(f"{count} {kind}" for kind, count in soak.requests.items())
        terminal.show(f"Of these requests, {len(soak.wrong)} went wrong: {kinds}.", *soak.wrong[:10])
        for name, sizes in ("the GPU's", soak.gpu_bytes), ("main", soak.main_bytes):
            listed = " ".join("?" if size is None else f"{size / 1e9:.2f}" for size in sizes)
            terminal.show(f"GB of {name} memory after each tenth: {listed}")
