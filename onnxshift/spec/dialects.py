"""How other projects spell a deformable layer as one custom node. A new spelling is a new row."""

import difflib
from dataclasses import dataclass

OPENMMLAB = ("mmcv", "mmdeploy")


@dataclass(frozen=True)
class Dialect:
    """`inputs` names each input as one of `TENSORS`, or as a setting that must be constant."""

    op_type: str
    domains: tuple[str, ...] | None  # None stands for any.
    inputs: str = "x offset mask weight bias"
    plugin: str | None = None  # What its attribute `name` must be. Its settings are JSON, in `info`.
    reads_flat: bool = False  # It takes an oversized offset or mask, and reads each image's from the start.
    doubles_padding: bool = False  # Four pads are [h, h, w, w].
    refusal: str | None = None  # Why the node cannot be read at all.


# `offset_logits` holds the offsets, and then the mask before its sigmoid. Only the bias may be omitted.
TENSORS = ("x", "weight", "offset", "bias", "mask", "offset_logits")
_PACKED = "x offset_logits weight bias"

DIALECTS = (
    Dialect("MMCVDeformConv2d", (*OPENMMLAB, ""), "x offset weight", reads_flat=True, doubles_padding=True),
    Dialect("MMCVModulatedDeformConv2d", (*OPENMMLAB, ""), reads_flat=True, doubles_padding=True),
    Dialect("DCNv2", None),
    Dialect("_DCNv2", None),
    Dialect("DCN", ("",)),
    Dialect("Plugin", ("",), _PACKED, plugin="DCNv2"),
    Dialect("DCNv2_TRT", ("",), _PACKED),
    Dialect("ModulatedDeformConv2d", ("", "trt", "trt.plugins")),
    Dialect(
        "deform_conv2d",
        ("torchvision",),
        "x weight offset mask bias stride_h stride_w padding_h padding_w dilation_h dilation_w "
        "groups deform_groups use_mask",
    ),
    Dialect(
        "DeformableConv2D",
        ("org.openvinotoolkit", ""),
        refusal="its border is ambiguous: OpenVINO clamps samples at the image's edge, where the framework "
        "that trained it may fade them to zero. Export the model with DeformConv or mmcv's node",
    ),
)

# The names under which any dialect may give a setting. One for two axes may also be NAME_h and NAME_w.
SETTINGS = {
    "stride": ("stride",),
    "padding": ("padding",),
    "dilation": ("dilation",),
    "kernel_size": ("kernel_size", "kernel_shape", "kernel"),
    "groups": ("groups", "group"),
    "deform_groups": ("deform_groups", "deformable_groups", "deformable_group"),
    "use_mask": ("use_mask",),
    "bias": ("bias",),
}
# Numbers that do not change the result. Nor does text, such as a plugin's name.
IGNORED = ("im2col_step", "in_channels", "oc", "out_channel", "out_channels", "plugin_version", "version")

# The other nodes of the OpenMMLab domains that have a rewrite.
OPENMMLAB_OPS = ("MMCVDeformRoIPool", "TRTDCNv3", "grid_sampler")


@dataclass(frozen=True)
class AttentionDialect:
    """Its inputs are the value, the levels' sizes, their starts, the locations and the weights."""

    op_type: str
    domains: tuple[str, ...]
    keeps_heads: bool = False  # Its output is [N, queries, heads, width].


ATTENTION_DIALECTS = (
    AttentionDialect("MMCVMultiScaleDeformableAttention", ("mmdeploy", "mmcv", "")),
    AttentionDialect(
        "MultiscaleDeformableAttnPlugin_TRT", ("nvidia", "trt", "trt.plugins", ""), keeps_heads=True
    ),
)

_BY_OP_TYPE = {row.op_type: [each for each in DIALECTS if each.op_type == row.op_type] for row in DIALECTS}
_STEMS = ("dcn", "deformconv", "deformableconv", "deformableatt")


def dialect_of(domain: str, op_type: str) -> Dialect | None:
    rows = _BY_OP_TYPE.get(op_type, ())
    return next((row for row in rows if row.domains is None or domain in row.domains), None)


def attention_dialect_of(domain: str, op_type: str) -> AttentionDialect | None:
    return next((row for row in ATTENTION_DIALECTS if row.op_type == op_type and domain in row.domains), None)


def is_known(domain: str, op_type: str) -> bool:
    """Tells whether a rewrite looks at this custom node."""
    row = dialect_of(domain, op_type) or attention_dialect_of(domain, op_type)
    return row is not None or (domain in OPENMMLAB and op_type in OPENMMLAB_OPS)


def full_name(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type


def near_spellings(op_type: str) -> list[str]:
    """The nodes that can be read and that have a name like this one, nearest first."""
    readable = [(row.domains or ("",), row.op_type) for row in DIALECTS if not (row.refusal or row.plugin)]
    readable += [(("",), "DeformConv"), *((OPENMMLAB, name) for name in OPENMMLAB_OPS)]
    readable += [(row.domains, row.op_type) for row in ATTENTION_DIALECTS]
    given = _bare(op_type)
    likeness = {
        full_name(domains[0], name): difflib.SequenceMatcher(None, given, _bare(name)).ratio()
        + 0.5 * any(stem in given and stem in _bare(name) for stem in _STEMS)
        for domains, name in readable
    }
    return sorted((name for name in likeness if likeness[name] >= 0.7), key=lambda name: -likeness[name])[:3]


def _bare(op_type: str) -> str:
    return op_type.lower().replace("_", "").removeprefix("mmcv")
