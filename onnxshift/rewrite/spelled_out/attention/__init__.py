"""Multi-scale deformable attention: a GridSample for each level, a Concat, a Mul and a sum.

`total` proves that much, which is enough for the op. The rest looks upstream for the tensors that the levels
were cut from, the softmax, and the arithmetic on the locations. What it cannot prove stays in the graph.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder
from onnxshift.graph.edit import replace_value, take_over
from onnxshift.graph.formula import Formula, Size, quotient
from onnxshift.graph.read import attribute, producer
from onnxshift.graph.sizes import Shape
from onnxshift.rewrite.limits import declining, require_supported
from onnxshift.rewrite.spelled_out.attention import levels, locations, total
from onnxshift.rewrite.spelled_out.attention.locations import Locations, cast
from onnxshift.rewrite.spelled_out.attention.tracing import (
    Form,
    Tracer,
    arranged,
    effort,
    is_plain,
    laid_out,
    size_of,
    substituted,
)
from onnxshift.rewrite.spelled_out.axes import Axis, Index, Layout, Mismatch, axis
from onnxshift.rewrite.spelled_out.layer import Layer
from onnxshift.rewrite.spelled_out.search import nearest
from onnxshift.rewrite.spelled_out.views import VIEWS, Step
from onnxshift.spec import DOMAIN
from onnxshift.spec.deform_attention import DeformAttention

__all__ = ["Tracer", "prove"]

_VALUE = ("batch", "pixel", "head", "channel")
_WEIGHTS = locations.FORM[:4]
_RESULT = ("batch", "query", "head channel")


@dataclass(frozen=True)
class _Plan:
    """`value` and `grids` have one part, or one for each level where they come from separate tensors."""

    value: list[Step]
    is_filled: bool  # whether the levels take all of the value's pixels
    grids: list[Step]
    locations: Locations
    weights: Step
    has_softmax: bool
    tail: list[Step]  # from the sum to the value that our result replaces

    @property
    def effort(self) -> int:
        forms = [
            (self.value, _VALUE),
            (self.grids, locations.FORM),
            ([self.weights], _WEIGHTS),
            (self.tail[-1:], _RESULT),
        ]
        return sum(effort(layout, laid_out(layout, form)) for steps, form in forms for _, layout in steps)


def prove(tracer: Tracer, sampler: ir.Node) -> Layer | None:
    """Returns None unless `sampler` is the first level of a weighted sum of samples."""
    nodes = total.find(sampler)
    if nodes is None or nodes.samplers[0] is not sampler:
        return None
    try:
        found = total.prove(tracer, nodes)
        plans = [_plan(tracer, nodes, found, heads) for heads in _head_counts(tracer, nodes, found)]
    except Mismatch:
        raise Declined("its levels and weights are not arranged as in deformable attention") from None
    plan = min(plans, key=lambda each: each.effort)
    aligned = {attribute(each, "align_corners", 0) for each in nodes.samplers}
    if len(aligned) > 1:
        raise Declined("its levels differ in align_corners")
    attributes = {
        "points": [size_of(layout, "point") for layout in found.samples],
        "coordinates": plan.locations.coordinates,
        "align_corners": int(bool(aligned.pop())),
        "softmax": int(plan.has_softmax),
    }
    images: list[Any] = [each.inputs[0] for each in nodes.samplers]
    sides = levels.known_sides(tracer.sizes, images)
    with declining():
        spec = DeformAttention.create(attributes)
        if sides is not None:
            spec.levels(sides, None, int(sides.prod(axis=1).sum()))
    dtype = _dtype(plan, images[0], sampler.inputs[1])
    result, layout = plan.tail[-1]

    def replace() -> ir.Node:
        last = result.producer()
        assert last is not None and result.dtype is not None
        build = Builder(last)

        def operand(steps: list[Step], form: Form, at: int = 0) -> ir.Value:
            parts = [arranged(build, cast(build, x, dtype), held, laid_out(held, form)) for x, held in steps]
            return parts[0] if len(parts) == 1 else build.op("Concat", *parts, axis=at)

        shapes = levels.measured_sides(build, images) if sides is None else sides
        inputs = [
            operand(plan.value, _VALUE, 1),
            shapes,
            operand(plan.grids, locations.FORM, 3),
            operand([plan.weights], _WEIGHTS),
            None if plan.is_filled else levels.starts(build, shapes),
            *plan.locations.operands(build, tracer.sizes, dtype),
        ]
        node = build.node("DeformAttention", inputs, attributes, DOMAIN)
        take_over(node, sampler)
        y = node.outputs[0]
        y.dtype = dtype
        replace_value(
            result, arranged(build, cast(build, y, result.dtype), laid_out(layout, _RESULT), layout)
        )
        return node

    tracer.results.add(result)
    values = [*found.values, *(value for value, _ in plan.tail[:-1])]
    weights = [value for value, _ in tracer.upstream(found.weights)]
    return Layer("GridSample form", values, {x.producer() for x in (*values, *weights, result)}, replace)


def _head_counts(tracer: Tracer, nodes: total.Nodes, found: total.Total) -> list[int]:
    """The sizes in which the graph may have folded its heads into the batch. One head always fits."""
    counts, images = [1], size_of(found.samples[0], "image")
    for value in (found.weights[0], *nodes.samplers[0].inputs):
        if transpose := nearest(value, ("Transpose",), (*VIEWS, "Split", "Slice")):
            counts += [
                size for size in (tracer.sizes.shape(transpose.outputs[0]) or ())[:2] if isinstance(size, int)
            ]
    return [n for n in dict.fromkeys(counts) if n > 0 and (isinstance(images, Formula) or images % n == 0)]


def _plan(tracer: Tracer, nodes: total.Nodes, found: total.Total, heads: int) -> _Plan:
    sizes = tracer.sizes
    batch = quotient(size_of(found.samples[0], "image"), heads) or Formula.named("\0batch")
    image = axis(Index("batch", batch), Index("head", heads))

    planes, grids = [], []
    for sampler, samples in zip(nodes.samplers, found.samples, strict=True):
        channel, query, point = (
            axis(Index(name, size_of(samples, name))) for name in ("channel", "query", "point")
        )
        x, grid = sampler.inputs
        assert x is not None and grid is not None
        planes.append(tracer.with_own_sizes((x, _planes(sizes.shape(x), image, channel))))
        grids.append(tracer.with_own_sizes((grid, Layout.of([image, query, point, (Index("xy", 2),)]))))

    is_filled = True
    if joined := levels.whole(tracer, planes, "pixel", None):
        planes, is_filled = [tracer.with_own_sizes(joined[0])], joined[1]
    if (joined := levels.whole(tracer, grids, "point", found.points)) and joined[1]:
        grids = [tracer.with_own_sizes(joined[0])]

    weights = tracer.with_own_sizes((found.weights[0], substituted(found.weights[1], {"image": image})))
    logits = _logits(*tracer.upstream(weights)[-1], found)
    weights = tracer.source(logits or weights, _WEIGHTS)
    checked = {name: [size_of(step[1], name) for step in (weights, *grids)] for name in ("batch", "query")}
    checked["batch"] += [size_of(planes[0][1], "batch"), batch]
    checked["query"] += [size_of(found.result[1], "query")]

    arithmetic = Locations(grids[0])
    if len(grids) == 1:
        arithmetic = locations.read(
            sizes, tracer.upstream(grids[0])[-1], [size_of(weights[1], name) for name in checked]
        )
        arithmetic = arithmetic if is_plain(arithmetic.offsets[1]) else Locations(grids[0])
        grids = [arithmetic.offsets]
    return _Plan(
        [tracer.source(step, _VALUE) for step in planes],
        is_filled,
        [tracer.source(step, locations.FORM) for step in grids],
        arithmetic,
        weights,
        logits is not None,
        _tail(tracer, found.result, heads, checked),
    )


def _planes(shape: Shape | None, image: Axis, channel: Axis) -> Layout:
    """A level's rows and columns count as one index."""
    rows, columns = shape[2:] if shape else map(Formula.named, ("\0rows", "\0columns"))
    flat = Layout.of([image, channel, axis(Index("pixel", rows * columns))])
    return Layout((*flat.shape[:2], rows, columns), flat.order)


def _logits(weights: ir.Value, layout: Layout, found: total.Total) -> Step | None:
    """The input of a Softmax over all the points of a head."""
    softmax = producer(weights, "Softmax")
    if softmax is None or softmax.inputs[0] is None or not is_plain(layout):
        return None
    over = layout.axes[layout.position(attribute(softmax, "axis", -1))]
    return (softmax.inputs[0], layout) if set(over) == set(found.points) else None


def _tail(tracer: Tracer, result: Step, heads: int, checked: dict[str, list[Size]]) -> list[Step]:
    """The Reshapes after the sum may name the batch and the queries by any of their equal sizes."""
    tails = []
    for batch, queries in itertools.product(*(dict.fromkeys(checked[name]) for name in ("batch", "query"))):
        indices = {
            "image": (Index("batch", batch), Index("head", heads)),
            "query": (Index("query", queries),),
        }
        steps = tracer.downstream((result[0], substituted(result[1], indices)))
        tails += [steps[: at + 1] for at, (_, layout) in enumerate(steps) if is_plain(layout)]
    return min(tails, key=lambda steps: (effort(laid_out(steps[-1][1], _RESULT), steps[-1][1]), -len(steps)))


def _dtype(plan: _Plan, image: ir.Value, grid: ir.Value | None) -> ir.DataType:
    """The type in which the graph samples, or a narrower one if it only widens that for the layer.

    The samples' type gives way to float32 where it would round a wider grid to float16.
    """
    for value in (image, grid, plan.weights[0], plan.tail[-1][0]):
        require_supported(None if value is None else value.dtype)
    assert grid is not None

    def widest(values: list[ir.Value]) -> ir.DataType:
        return max((value.dtype or ir.DataType.DOUBLE for value in values), key=lambda each: each.itemsize)

    def narrower(*types: ir.DataType) -> ir.DataType:
        return min(types, key=lambda each: each.itemsize)

    positions = [value for value, _ in plan.grids] + plan.locations.others
    ends = [value for value, _ in (*plan.value, plan.weights, plan.tail[-1])]
    dtype = narrower(widest([image]), widest(ends + positions))
    is_wider = narrower(widest([grid]), widest(positions)) != ir.DataType.FLOAT16
    return ir.DataType.FLOAT if dtype == ir.DataType.FLOAT16 and is_wider else dtype
