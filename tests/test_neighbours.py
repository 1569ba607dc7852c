"""What CPU tuning does to the standard nodes beside our layers."""

import numpy as np
import onnx
import pytest

import onnxshift
from tests.rewriting import build, loaded, noise, stock
from tests.test_spelled_out import sample


def tuned_ops(model, feeds):
    """Once every element is known to be stock's."""
    session = onnxshift.InferenceSession(model.SerializeToString(), tune=True)
    for ours, theirs in zip(session.run(None, feeds), stock(model).run(None, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max(), strict=True)
    return [node.op_type for node in loaded(model, tune=True)[0].graph.node]


@pytest.mark.parametrize(("pads", "is_folded"), [([1, 2, 0, 1], True), ([1, -1, 1, 1], False)])
def test_a_zero_pad_joins_the_blur_that_the_runtime_keeps(pads, is_folded):
    model = build(
        "a = Conv(x, k) p = Pad(a, pads, ) y = Conv<group=4, strides=[2, 2], pads=[0, 1, 1, 0]>(p, w)",
        k=noise(4, 4, 1, 1),
        pads=[0, 0, *pads[:2], 0, 0, *pads[2:]],
    )
    ops = tuned_ops(model, {"x": noise(2, 4, 9, 8).astype(np.float32)})
    assert is_folded == ("Pad" not in ops and "BlurPool" not in ops)


def test_a_residual_sum_stays_apart_from_its_layer_norm():
    model, feeds = sample("attn_detr_encoder__dynamo_static")
    y, query = model.graph.output[0].name, model.graph.input[0].name
    model.graph.node.append(onnx.helper.make_node("Add", [y, query], ["sum"]))
    model.graph.node.append(onnx.helper.make_node("LayerNormalization", ["sum", "gain"], ["normal"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(32).astype(np.float32), "gain"))
    model.graph.output[0].name = "normal"
    saved = onnxshift.optimize(model, target="cpu")
    assert [node.op_type for node in saved.graph.node][-2:] == ["Sum", "LayerNormalization"]
    np.testing.assert_allclose(stock(saved).run(None, feeds)[0], stock(model).run(None, feeds)[0], atol=2e-5)


@pytest.mark.parametrize(
    ("mask", "stays"),
    [(np.zeros((9, 1)), False), (np.eye(9, 1), True), (np.zeros((3, 1, 1, 1)), True)],
    ids=["hides nothing", "hides a row", "broadcasts"],
)
def test_a_mask_that_hides_nothing_goes(mask, stays):
    body = "a = Conv(x, k) m = Cast<to=9>(mask) b = Where(m, fill, a) y = Neg(b)"
    model = build(body, (1, 4, 9, 8), k=noise(4, 4, 1, 1), mask=mask, fill=3.0)
    ops = tuned_ops(model, {"x": noise(1, 4, 9, 8).astype(np.float32)})
    if "ReorderOutput" not in ops:
        pytest.skip("this runtime has no blocked layout here, so its optimizer does not run ahead")
    assert ("Where" in ops) == stays
