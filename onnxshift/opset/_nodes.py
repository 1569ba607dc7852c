"""Reads our nodes, and writes them in portable form."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from onnxshift._errors import OnnxShiftError
from onnxshift.reference import SPECS
from onnxshift.reference._op import DOMAIN, Op

VERSION = 1
BODY_OPSET = 19  # the first that compares strings
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_ABSENT = "onnxshift_absent_"


def complete(model: ir.Model) -> None:
    """Writes every attribute of our nodes, and a `[0]` tensor for each absent input."""
    import_domains(model)
    inline_functions_with(model, lambda node: node.domain == DOMAIN and has_references(node))
    added = False
    for scope in scopes(model):
        for node in [node for node in scope.all_nodes() if node.domain == DOMAIN]:
            spec = read(node)
            node.attributes.update((a.name, a) for a in ir.convenience.convert_attributes(written(spec)))
            node.resize_inputs(len(spec.INPUTS))
            for index in [index for index, value in enumerate(node.inputs) if value is None]:
                node.replace_input_with(index, _absent(node, scope))
                added = True
    if added:
        set_ir_version(model, 4)
        fix_names(model)


def check_version(model: ir.Model) -> None:
    """Refuses a model that was written for a later version of our ops."""
    for scope in scopes(model):
        # Once it has seen the library, the runtime imports version 1000 into every model that it saves.
        if (version := scope.opset_imports.get(DOMAIN, VERSION)) > VERSION and has_our_nodes(model):
            raise OnnxShiftError(
                f"the model needs {DOMAIN} version {version}, but this onnxshift has version {VERSION}: "
                "upgrade onnxshift"
            )


def import_domains(model: ir.Model) -> None:
    """Imports our domain wherever it is used, and the standard one under its usual name."""
    check_version(model)
    for scope in scopes(model):
        if DOMAIN in scope.opset_imports:
            scope.opset_imports[DOMAIN] = VERSION
        if "ai.onnx" in scope.opset_imports:
            scope.opset_imports.setdefault("", scope.opset_imports.pop("ai.onnx"))
        if any(node.domain == DOMAIN for node in scope.all_nodes()):
            model.opset_imports[DOMAIN] = scope.opset_imports[DOMAIN] = VERSION
            scope.opset_imports.setdefault("", model.opset_imports.setdefault("", BODY_OPSET))


def read(node: ir.Node) -> Op:
    """The checked attributes of one of our nodes, with the defaults filled in."""
    try:
        spec = spec_of(node.op_type)
        spec.check_presence([value is not None for value in node.inputs])
        x = node.inputs[0]
        rank = len(x.shape) - 2 if x is not None and x.shape is not None else None
        return spec.create({name: attribute.value for name, attribute in node.attributes.items()}, rank)
    except OnnxShiftError as error:
        raise in_node(node, error) from None


def spec_of(op_type: str) -> type[Op]:
    if op_type not in SPECS:
        raise OnnxShiftError(f"{DOMAIN} has no op {op_type!r}; it has {', '.join(SPECS)}")
    return SPECS[op_type]


def written(spec: Op) -> dict[str, Any]:
    return {name: list(v) if isinstance(v, tuple) else v for name, v in dataclasses.asdict(spec).items()}


def label(node: ir.Node) -> str:
    """What a message calls the node."""
    return node.name or node.outputs[0].name or node.op_type


def in_node(node: ir.Node, error: object) -> OnnxShiftError:
    return OnnxShiftError(f"node {label(node)!r}: {error}")


def present(value: ir.Value | None) -> ir.Value | None:
    """`value`, or None where it stands for an absent input."""
    if value is None or value.shape is None:
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        return None if tensor is not None and tensor.shape == (0,) else value
    return None if value.shape == (0,) else value


def dtype_of(node: ir.Node) -> ir.DataType | None:
    """All inputs and outputs have one type, so any that is known will do."""
    return next((v.dtype for v in (*node.inputs, *node.outputs) if v is not None and v.dtype), None)


def scopes(model: ir.Model) -> list[ir.Graph | ir.Function]:
    """The main graph and the model's own functions."""
    return [model.graph, *(function for function in model.functions.values() if function.domain != DOMAIN)]


def our_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Our nodes, in subgraphs and local functions too."""
    return (node for scope in scopes(model) for node in scope.all_nodes() if node.domain == DOMAIN)


def has_our_nodes(model: ir.Model) -> bool:
    return next(our_nodes(model), None) is not None


def has_references(node: ir.Node) -> bool:
    return any(attribute.is_ref() for attribute in node.attributes.values())


def inline_functions_with(model: ir.Model, needs_caller: Callable[[ir.Node], bool]) -> None:
    """Inlines the model's own functions, if one holds a node that only its caller can settle."""
    functions = scopes(model)[1:]
    if any(needs_caller(node) for function in functions for node in function.all_nodes()):
        # In a valid model, a function's ops mean the same at its opset and at the model's.
        for function in functions:
            for domain, version in function.opset_imports.items():
                function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
        InlinePass(lambda function: function.domain != DOMAIN)(model)


def set_ir_version(model: ir.Model, least: int) -> None:
    """Raises the IR version no further than needed."""
    if model.ir_version < 4:  # It had to list constants as inputs; later, an input can be overridden.
        for graph in model.graphs():
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    model.ir_version = max(model.ir_version, least)


def fix_names(model: ir.Model) -> None:
    """Makes names unique. An omitted output keeps its empty name: one with a name has to be computed."""
    nodes = [node for scope in scopes(model) for node in scope.all_nodes()]
    omitted = [output for node in nodes for output in node.outputs if output.name == ""]
    NameFixPass()(model)
    for output in omitted:
        output.name = ""


def _absent(node: ir.Node, scope: ir.Graph | ir.Function) -> ir.Value:
    dtype = dtype_of(node)
    if dtype is not None and isinstance(scope, ir.Graph):
        name = _ABSENT + dtype.name.lower()
        while name in scope.initializers and present(scope.initializers[name]) is not None:
            name += "_"
        if name not in scope.initializers:
            tensor = ir.tensor(np.empty(0, dtype.numpy()), name=name)
            scope.register_initializer(ir.val(name, dtype, [0], const_value=tensor))
        return scope.initializers[name]
    # No elements of X: that has its type, whatever a function is called with, at every opset.
    assert node.graph is not None
    tape = ir.tape.Tape()
    flat, none = (tape.op("Constant", [], {"value": ir.tensor(np.array(n, np.int64))}) for n in ([-1], []))
    empty = tape.op("Gather", [tape.op("Reshape", [node.inputs[0], flat]), none])
    node.graph.insert_before(node, tape.nodes)
    return empty
