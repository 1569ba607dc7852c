"""Upsampling as Pad and a depthwise ConvTranspose, and the alias-free activation as its three steps."""

import numpy as np
import onnx_ir as ir

from onnxshift.graph.read import static_shape
from onnxshift.rewrite.lowering.blur_pool import blur, convolve_planes, pad
from onnxshift.rewrite.lowering.conv3x3 import CONVOLVED
from onnxshift.rewrite.lowering.emitter import Emitter
from onnxshift.spec import BlurPool, BlurUpsample
from onnxshift.spec.op import Shape


def blur_upsample(out: Emitter) -> ir.Value | None:
    if out.dtype not in CONVOLVED:
        return None
    x, scale, bias = out.inputs
    if channels := _image(out)[0]:
        bias = out.optional_input(2, np.zeros(channels))
    y = _upsample(out, out.spec, out.to_channels_first(x), scale, bias)
    return out.to_layout(out.activate(y))


def alias_free_activation(out: Emitter) -> ir.Value | None:
    if out.dtype not in CONVOLVED:
        return None
    (x, frequency, amplitude), upsampling = out.inputs, out.spec.upsampling
    u = _upsample(out, upsampling, x, None, None)
    if frequency is not None:
        sine = out.op("Sin", out.op("Mul", u, out.per_channel(frequency)))
        wave = out.op("Mul", sine, sine)
        u = out.op("Add", u, wave if amplitude is None else out.op("Mul", wave, out.per_channel(amplitude)))
    channels, sizes = _image(out)
    return blur(out, out.activate(u), channels, upsampling.upsampled_sizes(sizes), None, None)


def _image(out: Emitter) -> tuple[int | None, Shape]:
    _, channels, *sizes = out.shape(0, out.spec.rank + 2)
    for vector in out.inputs[1:]:
        channels = channels or (static_shape(vector) or (None,))[0]
    return channels, tuple(sizes)


def _upsample(
    out: Emitter, spec: BlurUpsample, x: ir.Value, scale: ir.Value | None, bias: ir.Value | None
) -> ir.Value:
    (channels, sizes), rank = _image(out), spec.rank
    crops, strides = np.array(spec.crops), np.array(spec.strides * 2)
    if spec.border == "zero":
        crops -= strides * spec.pads
    else:
        with out.standing_for(
            BlurPool.create({"kernel_shape": [1] * rank, "pads": spec.pads, "border": spec.border})
        ):
            x, _ = pad(out, x, sizes)
    zeros = np.maximum(-(crops // strides), 0)  # ConvTranspose takes no negative crop.
    x = out.optional(zeros.any(), "Pad", x, [0, 0, *zeros[:rank], 0, 0, *zeros[rank:]])
    with out.standing_for(spec):
        return convolve_planes(
            out, "ConvTranspose", x, channels, scale, bias, pads=(crops + zeros * strides).tolist()
        )
