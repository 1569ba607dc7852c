"""What every op shares. An op is a frozen dataclass whose fields are its attributes."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from onnxshift.errors import OnnxShiftError

MAX_KERNEL = 64
MAX_STEP = 4096
MAX_SIZE = 2**29
BODY_PREFIX = "body_"  # of the attributes that only one file's function body reads

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Shape = tuple[int | None, ...]  # None is a size that only a run will tell


class Input(NamedTuple):
    """`type` is a numpy type's name, or T for the type of the op's first input."""

    name: str
    type: str = "T"
    required: bool = True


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

    INPUTS: ClassVar[tuple[Input, ...]]
    TYPES: ClassVar[tuple[str, ...]] = ("float32", "float16", "float64")  # those that T may be
    OUTPUT_TYPE: ClassVar[str] = "T"
    BATCH_INPUT: ClassVar[int] = 0  # the input whose first axis is the output's

    @classmethod
    def create(cls, attributes: Mapping[str, Any], rank: int | None = None) -> Self:
        """`rank` is the number of spatial axes, where the input is known."""
        types = {field.name: field.type for field in dataclasses.fields(cls)}
        values = {}
        for name, value in attributes.items():
            if name.startswith(BODY_PREFIX):
                continue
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

    def defaults(self, rank: int | None) -> dict[str, Any]:
        """The values of the attributes that were left empty."""
        return {}

    def check(self) -> None:
        """Refuses attributes that are wrong whatever the input."""

    def check_type(self, dtype: np.dtype) -> None:
        """Refuses attributes that do not suit this type of X."""

    def output_shape(self, *shapes: Any) -> Shape:
        """Checks the shapes of the inputs. Any but X may be None: absent, or of unknown rank."""
        raise NotImplementedError

    @classmethod
    def error(cls, name: str, expected: str, got: Any) -> OnnxShiftError:
        return OnnxShiftError(f"{cls.__name__}: expected {name} to be {expected}, got {_show(got)}")

    @classmethod
    def input_names(cls) -> list[str]:
        return [each.name for each in cls.INPUTS]

    @classmethod
    def check_presence(cls, present: Sequence[bool]) -> None:
        if len(present) > len(cls.INPUTS):
            raise cls.error("the inputs", ", ".join(cls.input_names()), len(present))
        for each, is_present in itertools.zip_longest(cls.INPUTS, present):
            if each.required and not is_present:
                raise cls.error(each.name, "a tensor", None)

    @classmethod
    def output_type(cls, dtypes: Sequence[np.dtype | None]) -> np.dtype | None:
        """Checks the types of the inputs. None stands for one that is absent or unknown."""
        given = [(each, dtype) for each, dtype in zip(cls.INPUTS, dtypes, strict=False) if dtype is not None]
        first, shared = next(((each.name, dtype) for each, dtype in given if each.type == "T"), ("", None))
        if shared is not None and shared.name not in cls.TYPES:
            raise cls.error(first, f"{', '.join(cls.TYPES[:-1])} or {cls.TYPES[-1]}", shared)
        for each, dtype in given:
            if dtype != (shared if each.type == "T" else each.type):
                raise cls.error(
                    each.name, f"{shared}, like {first}" if each.type == "T" else each.type, dtype
                )
        return shared if cls.OUTPUT_TYPE == "T" else np.dtype(cls.OUTPUT_TYPE)

    def check_channels(self, x: Shape, channels: int | None, per_group: int | None, group: int = 1) -> None:
        """Weights are seldom what is wrong, so X takes the blame when the two disagree."""
        if channels is not None and per_group is not None and channels != per_group * group:
            groups = f" with group = {group}" * (group > 1)
            raise self.error("X", f"of {per_group * group} channels, as W has{groups}", tuple(x))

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


def image_shape(batch: int | None, channels: int | None, sizes: Shape, channels_last: int) -> Shape:
    return (batch, *sizes, channels) if channels_last else (batch, channels, *sizes)


def product(*sizes: int | None) -> int | None:
    return None if None in sizes else math.prod(size for size in sizes if size is not None)
