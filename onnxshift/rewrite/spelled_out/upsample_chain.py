"""Reads a blur that upsamples: a depthwise ConvTranspose, or a Conv after zeros are put between the pixels.

Both are followed as the second form, so `Chain.padding` is that of the signal with the zeros in it.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from onnxshift.graph.constants import constant
from onnxshift.graph.read import attribute, is_op
from onnxshift.graph.sizes import Sizes
from onnxshift.graph.window import Padding
from onnxshift.rewrite.depthwise import Depthwise, read_depthwise
from onnxshift.rewrite.filters import Filter
from onnxshift.rewrite.spelled_out.axes import Layout, Mismatch, axis, expect
from onnxshift.rewrite.spelled_out.blur_chain import Chain, Tracker, links_after, links_before, replay, worth

_GAINS = ("Mul", "Div")


class Upsampler(Tracker):
    """`inner` pads the input, and `factors` spread it. Both are fixed before any filter is applied."""

    def __init__(self, sizes: Sizes, x: ir.Value, rank: int) -> None:
        super().__init__(sizes, x, rank)
        self.inner: Padding | None = None
        self.factors = [1] * rank

    def extend(self, node: ir.Node, depthwise: Depthwise | None) -> None:
        if node.op_type == "ConvTranspose":
            self._convolve_transposed(node, depthwise or read_depthwise(node))
        elif node.op_type in _GAINS:
            self._amplify(node)
        elif node.op_type == "Pad" and (widths := self._between_pixels(node)):
            self._insert_zeros(widths)
        else:
            super().extend(node, depthwise)
        expect(max(self.strides) == 1 and (self.inner is None or self.padding.border == "zero"))

    def _spread(self, factor: int, a: int, before: int, after: int) -> None:
        """Puts zeros between the pixels of one axis, and around them."""
        if self.inner is None:
            expect((self.padding.sides >= 0).all() and max(self.filter.kernel) == 1)
            self.inner, self.padding = self.padding, Padding("zero", np.zeros_like(self.padding.sides))
        expect(self.factors[a] == 1 and not self.is_done(a) and not self.padding.sides[:, a].any())
        expect(self.bias is None)
        sides = self.padding.sides.copy()
        sides[:, a] = before, after
        self.factors[a], self.padding = factor, Padding("zero", sides)

    def _convolve_transposed(self, node: ir.Node, conv: Depthwise) -> None:
        window, rank = conv.window, len(self.sides)
        self.expect_planes(conv)
        extra = attribute(node, "output_padding") or [0] * rank
        expect("output_shape" not in node.attributes and len(extra) == rank)
        for a, (size, stride) in enumerate(zip(window.kernel, window.strides, strict=True)):
            before, after = window.pads[a::rank]
            if window.same:
                expect(size >= stride and not extra[a])
                before = (size - stride + (window.same == "SAME_LOWER")) // 2
                after = size - stride - before
            expect(0 <= extra[a] < stride)
            if (size, stride, before, after) != (1, 1, 0, 0):
                self._spread(stride, a, size - 1 - before, size - 1 - after + extra[a])
                self.resize(a, (self.sides[a].size - 1) * (stride - 1) + size - 1 - before - after + extra[a])
        flipped = Filter([taps[::-1] for taps in conv.filter.taps], conv.filter.scale)
        self.filter, self.bias = self.filter.then(flipped), conv.bias

    def _between_pixels(self, pad: ir.Node) -> dict[int, tuple[int, int]]:
        """The widths of a Pad on a view that has an axis of size 1 after each of the image's."""
        rank = len(self.layout.shape)
        pads, axes = self.sizes.listed(pad, 1, "pads"), self.sizes.listed(pad, 3, "", range(rank))
        if rank <= len(self.sides) + 2 or not pads or not axes or len(pads) != 2 * len(axes):
            return {}
        fill = pad.inputs[2] if len(pad.inputs) > 2 else None
        value = attribute(pad, "value", 0) if fill is None else constant(fill)
        expect(attribute(pad, "mode", "constant") == "constant" and value is not None and not np.any(value))
        expect(all(isinstance(entry, int) for entry in (*pads, *axes)) and min(pads) >= 0)
        widths = zip(map(self.layout.position, axes), pads, pads[len(axes) :], strict=False)
        return {at: (before, after) for at, before, after in sorted(widths) if before or after}

    def _insert_zeros(self, widths: dict[int, tuple[int, int]]) -> None:
        axes, shape = self.layout.axes, list(self.layout.shape)
        for at, (before, after) in widths.items():
            # Any axis of size 1 can stand for a side of one pixel.
            found = [a for a, side in enumerate(self.sides) if at > 0 and axes[at - 1] == axis(side)]
            expect(found and shape[at] == 1 and at - 1 not in widths)
            shape[at] = factor = before + 1 + after
            self._spread(factor, a := found[0], before, after)
            self.sides[a] = dataclasses.replace(self.sides[a], size=self.sides[a].size * factor)
            axes[at - 1] = axis(self.sides[a])
        self.layout = Layout(tuple(shape), Layout.of(axes).order)

    def _amplify(self, node: ir.Node) -> None:
        """Multiplies the taps by a constant. float64 keeps its precision only if that is exact."""
        operands = [constant(value) for value in node.inputs]
        gain = operands[0] if operands[1] is None and node.op_type == "Mul" else operands[1]
        if gain is None or gain.size != 1 or gain.ndim > len(self.layout.shape) or self.bias is not None:
            raise Mismatch
        with np.errstate(all="ignore"):
            exact = self.filter.taps[0] * gain.astype(np.float64).ravel() ** (
                1 if node.op_type == "Mul" else -1
            )
            taps = exact.astype(np.float32)
        error = 0 if gain.dtype == np.float64 else np.finfo(np.float32).eps
        expect(np.isfinite(taps).all() and np.allclose(taps, exact, rtol=error, atol=0))
        self.filter = Filter([taps, *self.filter.taps[1:]], self.filter.scale)

    def chain(self, x: ir.Value, nodes: tuple[ir.Node, ...], target: list[int] | None) -> Chain | None:
        plain = super().chain(x, nodes, target)
        if plain is None or self.inner is None:
            return None
        return dataclasses.replace(plain, inner=self.inner, strides=list(self.factors))


def may_upsample(conv: ir.Node) -> bool:
    """Zeros are inserted by a Pad between two Reshapes."""
    op_types = [node.op_type for node in links_before(conv)]
    return is_op(conv, "ConvTranspose") or (
        "Pad" in op_types and "Reshape" in op_types[op_types.index("Pad") :]
    )


def read_upsampling(sizes: Sizes, conv: ir.Node, own: Depthwise) -> Chain | None:
    """Returns the chain through the convolution that saves most. Its `strides` are the factors."""
    before, after = links_before(conv), links_after(conv, *_GAINS)
    runs = ([*before[start:], conv, *after] for start in range(len(before) + 1))
    return max(
        (chain for run in runs for chain in replay(Upsampler, sizes, run, conv, own)), key=worth, default=None
    )
