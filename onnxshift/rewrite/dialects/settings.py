"""The settings of a custom node, under any of their names. What is missing or stated two ways is refused."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import Declined
from onnxshift.graph.read import attribute
from onnxshift.spec.dialects import IGNORED, SETTINGS, Dialect
from onnxshift.spec.op import MAX_SIZE

_PAIRS = ("stride", "padding", "dilation", "kernel_size")
_SHOWN = 60
# Each name that a node may use: its setting, and the axes for which it speaks.
_NAMES = {
    name + suffix: (setting, axes)
    for setting, names in SETTINGS.items()
    for name in names
    for suffix, axes in ({"": (0, 1), "_h": (0,), "_w": (1,)} if setting in _PAIRS else {"": (0,)}).items()
}


class Settings:
    """`inputs` are those that the node takes as constant inputs."""

    def __init__(self, node: ir.Node, dialect: Dialect, inputs: Iterable[tuple[str, Any]]) -> None:
        given = [(name, attribute(node, name)) for name in node.attributes]
        self._stated: dict[tuple[str, int], tuple[str, int]] = {}
        for name, value in [*given, *(_info(node).items() if dialect.plugin else ()), *inputs]:
            if name in _NAMES:
                self._record(name, value, dialect)
            elif name not in IGNORED and not isinstance(value, str):
                raise Declined(f"its attribute {name!r} is not known, and may change what it computes")

    def number(self, setting: str, default: int | None = None, axis: int = 0) -> int:
        if (setting, axis) in self._stated:
            return self._stated[setting, axis][1]
        if default is None:
            raise Declined(f"it lacks the attribute {' or '.join(SETTINGS[setting])}")
        return default

    def pair(self, setting: str, default: int | None = None) -> list[int]:
        return [self.number(setting, default, axis) for axis in (0, 1)]

    def _record(self, name: str, value: Any, dialect: Dialect) -> None:
        setting, axes = _NAMES[name]
        numbers = _integers(name, value)
        is_doubled = setting == "padding" and len(numbers) == 4 and numbers[::2] == numbers[1::2]
        if is_doubled and (dialect.doubles_padding or len(set(numbers)) == 1):
            numbers = numbers[::2]
        if len(numbers) not in (1, len(axes)):
            expected = "a height and a width" if len(axes) == 2 else "one number"
            raise Declined(f"its {name} is {numbers}, not {expected}")
        for axis, number in zip(axes, numbers * 2, strict=False):
            other, earlier = self._stated.setdefault((setting, axis), (name, number))
            if earlier != number:
                raise Declined(f"its {other} is {earlier}, but its {name} is {number}")


def _info(node: ir.Node) -> dict[str, Any]:
    try:
        info = json.loads(attribute(node, "info") or "{}")
    except (ValueError, TypeError, RecursionError):
        info = None
    if not isinstance(info, dict):
        raise Declined("its attribute info is not a JSON object")
    return info


def _integers(name: str, value: Any) -> list[int]:
    """YOLACT++'s export writes its numbers as text."""
    if isinstance(value, str) and value.isdecimal() and len(value) < _SHOWN:
        value = int(value)
    values = value.ravel().tolist() if isinstance(value, np.ndarray) else value
    values = values if isinstance(values, list) else [values]
    if not all(isinstance(each, int) and abs(each) <= MAX_SIZE for each in values):
        raise Declined(f"its {name} is {repr(values)[:_SHOWN]}, not whole numbers up to 2^29")
    return list(map(int, values))
