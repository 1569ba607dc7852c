"""One node with its inputs, and how to judge a result."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxshift.reference import FUNCTIONS
from onnxshift.spec import SPECS

if TYPE_CHECKING:
    import onnx

DTYPES = ("float32", "float16", "float64")
_TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "float64": 1e-12, "uint8": 0, "int8": 0}
TF32_TOLERANCE = _TOLERANCES["float16"]  # The two have the same precision.
_WEIGHTS = (
    "W",
    "w_scale",
    "w_zero_point",
    "B",
    "scale",
    "bias",
    "frequency",
    "amplitude",
    "level_shapes",
    "level_starts",
)

ACTIVATIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "relu": {"activation": "relu"},
    "leaky_relu": {"activation": "leaky_relu", "alpha": 0.1},
    "clip": {"activation": "clip", "alpha": -0.25, "beta": 0.5},
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Case:
    name: str
    op_type: str
    inputs: tuple[np.ndarray | None, ...]  # every input in order, None where absent
    attributes: dict[str, Any]  # only those that the case sets; `spec` has the rest
    constant_weights: bool = True

    def __repr__(self) -> str:
        return f"{self.name} {[None if x is None else x.shape for x in self.inputs]} {self.attributes}"

    @property
    def x(self) -> np.ndarray:
        return np.asarray(self.inputs[0])

    @property
    def spec(self) -> Any:
        """The op, whose fields are all the attributes."""
        return SPECS[self.op_type].create(self.attributes, self.x.ndim - 2)

    @property
    def tolerance(self) -> float:
        """The largest `error` of a right result."""
        return _TOLERANCES[self.x.dtype.name]

    @property
    def may_use_tf32(self) -> bool:
        """Whether the CUDA provider's `use_tf32` can change the result."""
        return self.op_type in ("DeformConv", "ConvBlurPool", "Conv3x3") and self.x.dtype == np.float32

    def output_shape(self) -> tuple[int, ...]:
        return self.spec.output_shape(*(None if array is None else array.shape for array in self.inputs))

    def output_type(self) -> Any:
        return SPECS[self.op_type].output_type([self.x.dtype])

    def expected(self) -> np.ndarray:
        return FUNCTIONS[self.op_type](*self.inputs, **self.attributes)

    def error(self, got: np.ndarray) -> float:
        """The worst element's error, relative to the largest output or to 1.

        It is infinite if the shape or type is wrong, or if other elements are finite.
        """
        expected = self.expected()
        finite = np.isfinite(expected)
        if got.dtype != expected.dtype or not np.array_equal(np.isfinite(got), finite):
            return math.inf
        wanted = expected[finite].astype(np.float64)
        return float(np.abs(got[finite] - wanted).max(initial=0) / np.abs(wanted).max(initial=1))

    def feeds(self) -> dict[str, np.ndarray]:
        """The inputs of `model`."""
        fixed = _WEIGHTS if self.constant_weights else ()
        return {name: array for name, array in self._named().items() if name not in fixed}

    def model(self, *, dynamic: bool = False, portable: bool = True) -> "onnx.ModelProto":
        """The node as a model with the output `Y`, and no function body: `opset.attach` adds that.

        Unless `portable`, defaults and absent inputs are left out.
        """
        import onnx  # The rest of the table serves machines that have only numpy.

        from onnxshift import opset

        named, feeds = self._named(), self.feeds()
        names, constants = [], {name: array for name, array in named.items() if name not in feeds}
        for each in SPECS[self.op_type].INPUTS:
            dtype = self.x.dtype if each.type == "T" else np.dtype(each.type)
            names.append(each.name if each.name in named else f"absent_{dtype}" * portable)
            if names[-1] and each.name not in named:
                constants[names[-1]] = np.empty(0, dtype)
        if portable:
            node = opset.make_node(self.op_type, names, ["Y"], **dataclasses.asdict(self.spec))
        else:
            while not names[-1]:
                names.pop()
            node = onnx.helper.make_node(self.op_type, names, ["Y"], domain=opset.DOMAIN, **self.attributes)

        def declare(name: str, shape: tuple[int, ...], dtype: np.dtype) -> onnx.ValueInfoProto:
            dims = [f"{name}_{axis}" if dynamic else size for axis, size in enumerate(shape)]
            return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), dims)

        graph = onnx.helper.make_graph(
            [node],
            self.name,
            [declare(name, array.shape, array.dtype) for name, array in feeds.items()],
            [declare("Y", self.output_shape(), self.output_type())],
            [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        imports = [onnx.helper.make_opsetid("", 19), onnx.helper.make_opsetid(opset.DOMAIN, opset.VERSION)]
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=9)

    def _named(self) -> dict[str, np.ndarray]:
        pairs = zip(SPECS[self.op_type].input_names(), self.inputs, strict=True)
        return {name: array for name, array in pairs if array is not None}


def generator(name: str) -> np.random.Generator:
    """Seeded by a name, so that adding a case changes no other."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def typed(dtype: str, *arrays: np.ndarray | None) -> tuple[np.ndarray | None, ...]:
    with np.errstate(over="ignore"):
        return tuple(None if array is None else np.ascontiguousarray(array, dtype) for array in arrays)


def sprinkle(rng: np.random.Generator, array: np.ndarray, values: Iterable[float]) -> None:
    """Writes the values at random places, the first of them at the very start."""
    for index, value in enumerate(values):
        array.flat[rng.integers(array.size) if index else 0] = value


def pick(rng: np.random.Generator, *choices: Any) -> Any:
    return choices[rng.integers(len(choices))]


def ints(rng: np.random.Generator, count: int, low: int, high: int) -> list[int]:
    """`count` values from `low` to `high`, both included."""
    return [int(value) for value in rng.integers(low, high + 1, count)]


def variants(
    build: Callable[..., Case], rows: Mapping[str, Mapping[str, Any]], layouts: tuple[int, ...] = (0, 1)
) -> Iterator[Case]:
    """Each row in float32 in each layout, and once in each other type, with the layouts taking turns."""
    for index, (name, row) in enumerate(rows.items()):
        for turn, dtype in enumerate(DTYPES):
            for layout in layouts if dtype == "float32" else [layouts[(index + turn) % len(layouts)]]:
                extra = {"channels_last": 1} if layout else {}
                yield build(f"{name}{'-last' * layout}-{dtype}", dtype, **row, **extra)
