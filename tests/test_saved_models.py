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
    "kernels": lambda path: session(path, library=True),
    "InferenceSession": onnxshift.InferenceSession,
    "reference": lambda path: ReferenceEvaluator(onnx.load(path), new_ops=onnxshift.reference.OPS),
    "optimized": lambda path: session(onnxshift.optimize(path)),
    "lowered": lambda path: session(onnxshift.lower(path, deform_conv=False)),
}


@pytest.mark.parametrize("op_type", SPECS)
@pytest.mark.parametrize("opener", OPENERS)
def test_version_1_files_keep_opening(op_type, opener):
    feeds = dict(np.load(FOLDER / f"{op_type}.npz"))
    expected = feeds.pop("Y")
    running = OPENERS[opener](str(FOLDER / f"{op_type}.onnx"))
    assert relative_error(running.run(None, feeds)[0], expected) < 1e-5
