"""What every op shares: attributes with defaults, checks on inputs, and the activation.

An op is a frozen dataclass whose fields are its attributes. `onnxshift.opset` takes defaults and output
shapes from the same classes, so each rule of docs/ops.md is written once in Python.
"""

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from onnxshift._errors import OnnxShiftError

DOMAIN = "ai.onnxshift"
MAX_KERNEL = 64
MAX_STEP = 4096
MAX_SIZE = 2**29
# Elements in a working block: it stays in cache, and memory does not grow with the kernel's area.
BLOCK = 2**17

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Shape = tuple[int | None, ...]  # None is a size that only a run will tell
_Self = TypeVar("_Self", bound="Op")


def _single(value: Any) -> float:
    """ONNX stores float attributes in single precision."""
    return float(np.float32(float(value)))


_READERS: dict[Any, tuple[str, Any]] = {
    int: ("an integer", operator.index),
    float: ("a number", _single),
    str: ("a string", lambda value: value.decode() if isinstance(value, bytes) else str(value)),
    Ints: ("a list of integers", lambda values: tuple(map(operator.index, values))),
    Floats: ("a list of numbers", lambda values: tuple(map(_single, values))),
}


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        return "[" + ", ".join("?" if item is None else str(item) for item in value) + "]"
    return repr(value) if isinstance(value, str) else str(value)


@dataclasses.dataclass(frozen=True)
class Op:
    """An op with its attributes checked and filled in. An empty list stands for a default."""

    INPUTS: ClassVar[tuple[str, ...]]
    REQUIRED_INPUTS: ClassVar[int]
    BATCH_INPUT: ClassVar[int] = 0  # the input whose first axis is the output's

    @classmethod
    def create(cls: type[_Self], attributes: Mapping[str, Any], rank: int | None = None) -> _Self:
        """`rank` is the number of spatial axes, where the input is known."""
        types = {field.name: field.type for field in dataclasses.fields(cls)}
        values = {}
        for name, value in attributes.items():
            if name not in types:
                raise cls.error("attributes", f"among {', '.join(types)}", name)
            expected, read = _READERS[types[name]]
            try:
                if value is not None:
                    values[name] = read(value)
            except (TypeError, ValueError):
                raise cls.error(name, expected, value) from None
        op = cls(**values)
        op = dataclasses.replace(op, **op.defaults(rank))
        op.check()
        return op

    @classmethod
    def run(cls, inputs: Sequence[np.ndarray | None], attributes: Mapping[str, Any]) -> np.ndarray:
        """Computes in float64, and returns the input's type."""
        given = [None if array is None or np.shape(array) == (0,) else np.asarray(array) for array in inputs]
        cls.check_presence([array is not None for array in given])
        x = np.asarray(given[0])
        if x.dtype not in (np.float16, np.float32, np.float64):
            raise cls.error("X", "float16, float32 or float64", x.dtype)
        for name, array in zip(cls.INPUTS, given, strict=False):
            if array is not None and array.dtype != x.dtype:
                raise cls.error(name, f"{x.dtype}, like X", array.dtype)
        given += [None] * (len(cls.INPUTS) - len(given))
        op = cls.create(attributes, x.ndim - 2)
        shape: Any = op.output_shape(*(None if array is None else array.shape for array in given))
        y = np.empty(shape, x.dtype)
        with np.errstate(all="ignore"):
            op.compute(y, *given)
        return y

    def defaults(self, rank: int | None) -> dict[str, Any]:
        """The values of the attributes that were left empty."""
        return {}

    def check(self) -> None:
        """Refuses attributes that are wrong whatever the input."""

    def output_shape(self, *shapes: Any) -> Shape:
        """Checks the shapes of the inputs. Any but X may be None: absent, or of unknown rank."""
        raise NotImplementedError

    def compute(self, y: np.ndarray, *inputs: Any) -> None:
        """Fills `y` from checked inputs."""
        raise NotImplementedError

    @classmethod
    def error(cls, name: str, expected: str, got: Any) -> OnnxShiftError:
        return OnnxShiftError(f"{cls.__name__}: expected {name} to be {expected}, got {_show(got)}")

    @classmethod
    def check_presence(cls, present: Sequence[bool]) -> None:
        if len(present) > len(cls.INPUTS):
            raise cls.error("the inputs", ", ".join(cls.INPUTS), len(present))
        for index, name in enumerate(cls.INPUTS[: cls.REQUIRED_INPUTS]):
            if index >= len(present) or not present[index]:
                raise cls.error(name, "a tensor", None)

    def check_ints(self, name: str, count: int, low: int, high: int) -> None:
        values = getattr(self, name)
        if len(values) != count or not all(low <= value <= high for value in values):
            raise self.error(name, f"{count} values from {low} to {high}", values)

    def check_choice(self, name: str, *choices: Any) -> None:
        if getattr(self, name) not in choices:
            raise self.error(name, "one of " + ", ".join(map(str, choices)), getattr(self, name))

    def check_shape(self, name: str, shape: Shape | None, expected: Shape) -> None:
        if shape is not None and (
            len(shape) != len(expected)
            or any(None not in pair and pair[0] != pair[1] for pair in zip(shape, expected, strict=True))
        ):
            raise self.error(name, f"of shape {_show(expected)}", tuple(shape))

    def split_image(
        self, shape: Shape, rank: int, channels_last: int
    ) -> tuple[int | None, int | None, Shape]:
        """The batch, channels and spatial sizes of X."""
        if len(shape) != rank + 2:
            raise self.error("X", f"of rank {rank + 2}", tuple(shape))
        if not all(size is None or 1 <= size <= MAX_SIZE for size in shape[1:]):
            raise self.error("X", "of channels and spatial sizes from 1 to 2^29", tuple(shape))
        return (shape[0], shape[-1], shape[1:-1]) if channels_last else (shape[0], shape[1], shape[2:])

    def slide(self, sizes: Shape, windows: Shape, strides: Ints, pads: Ints) -> Shape:
        """How many windows fit on each axis."""
        counts: list[int | None] = []
        for axis, (size, window, stride) in enumerate(zip(sizes, windows, strides, strict=True)):
            if size is None or window is None:
                counts.append(None)
                continue
            padded = size + pads[axis] + pads[axis + len(sizes)]
            if padded < window:
                raise self.error("X", f"at least {window} wide on spatial axis {axis}, once padded", padded)
            counts.append((padded - window) // stride + 1)
        return tuple(counts)


@dataclasses.dataclass(frozen=True)
class ActivatedOp(Op):
    activation: str = "none"
    alpha: float = 0.0
    beta: float = 0.0

    def check(self) -> None:
        self.check_choice("activation", "none", "relu", "leaky_relu", "clip")

    def activate(self, y: np.ndarray) -> np.ndarray:
        if self.activation == "relu":
            return np.maximum(y, 0)
        if self.activation == "leaky_relu":
            return np.where(y < 0, self.alpha * y, y)
        if self.activation == "clip":
            return np.minimum(np.maximum(y, self.alpha), self.beta)
        return y


def image_shape(batch: int | None, channels: int | None, sizes: Shape, channels_last: int) -> Shape:
    return (batch, *sizes, channels) if channels_last else (batch, channels, *sizes)


def product(*sizes: int | None) -> int | None:
    return None if None in sizes else math.prod(size for size in sizes if size is not None)


def blocks(count: int, cost: int, least: int = 1) -> list[slice]:
    """Cuts `count` items of `cost` elements each into runs of about BLOCK elements."""
    step = max(BLOCK // cost, least)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
