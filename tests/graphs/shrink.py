"""Makes a failing case smaller, one edit at a time, for as long as it still fails."""

import copy
from collections.abc import Callable, Iterator

import numpy as np
import onnx
import onnx.inliner
from onnx import helper

from tests.graphs.case import Case, meaning, subgraphs, walk
from tests.graphs.evaluate import evaluate

# The first input of the others has another type than the output.
_NOT_SKIPPED = ("Identity", "Cast", "CastLike", "Equal", "Greater", "If", "Shape", "Where")


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Each edit is tried from where the last one succeeded, until a whole round gains nothing."""
    while True:
        before = case
        for edit in _EDITS:
            position = 0
            while found := _first_failing(edit, case, position, fails):
                position, case = found
        if case is before:
            return case


def _first_failing(edit: Callable, case: Case, start: int, fails: Callable) -> tuple[int, Case] | None:
    for position, candidate in enumerate(edit(case)):
        if position >= start and _weight(candidate := candidate.pruned()) < _weight(case):
            try:
                if fails(candidate):
                    return position, candidate
            except (ValueError, KeyError, IndexError):  # The edit left a graph that has no meaning.
                continue
    return None


def _weight(case: Case) -> tuple[int, ...]:
    """Every accepted edit lowers this, so shrinking ends."""
    nodes, graph = case.nodes(), case.model.graph
    working = sum(node.op_type != "Identity" for node in nodes)
    return (
        len(case.model.functions),
        working,
        len(nodes),
        len(graph.output),
        len(case.feeds),
        graph.ByteSize(),
    )


def _one_run(case: Case) -> Iterator[Case]:
    for feed in case.feeds:
        yield Case(copy.deepcopy(case.model), [feed])


def _one_output(case: Case) -> Iterator[Case]:
    """Drops an output, or ends the graph at an earlier tensor."""
    graph, values = case.model.graph, evaluate(case.model, case.feeds[0])
    choices = [[info for info in graph.output if info != dropped] for dropped in graph.output]
    for name in (name for node in graph.node for name in node.output if name in values):
        element = helper.np_dtype_to_tensor_dtype(values[name].dtype)
        choices.append([helper.make_tensor_value_info(name, element, None)])
    for outputs in filter(None, choices):
        model = copy.deepcopy(case.model)
        del model.graph.output[:]
        model.graph.output.extend(outputs)
        yield Case(model, case.feeds)


def _inline_functions(case: Case) -> Iterator[Case]:
    if case.model.functions:
        yield Case(onnx.inliner.inline_local_functions(case.model), case.feeds)


def _feed_a_tensor(case: Case) -> Iterator[Case]:
    """Replaces a node by an input that holds its result."""
    runs = [evaluate(case.model, feed) for feed in case.feeds]
    for index, node in reversed(list(enumerate(case.model.graph.node))):
        name = node.output[0]
        if len(node.output) > 1 or name not in runs[0]:
            continue
        with np.errstate(over="ignore"):
            arrays = [np.asarray(values[name].value, values[name].dtype) for values in runs]
        sizes = [n[0] if len(set(n)) == 1 else None for n in zip(*(x.shape for x in arrays), strict=True)]
        model = copy.deepcopy(case.model)
        del model.graph.node[index]
        element = helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, sizes))
        yield Case(model, [feed | {name: x} for feed, x in zip(case.feeds, arrays, strict=True)])


def _take_a_branch(case: Case) -> Iterator[Case]:
    for index, node in enumerate(case.model.graph.node):
        for branch in subgraphs(node) if node.op_type == "If" else ():
            model = copy.deepcopy(case.model)
            nodes = list(case.model.graph.node)
            nodes[index : index + 1] = (
                *branch.node,
                helper.make_node("Identity", [branch.output[0].name], node.output),
            )
            del model.graph.node[:]
            model.graph.node.extend(nodes)
            model.graph.initializer.extend(branch.initializer)
            yield Case(model, case.feeds)


def _skip_a_node(case: Case) -> Iterator[Case]:
    """Replaces a node, at any depth, by a copy of its image."""
    for index, node in enumerate(map(meaning, case.nodes())):
        if node and node.input and len(node.output) == 1 and node.op_type not in _NOT_SKIPPED:
            edited = Case(copy.deepcopy(case.model), case.feeds)
            source = node.input[2 if node.op_type == "Loop" else 0]
            edited.nodes()[index].CopyFrom(helper.make_node("Identity", [source], node.output))
            yield edited


def _drop_an_identity(case: Case) -> Iterator[Case]:
    for number, graph in enumerate(_graphs(case)):
        for index in (index for index, node in enumerate(graph.node) if node.op_type == "Identity"):
            edited = Case(copy.deepcopy(case.model), case.feeds)
            nodes = _graphs(edited)[number].node
            (source,), (name,) = nodes[index].input, nodes[index].output
            for reader in walk(nodes):
                reader.input[:] = [source if operand == name else operand for operand in reader.input]
            yield edited


def _forget_shapes(case: Case) -> Iterator[Case]:
    """Drops the recorded shapes, so those that stay are part of the fault."""
    edited = Case(copy.deepcopy(case.model), case.feeds)
    for graph in _graphs(edited):
        del graph.value_info[:]
        for info in graph.output:
            info.type.tensor_type.ClearField("shape")
    yield edited


def _graphs(case: Case) -> list[onnx.GraphProto]:
    return [case.model.graph, *(graph for node in case.nodes() for graph in subgraphs(node))]


# Shapes go first, since the other edits would make them stale.
_EDITS = (
    _forget_shapes,
    _one_run,
    _one_output,
    _inline_functions,
    _feed_a_tensor,
    _take_a_branch,
    _skip_a_node,
    _drop_an_identity,
)
