"""Draws the reports. Names come from users' files, so none is read as mathtext."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxshift._errors import OnnxShiftError
from onnxshift.analysis._offsets import OffsetReport
from onnxshift.analysis._shift import ShiftReport

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_IMAGES = 4
_MAX_LAYER_LABELS = 40
_POINT_COLOURS = ("#ff2d2d", "#ffd400", "#00e0ff", "#ff5cf4", "#6dff4a")


def plot_shift(*reports: ShiftReport) -> "Figure":
    """Draws a line a model for each of the first four images, then each model's layers if it has them."""
    from matplotlib.figure import Figure

    if not reports:
        raise OnnxShiftError("there is no report to plot")
    names = _distinct_names([report.model for report in reports])
    count = min(_MAX_IMAGES, *(len(report.images) for report in reports))
    layered = [(name, report) for name, report in zip(names, reports, strict=True) if report.layers]
    rows, columns = (1, 1) if count == 1 else ((count + 1) // 2, 2)
    heights = [3.0 * rows + 0.4]
    heights += [1.2 + 0.16 * min(len(report.layers), _MAX_LAYER_LABELS) for _, report in layered]
    figure = Figure(figsize=(9, sum(heights)), dpi=110, layout="constrained")
    top, *panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat

    for index in range(count):
        axes = top.add_subplot(rows, columns, index + 1)
        lines, measures = [], {}
        for report in reports:
            image = report.images[index]
            lines += axes.plot(image.probability or image.errors, marker=".", linewidth=1.3)
            measures["probability of the top class" if image.probability else "equivariance error"] = None
        classes = dict.fromkeys(report.images[index].top_class for report in reports)
        suffix = "" if None in classes else f": class {' and '.join(map(str, classes))}"
        axes.set_title(_plain(Path(reports[0].images[index].image).name) + suffix, parse_math=False)
        axes.set_ylabel(" or ".join(measures))
        _shift_axis(axes, max(reports, key=lambda report: report.max_shift))
        axes.grid(alpha=0.3)
    labels = [f"{name} (jitter {report.jitter:.3f})" for name, report in zip(names, reports, strict=True)]
    legend = top.legend(lines, labels, loc="outside upper center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)

    errors = np.array([error for _, report in layered for layer in report.layers for error in layer.errors])
    for panel, (name, report) in zip(panels, layered, strict=True):
        axes = panel.add_subplot()
        table = [layer.errors for layer in report.layers]
        largest = errors[np.isfinite(errors)].max()
        shades = axes.imshow(
            table, aspect="auto", cmap="magma", vmin=0, vmax=largest, interpolation="nearest"
        )
        ticks = range(0, len(table), -(-len(table) // _MAX_LAYER_LABELS))
        layer_names = [_plain(report.layers[tick].name) for tick in ticks]
        axes.set_yticks(ticks, layer_names, fontsize=7, parse_math=False)
        axes.set_title(f"{name}: layers", parse_math=False)
        _shift_axis(axes, report)
        panel.colorbar(shades, label="equivariance error")
    return figure


def plot_offsets(report: OffsetReport) -> "Figure":
    """Draws the regular grid and the deformed samples side by side, over the image."""
    from matplotlib.figure import Figure

    left, top, right, bottom = np.array(report.box) - 0.5
    height = float(np.clip(5 * (bottom - top) / (right - left), 2, 9))
    figure = Figure(figsize=(10, height + 0.8), dpi=110, layout="constrained")
    regular, deformed = figure.subplots(1, 2, sharex=True, sharey=True)
    margin = 0.05 * max(right - left, bottom - top)
    for axes in (regular, deformed):
        # Dimmed, so that the points stand out on any picture.
        axes.imshow(report.pixels * 0.65, extent=(left, right, bottom, top))
        axes.set(xlim=(left - margin, right + margin), ylim=(bottom + margin, top - margin), facecolor="0.5")
    heaviest = max((np.abs(np.nan_to_num(each.weights)).max(initial=0) for each in report.samples), default=0)
    for index, samples in enumerate(report.samples):
        style = {"color": _POINT_COLOURS[index % len(_POINT_COLOURS)], "linewidths": 0}
        area = float(np.clip(110 / np.sqrt(len(samples.points) or 1), 3, 24))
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
    figure.suptitle(f"{_plain(Path(report.model).name)}: {layers}", parse_math=False)
    return figure


def _shift_axis(axes: Any, report: ShiftReport) -> None:
    """Ticks at powers of two, where the periods of strided networks fall."""
    axes.set_xticks(range(0, report.max_shift + 1, 1 << ((report.max_shift - 1) // 8).bit_length()))
    axes.set_xlabel(f"{report.direction} shift in pixels")


def _distinct_names(paths: Sequence[str]) -> list[str]:
    names = [Path(path).name for path in paths]
    return list(map(_plain, names if len(set(names)) == len(set(paths)) else paths))


def _plain(name: str, length: int = 44) -> str:
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= length else "…" + name[1 - length :]
