"""What a pattern writes its nodes with. Each node is evaluated at once, so every shape is known."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.graphs.bounds import exact
from tests.graphs.case import Case, Feed
from tests.graphs.evaluate import Evaluator, Values

Shape = tuple[int, ...]
Pattern = Callable[["Builder", str], str]

DOMAINS = ("ai.onnxshift", "com.microsoft", "local", "mmcv", "mmdeploy", "torchvision")
# The opset from which an attribute is an input.
_BECOMES_INPUT = {"ReduceMean": 18, "Split": 13, "Squeeze": 13, "Unsqueeze": 13}
# The opset before which all inputs but the first were these attributes.
_WERE_ATTRIBUTES = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes")),
}
_FIRST_OPSET = {"Equal": 11, "Mod": 10}  # For the types that patterns give them.


@dataclasses.dataclass
class Scope:
    """A graph or a function's body. `images` are the tensors in it that a pattern may start from."""

    is_function: bool = False
    nodes: list[onnx.NodeProto] = dataclasses.field(default_factory=list)
    initializers: list[onnx.TensorProto] = dataclasses.field(default_factory=list)
    images: list[str] = dataclasses.field(default_factory=list)
    constants: dict[tuple, str] = dataclasses.field(default_factory=dict)


class Builder:
    """Tensors are names. A graph is built for one size of its inputs, or for two at once.

    | `sizing` | The inputs | The recorded shapes |
    | static   | one size   | right |
    | dynamic  | both sizes | right |
    | resized  | the first  | stale: those of the second |
    | freed    | both sizes | stale: those of the first |
    """

    def __init__(self, seed: int, patterns: dict[Pattern, float], newest_opset: int) -> None:
        self.random, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.patterns = patterns
        self.opset = min(
            self.pick(9, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 18, *[19, 20, 21] * 3, 22, 23), newest_opset
        )
        self.dtype = np.dtype(np.float16 if self.chance(0.15) else np.float32)
        self.rank = self.pick(1, 3, *[2] * 10)
        self.sizing = self.pick(*["static"] * 4, *["dynamic"] * 3, "resized", "freed")
        self.is_stale = self.sizing in ("resized", "freed")
        self.recorded_share = self.pick(1, 1, 0.5) if self.is_stale else self.pick(0, 1)
        self.odd_constant_share = self.pick(0, 0, 0.1, 0.5)
        self.names_dimensions = self.chance(0.7)
        self.feeds: list[Feed] = [{} for _ in range(1 if self.sizing == "static" else 2)]
        self.values: list[Values] = [{} for _ in self.feeds]
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[str] = []
        self.scopes = [Scope()]
        self.evaluator = Evaluator(self.opset, {})
        self.in_loop = False
        self.local_names = self._global_names = 0

    # Draws

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def per_axis(self, *choices: int) -> list[int]:
        """Usually the same on every spatial axis."""
        if self.chance(0.75):
            return [self.pick(*choices)] * self.rank
        return [self.pick(*choices) for _ in range(self.rank)]

    def normal(self, shape: Sequence[int], scale: float = 1) -> np.ndarray:
        """Nothing is so near zero that scaling it would leave float16's normal numbers."""
        values = self.arrays.standard_normal(shape)
        return np.asarray((values + np.copysign(0.1, values)) * scale, self.dtype)

    def pixels(self, shape: Shape) -> np.ndarray:
        """Ordinary values, or some with a block of exact zeros, huge values or non-finite ones."""
        x = self.normal(shape)
        if self.chance(0.3):
            x[(..., *(slice(self.random.randrange(n // 2 + 1), None) for n in shape[2:]))] = 0
        huge = (1e3, -3e4) if self.dtype == np.float16 else (1e6, -1e9, 1e15, -1e30)
        for probability, values in ((0.25, huge), (0.06, (np.nan, np.inf, -np.inf))):
            if self.chance(probability):
                x.flat[self.arrays.integers(x.size, size=self.pick(1, 2))] = self.pick(*values)
        return x

    # Tensors

    def shapes(self, x: str) -> list[Shape]:
        return [values[x].shape for values in self.values]

    def channels(self, x: str) -> int:
        return self.shapes(x)[0][1]

    def is_static(self, x: str) -> bool:
        return len(set(self.shapes(x))) == 1 and not self.in_loop

    def images(self) -> list[str]:
        return [x for scope in self.scopes for x in scope.images]

    def name(self, is_global: bool = False) -> str:
        if is_global:
            self._global_names += 1
            return f"g{self._global_names}"
        self.local_names += 1
        return f"t{self.local_names}"

    def input(self, draw: Callable[[Shape], np.ndarray], shapes: Sequence[Shape]) -> str:
        """Adds an input of the model, with a shape for each run."""
        name = self.name(is_global=True)
        for feed, values, shape in zip(self.feeds, self.values, shapes, strict=False):
            feed[name] = np.asarray(draw(shape))
            values[name] = exact(feed[name])
        sizes = self.shapes(name)[0] if self.sizing == "resized" else self._dimensions(name)
        self.inputs.append(self.info(name, sizes))
        return name

    def constant(self, array: Any, may_be_fed: bool = True) -> str:
        """Spells a constant in one of the ways that exporters do. Equal ones are usually shared."""
        array = np.asarray(array)
        array = array.astype(self.dtype) if array.dtype == np.float64 else array
        key = (array.dtype, array.shape, array.tobytes(), may_be_fed)
        known = [scope.constants[key] for scope in self.scopes if key in scope.constants]
        if known and self.chance(0.7):
            return known[0]
        if not self.chance(self.odd_constant_share):
            name = self._initializer(array)
        elif may_be_fed and self.chance(0.15):
            name = self._overridable(array)
        elif self.chance(0.5):
            name = self.op("Constant", value=numpy_helper.from_array(array))
        else:
            name = self._computed(array)
        self.scopes[-1].constants[key] = name
        return name

    def weights(self, filters: int, depth: int, kernel: Sequence[int], scale: float = 1) -> str:
        """Layers of one shape often share them."""
        key = ("weights", filters, depth, *kernel, scale)
        known = self.scopes[-1].constants
        if key not in known or self.chance(0.5):
            known[key] = self.constant(self.normal(key[1:-1], scale / np.sqrt(depth * np.prod(kernel))))
        return known[key]

    def _initializer(self, array: np.ndarray, is_global: bool = False) -> str:
        is_global = is_global or any(scope.is_function for scope in self.scopes) or self.chance(0.5)
        name = self.name(is_global)
        self.scopes[0 if is_global else -1].initializers.append(numpy_helper.from_array(array, name))
        for values in self.values:
            values[name] = exact(array)
        return name

    def _overridable(self, array: np.ndarray) -> str:
        name = self._initializer(array, is_global=True)
        self.inputs.append(self.info(name, array.shape))
        for feed, values in zip(self.feeds, self.values, strict=True):
            if array.dtype.kind == "f" and self.chance(0.8):
                feed[name] = np.asarray(array * self.arrays.uniform(0.5, 1.5, array.shape), array.dtype)
                values[name] = exact(feed[name])
        return name

    def _computed(self, array: np.ndarray) -> str:
        stored = self._initializer
        ways = [lambda: self.op("Identity", stored(array))]
        if array.dtype.kind != "b":
            other = array.astype(np.float64 if array.dtype.kind == "f" else np.int32)
            if np.array_equal(other, array):
                ways.append(
                    lambda: self.op("Cast", stored(other), to=helper.np_dtype_to_tensor_dtype(array.dtype))
                )
        if array.ndim:
            ways.append(lambda: self.op("Reshape", stored(array.ravel()), stored(np.array(array.shape))))
            ways.append(lambda: self.op("Transpose", stored(array.T), perm=range(array.ndim)[::-1]))
        if array.ndim and len(array) > 1:
            ways.append(lambda: self.op("Concat", stored(array[:1]), stored(array[1:]), axis=0))
            if (array == array[0]).all():
                repeats = np.array([len(array)] + [1] * (array.ndim - 1))
                ways.append(lambda: self.op("Tile", stored(array[:1]), stored(repeats)))
        return self.pick(*ways)()

    # Nodes

    def op(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Adds a node. An input is a name, None, or a constant's value. None leaves an attribute out."""
        if self.opset >= _BECOMES_INPUT.get(op_type, np.inf):
            inputs = (*inputs, attributes.pop("split" if op_type == "Split" else "axes"))
        if self.opset < _FIRST_OPSET.get(op_type, 0):
            raise ValueError("the opset has no such op")
        if op_type in _WERE_ATTRIBUTES and self.opset < _WERE_ATTRIBUTES[op_type][0]:
            inputs, attributes = inputs[:1], attributes | self._as_attributes(op_type, inputs[1:])
        names = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs]
        while names and not names[-1]:
            names.pop()
        results = [self.name() for _ in range(outputs)]
        self.add(helper.make_node(op_type, names, results, **attributes))
        return results if outputs > 1 else results[0]

    def _as_attributes(self, op_type: str, operands: Sequence[Any]) -> dict[str, Any]:
        arrays = [self._fixed(x) if isinstance(x, str) else x for x in operands]
        names = _WERE_ATTRIBUTES[op_type][1]
        if any(array is not None for array in arrays[len(names) :]):
            raise ValueError("the opset has no such operand")
        return {name: np.asarray(array).tolist() for name, array in zip(names, arrays, strict=False)}

    def _fixed(self, name: str) -> np.ndarray:
        if not any(name in scope.constants.values() for scope in self.scopes):
            raise ValueError("an attribute cannot be computed")
        return self.values[0][name].value

    def add(self, node: onnx.NodeProto) -> None:
        for values in self.values:
            self.evaluator.run(node, values)
        self.scopes[-1].nodes.append(node)

    def grow(self, x: str, steps: int) -> str:
        """Adds patterns, most of them in a chain from `x`. Returns the last one's result."""
        for _ in range(20 * steps):
            (pattern,) = self.random.choices(list(self.patterns), list(self.patterns.values()))
            scope = self.scopes[-1]
            first = len(scope.nodes)
            try:
                x = pattern(self, x if self.chance(0.8) else self.pick(x, *self.images()))
            except ValueError:  # It does not fit this tensor. Its nodes so far are pruned later.
                continue
            scope.images += [y for node in scope.nodes[first:] for y in node.output if self._is_image(y, x)]
            if not (steps := steps - 1):
                break
        return x

    def _is_image(self, name: str, like: str) -> bool:
        if name not in self.values[0] or self.values[0][name].dtype != self.dtype:
            return False
        is_constant = any(name in scope.constants.values() for scope in self.scopes)
        shapes = self.shapes(name)
        fits = len(shapes[0]) == self.rank + 2 and len({shape[1] for shape in shapes}) == 1
        return fits and not is_constant and shapes[0][0] == self.shapes(like)[0][0]

    # Graphs

    @contextlib.contextmanager
    def scope(self, is_function: bool = False) -> Iterator[Scope]:
        self.scopes.append(Scope(is_function))
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    def info(self, name: str, sizes: Sequence | None) -> onnx.ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(self.values[0][name].dtype)
        return helper.make_tensor_value_info(name, element, sizes)

    def recorded(self, name: str) -> onnx.ValueInfoProto:
        """Describes a tensor as an exporter did, before anyone edited the inputs."""
        shapes = self.shapes(name)
        if not self.chance(self.recorded_share):
            return self.info(name, self.pick(None, [None] * len(shapes[0])))
        if self.is_stale:
            return self.info(name, shapes[self.sizing == "resized"])
        return self.info(name, [None] * len(shapes[0]) if self.in_loop else self._dimensions(name))

    def _dimensions(self, name: str) -> list[int | str | None]:
        return [
            sizes[0] if len(set(sizes)) == 1 else "{}_or_{}".format(*sizes) if self.names_dimensions else None
            for sizes in zip(*self.shapes(name), strict=True)
        ]

    def graph(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[str]) -> onnx.GraphProto:
        """Closes the innermost scope."""
        scope = self.scopes[-1]
        inner = [y for node in scope.nodes for y in node.output if y in self.values[0] and y not in outputs]
        return helper.make_graph(
            scope.nodes,
            self.name(is_global=True),
            inputs,
            [self.recorded(name) for name in outputs],
            scope.initializers,
            value_info=[self.recorded(name) for name in inner if self.chance(self.recorded_share)],
        )

    def opset_imports(self) -> list[onnx.OperatorSetIdProto]:
        return [helper.make_opsetid("", self.opset), *(helper.make_opsetid(name, 1) for name in DOMAINS)]

    def case(self) -> Case:
        functions = list(self.evaluator.functions.values())
        imports = self.opset_imports()
        model = helper.make_model(
            self.graph(self.inputs, list(dict.fromkeys(self.outputs))),
            opset_imports=imports,
            functions=functions,
            ir_version=max(helper.find_min_ir_version_for(imports[:1]), 8 if functions else 0),
        )
        return Case(model, self.feeds[:1] if self.sizing == "resized" else self.feeds).pruned()
