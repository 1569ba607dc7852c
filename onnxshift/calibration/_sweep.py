"""Runs a model a few nodes at a time on all samples, so that weights can change between the steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxshift.graph.normalize import fix_names
from onnxshift.graph.read import reads
from onnxshift.measure.runtime import RuntimeFailure, open_session, quiet_options, runtime_errors
from onnxshift.samples import Sample
from onnxshift.samples.image_input import fed_inputs
from onnxshift.session import InferenceSession

_MEMORY_BYTES = 1 << 30


class CannotLoad(RuntimeFailure):
    """The runtime lacks a kernel for a node that the next step needs."""


class Sweep:
    """Each node runs once for each sample. A value is kept until the last node that reads it has run.

    Where those values would not fit in memory, the last samples go.
    """

    def __init__(self, model: ir.Model, samples: Sequence[Sample]) -> None:
        fix_names(model.graph)
        self._model, inputs = model, fed_inputs(model)
        self._names = [sample.name for sample in samples]
        self._states: list[dict[ir.Value, Any]] = []
        size = 0
        for feeds in (sample.feeds() for sample in samples):
            self._states.append({value: feeds[str(value.name)] for value in inputs})
            if (size := size + _bytes(self._states[-1])) > _MEMORY_BYTES:
                break
        # What follows from constants alone is not in here: it is computed again wherever it is read.
        self._waiting: dict[ir.Value, set[ir.Node]] = {value: set() for value in inputs}
        for node in model.graph:
            if varying := [value for value in reads(node) if value in self._waiting]:
                for value in varying:
                    self._waiting[value].add(node)
                self._waiting.update((value, set()) for value in node.outputs)

    def __len__(self) -> int:
        return len(self._states)

    def varies(self, value: ir.Value | None) -> bool:
        return value in self._waiting

    def compute(self, *wanted: ir.Value) -> list[list[np.ndarray]]:
        """For each sample, the arrays of these values."""
        if nodes := self._missing(wanted):
            self._advance(nodes, wanted)
        return [[state[value] for value in wanted] for state in self._states]

    def _missing(self, wanted: Sequence[ir.Value]) -> list[ir.Node]:
        found, pending = set(), list(wanted)
        while pending:
            value = pending.pop()
            if value not in self._states[0] and (node := value.producer()) is not None and node not in found:
                found.add(node)
                pending += reads(node)
        return [node for node in self._model.graph if node in found]

    def _advance(self, nodes: list[ir.Node], wanted: Sequence[ir.Value]) -> None:
        read = dict.fromkeys(value for node in nodes for value in reads(node))
        for value in read.keys() & self._waiting.keys():
            self._waiting[value].difference_update(nodes)
        inputs = [value for value in read if value in self._states[0]]
        kept = [
            value
            for value in dict.fromkeys(
                [*self._states[0], *(value for node in nodes for value in node.outputs)]
            )
            if self._waiting.get(value) or value in wanted
        ]
        outputs = [value for value in kept if value not in self._states[0]]
        weights = [value for value in read if value.is_initializer() and value.graph is self._model.graph]
        session, size = self._open(nodes, inputs, outputs, weights), 0
        for index, state in enumerate(self._states):
            with runtime_errors(f"the model cannot run on {self._names[index]}"):
                results = session.run(None, {value.name: state[value] for value in inputs})
            state.update(zip(outputs, results, strict=True))
            self._states[index] = {value: state[value] for value in kept}
            if (size := size + _bytes(self._states[index])) > _MEMORY_BYTES:
                del self._states[index + 1 :]

    def _open(
        self, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value], weights: list[ir.Value]
    ) -> Any:
        graph = onnx.helper.make_graph(
            [ir.serde.serialize_node(node) for node in nodes],
            "step",
            [_declare(value, self._states[0][value]) for value in inputs],
            [onnx.ValueInfoProto(name=value.name) for value in outputs],
            [onnx.numpy_helper.from_array(v.const_value.numpy(), v.name) for v in weights if v.const_value],
        )
        opsets = [onnx.helper.make_opsetid(*pair) for pair in self._model.opset_imports.items()]
        step = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=max(self._model.ir_version, 8))
        options = quiet_options()
        options.enable_cpu_mem_arena = False  # Each kept output would hold on to the whole arena.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            return open_session(step.SerializeToString(), options, create=InferenceSession)
        except RuntimeFailure as failure:
            raise CannotLoad(f"ONNX Runtime cannot load a part of the model: {failure}") from failure


def _bytes(state: dict[ir.Value, Any]) -> int:
    return sum(getattr(array, "nbytes", 0) for array in state.values())


def _declare(value: ir.Value, example: Any) -> onnx.ValueInfoProto:
    """Shape inference leaves some types open, and a real value settles them."""
    if not isinstance(example, np.ndarray):
        return ir.serde.serialize_value(value)
    shape = value.shape or [None] * example.ndim
    sizes = [size if isinstance(size, int) and size >= 0 else None for size in shape]
    kind = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
    return onnx.helper.make_tensor_value_info(str(value.name), kind, sizes)
