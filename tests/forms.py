"""Runs a case in each form of its op: the reference, the function body, and the compiled kernel."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift import opset
from onnxshift.cases import Case
from onnxshift.spec import SPECS

RUNTIME_VERSION = tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])
needs_standard_deform_conv = pytest.mark.skipif(
    RUNTIME_VERSION < (1, 25), reason="this ONNX Runtime has no DeformConv"
)


def session(model, *, library=False, threads=1, optimize=True):
    """A stock session, with nothing of ours but perhaps the library."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library:
        onnxshift.register(options)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, feeds, **settings):
    """The first output."""
    return session(model, **settings).run(None, feeds)[0]


def body(case, **settings):
    return run(opset.attach(case.model(**settings)), case.feeds())


def kernel(case, **settings):
    """The model has no bodies, so only the kernel can run it."""
    return run(case.model(**settings), case.feeds(), library=True)


FORMS = {"reference": Case.expected, "body": body, "kernel": kernel}


def case_of(op_type, *inputs, **attributes):
    """A case whose inputs are all fed."""
    absent = (None,) * (len(SPECS[op_type].INPUTS) - len(inputs))
    arrays = tuple(None if x is None else np.asarray(x) for x in inputs)
    return Case(op_type, op_type, arrays + absent, attributes, constant_weights=False)


def assert_right(case, got):
    assert case.error(got) <= case.tolerance, case


def one_variant_of_each(cases):
    """Each row of the table once, with its layouts and types taking turns."""
    rows = {}
    for case in cases:
        rows.setdefault(case.name.rpartition("-")[0].removesuffix("-last"), []).append(case)
    return [variants[index % len(variants)] for index, variants in enumerate(rows.values())]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)
