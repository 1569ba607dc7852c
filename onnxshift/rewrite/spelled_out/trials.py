"""Computes the tensors that follow from sizes alone, such as a base grid.

At static sizes they are constants. At dynamic ones they may use only sums, products and quotients, so that no
size is a special case, and they are computed at three sizes.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph import arithmetic, constants
from onnxshift.graph.formula import Size, names, substitute
from onnxshift.graph.read import FLOATS, is_op
from onnxshift.graph.sizes import Shape, Sizes
from onnxshift.rewrite.spelled_out.search import MAX_NODES
from onnxshift.rewrite.spelled_out.views import RESHAPES

_UNIFORM = (
    *RESHAPES, "Add", "Concat", "ConstantOfShape", "Expand", "Mul", "Neg", "Range", "Reciprocal", "Slice",
    "Split", "Sub", "Tile", "Transpose",
)  # fmt: skip
_ROUND_INTEGERS = ("Cast", "Div")
_LEAST_SIDE = 8
_SIDES = ((9, 12), (14, 11), (23, 18))  # Odd and even, tall and wide.


class Trial:
    """One value for each unknown size."""

    def __init__(self, sizes: Sizes, values: dict[str, int]) -> None:
        self._sizes, self._values = sizes, values

    def size(self, size: Size) -> int:
        if not names(size) <= self._values.keys():
            raise Declined("its base grid depends on a size that is not the image's")
        return substitute(size, self._values)

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.size, shape))

    def array(self, value: ir.Value, what: str) -> np.ndarray:
        if (array := constants.constant(value)) is not None:
            return array
        known: constants.Known = {}
        queue = [value]
        for each in queue:
            node, entries = each.producer(), self._sizes.entries(each)
            if entries is not None and each.dtype is not None:
                numbers = [self.size(n) if names(n) else n for n in entries.flat]
                known[each] = np.array(numbers, each.dtype.numpy()).reshape(entries.shape)
            elif node is not None and self._is_uniform(node) and len(queue) < MAX_NODES:
                queue += [x for x in node.inputs if x is not None and x not in queue]
            elif node is None or (array := constants.constant(each)) is not None:
                known[each] = constants.require_constant(each, what)
            else:
                break
        else:
            array = constants.partial(value, known)
        if value not in known or array is None or arithmetic.is_partial(array):
            raise Declined(f"{what} is neither constant nor plain arithmetic on the image's size")
        return array

    def _is_uniform(self, node: ir.Node) -> bool:
        if is_op(node, "Gather"):  # Picks from an axis of static size, such as the taps.
            shape = self._sizes.shape(node.inputs[0]) or ()
            at = node.attributes.get_int("axis", 0)
            is_static = -len(shape) <= at < len(shape) and isinstance(shape[at], int)
            return is_static and constants.constant(node.inputs[1]) is not None
        return is_op(node, *_UNIFORM) or (is_op(node, *_ROUND_INTEGERS) and node.outputs[0].dtype in FLOATS)


def trials(sizes: Sizes, batch: Size, image: Sequence[Size]) -> list[Trial]:
    """The sizes at which to check a layer whose image has these sides."""
    scales: dict[str, int] = {}
    for side in image:
        scale = 1  # The model's input may be many times larger than the layer's.
        while (
            scale < 1 << 12
            and names(side)
            and substitute(side, dict.fromkeys(names(side), scale)) < _LEAST_SIDE
        ):
            scale *= 2
        scales |= dict.fromkeys(sorted(names(side)), max(scale, _LEAST_SIDE))
    count = len(_SIDES) if scales else 2 if names(batch) else 1
    return [
        Trial(
            sizes,
            dict.fromkeys(names(batch), turn + 1)
            | {name: n * sides[at % 2] // _LEAST_SIDE for at, (name, n) in enumerate(scales.items())},
        )
        for turn, sides in enumerate(_SIDES[:count])
    ]


def follows_from_sizes(value: ir.Value | None) -> bool:
    """Tells that no entry of an input reaches `value`."""
    queue = [value]
    for each in queue:
        node = each.producer() if each is not None else None
        if each is None or is_op(node, "Shape", "Constant") or (node is None and each.is_initializer()):
            continue
        if node is None or not is_op(node, *arithmetic.OPS) or len(queue) > MAX_NODES:
            return False
        queue += [x for x in node.inputs if x not in queue]
    return True


def fits(shape: Shape | None, full: Shape) -> bool:
    """Tells that a tensor of this shape broadcasts to `full`."""
    pairs = zip(reversed(shape or ()), reversed(full), strict=False)
    return shape is not None and len(shape) <= len(full) and all(size in (1, whole) for size, whole in pairs)
