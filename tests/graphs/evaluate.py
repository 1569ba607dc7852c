"""Runs a graph by the rules, to learn what a right result is. It reads no recorded shape."""

import dataclasses

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.graphs import dialects
from tests.graphs.bounds import Bounded, exact
from tests.graphs.case import Feed, meaning, opset_of
from tests.graphs.rules import RULES
from tests.graphs.sampling import with_leak

Values = dict[str, Bounded]

_DEFORM_CONVS = ("DeformConv", "TRTDCNv3", *dialects.RULES)


def evaluate(model: onnx.ModelProto, feed: Feed, leaks: bool = False) -> Values:
    """Returns every tensor of the main graph. With `leaks`, deformable layers are the runtime's own."""
    evaluator = Evaluator(opset_of(model), {function.name: function for function in model.functions}, leaks)
    return evaluator.graph(model.graph, {}, {name: exact(array) for name, array in feed.items()})


@dataclasses.dataclass
class Evaluator:
    opset: int
    functions: dict[str, onnx.FunctionProto]
    leaks: bool = False

    def graph(self, graph: onnx.GraphProto, outer: Values, inputs: Values) -> Values:
        values = outer | {tensor.name: exact(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        values |= inputs
        for node in graph.node:
            self.run(node, values)
        return values

    def run(self, written: onnx.NodeProto, values: Values, caller: dict | None = None) -> None:
        """Adds the node's outputs to `values`. In a function, `caller` holds the attributes of the call."""
        if (node := meaning(written)) is None:
            return
        inputs = [values[name] if name else None for name in node.input]
        attributes = {
            a.name: caller[a.ref_attr_name] if a.ref_attr_name else _read(a) for a in node.attribute
        }
        if node.op_type == "Softmax":
            attributes["flattens"] = self.opset < 13
        if node.op_type == "If":
            outputs = self._outputs(attributes["then_branch" if inputs[0].value else "else_branch"], values)
        elif node.op_type == "Loop":
            count, _, *outputs = inputs
            for step in range(count.value.item()):
                _, *outputs = self._outputs(attributes["body"], values, exact(step), exact(True), *outputs)
        elif function := self.functions.get(node.op_type):
            local = dict(zip(function.input, inputs, strict=True))
            for inner in function.node:
                self.run(inner, local, attributes)
            outputs = [local[name] for name in function.output]
        else:
            with np.errstate(all="ignore"):
                result = RULES[node.op_type](*inputs, **attributes)
            if self.leaks and node.op_type in _DEFORM_CONVS:
                result = with_leak(inputs[0], result, channels_last=node.op_type == "TRTDCNv3")
            outputs = result if isinstance(result, list) else [result]
        if not all(output.value.size for output in outputs):
            raise ValueError("the result is empty")
        values.update(zip(node.output, outputs, strict=True))

    def _outputs(self, graph: onnx.GraphProto, outer: Values, *inputs: Bounded) -> list[Bounded]:
        values = self.graph(graph, outer, {info.name: x for info, x in zip(graph.input, inputs, strict=True)})
        return [values[info.name] for info in graph.output]


def _read(attribute: onnx.AttributeProto):
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value
