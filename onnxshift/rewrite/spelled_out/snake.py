"""Reads Snake, `u + amplitude * sin(frequency * u) ** 2`, however its products are grouped."""

import contextlib
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxshift.graph.constants import constant
from onnxshift.graph.read import attribute, is_op, producer
from onnxshift.graph.sizes import Sizes
from onnxshift.rewrite.spelled_out.axes import Mismatch, expect
from onnxshift.rewrite.spelled_out.views import RESHAPES

_MAX_NODES = 32


@dataclass
class Factor:
    """A number for each channel, or for all: `number * product(above) / product(below)`."""

    above: list[ir.Value] = field(default_factory=list)
    below: list[ir.Value] = field(default_factory=list)
    number: float = 1


@dataclass(frozen=True)
class Snake:
    """`nodes` lie between `u` and the result."""

    u: ir.Value
    frequency: Factor
    amplitude: Factor
    nodes: list[ir.Node]


def without_copies(sizes: Sizes, value: ir.Value, passed: list[ir.Node]) -> ir.Value:
    """Walks up through the nodes that change nothing, and adds them to `passed`."""
    while (node := producer(value, *RESHAPES, "Cast")) and (source := node.inputs[0]) is not None:
        if sizes.shape(source) != sizes.shape(value) or attribute(node, "to", source.dtype) != source.dtype:
            break
        passed.append(node)
        value = source
    return value


def read_snake(sizes: Sizes, y: ir.Value) -> Snake | None:
    """Takes a `[N, C, length]` value."""
    add = producer(y, "Add")
    for u, wave in (add.inputs, add.inputs[::-1]) if add else ():
        with contextlib.suppress(Mismatch):
            assert add is not None and u is not None and wave is not None
            nodes = [add]
            return _Reader(sizes, without_copies(sizes, u, nodes), nodes).read(wave)
    return None


class _Reader:
    def __init__(self, sizes: Sizes, u: ir.Value, nodes: list[ir.Node]) -> None:
        shape = sizes.shape(u) or ()
        expect(len(shape) == 3)
        self._sizes, self._u, self._channels, self._nodes = sizes, u, shape[1], nodes

    def read(self, wave: ir.Value) -> Snake:
        frequency, amplitude = Factor(), Factor()
        match [value.producer() for value in self._factorize(wave, amplitude)]:
            case [ir.Node() as sine, ir.Node() as same] if is_op(sine, "Sin") and is_op(same, "Sin"):
                expect(sine.inputs[0] is same.inputs[0])
                self._nodes += [sine, same]
            case [ir.Node() as versine] if is_op(versine, "Sub") and _is_number(versine.inputs[0], 1):
                # 1 - cos(2a) = 2 sin(a) ** 2
                if (cosine := producer(versine.inputs[1], "Cos")) is None:
                    raise Mismatch
                sine, frequency.number, amplitude.number = cosine, 0.5, 2
                self._nodes += [versine, cosine]
            case _:
                raise Mismatch
        expect(self._factorize(sine.inputs[0], frequency) == [self._u])
        return Snake(self._u, frequency, amplitude, self._nodes)

    def _factorize(self, value: ir.Value | None, factor: Factor) -> list[ir.Value]:
        """Puts a product's numbers for each channel into `factor`, and returns its other terms."""
        if value is None or len(self._nodes) > _MAX_NODES:
            raise Mismatch
        value = without_copies(self._sizes, value, self._nodes) if not self._is_per_channel(value) else value
        if value is not self._u and self._is_per_channel(value):
            factor.above.append(value)
            return []
        if value is self._u or (node := producer(value, "Mul", "Div", "Pow")) is None:
            return [value]
        self._nodes.append(node)
        first, second = node.inputs
        if node.op_type == "Div":
            assert second is not None
            expect(self._is_per_channel(second))
            factor.below.append(second)
            return self._factorize(first, factor)
        expect(node.op_type == "Mul" or _is_number(second, 2))
        return self._factorize(first, factor) + self._factorize(
            second if node.op_type == "Mul" else first, factor
        )

    def _is_per_channel(self, value: ir.Value) -> bool:
        shape = self._sizes.shape(value)
        return shape is not None and (1,) * (3 - len(shape)) + shape in ((1, 1, 1), (1, self._channels, 1))


def _is_number(value: ir.Value | None, number: float) -> bool:
    array = constant(value)
    return array is not None and array.size == 1 and array.ndim <= 3 and array.item() == number
