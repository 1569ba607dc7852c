"""Draws the README's chart from the tables in docs/: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PEERS = "ONNX Runtime", "Stock", "OpenVINO"
# A panel's title, and its table: the page, the heading above it, and the column of our times.
PANELS = {
    "float32": ("benchmarks.md", "Models in float32", "onnxshift (ms)"),
    "int8, on networks that we wrote": ("quantize.md", "Speed", "Our int8"),
}


def speed_ups(page: str, heading: str, ours: str) -> dict[str, float]:
    section = (DOCS / page).read_text().split(f"# {heading}\n")[1]
    lines = re.search(r"(?:^\|.*\n)+", section, re.MULTILINE).group().splitlines()
    titles, _, *table = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    found = {}
    for cells in table:
        row = dict(zip(titles, cells, strict=True))
        name = cells[0] + " (ours)" * (row.get("From") == "ours")
        found[name] = min(float(row[peer]) for peer in PEERS if row.get(peer)) / float(row[ours])
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def main() -> None:
    tables = {title: speed_ups(*source) for title, source in PANELS.items()}
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    panels = figure.subplots(len(tables), sharex=True, height_ratios=list(map(len, tables.values())))
    for panel, (title, ratios) in zip(panels, tables.items(), strict=True):
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
        bars = panel.barh(list(ratios), list(ratios.values()), color=colours)
        panel.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(title, loc="left", fontsize=10)
        panel.tick_params(labelsize=8)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("speed-up of the whole model over the faster of ONNX Runtime and OpenVINO")
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
