"""Reads our nodes, and writes them in portable form."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph import normalize as plain
from onnxshift.graph import shapes
from onnxshift.graph.build import Builder
from onnxshift.graph.edit import set_attributes, set_input
from onnxshift.graph.inference import Described
from onnxshift.graph.read import dtype_of, input_at, label, static_shape
from onnxshift.spec import DOMAIN, VERSION, Op, spec_of

BODY_OPSET = 19  # the first that compares strings


def normalize(model: ir.Model) -> None:
    """Inlines all functions but our bodies, and refuses a model that needs a later version of our ops."""
    version = max(graph.opset_imports.get(DOMAIN, VERSION) for graph in _scopes(model))
    plain.normalize(model, kept_domain=DOMAIN)
    # Once it has seen the library, the runtime imports version 1000 into every model that it saves.
    if version > VERSION and has_our_nodes(model):
        raise OnnxShiftError(
            f"the model needs {DOMAIN} version {version}, but this onnxshift has version {VERSION}: "
            "upgrade onnxshift"
        )
    if DOMAIN in model.opset_imports or has_our_nodes(model):
        model.opset_imports[DOMAIN] = VERSION
        model.opset_imports.setdefault("", BODY_OPSET)


def infer_shapes(model: ir.Model, *rules: shapes.Rule) -> None:
    """Sees through our nodes too, and refuses one whose inputs do not fit it."""
    shapes.infer_shapes(model, _describe, *rules)


def complete(model: ir.Model) -> None:
    """Writes every attribute of our nodes and no other, and a `[0]` tensor for each absent input."""
    for node in our_nodes(model):
        model.opset_imports[DOMAIN] = VERSION
        spec, build = read_spec(node), Builder(node)
        node.attributes.clear()
        set_attributes(node, **written(spec))
        for index, each in enumerate(spec.INPUTS):
            if input_at(node, index) is not None:
                continue
            dtype = dtype_of(node) if each.type == "T" else ir.DataType.from_numpy(np.dtype(each.type))
            if dtype is None:  # No elements of X.
                set_input(node, index, build.op("Gather", build.op("Reshape", node.inputs[0], [-1]), []))
            else:
                set_input(node, index, np.empty(0, dtype.numpy()))


def read_spec(node: ir.Node) -> Op:
    """The checked attributes of one of our nodes, with the defaults filled in."""
    try:
        spec = spec_of(node.op_type)
        spec.check_presence([value is not None for value in node.inputs])
        x = static_shape(node.inputs[0])
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        return spec.create(attributes, None if x is None else len(x) - 2)
    except OnnxShiftError as error:
        raise _in_node(node, error) from None


def written(spec: Op) -> dict[str, Any]:
    return {name: list(v) if isinstance(v, tuple) else v for name, v in dataclasses.asdict(spec).items()}


def present(value: ir.Value | None) -> ir.Value | None:
    """`value`, or None where it stands for an absent input."""
    return None if static_shape(value) == (0,) else value


def our_nodes(model: ir.Model) -> list[ir.Node]:
    """Our nodes, in subgraphs and local functions too."""
    return [node for graph in _scopes(model) for node in graph.all_nodes() if node.domain == DOMAIN]


def has_our_nodes(model: ir.Model) -> bool:
    return bool(our_nodes(model))


def _scopes(model: ir.Model) -> list[ir.Graph]:
    return [
        model.graph,
        *(function.graph for function in model.functions.values() if function.domain != DOMAIN),
    ]


def _describe(node: ir.Node) -> Sequence[Described] | None:
    if node.domain != DOMAIN:
        return None
    x = static_shape(input_at(node, 0))
    spec = None if x is None else read_spec(node)
    try:
        dtypes = [value.dtype.numpy() if value and value.dtype else None for value in node.inputs]
        dtype = spec_of(node.op_type).output_type(dtypes)
        kind = None if dtype is None else ir.TensorType(ir.DataType.from_numpy(dtype))
        if spec is None:
            return [(kind, None)]
        if dtypes[0] is not None:
            spec.check_type(dtypes[0])
        others = (static_shape(present(input_at(node, index))) for index in range(1, len(spec.INPUTS)))
        shape = ir.Shape(spec.output_shape(x, *others))
    except OnnxShiftError as error:
        raise _in_node(node, error) from None
    if shape.is_unknown_dim(0) and (batch := node.inputs[spec.BATCH_INPUT]) and batch.shape:
        shape[0] = batch.shape[0]
    return [(kind, shape)]


def _in_node(node: ir.Node, error: object) -> OnnxShiftError:
    return OnnxShiftError(f"node {label(node)!r}: {error}")
