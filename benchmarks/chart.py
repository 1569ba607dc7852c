"""Draws the README's chart from the tables in docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# Each heads a table of a name, our time, and the two peers' times.
PANELS = ("DeformConv, 1 thread", "BlurPool, 1 thread", "Networks, 2 threads")


def rows(heading: str) -> list[list[str]]:
    section = (DOCS / "benchmarks.md").read_text().split(f"# {heading}\n")[1]
    table = re.search(r"(?:^\|.*\n)+", section, re.MULTILINE).group().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table[2:]]


def main() -> None:
    tables = {heading: rows(heading) for heading in PANELS}
    figure = Figure(figsize=(9, 8), layout="constrained")
    panels = figure.subplots(
        len(tables), sharex=True, height_ratios=[len(table) for table in tables.values()]
    )
    for panel, (heading, table) in zip(panels, tables.items(), strict=True):
        ratios = [min(float(cell) for cell in row[2:4] if cell) / float(row[1]) for row in table]
        panel.bar_label(panel.barh([row[0] for row in table], ratios), fmt="%.1fx", padding=3, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(heading, loc="left", fontsize=10)
        panel.tick_params(labelsize=8)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("speed-up over the faster of ONNX Runtime and OpenVINO")
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
