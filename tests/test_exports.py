"""Real exporters' files keep their framework's results, and are fused where INDEX.tsv says so."""

import csv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift.graph.load import load_model
from onnxshift.measure.error import relative_error
from tests.rewriting import STOCK_HAS_DEFORM_CONV, our_ops

EXPORTS = Path(__file__).parent / "data" / "exports"
INDEX = list(csv.DictReader((EXPORTS / "INDEX.tsv").read_text().splitlines(), delimiter="\t"))


@pytest.mark.parametrize("row", INDEX, ids=lambda row: row["name"])
def test_export(row):
    path = EXPORTS / f"{row['name']}.onnx"
    original, optimized = onnx.load(path), onnxshift.optimize(path)
    onnx.checker.check_model(optimized, full_check=True)
    assert our_ops(optimized) or row["expect"] == "any"
    assert onnxshift.optimize(optimized) == optimized
    for value in (
        *original.graph.input,
        *original.graph.output,
        *optimized.graph.input,
        *optimized.graph.output,
    ):
        if not value.doc_string:  # An empty one is not written again.
            value.ClearField("doc_string")
    assert optimized.graph.input == original.graph.input
    for before, after in zip(original.graph.output, optimized.graph.output, strict=True):
        assert after == before if before.type.tensor_type.HasField("shape") else after.name == before.name

    if not STOCK_HAS_DEFORM_CONV and max(entry.version for entry in original.opset_import) > 21:
        pytest.skip("this runtime may not know the file's opset")
    content = optimized.SerializeToString()
    sessions = {
        "kernels": onnxruntime.InferenceSession(content, onnxshift.register(onnxruntime.SessionOptions())),
        "session": onnxshift.InferenceSession(path),
    }
    # A file that needed standard DeformConv may use it in our body too.
    if STOCK_HAS_DEFORM_CONV or not onnxshift.opset.uses_standard_deform_conv(load_model(path)):
        sessions["bodies"] = onnxruntime.InferenceSession(content)
    samples = [np.load(file) for file in EXPORTS.glob(f"{row['name']}.*npz")]
    assert samples
    for sample in samples:
        feeds = {key[3:]: sample[key] for key in sample if key.startswith("in:")}
        expected = [sample[f"out:{output.name}"] for output in original.graph.output]
        for name, session in sessions.items():
            error = relative_error(session.run(None, feeds), expected)
            assert error < (5e-3 if "fp16" in row["name"] else 2e-5), name
