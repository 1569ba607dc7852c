"""Shapes reach across the ops that ONNX Runtime writes into the files that it saves."""

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxshift import InferenceSession, opset, optimize
from onnxshift.graph.load import load_model
from onnxshift.graph.save import to_proto
from onnxshift.graph.sizes import Sizes
from tests.rewriting import binomial, build, check, noise, stock

OPERANDS = {
    "row": noise(16),
    "matrix": noise(16, 5),
    "turned": noise(7, 1, 5, 16),
    "tall": noise(3, 5),
    "integers": np.ones((16, 5), np.int8),
    "packed": np.ones((5, 1, 8), np.uint8),
    "scales": noise(5),
    "unit": 0.5,
    "rows": [-1, 16],
}
BODIES = [
    "t = com.microsoft.BiasGelu(x, row)",
    "t = com.microsoft.SkipLayerNormalization(x, x, row, row)",
    "a, b, c, t = com.microsoft.SkipSimplifiedLayerNormalization(x, x, row)",
    "t = LayerNormalization(x, row, row)",
    "t = com.microsoft.FusedMatMul<transA=1>(x, tall)",
    "t = com.microsoft.FusedMatMul<transB=1>(x, turned)",
    "u = Transpose<perm=[1,0,2]>(x)  t = com.microsoft.FusedMatMul<transBatchA=1, transB=1>(u, x)",
    'u = Reshape(x, rows)  t = com.microsoft.FusedGemm<activation="Relu">(u, matrix)',
    "t = com.microsoft.DynamicQuantizeMatMul(x, integers, unit)",
    "q, s, z = DynamicQuantizeLinear(x)  t = com.microsoft.MatMulIntegerToFloat(q, integers, s, unit)",
    "t = com.microsoft.MatMulNBits<K=16, N=5, bits=4, block_size=16>(x, packed, scales)",
]


def ending_in(body, batch):
    model = build(f"{body}  y = Neg(t)", (batch, 3, 16), opset=16, **OPERANDS)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def inferred(model):
    loaded = load_model(model)
    opset.infer_shapes(loaded)
    return loaded, loaded.graph[-1].inputs[0]


@pytest.mark.parametrize("body", BODIES)
def test_the_shape_is_the_runtimes(body):
    (y,) = stock(ending_in(body, 2)).run(None, {"x": noise(2, 3, 16).astype(np.float32)})
    _, value = inferred(ending_in(body, 2))
    assert (value.dtype.numpy(), tuple(value.shape)) == (y.dtype, y.shape)

    model, value = inferred(ending_in(body, "n"))
    sizes = Sizes(model)
    n = sizes.shape(model.graph.inputs[0])[0]
    assert sizes.shape(value) == tuple({2: n, 6: 3 * n}.get(size, size) for size in y.shape)


def test_a_layer_after_the_blocked_layout_is_fused(tmp_path):
    body = "c = Conv(x, k)  y = ConvTranspose<group=16, strides=[2,2]>(c, w)"
    model = build(body, (1, 16, 5, 6), k=noise(16, 16, 3, 3), w=binomial(16, 4, 4))
    options, feeds = onnxruntime.SessionOptions(), {"x": noise(1, 16, 5, 6).astype(np.float32)}
    options.optimized_model_filepath = saved = str(tmp_path / "saved.onnx")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    session = InferenceSession(saved)
    assert [fusion.op_type for fusion in session.report.fused] == ["BlurUpsample"]
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["splits", "squeeze_axes", "gemm_input_shape"])
def test_a_constant_that_the_runtime_named_does_not_stop_its_next_fusion(name):
    body = f"""b = Conv<group=4>(x, w)  r = Reshape(b, flat)  m = MatMul(r, matrix)  a = Add(m, row)
        left = Gather(a, first)  right = Gather(a, second)  d = Sub(left, right)
        u = Unsqueeze(d, axes)  y = Tile(u, {name})"""
    constants = {name: [1, 3, 1, 2], "flat": [2, 4, 42], "first": 0, "second": 1, "axes": [0, 1]}
    model = build(body, matrix=noise(42, 5), row=noise(5), **constants)
    assert check(model)[0].startswith("BlurPool")
    assert InferenceSession(model.SerializeToString()).report.fused
    assert name not in [tensor.name for tensor in optimize(model).graph.initializer]


def test_a_shape_without_a_type_is_saved_in_silence(caplog):
    model, value = inferred(ending_in("u = com.microsoft.Inverse(x)  t = Reshape(u, rows)", 2))
    assert value.shape is not None and value.type is None
    to_proto(model)
    assert not caplog.records
