"""Files written at version 1 keep opening, with the outputs that they had then. Never regenerate them."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxshift
from onnxshift.measure.error import relative_error
from onnxshift.spec import SPECS
from tests.forms import session

FOLDER = Path(__file__).parent / "data" / "version1"
OPENERS = {
    "saved bodies": session,
    "saved bodies, not optimized": lambda path: session(path, optimize=False),
    "kernels": lambda path: session(path, library=True),
    "InferenceSession": onnxshift.InferenceSession,
    "reference": lambda path: ReferenceEvaluator(onnx.load(path), new_ops=onnxshift.reference.OPS),
    "optimized": lambda path: session(onnxshift.optimize(path)),
    "lowered": lambda path: session(onnxshift.lower(path, deform_conv=False)),
}


@pytest.mark.parametrize(
    "name", [*SPECS, "mask_in_offset", "blurred_network", "gather_network", "nested_graphs"]
)
@pytest.mark.parametrize("opener", OPENERS)
def test_version_1_files_keep_opening(name, opener):
    if (name, opener) == ("nested_graphs", "saved bodies"):  # Only the runtime's optimizer mixes them up.
        opener = "saved bodies, not optimized"
    feeds = dict(np.load(FOLDER / f"{name}.npz"))
    expected = feeds.pop("Y")
    running = OPENERS[opener](str(FOLDER / f"{name}.onnx"))
    got = running.run(None, feeds)[0]
    if (name, opener) == ("QuantizedDeformConv", "lowered"):  # That form does not round the samples.
        np.testing.assert_allclose(got.astype(int), expected, atol=5)
    else:
        assert relative_error(got, expected) < 1e-5
