"""The stages between a file and the model that a session loads. Each hands a value to the next."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxshift import opset
from onnxshift.census import is_unknown
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.constants import held_tensor
from onnxshift.graph.edit import replace_value
from onnxshift.graph.external import OutsideFolderError
from onnxshift.graph.load import EXTERNAL_FILES, load_model
from onnxshift.graph.normalize import set_ir_version
from onnxshift.graph.protos import SMALL_BYTES
from onnxshift.graph.read import is_op, producer, weight_bytes
from onnxshift.graph.save import save_model
from onnxshift.library import register
from onnxshift.report import Report
from onnxshift.rewrite import cpu, layout, lower_ir, optimize_ir
from onnxshift.rewrite.blur import STAYS_BLOCKED
from onnxshift.rewrite.lowering.blur_pool import split_convolutions
from onnxshift.rewrite.prepare import lost_layers
from onnxshift.rewrite.spelled_out.views import VIEWS
from onnxshift.session import handover, keys, tuning
from onnxshift.session.options import NO_LAYERS, Request, first_cause
from onnxshift.session.providers import Target
from onnxshift.session.runtime import config_entry


class Unusable(OnnxShiftError):
    """The model cannot be read or rewritten, though the runtime may still take it."""


@dataclass(frozen=True)
class _Plan:
    """`shared` names the initializers that the options replace."""

    shared: list[str]
    why_not_tuned: str | None
    runs_blocked: bool  # The runtime will run its own convolutions in its blocked layout.


@dataclass(frozen=True)
class Prepared:
    """`source` is the request's own where the original is as good."""

    source: str | bytes
    report: Report


@contextlib.contextmanager
def prepared(request: Request, target: Target, tuning_failure: str | None = None) -> Iterator[Prepared]:
    """Yields what to create the session from, and registers the library if that is needed."""
    with contextlib.ExitStack() as files:
        try:
            result = _prepare(request, target, files, tuning_failure)
        except tuning.Failure as failure:  # It used up the graph, and other blurs pay without it.
            result = _prepare(request, target, files, str(failure))
        yield result
    if request.saves and result.source is not request.source and target.has_kernels:
        _make_portable(request)


def _prepare(
    request: Request, target: Target, files: contextlib.ExitStack, tuning_failure: str | None
) -> Prepared:
    model = _load(request)
    plan = _plan(request, target, model, tuning_failure)
    # The runtime describes an output as its file does. Where nothing reads one, a stale size does no harm,
    # unless it comes from a view: the runtime merges a chain of those into one Reshape to that size.
    declared = {value.name: value.shape for value in model.graph.outputs if not value.uses()}
    was_ours = opset.has_our_nodes(model)
    try:
        report = _rewrite(model, target, plan, request.saves)
    except OnnxShiftError as refusal:
        raise refusal if was_ours else Unusable(refusal) from None
    is_changed = was_ours or bool(report.fused) or lost_layers(model)
    has_layers = is_changed or any(refusal.reason == STAYS_BLOCKED for refusal in report.declined)
    why_not_tuned = plan.why_not_tuned or first_cause(
        {
            NO_LAYERS: not has_layers and not request.tune,
            "the runtime has no float32 convolution left to run": not tuning.has_convolutions(model),
        }
    )
    report = dataclasses.replace(report, tuned=why_not_tuned is None, why_not_tuned=why_not_tuned)
    if not is_changed and not report.tuned:
        return Prepared(request.source, report)
    if report.tuned:
        model = tuning.tune(model, request.copy_options())
    if any(node.domain.startswith(opset.DOMAIN) for node in model.graph.all_nodes()):
        register(request.options)
    if not request.saves:
        _declare_outputs(model, declared)
    # TensorRT, CoreML and others name their caches after the model's file. Nameless, two models could meet.
    name = Path(request.source).name if isinstance(request.source, str) and not target.on_cpu else None
    try:
        source = handover.hand_over(model, files, name=name)
    except OnnxShiftError as refusal:  # Over 2 GB, there has to be room for a file.
        raise Unusable(refusal) from None
    handover.discard(model, source)
    return Prepared(source, report)


def _declare_outputs(model: ir.Model, shapes: dict[str | None, ir.Shape | None]) -> None:
    for value in model.graph.outputs:
        if not producer(value, *VIEWS):
            value.shape = shapes.get(value.name) or value.shape


def _load(request: Request) -> ir.Model:
    try:
        model = load_model(request.parsed, request.data_folder)
    except OutsideFolderError:  # Older runtimes would read it.
        raise
    except OnnxShiftError as refusal:  # The runtime also takes .ort files, and weights that the options hold.
        register(request.options)
        raise Unusable(refusal) from None
    set_ir_version(model, 4)
    # Paddle2ONNX writes each weight as a node. As initializers they are counted, and streamed.
    for node in [node for node in model.graph if is_op(node, "Constant")]:
        if (
            (tensor := held_tensor(node))
            and tensor.nbytes > SMALL_BYTES
            and not node.outputs[0].is_graph_output()
        ):
            weight = ir.Value(name=node.outputs[0].name, const_value=tensor)
            replace_value(node.outputs[0], weight)
            model.graph.register_initializer(weight)
    return model


def _plan(request: Request, target: Target, model: ir.Model, tuning_failure: str | None) -> _Plan:
    names = (name for graph in model.graphs() for name in graph.initializers)
    shared, supplied = request.replaced_weights(names, model.meta[EXTERNAL_FILES])
    is_huge = weight_bytes(model) > handover.MAX_MESSAGE_BYTES
    causes: dict[str, object] = {
        "the options supply its external data": supplied,
        "the options replace a weight of a subgraph": set(shared) - set(model.graph.initializers),
        "it is over 2 GB, and the options name a folder for its data": is_huge and request.data_folder,
    }
    if cause := request.why_not_rewrite() or first_cause(causes):
        if opset.has_our_nodes(model):
            register(request.options)
        raise Unusable(cause)
    op_types = {node.op_type for node in model.graph.all_nodes()}
    causes = {
        "only a session on the CPU is tuned": not target.on_cpu,
        "the options replace some of its weights": shared,
        "the model is quantized": "DequantizeLinear" in op_types,
        "its weights are over 1 GB": weight_bytes(model) > tuning.MAX_WEIGHT_BYTES,
    }
    why_not_tuned = first_cause(causes) or request.why_not_tune() or tuning_failure
    return _Plan(shared, why_not_tuned, bool(target.on_cpu and request.changes_layouts))


def _rewrite(model: ir.Model, target: Target, plan: _Plan, will_be_saved: bool) -> Report:
    """Leaves our nodes where the target has kernels for them, and standard ones elsewhere."""
    ops = {(node.domain, node.op_type) for node in model.graph.all_nodes()}
    is_plain = all(domain == "" and op != "DeformConv" and not is_unknown(domain, op) for domain, op in ops)
    if target.prefers_standard and is_plain:
        return Report()
    with _overridable(model, plan.shared):
        report = optimize_ir(model, fuse_blocked=not plan.runs_blocked, fuse_convs=target.on_cpu)
        if target.on_cpu and plan.why_not_tuned:
            cpu.redo(model)
        if target.prefers_standard:
            lower_ir(model, target.has_deform_conv, use_bodies=not target.has_kernels)
    if not target.on_cpu:
        split_convolutions(model)
    if target.channels_last:
        layout.to_channels_last(model)
    model.functions.clear()
    # Embedding raises the opset now, before the runtime adds nodes of its own.
    opset.embed(model) if will_be_saved else opset.complete(model)
    return report


@contextlib.contextmanager
def _overridable(model: ir.Model, names: list[str]) -> Iterator[None]:
    """Lists these initializers as inputs for a while, so that no rewrite relies on their values."""
    count = len(model.graph.inputs)
    values = (model.graph.initializers[name] for name in names)
    model.graph.inputs.extend([value for value in values if not value.is_graph_input()])
    yield
    model.graph.inputs[:] = model.graph.inputs[:count]


def _make_portable(request: Request) -> None:
    """The runtime saves our nodes without their bodies. This puts them back, where the format has room."""
    saved = Path(request.options.optimized_model_filepath)
    if (config_entry(request.options, keys.SAVE_FORMAT) or saved.suffix[1:]).upper() == "ORT":
        warnings.warn(f"{saved} holds ai.onnxshift nodes, so it loads only with the library", stacklevel=2)
        return
    model = load_model(saved)
    opset.embed(model)
    save_model(model, saved)
