"""Builds small graphs for the tests of the rewrites, and holds each result against the stock runtime."""

import functools
import math
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import onnxshift
from onnxshift.graph.save import to_proto
from onnxshift.measure.error import relative_error
from onnxshift.rewrite import optimize_with_report
from onnxshift.session import runtime, stages
from onnxshift.session.options import Request
from onnxshift.session.providers import Target

TYPE_NAMES = {np.float32: "float", np.float16: "float16", np.float64: "double"}
STOCK_HAS_DEFORM_CONV = runtime.HAS_DEFORM_CONV


def binomial(channels, *kernel):
    taps = [np.array([math.comb(k - 1, i) for i in range(k)]) / 2 ** (k - 1) for k in kernel]
    return np.tile(functools.reduce(np.multiply.outer, taps), (channels, 1, *[1] * len(kernel)))


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def build(body, shape=(2, 4, 9, 8), dtype=np.float32, opset=19, inputs="", outputs="", extra="", **constants):
    """A model from `x` to `y` in ONNX's text syntax. The constant `w` is a 3x3 blur unless it is given."""
    name = TYPE_NAMES[dtype]
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]> '
        f"net ({name}[{','.join(map(str, shape))}] x {inputs}) => "
        f"({name}[{','.join('?' * len(shape))}] y {outputs}) {{ {body} }} {extra}"
    )
    for key, value in {"w": binomial(4, 3, 3), **constants}.items():
        array = np.asarray(value)
        array = array.astype(dtype) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
    return model


def every_conv3x3_pays():
    """Test graphs are too thin to gain by it."""
    return mock.patch("onnxshift.rewrite.cpu.conv3x3._gain", lambda *_: 1)


def our_ops(model):
    def walk(graph):
        for node in graph.node:
            yield from [node.op_type] if node.domain == "ai.onnxshift" else []
            yield from (op for attribute in node.attribute for op in walk(attribute.g))

    return list(walk(model.graph))


def stock(model):
    """A session without the runtime's own rewrites, some of which get odd padding wrong."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def loaded(model, target=None, tune=None):
    """The model that a session would load, and its report."""
    request = Request(model.SerializeToString(), onnxruntime.SessionOptions(), tune, {})
    with stages.prepared(request, target or Target()) as prepared:
        return onnx.load_from_string(prepared.source), prepared.report


def check(model, shape=None, tolerance=1e-5, **feeds):
    """Optimizes and compares results. Returns the op types left and the reasons, each as one text."""
    if not STOCK_HAS_DEFORM_CONV and any(node.op_type == "DeformConv" for node in model.graph.node):
        pytest.skip("this runtime has no DeformConv to compare with")
    before = model.SerializeToString()
    result, report = optimize_with_report(model)
    optimized = to_proto(result)
    assert model.SerializeToString() == before
    onnx.checker.check_model(optimized, full_check=True)
    assert onnxshift.optimize(optimized) == optimized

    x = model.graph.input[0].type.tensor_type
    values = noise(*(shape or [dim.dim_value for dim in x.shape.dim]))
    feeds["x"] = values.astype(onnx.helper.tensor_dtype_to_np_dtype(x.elem_type))
    expected = stock(model).run(None, feeds)
    assert relative_error(stock(optimized).run(None, feeds), expected) < tolerance
    assert relative_error(onnxshift.InferenceSession(before).run(None, feeds), expected) < tolerance
    ops = " ".join(node.op_type for node in optimized.graph.node)
    return ops, "; ".join(refusal.reason for refusal in report.declined)
