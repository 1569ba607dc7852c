"""A recurrent video model of ours, in the style of BasicVSR++ and ProPainter."""

import numpy as np
import onnx

from onnxshift.models import Net


def video_model(frames: int = 20, channels: int = 128, size: tuple[int, int] = (30, 54)) -> onnx.ModelProto:
    """A deformable layer aligns each frame with the state. Exporters unroll that, on shared weights."""
    net = Net("video_model")
    video, shape = net.input("input", (frames, channels, *size)), (1, channels, *size)
    state = None
    for index in range(frames):
        net.rng = np.random.default_rng(0)  # Every step draws the same weights, which are stored once.
        frame = net.node("Slice", video, np.array([index]), np.array([index + 1]), shape=shape)
        # Random weights magnify a rounding at each step, so the state must fade for results to be comparable.
        x = (
            frame
            if state is None
            else net.node("Add", frame, net.node("Mul", state, np.array(0.1, np.float32)))
        )
        x = net.deform_block(net.conv(x, channels, 3, activation="relu"), channels, offset_group=8)
        for _ in range(3):
            x = net.node(
                "Add", x, net.conv(net.conv(x, channels, 3, activation="relu"), channels, 3, gain=0.1)
            )
        state = net.node("Tanh", x)
    assert state is not None
    return net.finish(state)
