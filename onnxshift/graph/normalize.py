"""Brings a model to the plain form that the rest of this package expects, with its meaning unchanged."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, TopologicalSortPass

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.read import subgraphs

# The runtime's fusions give new constants these names unchecked, and fail if a file that it saved has them.
_RUNTIME_NAMES = re.compile(r"(splits|squeeze_axes|gemm_(input|output)_shape)(_token_\d+)?")


def normalize(model: ir.Model, kept_domain: str | None = None) -> None:
    """Sorts the nodes and inlines the model's functions, apart from those of `kept_domain`."""
    set_ir_version(model, 4)
    functions = [function for function in model.functions.values() if function.domain != kept_domain]
    for imports in (model.opset_imports, *(function.opset_imports for function in functions)):
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
    # In a valid model, a function's ops mean the same at its opset and at the model's.
    for function in functions:
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    try:
        if functions or not _is_sorted(model.graph, set()):  # The runtime takes any order.
            TopologicalSortPass()(model)
        if functions:
            InlinePass(lambda function: function.domain != kept_domain)(model)
    except (ValueError, ir.passes.PassError) as error:
        raise OnnxShiftError(f"the model is not valid: {error.__cause__ or error}") from error
    for function in functions:
        model.functions.pop(function.identifier(), None)


def set_ir_version(model: ir.Model, least: int) -> None:
    """Raises the IR version no further than needed."""
    if model.ir_version < 4:  # It had to list constants as inputs; later, an input can be overridden.
        for graph in model.graphs():
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    model.ir_version = max(model.ir_version, least)


def fix_names(graph: ir.Graph) -> None:
    """Makes each name unique among all scopes, which the runtime confuses when it folds an If.

    Inputs, outputs and initializers have the first pick. An omitted output keeps its empty name.
    """
    graphs = [graph, *graph.subgraphs()]
    values = dict.fromkeys(
        value
        for scope in graphs
        for value in (
            *scope.inputs,
            *scope.outputs,
            *scope.initializers.values(),
            *(output for node in scope for output in node.outputs),
        )
    )
    constants = (value for value in values if value.is_initializer())
    private = (value for value in constants if not (value.is_graph_input() or value.is_graph_output()))
    reserved = [value.name for value in private if _RUNTIME_NAMES.fullmatch(value.name or "")]
    _make_unique([value for value in values if value.name != ""], reserved)
    _make_unique([node for scope in graphs for node in scope if node.name])


def _make_unique(named: Iterable[Any], reserved: Iterable[str | None] = ()) -> None:
    first: dict[str | None, Any] = dict.fromkeys((None, *reserved))
    twins = [each for each in named if first.setdefault(each.name, each) is not each]
    numbers = itertools.count(1)
    for each in twins:
        each.name = next(name for n in numbers if (name := f"{each.name or 'value'}_{n}") not in first)


def _is_sorted(graph: ir.Graph, seen: set[ir.Node]) -> bool:
    for node in graph:
        if not seen.issuperset(node.predecessors()) or not all(_is_sorted(g, seen) for g in subgraphs(node)):
            return False
        seen.add(node)
    return True
