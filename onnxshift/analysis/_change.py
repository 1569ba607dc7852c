"""How far a changed model's outputs are from its original's, by a measure that suits each."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from onnxshift.analysis import _meaning
from onnxshift.analysis._network import remove_with_dependents
from onnxshift.analysis._shift import Progress
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import ModelSource, load_model
from onnxshift.graph.read import is_op
from onnxshift.graph.save import runnable
from onnxshift.graph.selection import after_selection
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import open_session, quiet_options, runtime_errors
from onnxshift.rewrite.prepare import prepare
from onnxshift.samples import Data, Preprocessing, Sample, read_samples
from onnxshift.samples.image_input import fed_inputs
from onnxshift.session import InferenceSession

Kind = Literal["class scores", "class map", "values", "candidates"]


@dataclass
class OutputChange:
    """One tensor's relative L2 error for each sample and, where it holds classes, the share that agree.

    A detector's lists cannot be compared row by row. The scores of its `candidates` stand in for them.
    """

    name: str
    kind: Kind = "values"
    errors: dict[str, float] = field(default_factory=dict)
    agreement: dict[str, float] = field(default_factory=dict)


def changes(
    original: ModelSource,
    changed: ModelSource,
    data: Data,
    *,
    preprocessing: Preprocessing | None = None,
    progress: Progress = lambda done, total: None,
) -> list[OutputChange]:
    """Runs both models on `data`: images, array files or feed dicts.

    Outputs that need more inputs than an image are left out.
    """
    model = load_model(original)
    samples = read_samples(model, data, preprocessing, image_only=True)
    before, after = _Reading(model, samples[0]), _Reading(load_model(changed), samples[0])
    if len(before.tensors) != len(after.tensors):
        raise OnnxShiftError("the two models do not have the same outputs")
    found = [OutputChange(str((output or value).name)) for value, output in before.tensors.items()]
    for done, sample in enumerate(samples if found else (), 1):
        feeds = sample.feeds()
        batch = next((len(x) for x in feeds.values() if getattr(x, "ndim", 0) > 3), 1)
        with runtime_errors(f"the model cannot run on {sample.name}"):
            results = [each.session.run(None, feeds) for each in (before, after)]
        for change, output, old, new in zip(found, before.tensors.values(), *results, strict=True):
            change.errors[sample.name] = relative_error(new, old)
            change.kind, classes = _classes(output, old, batch)
            if classes is not None:
                change.agreement[sample.name] = 1 - relative_error(_classes(output, new, batch)[1], classes)
        progress(done, len(samples))
    return found


class _Reading:
    """A session whose results can be compared. `tensors` maps each to the output that it stands for."""

    def __init__(self, model: ir.Model, example: Sample) -> None:
        prepare(model)
        graph, given = model.graph, example.feeds()
        remove_with_dependents(graph, [value for value in fed_inputs(model) if value.name not in given])
        listed = after_selection(graph)
        self.tensors: dict[ir.Value, ir.Value | None] = {}
        for output in graph.outputs:
            if (source := _meaning.before_activation(output)[0]).producer() not in listed:
                is_choice = _meaning.is_integer(output) or output.producer() in listed
                self.tensors.setdefault(source if is_choice else output, output)
            elif scores := _candidates(graph, listed):
                self.tensors.setdefault(scores, None)
        if not self.tensors:
            return
        graph.outputs[:] = self.tensors
        options = quiet_options()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with runnable(model) as source_bytes:
            self.session = open_session(source_bytes, options, create=InferenceSession)


def _candidates(graph: ir.Graph, listed: set[ir.Node]) -> ir.Value | None:
    """The scores from which the first selection picks."""
    first = next(node for node in graph if node in listed)
    scores = first.inputs[1 if is_op(first, "NonMaxSuppression") else 0]
    while scores is not None and _meaning.is_integer(scores) and (node := scores.producer()) and node.inputs:
        scores = node.inputs[0]
    return scores


def _classes(output: ir.Value | None, array: Any, batch: int) -> tuple[Kind, np.ndarray | None]:
    if output is None:
        return "candidates", None
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        return "values", None
    if length := _meaning.count_classes(array.shape, batch):
        if length > 1 and _meaning.holds_classes(output, length):
            return "class scores", array.reshape(batch, length).argmax(1)
    elif array.ndim > 3 and (axis := _meaning.class_axis(output)) is not None and array.shape[axis] > 1:
        return "class map", array.argmax(axis)
    return "values", None
