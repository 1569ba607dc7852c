"""What the custom spellings of a deformable convolution mean, stated apart from the package's table."""

import json

import numpy as np

from tests.graphs.bounds import Bounded, sigmoid
from tests.graphs.sampling import deform_conv


def _dcnv2(x, offset, mask, w, bias=None, *, stride, padding, dilation, **groups) -> Bounded:
    stride, padding, dilation = (np.broadcast_to(pair, 2).tolist() for pair in (stride, padding, dilation))
    (offset_group,) = (count for name, count in groups.items() if name.startswith("deform"))
    group = groups.get("groups", groups.get("group", 1))
    geometry = {"strides": stride, "dilations": dilation, "pads": padding * 2}
    return deform_conv(x, w, offset, bias, mask, group=group, offset_group=offset_group, **geometry)


def _mmcv(x, offset, mask, w, bias=None, *, padding, **settings) -> Bounded:
    padding = padding[::2] if len(padding) == 4 else padding
    spans = np.multiply(np.subtract(w.shape[2:], 1), settings["dilation"]) + 1
    sizes = (np.add(x.shape[2:], np.multiply(padding, 2)) - spans) // settings["stride"] + 1
    if sizes.min() < 1:
        raise ValueError("the image is too small")

    def flat(part: np.ndarray) -> np.ndarray:
        images = part.reshape(len(part), -1)
        return images[:, : part.shape[1] * sizes.prod()].reshape(*part.shape[:2], *sizes)

    return _dcnv2(x, offset.moved(flat), mask and mask.moved(flat), w, bias, padding=padding, **settings)


def _packed(x, field, w, bias=None, *, name=None, info="{}", **settings) -> Bounded:
    depth = field.shape[1] // 3 * 2
    offset, logits = field.moved(lambda part: part[:, :depth]), field.moved(lambda part: part[:, depth:])
    return _dcnv2(x, offset, sigmoid(logits), w, bias, **settings, **json.loads(info))


def _torchvision(x, w, offset, mask, bias, *scalars) -> Bounded:
    *sizes, groups, deform_groups, use_mask = (scalar.value.item() for scalar in scalars)
    geometry = {"stride": sizes[:2], "padding": sizes[2:4], "dilation": sizes[4:]}
    mask = mask if use_mask else None
    return _dcnv2(x, offset, mask, w, bias, groups=groups, deform_groups=deform_groups, **geometry)


RULES = {
    **dict.fromkeys(("DCN", "DCNv2", "_DCNv2", "ModulatedDeformConv2d"), _dcnv2),
    **dict.fromkeys(("DCNv2_TRT", "Plugin"), _packed),
    "MMCVDeformConv2d": lambda x, offset, w, **settings: _mmcv(x, offset, None, w, **settings),
    "MMCVModulatedDeformConv2d": _mmcv,
    "deform_conv2d": _torchvision,
}
