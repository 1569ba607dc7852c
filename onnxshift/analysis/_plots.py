"""Draws the reports. Names come from users' files, so none is read as mathtext."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxshift.analysis._offsets import OffsetReport
from onnxshift.analysis._shift import LayerShifts, ShiftReport
from onnxshift.errors import OnnxShiftError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_IMAGES = 4
_MAX_LAYER_LABELS = 40
_PANEL_LETTERS = 60
_MEASURES = {
    "class scores": "probability of that class",
    "vector": "relative change",
    "map": "equivariance error",
    "inner map": "equivariance error",
}
_POINT_COLOURS = ("#ff2d2d", "#ffd400", "#00e0ff", "#ff5cf4", "#6dff4a")


def plot_shift(*reports: ShiftReport) -> "Figure":
    """Draws a line a model for each of the first four images, then each model's layers if it has them."""
    from matplotlib.figure import Figure

    if not reports:
        raise OnnxShiftError("there is no report to plot")
    named = list(zip(_distinct_names([report.model for report in reports]), reports, strict=True))
    count = min(_MAX_IMAGES, *(len(report.images) for report in reports))
    labels = [
        _wrapped(f"{name}, {report.kind} '{_plain(report.output, 120)}': jitter {report.jitter:.3f}", 130)
        for name, report in named
    ]
    heights = [0.5 + 0.2 * sum(1 + label.count("\n") for label in labels) + 2.8 * _two_across(count)[0]]
    if layered := [(name, report) for name, report in named if report.layers]:
        rows = min(max(len(report.layers) for report in reports), _MAX_LAYER_LABELS)
        heights.append(0.4 + (1.2 + 0.13 * rows) * _two_across(len(layered))[0])
    figure = Figure(figsize=(11, sum(heights)), dpi=110, layout="constrained")
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    _draw_curves(panels[0], reports, labels, count)
    if layered:
        _draw_layers(panels[1], layered)
    return figure


def _draw_curves(panel: Any, reports: Sequence[ShiftReport], labels: list[str], count: int) -> None:
    measures = " or\n".join(dict.fromkeys(_MEASURES[report.kind] for report in reports))
    for index in range(count):
        axes = panel.add_subplot(*_two_across(count), index + 1)
        images = [report.images[index] for report in reports]
        lines = [axes.plot(each.probability or each.errors, marker=".", linewidth=1.3)[0] for each in images]
        classes = [str(image.top_class) for image in images if image.top_class is not None]
        title = _plain(Path(images[0].image).name)
        if classes:
            title += f": class {classes[0]}" if len(set(classes)) == 1 else f": classes {', '.join(classes)}"
        axes.set_title(_wrapped(title, _PANEL_LETTERS), fontsize=10, parse_math=False)
        axes.set_ylabel(measures)
        axes.ticklabel_format(axis="y", useOffset=False)
        _shift_axis(axes, max(reports, key=lambda report: report.max_shift))
        axes.grid(alpha=0.3)
    total = len(reports[0].images)
    some = f" (the first {count} of {total} images; jitter is over all)" * (count < total)
    panel.suptitle(f"How the output changes as the image moves{some}")
    legend = panel.legend(lines, labels, loc="outside lower center", frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _draw_layers(panel: Any, named: list[tuple[str, ShiftReport]]) -> None:
    """Dark stripes are the shifts at which a layer is equivariant. All models share one scale."""
    tables = [np.array([layer.errors for layer in report.layers]) for _, report in named]
    largest = max(table[np.isfinite(table)].max() for table in tables) or 1
    for index, ((name, report), table) in enumerate(zip(named, tables, strict=True)):
        axes = panel.add_subplot(*_two_across(len(named)), index + 1)
        shades = axes.imshow(
            table, aspect="auto", cmap="magma", vmin=0, vmax=largest, interpolation="nearest"
        )
        ticks = range(0, len(table), math.ceil(len(table) / _MAX_LAYER_LABELS))
        names = [_layer_label(report.layers[tick], 40 if len(named) > 1 else 70) for tick in ticks]
        axes.set_yticks(ticks, names, fontsize=6.5, parse_math=False)
        axes.set_title(_wrapped(name, 40 if len(named) > 1 else 90), fontsize=10, parse_math=False)
        _shift_axis(axes, report)
    panel.suptitle("Each layer's equivariance error, from the input down (dark: the map only moved)")
    panel.colorbar(shades, ax=panel.axes, label="equivariance error")


def _two_across(count: int) -> tuple[int, int]:
    return (count + 1) // 2, min(count, 2)


def plot_offsets(report: OffsetReport) -> "Figure":
    """Draws the regular grid beside the deformed samples, or else attention's points on each level."""
    return _plot_attention(report) if report.queries else _plot_convolutions(report)


def _over_the_image(report: OffsetReport, count: int) -> tuple["Figure", list[Any]]:
    """A figure of `count` panels that each show what the model saw."""
    from matplotlib.figure import Figure

    left, top, right, bottom = np.array(report.box) - 0.5
    rows, columns = (1, 3) if count == 3 else _two_across(count) if count < 5 else (math.ceil(count / 4), 4)
    width = 5 if columns < 3 else 3.6
    height = width * float(np.clip((bottom - top) / (right - left), 0.4, 1.8))
    figure = Figure(
        figsize=(max(width * columns, 7), rows * (height + 0.3) + 0.5), dpi=110, layout="constrained"
    )
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel().tolist()
    margin = 0.05 * max(right - left, bottom - top)
    # Dimmed and greyed, so that the points stand out on any picture.
    backdrop = 0.2 * report.pixels + 0.4 * report.pixels.mean(-1, keepdims=True)
    for axes in panels[:count]:
        axes.imshow(backdrop, extent=(left, right, bottom, top))
        axes.set(xlim=(left - margin, right + margin), ylim=(bottom + margin, top - margin), facecolor="0.5")
    for axes in panels[count:]:
        axes.remove()
    return figure, panels[:count]


def _plot_attention(report: OffsetReport) -> "Figure":
    index = report.queries[0].layer
    sizes = report.attention[index].levels
    figure, panels = _over_the_image(report, len(sizes))
    weights = [np.abs(np.nan_to_num(each.weights, posinf=0, neginf=0)) for each in report.queries]
    heaviest, total = max(each.max(initial=0) for each in weights) or 1, sum(map(np.sum, weights)) or 1
    for level, (axes, (height, width)) in enumerate(zip(panels, sizes, strict=True)):
        share, marks = 0.0, []
        for colour, query, own in zip(itertools.cycle(_POINT_COLOURS), report.queries, weights):
            on_level = query.levels == level
            share += own[on_level].sum() / total
            areas = 3 + 110 * own[on_level] / heaviest
            axes.scatter(
                *query.points[on_level].T, s=areas, color=colour, alpha=0.75, edgecolors="k", linewidths=0.3
            )
            marks.append(
                axes.scatter(*query.position, s=40, marker="P", color=colour, edgecolors="w", linewidths=0.7)
            )
        axes.set_title(f"level {level}, {height}x{width}: {share:.0%} of the weight", fontsize=10)
    points = np.concatenate([part for each in report.queries for part in (each.points, [each.position])])
    (x, y), reach = (points.min(0) + points.max(0)) / 2, np.ptp(points, axis=0).max()
    width, height = np.subtract(report.box[2:], report.box[:2])
    # A small object's points would hide one another.
    if (zoom := max(reach / min(width, height), 0.05)) < 0.25:
        panels[0].set(xlim=(x - zoom * width, x + zoom * width), ylim=(y + zoom * height, y - zoom * height))
    labels = [f"query {each.query}" for each in report.queries]
    figure.legend(marks, labels, loc="outside lower center", ncols=5, frameon=False)
    title = f"{_plain(Path(report.model).name)}: attention layer {index}, with the weights as areas"
    figure.suptitle(_wrapped(title, 70 if len(sizes) == 1 else 95), parse_math=False)
    return figure


def _plot_convolutions(report: OffsetReport) -> "Figure":
    figure, (regular, deformed) = _over_the_image(report, 2)
    heaviest = max((np.abs(np.nan_to_num(each.weights)).max(initial=0) for each in report.samples), default=0)
    for index, samples in enumerate(report.samples):
        style = {"color": _POINT_COLOURS[index % len(_POINT_COLOURS)], "linewidths": 0}
        area = float(np.clip(180 / np.sqrt(len(samples.points) or 1), 3, 28))
        regular.scatter(*samples.regular.T, s=area, **style)
        if len(samples.points):
            strength = np.abs(np.nan_to_num(samples.weights)) / (heaviest or 1)
            deformed.scatter(*samples.points.T, s=area, alpha=0.1 + 0.9 * strength, **style)
        for axes in (regular, deformed):
            axes.scatter(*samples.position, s=70, marker="+", color="white", linewidths=1)
    has_mask = any(report.layers[index].mean_mask is not None for index in report.stack)
    regular.set_title("regular grid")
    deformed.set_title("deformed, with the mask as opacity" if has_mask else "deformed")
    layers = f"layer{'s' * (len(report.stack) > 1)} {', '.join(map(str, sorted(report.stack)))}"
    title = f"{_plain(Path(report.model).name)}: what each cross reads through {layers}"
    figure.suptitle(_wrapped(title, 95), parse_math=False)
    return figure


def _shift_axis(axes: Any, report: ShiftReport) -> None:
    """Ticks at powers of two, where the periods of strided networks fall."""
    axes.set_xticks(range(0, report.max_shift + 1, 1 << ((report.max_shift - 1) // 8).bit_length()))
    axes.set_xlabel(f"{report.direction} shift in pixels")


def _distinct_names(paths: Sequence[str]) -> list[str]:
    """Whole names, as long ones often differ only in the middle."""
    names = [Path(path).name for path in paths]
    return [_plain(name, 200) for name in (names if len(set(names)) == len(set(paths)) else paths)]


def _layer_label(layer: LayerShifts, length: int) -> str:
    """Exporters name a node by its modules' path and its op. The end of that path tells layers apart."""
    name = _plain(layer.name.removesuffix(f"/{layer.op_type}"), 200)
    return name if len(name) <= length else f"…{name[1 - length :]}"


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)


def _plain(name: str, length: int = 44) -> str:
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= length else f"{name[: length // 2]}…{name[1 - length // 2 :]}"
