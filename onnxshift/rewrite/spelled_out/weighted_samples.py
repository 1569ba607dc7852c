"""GridSample, Mul and ReduceSum: a weighted sum of bilinear samples, as in DCNv3."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.read import attribute, input_at, is_op
from onnxshift.graph.sizes import Sizes
from onnxshift.rewrite.spelled_out.axes import Axis, Layout, expect
from onnxshift.rewrite.spelled_out.views import Step


@dataclass(frozen=True)
class Loops:
    """The indices of each of GridSample's axes. The sum runs over `points`."""

    images: Axis
    channels: Axis
    rows: Axis
    columns: Axis
    queries: Axis
    points: Axis
    pair: Axis


@dataclass(frozen=True)
class WeightedSamples:
    """Each operand and the result, with its layout. `views` traces them to the tensors that a layer takes."""

    image: Step
    grid: Step
    weights: Step
    total: Step
    nodes: tuple[ir.Node, ...]


def find(sampler: ir.Node) -> tuple[ir.Node, ir.Node] | None:
    """Returns the Mul and the ReduceSum that follow a GridSample."""
    for product in sampler.successors():
        for total in product.successors() if is_op(product, "Mul") else ():
            if is_op(total, "ReduceSum") and total.inputs[0] is product.outputs[0]:
                return product, total
    return None


def require_bilinear(sampler: ir.Node) -> None:
    if attribute(sampler, "mode", "linear") not in ("linear", "bilinear"):
        raise Declined("its sampling is not bilinear")
    if attribute(sampler, "padding_mode", "zeros") != "zeros":
        raise Declined("it does not sample zeros outside the image")


def prove(sizes: Sizes, sampler: ir.Node, loops: Loops) -> WeightedSamples:
    """Raises Mismatch unless the nodes' shapes are those of these loops."""
    if (found := find(sampler)) is None:
        raise Declined("its samples are not multiplied by a mask and then summed")
    product, total = found
    require_bilinear(sampler)
    if sizes.listed(total, 1, "axes") not in ([3], [-1]):
        raise Declined("its sum does not run over the samples of one output")

    def step(value: ir.Value | None, *axes: Axis) -> Step:
        layout = Layout.of(axes)
        expect(sizes.shape(value) == layout.shape)
        assert value is not None
        return value, layout

    weights = input_at(product, int(product.inputs[0] is sampler.outputs[0]))
    kept: list[Axis] = [()] * attribute(total, "keepdims", 1)
    return WeightedSamples(
        step(sampler.inputs[0], loops.images, loops.channels, loops.rows, loops.columns),
        step(input_at(sampler, 1), loops.images, loops.queries, loops.points, loops.pair),
        step(weights, loops.images, (), loops.queries, loops.points),
        (total.outputs[0], Layout.of([loops.images, loops.channels, loops.queries, *kept])),
        (sampler, product, total),
    )
