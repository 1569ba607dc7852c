"""If, Loop and local functions, with other patterns inside them."""

import numpy as np
from onnx import helper

from tests.graphs.bounds import exact
from tests.graphs.builder import Builder
from tests.graphs.case import subgraphs, walk
from tests.graphs.patterns.layers import conv, require

_DEEPEST = 3


def branch(g: Builder, x: str) -> str:
    require(len(g.scopes) < _DEEPEST)
    if g.chance(0.4):
        condition = g.input(lambda _: np.array(g.chance(0.7)), [(), ()])
    elif g.chance(0.8):
        size = g.op("Gather", g.op("Shape", x), 2)
        condition = g.op(g.pick("Equal", "Greater"), size, g.shapes(x)[0][2] - g.pick(0, 1))
    else:
        condition = g.constant(g.chance(0.7))
    first = last = g.local_names
    branches = {}
    for name, steps in (("then_branch", g.pick(1, 1, 2)), ("else_branch", g.pick(0, 0, 1))):
        g.local_names = g.pick(first, last)  # Sibling graphs may use the same names.
        with g.scope():
            branches[name] = g.graph([], [_body(g, x, steps)])
        last = max(last, g.local_names)
    g.local_names = last
    return g.op("If", condition, **branches)


def loop(g: Builder, x: str) -> str:
    """The image may shrink with each step."""
    require(len(g.scopes) < _DEEPEST)
    count = g.pick(0, 1, 2, 2, 3)
    count = g.input(lambda _: np.array(count), [(), ()]) if g.chance(0.3) else g.constant(count)
    step, proceeds, carried = g.name(), g.name(), g.name()
    for values in g.values:
        values |= {step: exact(0), proceeds: exact(True), carried: values[x]}
    was_in_loop, g.in_loop = g.in_loop, True
    try:
        with g.scope():
            outputs = [g.op("Identity", proceeds), _body(g, carried, g.pick(1, 1, 2))]
            body = g.graph([g.info(step, []), g.info(proceeds, []), g.recorded(carried)], outputs)
    finally:
        g.in_loop = was_in_loop
    return g.op("Loop", count, True, x, body=body)


def function(g: Builder, x: str) -> str:
    """It takes one attribute from its caller, and may be called twice."""
    require(len(g.scopes) < _DEEPEST)
    with g.scope(is_function=True) as scope:
        y = _body(g, x, g.pick(1, 1, 2))
    nodes = list(walk(scope.nodes))
    inner = {name for node in nodes for name in node.output} | {""}
    inner |= {info.name for node in nodes for graph in subgraphs(node) for info in graph.input}
    inputs = list(dict.fromkeys(name for node in nodes for name in node.input if name not in inner))

    passed = {}
    strides = [
        a for node in scope.nodes for a in node.attribute if a.name == "strides" and not node.doc_string
    ]
    if strides and g.chance(0.5):
        attribute = g.pick(*strides)
        passed["steps"], attribute.ref_attr_name = list(attribute.ints), "steps"
        attribute.ClearField("ints")
    name = f"Block_{g.name(is_global=True)}"
    g.evaluator.functions[name] = helper.make_function(
        "local", name, inputs, [y], scope.nodes, g.opset_imports(), list(passed)
    )
    y = g.op(name, *inputs, domain="local", **passed)
    if g.shapes(y) == g.shapes(x) and g.chance(0.6):
        y = g.op(name, *(y if operand == x else operand for operand in inputs), domain="local", **passed)
    return y


def _body(g: Builder, x: str, steps: int) -> str:
    """Returns an image with the channels of `x`, which the current scope computes."""
    y = g.grow(x, steps)
    if steps and len(g.scopes) < _DEEPEST and g.chance(0.25):
        y = g.pick(branch, branch, loop)(g, y)
    if g.channels(y) != g.channels(x):
        return conv(g, y, g.channels(x), [1] * g.rank)
    return g.op(g.pick("Abs", "Identity"), y) if y == x else y
