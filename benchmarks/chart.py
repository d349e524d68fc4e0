"""Draws docs/speed.png from the first table of docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
SERIES = {"megac": "#2b6cb0", "cuBLAS products alone": "#a0aec0", "transformers, eager": "#f2a93b"}


def first_table(text: str) -> list[dict[str, str]]:
    table = next(part for part in text.split("\n\n") if part.startswith("|"))
    names, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows]


def main() -> None:
    rows = first_table((DOCS / "performance.md").read_text(encoding="utf-8"))
    figure = Figure(figsize=(9, 7), layout="constrained")
    axes = figure.subplots()
    for k, (name, colour) in enumerate(SERIES.items()):
        shares = [100 * float(row["Ceiling"]) / float(row[name]) for row in rows]
        axes.barh([place + 0.28 * (k - 1) for place in range(len(rows))], shares, 0.28, color=colour, label=name)
    for place, row in enumerate(rows):
        axes.text(101, place - 0.28, f"{row['megac']} ms", color=SERIES["megac"], fontsize=9, va="center")
    axes.axvline(100, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(rows)), [row["Shape"] for row in rows])
    axes.set(
        xlim=(0, 112), ylim=(len(rows) - 0.4, -0.6), xlabel="% of the ceiling: the time only to read a token's bytes"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
