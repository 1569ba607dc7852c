"""What follows attention's GridSamples: a Concat of the levels, a Mul by the weights, and a ReduceSum."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.formula import Size
from onnxshift.graph.read import attribute, input_at, is_op
from onnxshift.rewrite.spelled_out.attention.tracing import Tracer, names, size_of
from onnxshift.rewrite.spelled_out.axes import Axis, Index, Layout, axis, expect
from onnxshift.rewrite.spelled_out.search import first_readers, nearest
from onnxshift.rewrite.spelled_out.views import VIEWS, Step
from onnxshift.rewrite.spelled_out.weighted_samples import require_bilinear


@dataclass(frozen=True)
class Nodes:
    samplers: list[ir.Node]
    join: ir.Node | None
    product: ir.Node
    total: ir.Node


@dataclass(frozen=True)
class Total:
    """Its layouts have the index `image` for GridSample's first axis, which holds the batch and the heads."""

    samples: list[Layout]  # of each GridSample's output
    points: Axis  # over all levels
    weights: Step
    result: Step
    values: list[ir.Value]  # from the samples to the product


def find(sampler: ir.Node) -> Nodes | None:
    """Looks at the op types alone."""

    def readers(node: ir.Node, *op_types: str) -> list[ir.Node]:
        return first_readers(node, lambda each: is_op(each, *op_types), lambda each: is_op(each, *VIEWS))

    for first in readers(sampler, "Concat", "Mul"):
        join = first if is_op(first, "Concat") else None
        samplers: list[Any] = [nearest(x, ("GridSample",), VIEWS) for x in join.inputs] if join else [sampler]
        for product in readers(first, "Mul") if join else [first]:
            for total in readers(product, "ReduceSum") if None not in samplers else ():
                return Nodes(samplers, join, product, total)
    return None


def prove(tracer: Tracer, nodes: Nodes) -> Total:
    sizes, values = tracer.sizes, []

    def into(node: ir.Node, start: Step) -> Step:
        for step in tracer.downstream(start):
            values.append(step[0])
            if step[0] in node.inputs:
                return step
        if len(step[0].uses()) > 1 or step[0].is_graph_output():
            raise Declined(f"its intermediate {step[0].name!r} is used elsewhere")
        raise Declined("its samples are rearranged in a way that cannot be followed")

    samples = [_samples(tracer, sampler) for sampler in nodes.samplers]
    steps = [(sampler.outputs[0], layout) for sampler, layout in zip(nodes.samplers, samples, strict=True)]
    counts: list[Any] = [size_of(layout, "point") for layout in samples]
    is_even = len(set(counts)) == 1
    points = axis(
        Index("level", len(counts) if is_even else 1), Index("point", counts[0] if is_even else sum(counts))
    )
    step = steps[0]
    if nodes.join is not None:
        parts = [into(nodes.join, each) for each in steps]
        expect([value for value, _ in parts] == list(nodes.join.inputs))
        at = parts[0][1].position(attribute(nodes.join, "axis"))
        step = nodes.join.outputs[0], joined([layout for _, layout in parts], at, "point", points)
    value, layout = into(nodes.product, step)
    weights = input_at(nodes.product, int(nodes.product.inputs[0] is value))
    assert weights is not None
    known = {size for sampler in nodes.samplers for x in sampler.inputs for size in sizes.shape(x) or ()}
    held = _weights(layout, sizes.shape(weights), known if nodes.join is None else None)
    _, layout = into(nodes.total, (nodes.product.outputs[0], layout))

    summed = {layout.position(at) for at in sizes.listed(nodes.total, 1, "axes") or ()}
    if not summed or {index for at in summed for index in layout.axes[at]} != set(points):
        raise Declined("its sum does not run over the samples of one output")
    keeps = attribute(nodes.total, "keepdims", 1)
    result = [
        () if at in summed else each for at, each in enumerate(layout.axes) if keeps or at not in summed
    ]
    return Total(samples, points, (weights, held), (nodes.total.outputs[0], Layout.of(result)), values)


def joined(parts: list[Layout], at: int, name: str, whole: Axis) -> Layout:
    """Joins the levels along the index `name`, which becomes `whole`, or stacks them on an axis of size 1."""
    outside = {tuple(tuple(names(each)) for each in part.with_axis(at, ()).axes) for part in parts}
    expect(len(outside) == 1)
    if all(part.axes[at] == axis(Index(name, size_of(part, name))) for part in parts):
        return parts[0].with_axis(at, whole)
    expect(not any(part.axes[at] for part in parts) and (len(parts) == 1 or "level" in names(whole)))
    return parts[0].with_axis(at, axis(Index("level", len(parts))))


def _samples(tracer: Tracer, sampler: ir.Node) -> Layout:
    require_bilinear(sampler)
    shape: Any = tracer.sizes.shape(sampler.outputs[0])
    if shape is not None and len(shape) != 4:
        raise Declined("it samples a volume")
    if shape is None or not all(isinstance(size, int) for size in shape[1::2]) or 0 in shape:
        raise Declined("the width of a head or the number of points is not known")
    return Layout.of(
        [axis(Index(*each)) for each in zip(("image", "channel", "query", "point"), shape, strict=True)]
    )


def _weights(samples: Layout, shape: tuple[Size, ...] | None, known: set[Size] | None) -> Layout:
    """One level alone may be some other layer, whose weights broadcast. Its sizes must be among `known`."""
    axes = [() if names(each) == ["channel"] else each for each in samples.axes]
    wanted = Layout.of(axes)
    padded = (1,) * (len(axes) - len(shape or ())) + (shape or ())
    if shape is None or len(padded) != len(axes) or "channel" in names(wanted.order):
        raise Declined("it does not have one weight for each point of each query")
    for size, expected in zip(padded, wanted.shape, strict=True):
        is_open = not (isinstance(size, int) and isinstance(expected, int)) and 1 not in (size, expected)
        if size != expected and not (is_open and (known is None or size in known)):
            raise Declined("it does not have one weight for each point of each query")
    return Layout.of(axes[len(axes) - len(shape) :])
