"""Has `onnxruntime.quantization` measure the ranges, and write the standard nodes in the QDQ form."""

import contextlib
import io
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.quantization import MinMaxCalibrater, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import PercentileCalibrater, TensorsData

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import load_model
from onnxshift.graph.save import save_model
from onnxshift.graph.temporary import temporary_folder
from onnxshift.library import register
from onnxshift.measure.runtime import open_session, quiet_options, runtime_errors
from onnxshift.quantization._selection import MATRIX_PRODUCTS
from onnxshift.samples import Feeds, Sample

METHODS = {"minmax": MinMaxCalibrater, "percentile": PercentileCalibrater}
Progress = Callable[[int, int], None]
Ranges: TypeAlias = TensorsData


class _Once:
    """A `CalibrationDataReader` of one sample. The calibraters hold every tensor until a reader ends."""

    def __init__(self, feeds: Feeds) -> None:
        self._left = [feeds]

    def get_next(self) -> Feeds | None:
        return self._left.pop() if self._left else None


def calibrate(
    model: ir.Model, tensors: Collection[str], samples: Sequence[Sample], method: str, progress: Progress
) -> tuple[onnx.ModelProto, TensorsData]:
    """Returns the model as the runtime's quantizer wants it, and the range of each of these tensors."""

    class Calibrater(METHODS[method]):  # type: ignore[valid-type, misc]
        def select_tensors_to_calibrate(self, proto: onnx.ModelProto) -> tuple[Any, Any]:
            return sorted(tensors), super().select_tensors_to_calibrate(proto)[1]

    with temporary_folder() as folder:
        is_large = save_model(model, source := folder / "float.onnx") is not None
        calibrater = Calibrater(
            source, None, str(folder / "augmented.onnx"), use_external_data_format=is_large
        )
        proto = onnx.ModelProto()
        proto.CopyFrom(calibrater.model)
        calibrater.augment_graph()
        calibrater.model = None
        calibrater.infer_session = _session(folder / "augmented.onnx")
        for done, sample in enumerate(samples, 1):
            with runtime_errors(f"the model fails on {sample.name}"), _without_printing():
                calibrater.collect_data(_Once(sample.feeds()))
            progress(done, len(samples))
        with _without_printing():
            ranges = calibrater.compute_data()
        calibrater.infer_session = None
    for name in tensors:
        if not all(math.isfinite(end.item()) for end in ranges[name].range_value):
            raise OnnxShiftError(
                f"on this data the tensor {name!r} is empty or not finite, so it has no range to round to: "
                "keep the nodes that read it in float"
            )
    return proto, ranges


def range_of(value: ir.Value, ranges: Ranges) -> tuple[float, float]:
    low, high = ranges[value.name].range_value
    return low.item(), high.item()


def _without_printing() -> contextlib.AbstractContextManager[Any]:
    """The percentile calibrater prints as it goes."""
    return contextlib.redirect_stdout(io.StringIO())


def _session(path: Path) -> Any:
    options = register(quiet_options())
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # numpy works between runs.
    with runtime_errors("ONNX Runtime cannot open the float model"):
        return open_session(str(path), options)


def insert_rounding(
    proto: onnx.ModelProto,
    ranges: TensorsData,
    nodes: Sequence[ir.Node],
    others: Collection[str],
    reduce_range: bool,
) -> ir.Model:
    """Quantizes these standard nodes, and rounds the tensors in `others` too. It uses `proto` up."""
    quantizer = QDQQuantizer(
        proto,
        per_channel=True,
        reduce_range=reduce_range,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=ranges,
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        extra_options={"OpTypesToExcludeOutputQuantization": MATRIX_PRODUCTS},
    )
    for name in others:
        quantizer.quantize_activation_tensor(name)
    return load_model(quantizer.quantize_model())
