"""A function body that is the lowered form of just the nodes in one file.

A general body serves any attributes, so it is large and slow. This one leaves the runtime with the very
nodes that `lower` would write. One body must still serve every node of an op, so whatever differs between
their forms is handed over in `body_*` attributes, which the kernels ignore.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshift import opset
from onnxshift.graph.build import Operand
from onnxshift.graph.constants import constant
from onnxshift.rewrite.lowering import forms
from onnxshift.rewrite.lowering.emitter import Emitter
from onnxshift.spec.op import BODY_PREFIX, Shape

_MARK = "Written for the nodes of this file. After editing one, call onnxshift.opset.attach."


@dataclass(frozen=True)
class _Step:
    """A node of a form. Unless `needed`, its result is that of `otherwise`."""

    op_type: str
    operands: list[ir.Value | None]
    attributes: dict[str, ir.Attr]
    output: ir.Value
    needed: bool = True
    otherwise: ir.Value | None = None


class _Recorder(Emitter):
    """Notes a node's form, the steps that this node skips included, and leaves the graph alone."""

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node, can_wrap=False)
        self.steps: list[_Step] = []
        self._slots = [_stand_in(value) for value in node.inputs]
        self.inputs = [given and slot for given, slot in zip(self.inputs, self._slots, strict=True)]
        # Inputs and results are numbered alike in every form of one structure.
        self.numbers = {slot: number for number, slot in enumerate(self._slots)}

    def shape(self, index: int, rank: int) -> Shape:
        """People edit the input sizes of a file. The kernel follows such an edit, so the body must too."""
        shape = super().shape(index, rank)
        return shape if index else (None, shape[1], *[None] * (rank - 2))

    def constant(self, values: Any) -> ir.Value:
        tensor = ir.Tensor(self.array(values))
        return ir.Value(shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)

    def node(
        self, op_type: str, operands: Sequence[Operand], attributes: Mapping[str, Any], domain: str = ""
    ) -> ir.Node:
        return ir.Node(domain, op_type, [], outputs=[self._note(op_type, operands, attributes)])

    def optional(
        self, needed: Any, op_type: str, x: ir.Value, *operands: Operand, **attributes: Any
    ) -> ir.Value:
        return self._note(op_type, (x, *operands), attributes, bool(needed), x)

    def optional_input(self, index: int, neutral: np.ndarray) -> ir.Value:
        is_given = self.inputs[index] is not None
        return self._note("Identity", [self._slots[index]], {}, is_given, self.constant(neutral))

    def structure(self) -> list[Any]:
        """Equal for the forms that one body can serve."""

        def source(value: ir.Value | None) -> Any:
            return value and self.numbers.get(value, (value.dtype, "constant"))

        return [
            [(slot.dtype, len(slot.shape or ())) for slot in self._slots[:1]],
            *(
                (step.op_type, [source(v) for v in (*step.operands, step.otherwise)], sorted(step.attributes))
                for step in self.steps
            ),
        ]

    def _note(
        self,
        op_type: str,
        operands: Sequence[Operand],
        attributes: Mapping[str, Any],
        needed: bool = True,
        otherwise: ir.Value | None = None,
    ) -> ir.Value:
        values = [self.value(operand) for operand in operands]
        while values and values[-1] is None:
            values.pop()
        converted = {each.name: each for each in ir.convenience.convert_attributes(attributes)}
        self.steps.append(_Step(op_type, values, converted, ir.Value(), needed, otherwise))
        self.numbers[self.steps[-1].output] = len(self.numbers)
        return self.steps[-1].output


class _Writer:
    """Writes the one function for forms of equal structure, and gives each caller its attributes."""

    def __init__(self, callers: list[ir.Node], recorded: list[_Recorder], version: int) -> None:
        self._callers, self._numbers = callers, recorded[0].numbers
        self._values = [ir.Value(name=name) for name in recorded[0].spec.input_names()]
        self._graph = ir.Graph(list(self._values), [], nodes=[], opset_imports={"": version})
        self._count = 0
        for steps in zip(*(recorder.steps for recorder in recorded), strict=True):
            self._values.append(self._step(steps))

    def function(self, result: ir.Value) -> ir.Function:
        y, first = self._values[self._numbers[result]], self._callers[0]
        self._graph.outputs.append(y)
        for node in reversed(list(self._graph)):
            if node.outputs[0] is not y and not node.outputs[0].uses():
                self._graph.remove(node, safe=True)
        self._graph.doc_string = _MARK
        declared = [ir.Attr(each.name, each.type, None) for each in first.attributes.values()]
        return ir.Function(first.domain, first.op_type, graph=self._graph, attributes=declared)

    def _step(self, steps: Sequence[_Step]) -> Any:
        needed = [step.needed for step in steps]
        if not any(needed):
            return self._operand([step.otherwise for step in steps])
        operands = [self._operand(values) for values in zip(*(step.operands for step in steps), strict=True)]
        attributes = [
            self._shared(name, [step.attributes[name] for step in steps]) for name in steps[0].attributes
        ]
        node = self._node(steps[0].op_type, operands, attributes)
        if all(needed):
            return self._add(node)
        # The runtime folds this If as it loads the model.
        skipped = self._node("Identity", [self._operand([step.otherwise for step in steps])], [])
        branches = [
            ir.AttrGraph(name, ir.Graph([], inner.outputs, nodes=[inner], name=f"{inner.name}_branch"))
            for name, inner in (("then_branch", node), ("else_branch", skipped))
        ]
        condition = self._constant([ir.Tensor(np.array(each)) for each in needed])
        return self._add(self._node("If", [condition], branches))

    def _operand(self, values: Sequence[Any]) -> ir.Value | None:
        if values[0] is None or values[0] in self._numbers:
            return values[0] and self._values[self._numbers[values[0]]]
        return self._constant([value.const_value for value in values])

    def _constant(self, tensors: Sequence[ir.TensorProtocol]) -> ir.Value:
        value = self._shared("value", [ir.AttrTensor("value", tensor) for tensor in tensors])
        return self._add(self._node("Constant", [], [value]))

    def _shared(self, name: str, attributes: Sequence[ir.Attr]) -> ir.Attr:
        """The value itself where all callers agree, and else a reference to their own."""
        if all(_key(each) == _key(attributes[0]) for each in attributes):
            return attributes[0]
        reference = f"{BODY_PREFIX}{name}_{self._count}"
        for caller, each in zip(self._callers, attributes, strict=True):
            caller.attributes[reference] = ir.Attr(reference, each.type, each.value)
        return ir.RefAttr(name, reference, attributes[0].type)

    def _node(self, op_type: str, inputs: Sequence[ir.Value | None], attributes: list[ir.Attr]) -> ir.Node:
        name = f"{op_type}_{self._count}"
        self._count += 1
        return ir.Node("", op_type, inputs, attributes, name=name, outputs=[ir.Value(name=name)])

    def _add(self, node: ir.Node) -> ir.Value:
        self._graph.append(node)
        return node.outputs[0]


def embedder(source: ir.Model, exact: Collection[str] = ()) -> Callable[[ir.Model], ir.Model]:
    """Reads a model before it is rewritten, and returns what gives the result its bodies, in place.

    A node that is fused from standard ops promises what those did, and so does a tailored body. One that the
    source has already promises all of the specification, such as a reflection wider than the image. The ops
    in `exact` do too.
    """
    has_deform_conv = opset.uses_standard_deform_conv(source)
    tailored = {each.name for each in source.functions.values() if each.doc_string == _MARK}
    general = {node.op_type for node in opset.our_nodes(source)} - tailored | set(exact)
    if "BlurPool" in general:  # It may take in the Conv or the upsampling before it.
        general |= {"ConvBlurPool", "AliasFreeActivation"}
    if "BlurUpsample" in general:
        general.add("AliasFreeActivation")
    if not has_deform_conv:  # The file must go on running where the runtime lacks that op.
        general.add("DeformConv")

    def embed(model: ir.Model) -> ir.Model:
        def offer(callers: list[ir.Node]) -> ir.Function | None:
            return None if callers[0].op_type in general else _tailor(callers, model)

        if opset.has_our_nodes(model):
            opset.embed(model, has_deform_conv, offer)
        return model

    return embed


def _tailor(callers: list[ir.Node], model: ir.Model) -> ir.Function | None:
    """The body for these complete nodes of one op. None unless they have forms of one structure."""
    form = forms(standard=True).get(callers[0].op_type)
    if form is None:
        return None
    recorded = [_Recorder(node) for node in callers]
    results = [form(recorder) for recorder in recorded]
    structure = recorded[0].structure()
    if results[0] is None or None in results or any(each.structure() != structure for each in recorded):
        return None
    version = model.opset_imports[""]
    if max(recorder.opset for recorder in recorded) > version:
        return None
    # Inside a Loop, ONNX Runtime loses the result of an If that it folds, if a Shape reads that result.
    needs_if = len({tuple(step.needed for step in each.steps) for each in recorded}) > 1
    if needs_if and any(node.graph is not model.graph for node in callers):
        return None
    return _Writer(callers, recorded, version).function(results[0])


def _stand_in(value: Any) -> ir.Value:
    """A form may read a constant input. One value may be two inputs, so each gets its own."""
    array = constant(value)
    tensor = None if array is None else ir.Tensor(array)
    return ir.Value(shape=value.shape, type=value.type, const_value=tensor)


def _key(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.value.shape, attribute.value.tobytes()
    return attribute.value
