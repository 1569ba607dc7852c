"""`antialias`: adds blurs to a network, then refits its weights on sample inputs to keep its answers."""

import dataclasses
from collections.abc import Callable

import onnx
import onnx_ir as ir

from onnxshift import opset
from onnxshift.graph.load import ModelSource, load_model
from onnxshift.graph.save import to_proto
from onnxshift.report import Report
from onnxshift.rewrite.antialiasing import add_blurs
from onnxshift.rewrite.prepare import prepare
from onnxshift.samples import Data, Preprocessing, read_samples

__all__ = ["antialias", "antialias_with_report"]


def antialias(
    model: ModelSource,
    filter_size: int = 3,
    *,
    stem: bool = False,
    patch_embeddings: bool = False,
    data: Data | None = None,
    preprocessing: Preprocessing | None = None,
) -> onnx.ModelProto:
    """Returns the model with a binomial blur before each subsampling. This changes what it computes.

    Without `data`, a trained model loses much accuracy. With a few real inputs (feed dicts, a
    `CalibrationDataReader`, or paths of array files or images), the layers after the blurs are refitted to
    give what they gave before. `preprocessing` applies to images.

    `stem` includes the first convolution, and `patch_embeddings` those whose kernel is their stride.
    """
    changed, _ = antialias_with_report(
        model,
        filter_size,
        stem=stem,
        patch_embeddings=patch_embeddings,
        data=data,
        preprocessing=preprocessing,
    )
    return to_proto(changed)


def antialias_with_report(
    source: ModelSource,
    filter_size: int = 3,
    *,
    stem: bool = False,
    patch_embeddings: bool = False,
    data: Data | None = None,
    preprocessing: Preprocessing | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[ir.Model, Report]:
    """As `antialias`. Every strided layer is in the report, and its notes say what was calibrated."""
    model = load_model(source)
    samples = [] if data is None else read_samples(model, data, preprocessing)
    prepare(model)
    original = model.clone()
    twins = dict(zip(model.graph.all_nodes(), original.graph.all_nodes(), strict=True))
    if not (report := add_blurs(model, filter_size, stem, patch_embeddings)).fused:
        return load_model(source), report
    if samples:
        from onnxshift.calibration._refit import refit  # Only this needs the runtime.

        note = refit(model, original, twins, samples, progress)
        report = dataclasses.replace(report, notes=[*report.notes, note])
    opset.embed(model)  # The general bodies: a lowered blur would fail on a map narrower than its filter.
    return model, report
