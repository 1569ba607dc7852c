"""Deformable convolutions: the standard op, the Gather form, and the custom nodes of other projects."""

import dataclasses
import json
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxshift import models
from tests.graphs.builder import Builder, Shape
from tests.graphs.case import mark_spelling
from tests.graphs.patterns.layers import conv, epilogue, require, to_first, to_last

_CUSTOM_NAMES = {"stride": "strides", "padding": "pads", "dilation": "dilations"}


@dataclasses.dataclass
class Layer:
    kernel: list[int]
    geometry: dict[str, list[int]]
    group: int
    offset_group: int

    @classmethod
    def draw(cls, g: Builder, x: str, is_symmetric: bool = False) -> "Layer":
        require(g.rank == 2)
        kernel = g.per_axis(3, 3, 3, 1, 2)
        pads = [size // 2 for size in kernel] * 2
        if g.chance(0.25):
            pads = g.per_axis(0, 1, 2) * 2 if is_symmetric else g.per_axis(0, 1, 2) + g.per_axis(0, 1, 2)
        geometry = {"strides": g.per_axis(1, 1, 2), "dilations": g.per_axis(1, 1, 1, 2), "pads": pads}
        divisors = [n for n in (1, 1, 1, 2, 3) if g.channels(x) % n == 0]
        return cls(kernel, geometry, g.pick(*divisors), g.pick(*divisors))

    @property
    def samples(self) -> int:
        return self.offset_group * math.prod(self.kernel)

    def weights(self, g: Builder, x: str) -> tuple[str, str | None]:
        filters = g.channels(x) if g.chance(0.5) else self.group * g.pick(1, 2, 4, 5, 16)
        bias = g.constant(g.normal([filters])) if g.chance(0.5) else None
        return g.weights(filters, g.channels(x) // self.group, self.kernel), bias

    def fields(self, g: Builder, x: str, samples: int, has_mask: bool) -> tuple[str, str | None]:
        """Returns the offset and the mask: fed, from a Conv each, or from one Conv whose result is split."""

        def predict(filters: int) -> str:
            return conv(g, x, filters, self.kernel, **self.geometry)

        if g.chance(0.3):
            offset, logits = (self._fed(g, predict(1), depth * samples) for depth in (2, 1))
        elif not has_mask or g.chance(0.4):
            offset, logits = predict(2 * samples), predict(samples)
        else:
            offset, logits = _split(g, predict(3 * samples), samples)
        if not has_mask or g.chance(0.1):
            return offset, logits if has_mask else None
        mask = g.op("Sigmoid", logits)
        if g.chance(0.35):
            mask = g.op("Mul", *g.pick((mask, 2.0), (2.0, mask), (mask, g.normal([samples, 1, 1]))))
        return offset, mask

    @staticmethod
    def _fed(g: Builder, like: str, channels: int) -> str:
        def draw(shape: Shape) -> np.ndarray:
            return np.round(g.pixels(shape) * 2) / 2 if g.chance(0.3) else g.pixels(shape)

        return g.input(draw, [(batch, channels, *sizes) for batch, _, *sizes in g.shapes(like)])


def standard(g: Builder, x: str) -> str:
    require(g.opset >= 19 or (g.opset >= 16 and g.chance(0.2)))  # torch writes it too early.
    inputs, attributes = _standard_parts(g, x)
    if g.chance(0.05):
        del attributes["offset_group"]  # As Paddle does.
    return epilogue(g, g.op("DeformConv", *inputs, **attributes))


def gather_form(g: Builder, x: str) -> str:
    require(g.is_static(x) and g.opset >= 13 and not g.is_stale)
    inputs, attributes = _standard_parts(g, x)
    y = g.name()
    node = helper.make_node("DeformConv", [name or "" for name in inputs], [y], **attributes)
    g.add(node)
    infos = [g.info(name, g.shapes(name)[0]) for name in dict.fromkeys([*inputs, y]) if name]
    alone = helper.make_graph([node], "layer", infos[:-1], infos[-1:])
    alone = helper.make_model(alone, opset_imports=[helper.make_opsetid("", 19)])
    spelled = models.gather_form(alone, elements=g.chance(0.5)).graph
    constants = [
        helper.make_node(
            "Constant", [], [tensor.name], value=numpy_helper.from_array(numpy_helper.to_array(tensor))
        )
        for tensor in spelled.initializer
    ]
    nodes = [*constants, *spelled.node]
    _rename(nodes, prefix=y, kept={info.name for info in infos})
    if g.dtype == np.float32 and len(g.scopes) == 1 and g.chance(0.3):  # As the runtime saves it.
        g.scopes[-1].nodes[-1:] = nodes[:-1]
        mark_spelling(nodes[:-1], node)
        return epilogue(g, _fused_conv(g, nodes[-1]))
    mark_spelling(nodes, node)
    g.scopes[-1].nodes[-1:] = nodes
    return epilogue(g, y)


def _fused_conv(g: Builder, fused: onnx.NodeProto) -> str:
    name, parameters = g.pick(("Relu", {}), ("Tanh", {}), ("LeakyRelu", {"alpha": 0.25}))
    fused.output[0] = g.op(name, fused.output[0], **parameters)
    fused.op_type, fused.domain = "FusedConv", "com.microsoft"
    fused.attribute.append(helper.make_attribute("activation", name))
    fused.attribute.extend(
        helper.make_attribute("activation_params", [value]) for value in parameters.values()
    )
    mark_spelling([fused], g.scopes[-1].nodes[-1])
    g.scopes[-1].nodes[-1] = fused
    return fused.output[0]


def mmcv(g: Builder, x: str) -> str:
    layer, is_modulated = Layer.draw(g, x, is_symmetric=True), g.chance(0.6)
    # As in DBNet, the offsets may be predicted at the input's size.
    dense = dataclasses.replace(layer, geometry=layer.geometry | {"strides": [1, 1]})
    weights, bias = layer.weights(g, x)
    offset, mask = g.pick(layer, dense).fields(g, x, layer.samples, is_modulated)
    height, width = layer.geometry["pads"][:2]
    attributes = {
        "domain": g.pick("mmcv", "mmdeploy", ""),
        "stride": layer.geometry["strides"],
        "dilation": layer.geometry["dilations"],
        "padding": [height, width] if is_modulated or g.chance(0.5) else [height, height, width, width],
        "groups": layer.group,
        g.pick("deform_groups", "deformable_groups"): layer.offset_group,
    }
    if is_modulated:
        return epilogue(g, g.op("MMCVModulatedDeformConv2d", x, offset, mask, weights, bias, **attributes))
    return epilogue(g, g.op("MMCVDeformConv2d", x, offset, weights, **attributes))


def dcnv2(g: Builder, x: str) -> str:
    layer = Layer.draw(g, x, is_symmetric=True)
    pairs = {name: layer.geometry[key][:2] for name, key in _CUSTOM_NAMES.items()}
    settings = {
        name: pair[0] if len(set(pair)) == 1 and g.chance(0.4) else pair for name, pair in pairs.items()
    }
    settings[g.pick("deform_groups", "deformable_groups", "deformable_group")] = layer.offset_group
    if layer.group > 1 or g.chance(0.5):
        settings[g.pick("group", "groups")] = layer.group
    if g.chance(0.6):
        op_type = g.pick("DCN", "DCNv2", "_DCNv2", "ModulatedDeformConv2d")
        fields = layer.fields(g, x, layer.samples, has_mask=True)
        return epilogue(g, g.op(op_type, x, *fields, *layer.weights(g, x), **settings))
    inputs = x, conv(g, x, 3 * layer.samples, layer.kernel, **layer.geometry), *layer.weights(g, x)
    if g.chance(0.5):
        return epilogue(g, g.op("DCNv2_TRT", *inputs, **settings))
    node = helper.make_node("Plugin", [name or "" for name in inputs], [g.name()], info=json.dumps(settings))
    node.attribute.append(helper.make_attribute("name", "DCNv2"))
    g.add(node)
    return epilogue(g, node.output[0])


def torchvision(g: Builder, x: str) -> str:
    layer = Layer.draw(g, x, is_symmetric=True)
    (weights, bias), (offset, mask) = layer.weights(g, x), layer.fields(g, x, layer.samples, g.chance(0.5))
    sizes = [size for key in _CUSTOM_NAMES.values() for size in layer.geometry[key][:2]]
    scalars = [g.constant(n, may_be_fed=False) for n in (*sizes, layer.group, layer.offset_group, bool(mask))]
    inputs = x, weights, offset, mask or np.zeros((1, 1)), bias or np.zeros(g.shapes(weights)[0][0])
    return epilogue(g, g.op("deform_conv2d", *inputs, *scalars, domain="torchvision"))


def dcnv3(g: Builder, x: str) -> str:
    layer = Layer.draw(g, x, is_symmetric=True)
    removes_centre = layer.kernel == [3, 3] and g.chance(0.3)
    fields = layer.fields(g, x, layer.samples - layer.offset_group * removes_centre, has_mask=True)
    lists = {"kernel": layer.kernel} | {name[:-1]: sizes for name, sizes in layer.geometry.items()}
    y = g.op(
        "TRTDCNv3",
        *(to_last(g, tensor) for tensor in (x, *fields)),
        domain="mmdeploy",
        group=layer.offset_group,
        group_channels=g.channels(x) // layer.offset_group,
        offset_scale=g.pick(1.0, 1.0, 2.0, 0.7),
        remove_center=int(removes_centre),
        **{f"{name}_{axis}": sizes[at] for name, sizes in lists.items() for at, axis in enumerate("hw")},
    )
    return to_first(g, epilogue(g, y, axis=3))


def _standard_parts(g: Builder, x: str) -> tuple[list[str | None], dict]:
    layer = Layer.draw(g, x)
    (weights, bias), (offset, mask) = layer.weights(g, x), layer.fields(g, x, layer.samples, g.chance(0.7))
    attributes = {"group": layer.group, "offset_group": layer.offset_group, **layer.geometry}
    return [x, weights, offset, bias, mask], attributes | {"kernel_shape": g.pick(None, layer.kernel)}


def _split(g: Builder, field: str, samples: int) -> tuple[str, str]:
    if g.chance(0.4):
        *halves, logits = g.op("Split", field, split=[samples] * 3, axis=1, outputs=3)
        return g.op("Concat", *g.pick(halves, halves, halves[::-1], halves[:1] * 2), axis=1), logits
    if g.chance(0.4):
        return g.op("Split", field, split=[2 * samples, samples], axis=g.pick(1, -3), outputs=2)
    first, second = g.pick((0, 2 * samples), (0, -samples), (samples, 0))
    offset = g.op("Slice", field, [first], [first + 2 * samples], [1])
    return offset, g.op("Slice", field, [second], [samples if first else 2**63 - 1], [1])


def _rename(nodes: list[onnx.NodeProto], prefix: str, kept: set[str]) -> None:
    for node in nodes:
        node.ClearField("name")
        for names in (node.input, node.output):
            names[:] = [name if name in kept or not name else f"{prefix}/{name}" for name in names]
