"""What the tests of quantized models share."""

import collections

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import onnxshift


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.left = iter(samples)

    def get_next(self):
        return next(self.left, None)


def samples(model, count=4, seed=0, shape=None):
    first, rng = model.graph.input[0], np.random.default_rng(seed)
    shape = shape or [dim.dim_value for dim in first.type.tensor_type.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(first.type.tensor_type.elem_type)
    return [{first.name: rng.standard_normal(shape).astype(dtype)} for _ in range(count)]


def by_the_runtime(model, folder, form="QDQ", activations="QUInt8", weights="QInt8", **settings):
    """The file that `quantize_static` writes. Its sums of 7-bit weights saturate on no processor."""
    onnx.save(model, folder / "float.onnx")
    quantization.quantize_static(
        folder / "float.onnx",
        folder / "int8.onnx",
        Reader(samples(model)),
        quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
        **{"per_channel": True, "reduce_range": True, **settings},
    )
    return onnx.load(folder / "int8.onnx")


def quantized(model, data=None, **settings):
    """With 7-bit weights, for the same reason."""
    return onnxshift.quantize(model, samples(model) if data is None else data, reduce_range=True, **settings)


def run(model, feeds, kind=onnxshift.InferenceSession):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return kind(model.SerializeToString(), options).run(None, feeds)


def op_counts(model):
    return collections.Counter(node.op_type for node in model.graph.node)


def as_it_runs(model, folder):
    """The graph that the runtime makes of a saved file, with the library alone."""
    options = onnxshift.register(onnxruntime.SessionOptions())
    options.optimized_model_filepath, options.log_severity_level = str(folder / "runs.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "runs.onnx")
