"""What a model's output stands for, as far as its graph and its name tell."""

import math
import re

import onnx_ir as ir

from onnxshift.graph.read import attribute, is_op, producer

_ACTIVATIONS = ("Softmax", "Sigmoid")
_CHOICES = ("ArgMax", "TopK")
_COPIES = ("Cast", "DequantizeLinear", "Flatten", "Identity", "QuantizeLinear", "Reshape", "Squeeze")
_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "AveragePool", "ReduceMean")
_NORMALIZATIONS = ("BatchNormalization", "LayerNormalization", "LpNormalization", "Tanh")
_CLASS_NAME = re.compile(r"logit|class|prob|score|label|seg", re.IGNORECASE)
_EMBEDDING_NAME = re.compile(r"emb|feat|pool|hidden|latent|descriptor", re.IGNORECASE)
_IMAGENET_CLASSES = (1000, 1001)


def before_activation(value: ir.Value) -> tuple[ir.Value, str | None]:
    """Looks back through a softmax or sigmoid, a choice of the top classes, and rounding to 8 bits."""
    found = value
    while (node := producer(value, *_ACTIVATIONS, *_CHOICES, *_COPIES)) and node.inputs[0] is not None:
        value = node.inputs[0]
        if node.op_type in _ACTIVATIONS:
            return value, node.op_type
        if node.op_type in _CHOICES or (node.op_type == "QuantizeLinear" and found is node.outputs[0]):
            found = value
    return found, None


def count_classes(shape: tuple[int, ...] | None, batch: int) -> int:
    """0 unless the shape holds one row of scores for each image."""
    if shape is None or not (shape[:1] == (batch,) or (batch == 1 and len(shape) <= 1)):
        return 0
    classes = math.prod(shape) // batch
    return classes if classes in (1, *shape) else 0


def holds_classes(output: ir.Value, length: int) -> bool:
    """Tells class scores from an embedding, which is pooled or normalized last, or is called one."""
    node, name = _last_step(output), str(output.name)
    if is_op(node, *_ACTIVATIONS, *_CHOICES) or _CLASS_NAME.search(name):
        return True
    if _EMBEDDING_NAME.search(name):
        return False
    if node is not None and is_op(node, *_POOLS):  # SqueezeNet and Darknet pool their class scores.
        return length in _IMAGENET_CLASSES or bool(producer(node.inputs[0], "Conv"))
    if node is not None and is_op(node, "Div", "Mul"):
        node = _last_step(node.inputs[1], "Clip", "Expand", "Max", "Add", "Reciprocal")
    return not is_op(node, *_NORMALIZATIONS, "ReduceL2", "Sqrt", "Pow")


def class_axis(output: ir.Value) -> int | None:
    """The axis of a map's class scores. An image, a flow or a feature map has none."""
    if (node := _last_step(output)) is not None and is_op(node, "Softmax", "LogSoftmax", "ArgMax"):
        return attribute(node, "axis", 0 if node.op_type == "ArgMax" else -1)
    return 1 if _CLASS_NAME.search(str(output.name)) else None


def is_integer(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and not value.type.dtype.is_floating_point()


def _last_step(value: ir.Value | None, *ignored: str) -> ir.Node | None:
    while node := producer(value, *_COPIES, *ignored):
        value = node.inputs[0]
    return None if value is None else value.producer()
