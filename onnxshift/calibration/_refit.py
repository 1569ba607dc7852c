"""Refits each layer after a blur, first to last, so that it gives what its twin in the original gives.

A layer is fitted on input from the layers that were fitted before it, so it also makes up for what they left.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

import onnxshift.runtime_check  # noqa: F401
from onnxshift.calibration._fit import fit
from onnxshift.calibration._linear import Linear
from onnxshift.calibration._sweep import CannotLoad, Sweep
from onnxshift.errors import Declined
from onnxshift.graph.read import is_op, label, reads, sole_consumer, subgraphs
from onnxshift.graph.selection import after_selection
from onnxshift.samples import Sample

_ROWS, _ROWS_PER_UNKNOWN = 4096, 4
_MAX_ELEMENTS = 1 << 26  # Of one layer's rows in all.
_FEWEST_ROWS = 32
Twins = Mapping[ir.Node, ir.Node]


def refit(
    model: ir.Model,
    original: ir.Model,
    twins: Twins,
    samples: Sequence[Sample],
    progress: Callable[[int, int], None],
) -> str:
    """Edits `model`. `twins` has the original of each node but the blurs. Says what was done."""
    rng = np.random.default_rng(0)
    shuffled = [samples[index] for index in rng.permutation(len(samples))]  # Memory may not hold the last.
    ours, theirs = Sweep(model, shuffled), Sweep(original, shuffled)
    places = _places(model.graph)
    layers = _affected_layers(model.graph, list(places), twins)
    count, ending = 0, ""
    for done, (layer, twin) in enumerate(layers):
        progress(done, len(layers))
        shortcuts = _shortcuts(layer, twins, places, ours)
        try:
            inputs = ours.compute(layer.input, *shortcuts[:1])
            targets = theirs.compute(twin.input, twin.output, *shortcuts[1:])
        except CannotLoad as failure:
            if not count:
                raise
            ending = f" It stopped before {label(layer.node)}: {failure}"
            break
        count += _refit_layer(layer, twin, list(zip(inputs, targets, strict=False)), rng)
    if not count:
        return "Calibration changed nothing: no Conv or matrix product after a blur could be refitted."
    used = min(len(ours), len(theirs))
    some = f"{used} of the {len(samples)} samples, as memory holds no more" if used < len(samples) else None
    return (
        f"Refitted {count} layer{'s' * (count > 1)} on {some or f'{used} sample' + 's' * (used > 1)}.{ending}"
    )


def _places(graph: ir.Graph) -> dict[ir.Node | None, int]:
    """Orders the nodes by depth, so that a short branch is fitted before the long one that joins it."""
    depths: dict[ir.Node | None, int] = {None: 0}
    for node in graph:
        depths[node] = 1 + max((depths.get(value.producer(), 0) for value in reads(node)), default=0)
    return {node: place for place, node in enumerate(sorted(depths, key=depths.__getitem__))}


def _affected_layers(
    graph: ir.Graph, nodes: Sequence[ir.Node | None], twins: Twins
) -> list[tuple[Linear, Linear]]:
    """After a detector's top-k, the two models' rows are different objects, so nothing there is fitted."""
    changed: set[ir.Value] = set()
    layers, listed = [], after_selection(graph)
    for node in (node for node in nodes if node is not None and node not in listed):
        if is_affected := not changed.isdisjoint(reads(node)):
            with contextlib.suppress(Declined):
                layers.append((Linear.read(node), Linear.read(twins[node])))
        inside = (inner for body in subgraphs(node) for inner in body.all_nodes())
        if is_affected or not all(each in twins for each in (node, *inside)):
            changed.update(node.outputs)
    return layers


def _shortcuts(
    layer: Linear, twins: Twins, places: Mapping[ir.Node | None, int], sweep: Sweep
) -> list[ir.Value]:
    """What a residual sum adds to the layer, here and in the original. The fit then mends its error too."""
    if (add := sole_consumer(layer.output)) is None or not is_op(add, "Add"):
        return []
    index = int(add.inputs[0] is layer.output)
    own, twin = add.inputs[index], twins[add].inputs[index]
    return (
        [own, twin]
        if own and twin and sweep.varies(own) and places[own.producer()] < places[layer.node]
        else []
    )


def _refit_layer(
    layer: Linear,
    twin: Linear,
    runs: list[tuple[list[np.ndarray], list[np.ndarray]]],
    rng: np.random.Generator,
) -> bool:
    weights = layer.matrices
    groups, unknowns, _ = weights.shape
    budget = min(max(_ROWS, _ROWS_PER_UNKNOWN * unknowns), _MAX_ELEMENTS // (groups * unknowns))
    drawn, positions = [], 0
    for (x, *shortcut), (twin_x, y, *twin_shortcut) in runs:
        shape = layer.rows(y).shape[:-1]
        if math.prod(shape[1:] or shape) < 2:  # A mean over the image tells too little from so few images.
            continue
        positions += (size := math.prod(shape))
        at = np.unravel_index(
            np.sort(rng.choice(size, min(size, -(-budget // len(runs))), replace=False)), shape
        )
        # Where the blur has taken over the stride, the layer is fitted at the positions that it used to keep.
        reader = dataclasses.replace(layer, window=twin.window) if x.shape == twin_x.shape else layer
        target = layer.rows(y)[at].astype(np.float32)
        rest = np.zeros_like(target) + layer.own_bias()
        if shortcut and shortcut[0].shape == y.shape:
            rest, target = rest + layer.rows(shortcut[0])[at], target + layer.rows(twin_shortcut[0])[at]
        drawn.append((reader.patches(x, at), target, rest))
    if (rows := sum(len(each[0]) for each in drawn)) < _FEWEST_ROWS:
        return False
    x, y, rest = (
        np.concatenate(parts, dtype=np.float32).reshape(rows, groups, -1).swapaxes(0, 1)
        for parts in zip(*drawn, strict=True)
    )
    with np.errstate(all="ignore"):  # `update` refuses what is not finite.
        return layer.update(*fit(weights, x, y, rest, min(positions, 16 * rows), layer.bias is not None))
