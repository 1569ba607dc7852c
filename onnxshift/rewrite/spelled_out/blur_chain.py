"""Reads the nodes around a blur's Conv that belong to it, as in `upfirdn2d` and kornia's `filter2d`.

These are reshapes that fold the channels into the batch or change nothing, Pads, Slices that crop or take
every nth pixel, and the second Conv of a separable pair.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.read import input_at, is_op, producer
from onnxshift.graph.sizes import Sizes
from onnxshift.graph.window import Padding, read_pad
from onnxshift.rewrite.depthwise import Depthwise, read_depthwise, resembles_blur
from onnxshift.rewrite.filters import Filter
from onnxshift.rewrite.spelled_out import views
from onnxshift.rewrite.spelled_out.axes import Axis, Index, Layout, Mismatch, axis, expect
from onnxshift.rewrite.spelled_out.search import sole_reader, used_elsewhere

_WORK = ("Conv", "ConvTranspose", "Div", "Mul", "Pad", "Slice")
_LINKS = (*views.VIEWS, "Pad", "Slice")
_PLAIN = ("Cast", "Identity", "Pad", "Transpose")  # `blur` reads these itself, in either layout.
_MAX_LINKS = 24


@dataclass(frozen=True)
class Chain:
    """`nodes` blur `x`, which is channels first, and then reshape the result to `target` if there is one.

    A chain that upsamples has `inner`, the padding of `x` before zeros are put between its pixels.
    """

    x: ir.Value
    nodes: tuple[ir.Node, ...]
    padding: Padding
    strides: list[int]
    filter: Filter
    bias: ir.Value | None
    channels: int | None
    target: list[int] | None = None
    inner: Padding | None = None


def read_chains(sizes: Sizes, conv: ir.Node, own: Depthwise) -> list[Chain]:
    """Returns the chains through the Conv, the one that saves most first. The Conv alone is among them."""
    x = conv.inputs[0]
    if x is None:
        raise Declined("the Conv is malformed")
    chains = [Chain(x, (conv,), own.padding, own.window.strides, own.filter, own.bias, own.channels)]
    before, after = links_before(conv), links_after(conv)
    if not own.window.pads_by_size and not _is_plain((*before, conv, *after)):
        for start in range(len(before) + 1):
            found = replay(Tracker, sizes, [*before[start:], conv, *after], conv, own)
            chains += [chain for chain in found if not _is_plain(chain.nodes)]
    return sorted(chains, key=worth, reverse=True)


def worth(chain: Chain) -> tuple[int, bool, int]:
    return sum(is_op(node, *_WORK) for node in chain.nodes), chain.target is None, len(chain.nodes)


def _is_plain(nodes: tuple[ir.Node, ...]) -> bool:
    return sum(not is_op(node, *_PLAIN) for node in nodes) == 1


def links_before(conv: ir.Node) -> list[ir.Node]:
    nodes = [conv]
    while (node := producer(input_at(nodes[0], 0), *_LINKS)) and node.graph is conv.graph:
        if len(nodes) > _MAX_LINKS or input_at(node, 0) is None:
            break
        nodes.insert(0, node)
    return nodes[:-1]


def links_after(conv: ir.Node, *more_links: str) -> list[ir.Node]:
    nodes = [conv]
    while len(nodes) <= _MAX_LINKS and (node := sole_reader(y := nodes[-1].outputs[0])):
        is_link = is_op(node, *_LINKS, *more_links) or (is_op(node, conv.op_type) and resembles_blur(node))
        if not is_link or (node.inputs[0] is not y and node.op_type != "Mul"):
            break
        nodes.append(node)
    return nodes[1:]


def replay(
    kind: type["Tracker"], sizes: Sizes, nodes: list[ir.Node], conv: ir.Node, own: Depthwise
) -> Iterator[Chain]:
    """Yields each run from the first node on that holds the Conv and amounts to one blur."""
    x, first = nodes[0].inputs[0], nodes.index(conv)
    assert x is not None
    with contextlib.suppress(Mismatch, Declined):
        blur = kind(sizes, x, own.window.rank)
        for at, node in enumerate(nodes):
            blur.extend(node, own if node is conv else None)
            taken, ours = tuple(nodes[: at + 1]), blur.channels_first()
            if at < first or blur.layout.order != ours.order:
                continue
            target = None if blur.layout == ours else views.reshape_target(ours.shape, blur.layout.shape)
            is_kept = used_elsewhere([each.outputs[0] for each in taken[first:-1]], taken)
            if (target or blur.layout == ours) and not is_kept and (chain := blur.chain(x, taken, target)):
                yield chain


class Tracker:
    """What the nodes so far have done to each axis of an image, and where its indices now lie."""

    def __init__(self, sizes: Sizes, x: ir.Value, rank: int) -> None:
        shape = sizes.shape(x) or ()
        expect(len(shape) == rank + 2 and 0 not in shape)
        self.sizes, self._batch, self.channel = sizes, Index("batch", shape[0]), Index("channel", shape[1])
        self.sides = [Index(f"axis {a}", size) for a, size in enumerate(shape[2:])]
        self.layout = self.channels_first()
        self.padding = Padding("zero", np.zeros((2, rank), np.int64))
        self.strides = [1] * rank
        self.filter = Filter([np.ones(1, np.float32)] * rank, None)
        self.bias: ir.Value | None = None

    def channels_first(self) -> Layout:
        return Layout.of([axis(index) for index in (self._batch, self.channel, *self.sides)])

    def chain(self, x: ir.Value, nodes: tuple[ir.Node, ...], target: list[int] | None) -> Chain | None:
        channels = self.channel.size if isinstance(self.channel.size, int) else None
        return Chain(x, nodes, self.padding, list(self.strides), self.filter, self.bias, channels, target)

    def extend(self, node: ir.Node, depthwise: Depthwise | None) -> None:
        if node.op_type == "Conv":
            self._convolve(depthwise or read_depthwise(node))
        elif node.op_type == "Slice":
            self._slice(node)
        elif node.op_type != "Pad":
            self.layout = views.after(self.sizes, node, self.layout)
        elif set(self.sizes.listed(node, 1, "pads") or ()) != {0}:
            expect(len(self.layout.shape) == len(self.sides) + 2)
            self._pad(read_pad(node, [self._place(a) for a in range(len(self.sides))]))

    def _place(self, a: int) -> int:
        """The tensor's axis that is this one of the image. Where it has one pixel, only planes tell."""
        if self._has_planes():
            return 2 + a
        expect((self.sides[a],) in self.layout.axes)
        return self.layout.axes.index((self.sides[a],))

    def resize(self, a: int, grown: int, stride: int = 1) -> None:
        if grown or stride > 1:
            at, side = self._place(a), self.sides[a]
            size = (side.size + grown - 1) // stride + 1
            expect(not isinstance(size, int) or size > 0)
            self.sides[a] = dataclasses.replace(side, size=size)
            self.layout = self.layout.with_axis(at, axis(self.sides[a]))
            self.strides[a] *= stride

    def is_done(self, a: int) -> bool:
        return len(self.filter.taps[a]) > 1 or self.strides[a] > 1

    def _pad(self, padding: Padding) -> None:
        for a, sides in enumerate(padding.sides.T):
            expect(not sides.any() or (not self.is_done(a) and self.bias is None))
            self.resize(a, int(sides.sum()))
        self.padding = padding.after(self.padding)

    def _has_planes(self) -> bool:
        return self.layout.axes[2:] == [axis(side) for side in self.sides]

    def expect_planes(self, conv: Depthwise) -> None:
        """The convolution must filter the image's own axes. It fails on other channels than its own."""
        expect(self._has_planes() and conv.window.rank == len(self.sides) and self.bias is None)
        channels, is_own = self.layout.shape[1], self.layout.axes[1] == axis(self.channel)
        expect(channels == conv.channels or (is_own and not isinstance(channels, int)))
        expect(is_own or (conv.filter.scale is None and conv.bias is None))

    def _convolve(self, conv: Depthwise) -> None:
        window = conv.window
        self.expect_planes(conv)
        expect(not window.pads_by_size)
        self._pad(conv.padding)
        for a, (size, stride) in enumerate(zip(window.kernel, window.strides, strict=True)):
            expect(size == 1 or not self.is_done(a))
            self.resize(a, 1 - size, stride)
        self.filter, self.bias = self.filter.then(conv.filter), conv.bias

    def _slice(self, node: ir.Node) -> None:
        expect(cuts := self.sizes.cuts(node, self.layout.shape))
        for at, cut in (cuts or {}).items():
            if cut is None or not isinstance(dropped := self.layout.shape[at] - cut[1], int):
                raise Mismatch
            if (cut[0], dropped, cut[2]) == (0, 0, 1):
                continue
            places: list[Axis] = [(side,) for side in self.sides]
            expect(self.layout.axes[at] in places)
            a = places.index(self.layout.axes[at])
            crop = np.zeros_like(self.padding.sides)
            crop[:, a] = -cut[0] * self.strides[a], -dropped * self.strides[a]
            self.padding = Padding("zero", crop).after(self.padding)
            self.resize(a, -cut[0] - dropped, cut[2])
