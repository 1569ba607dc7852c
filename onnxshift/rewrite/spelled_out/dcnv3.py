"""DCNv3 in plain PyTorch: each group of a padded, channels-last image goes through GridSample."""

from typing import Any

import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.build import Builder
from onnxshift.graph.edit import replace_value, take_over
from onnxshift.graph.formula import quotient
from onnxshift.graph.read import attribute, dtype_of, input_at, producer
from onnxshift.graph.sizes import Sizes
from onnxshift.graph.window import read_pad
from onnxshift.rewrite.dcnv3 import dcnv3_operands
from onnxshift.rewrite.limits import require_supported
from onnxshift.rewrite.spelled_out import normalized_grid, views, weighted_samples
from onnxshift.rewrite.spelled_out.axes import Index, Layout, Mismatch, axis, expect
from onnxshift.rewrite.spelled_out.geometry import Frame
from onnxshift.rewrite.spelled_out.layer import Layer, require_deformable
from onnxshift.rewrite.spelled_out.search import nearest
from onnxshift.rewrite.spelled_out.views import VIEWS, Step
from onnxshift.spec import DOMAIN


def prove(sizes: Sizes, sampler: ir.Node) -> Layer | None:
    """Returns None for a GridSample that has some other use, such as a warp or attention."""
    arithmetic = nearest(input_at(sampler, 1), normalized_grid.ARITHMETIC, VIEWS)
    is_padded = nearest(input_at(sampler, 0), ("Pad",), VIEWS) is not None
    is_grouped = nearest(input_at(sampler, 0), ("Transpose",), VIEWS) is not None
    is_summed = weighted_samples.find(sampler) is not None
    if arithmetic is None or is_padded + is_grouped + is_summed < 2:
        return None
    try:
        return _prove(sizes, sampler, arithmetic.outputs[0])
    except Mismatch:
        if not is_padded:
            return None
        if any(sizes.shape(value) is None for value in (*sampler.inputs, arithmetic.outputs[0])):
            raise Declined("the shape of its image or its offsets is not known") from None
        raise Declined("its image, grid, mask and result are not arranged as in DCNv3") from None


def _prove(sizes: Sizes, sampler: ir.Node, coordinates: ir.Value) -> Layer:
    shapes: list[Any] = [sizes.shape(value) or () for value in (*sampler.inputs[:2], coordinates)]
    image, grid, field = shapes
    expect(len(image) == len(grid) == 4 and len(field) >= 4 and 0 not in image + grid + field)
    groups, depth, taps = quotient(image[0], field[0]), image[1], grid[2]
    if not isinstance(groups, int) or not isinstance(depth, int) or not isinstance(taps, int):
        raise Mismatch
    batch, group, channel = Index("batch", field[0]), Index("group", groups), Index("channel", depth)
    pixels = Index("image row", image[2]), Index("image column", image[3])
    outputs, tap, pair = (
        (Index("row", field[1]), Index("column", field[2])),
        Index("tap", taps),
        Index("xy", 2),
    )
    loops = weighted_samples.Loops(
        axis(batch, group),
        axis(channel),
        axis(pixels[0]),
        axis(pixels[1]),
        axis(*outputs),
        axis(tap),
        (pair,),
    )
    found = weighted_samples.prove(sizes, sampler, loops)

    def channels_last(sides: tuple[Index, Index], *channels: Index) -> Layout:
        return Layout.of([axis(batch), *map(axis, sides), axis(*channels)])

    wanted = channels_last(outputs, group, tap, pair)
    grids = list(views.upstream(sizes, *found.grid))
    expect(grids[-1][0] is coordinates and grids[-1][1].order == wanted.order)
    x, pads = _read_image(sizes, found.image, channels_last(pixels, group, channel))
    mask = _source(sizes, found.weights, channels_last(outputs, group, tap))
    tail, order, target = _read_result(sizes, found.total, channels_last(outputs, group, channel))

    dtype = dtype_of(sampler)
    require_supported(dtype)
    assert dtype is not None
    read = normalized_grid.read(
        sizes,
        normalized_grid.steps_before(sizes, coordinates),
        (*field[:3], groups, taps, 2),
        Frame(pads, image[2:], field[1:3]),
        bool(attribute(sampler, "align_corners")),
        dtype,
    )
    offset = views.source_of(sizes, read.steps[-1].source, wanted.shape)
    geometry = dict(read.attributes)
    kernel = geometry.pop("kernel")
    require_deformable(dtype, kernel, geometry, x[0], offset[0], mask[0])

    def replace() -> ir.Node:
        last = tail[-1].producer()
        assert last is not None
        image, moves, gains = (views.reshape(last, *each) for each in (x, offset, mask))
        has_centre = taps == kernel[0] * kernel[1]
        inputs, attributes = dcnv3_operands(
            last, image, moves, gains, kernel, groups, depth, dtype, has_centre
        )
        node = Builder(last).node("DeformConv", inputs, attributes | geometry, DOMAIN)
        take_over(node, sampler)
        y = node.outputs[0]
        y.dtype = dtype
        y = y if order is None else Builder(last).op("Transpose", y, perm=order)
        replace_value(tail[-1], views.reshape(last, y, target))
        return node

    # From the base grid on, no value is of use to another layer.
    values = [*(value for value, _ in grids), *(node.outputs[0] for node in found.nodes[:2]), *tail[:-1]]
    others = [value for step in (found.image, found.weights) for value, _ in views.upstream(sizes, *step)]
    nodes = {*(value.producer() for value in (*values, *tail, *others)), *(step.node for step in read.steps)}
    return Layer("DCNv3 form", values, nodes, replace)


def _source(sizes: Sizes, step: Step, wanted: Layout) -> tuple[ir.Value, list[int] | None]:
    return views.source_of(sizes, views.first_in_order(sizes, *step, wanted.order), wanted.shape)


def _read_image(
    sizes: Sizes, step: Step, wanted: Layout
) -> tuple[tuple[ir.Value, list[int] | None], list[int]]:
    """Returns the image as `views.source_of` does, and the zeros around it."""
    x, target = _source(sizes, step, wanted)
    pad = producer(x, "Pad")
    if target is not None or pad is None or pad.inputs[0] is None:
        return (x, target), [0] * 4
    try:
        padding = read_pad(pad, [1, 2])
    except Declined:
        padding = None
    if padding is None or padding.border != "zero" or padding.sides.min() < 0:
        return (x, None), [0] * 4  # The Pad stays, and the layer reads its result.
    return (pad.inputs[0], None), padding.sides.ravel().tolist()


def _read_result(
    sizes: Sizes, total: Step, ours: Layout
) -> tuple[list[ir.Value], list[int] | None, list[int] | None]:
    """Returns the values up to the one that our result replaces, and any Transpose and Reshape for it."""
    steps = list(views.downstream(sizes, *total))
    values, layouts = [value for value, _ in steps], [layout for _, layout in steps]
    if ours in layouts:
        return values[: layouts.index(ours) + 1], None, None
    for order in (None, [0, 3, 1, 2]):
        start = ours if order is None else ours.transposed(order)
        for at, layout in reversed(list(enumerate(layouts))):
            if layout.order == start.order and (target := views.reshape_target(start.shape, layout.shape)):
                return values[: at + 1], order, None if layout == start else target
    raise Mismatch
