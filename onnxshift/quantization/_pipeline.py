"""The steps from a float model and its samples to the quantized model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateInitializersPass, RemoveUnusedNodesPass

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import ModelSource, load_model
from onnxshift.graph.normalize import fix_names
from onnxshift.graph.read import is_op, sole_consumer
from onnxshift.graph.save import to_proto
from onnxshift.quantization import _integers, _shielding, _standard
from onnxshift.quantization._prepare import find_nodes, prepare
from onnxshift.quantization._sample_range import add_probe
from onnxshift.quantization._selection import Selection, data_inputs, select
from onnxshift.quantization._standard import METHODS, Progress, Ranges
from onnxshift.report import Report
from onnxshift.rewrite.lowering.tailoring import embedder
from onnxshift.samples import Data, Preprocessing, Sample, read_samples


@dataclass(frozen=True)
class Rounded:
    """A model in the QDQ form, where our layers are still float nodes, beside its float original.

    `layers` has the name and op type of each quantized node, and `ours` those that become our integer nodes,
    with the range of their samples. `seams` names the Identity nodes to remove, and `embed` adds the bodies.
    """

    model: ir.Model
    original: ir.Model
    layers: dict[str, str]
    ours: dict[str, _integers.Range | None]
    seams: set[str]
    report: Report
    embed: Callable[[ir.Model], ir.Model]


def quantize(
    model: ModelSource,
    data: Data,
    *,
    keep_float: Iterable[str] = (),
    method: str = "minmax",
    reduce_range: bool = False,
    preprocessing: Preprocessing | None = None,
) -> onnx.ModelProto:
    """Returns the model with uint8 activations and int8 weights, calibrated on `data`.

    The model is anything that `optimize` takes. `data` is feed dicts, a `CalibrationDataReader`, or the paths
    of images and `.npz` files. `keep_float` names the nodes to leave in float, where `*` matches any text.
    `method` is `minmax` or `percentile`. `reduce_range` gives the runtime's own layers 7-bit weights, whose
    sums cannot saturate on an x86 processor without VNNI.
    """
    loaded = load_model(model)
    samples = read_samples(loaded, data, preprocessing)
    rounded = round_model(loaded, samples, keep_float=keep_float, method=method, reduce_range=reduce_range)
    return to_proto(finish(rounded))


def round_model(
    model: ir.Model,
    samples: Sequence[Sample],
    *,
    keep_float: Iterable[str] = (),
    method: str = "minmax",
    reduce_range: bool = False,
    progress: Progress = lambda done, total: None,
) -> Rounded:
    """Prepares `model` in place, and calibrates it."""
    if method not in METHODS:
        raise OnnxShiftError(f"expected a method among {', '.join(METHODS)}, got {method!r}")
    properties = {name: getattr(model, name) for name in ("producer_name", "producer_version")}
    embed = embedder(model, exact=("QuantizedBlurPool", "QuantizedMaxBlurPool"))
    report, graph = prepare(model), model.graph
    kept = find_nodes(graph, [keep_float] if isinstance(keep_float, str) else keep_float)
    selection = select(graph, kept)
    if not selection.nodes:
        left = "is left to quantize" if kept else "can be quantized"
        raise OnnxShiftError(
            f"no layer {left}: that takes a convolution, a matrix product or a 2-D blur, in float32 or "
            "float16, with constant weights, outside any If or Loop"
        )
    _shielding.separate_weights(selection)
    seams = _shielding.add_seams(graph, selection)
    ours = {node: add_probe(node) for node in selection.nodes if selection.is_ours(node)}
    for conv in [node for node in ours if is_op(node, "Conv")]:
        _integers.state_pads(conv)
    fix_names(graph)

    tensors = [value for node in selection.nodes for value in _rounded_values(node, selection)]
    names = {str(value.name) for value in (*tensors, *filter(None, ours.values()))}
    proto, ranges = _standard.calibrate(model, names, samples, method, progress)
    sample_ranges = {
        str(node.name): _standard.range_of(probe, ranges) if probe else None for node, probe in ours.items()
    }
    _share_concat_ranges(selection, ranges)
    others = dict.fromkeys(str(value.name) for node in ours for value in _rounded_values(node, selection))
    standard = [node for node in selection.nodes if node not in ours]
    rounded = _standard.insert_rounding(proto, ranges, standard, others, reduce_range)
    for name, value in properties.items():
        setattr(rounded, name, value)
    rounded.metadata_props.clear()
    rounded.metadata_props.update(model.metadata_props)
    rounded.graph.sort()
    layers = {str(node.name): node.op_type for node in selection.nodes}
    return Rounded(rounded, model, layers, sample_ranges, {str(node.name) for node in seams}, report, embed)


def finish(rounded: Rounded) -> ir.Model:
    """Turns `rounded.model` into the file that is saved."""
    model = rounded.model
    for node in [node for node in model.graph if node.name in rounded.seams]:
        _shielding.remove_seam(node)
    RemoveUnusedNodesPass()(model)
    for node in [node for node in model.graph if node.name in rounded.ours]:
        _integers.convert(node, rounded.ours[str(node.name)])
    for node in [node for node in model.graph if node.name not in rounded.layers]:
        _shielding.hide_rounding(node)
    DeduplicateInitializersPass()(model)
    return rounded.embed(model)


def _rounded_values(node: ir.Node, selection: Selection) -> list[ir.Value]:
    return [*data_inputs(node), *(() if node in selection.gives_float else node.outputs)]


def _share_concat_ranges(selection: Selection, ranges: Ranges) -> None:
    """A layer that only a Concat reads rounds to its range at once, so that the Concat only copies."""
    for concat in [node for node in reversed(selection.nodes) if is_op(node, "Concat")]:
        joint = ranges[concat.outputs[0].name]
        for x in data_inputs(concat):
            source = x.producer()
            takes_any_range = source is not None and source.op_type.endswith(("Conv", "BlurPool", "Concat"))
            is_relu = is_op(source, "Relu") and joint.range_value[0] >= 0  # Its range does its work.
            if sole_consumer(x) is concat and (takes_any_range or is_relu):
                ranges[x.name] = joint
