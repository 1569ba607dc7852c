"""The one table of cases that every form of every op is checked on, and random cases beside it."""

import contextlib
import functools
import itertools

from onnxshift.cases import blur_pool, conv3x3, deform_attention, deform_conv, quantized, resample, roi_pool
from onnxshift.cases.case import TF32_TOLERANCE, Case
from onnxshift.errors import OnnxShiftError

__all__ = ["TF32_TOLERANCE", "Case", "random_case", "table"]

# Each module has `table()`, and `draw(op_type, seed)`, which may draw shapes that do not fit.
_MODULES = {
    "BlurPool": blur_pool,
    "MaxBlurPool": blur_pool,
    "DeformConv": deform_conv,
    "ConvBlurPool": blur_pool,
    "Conv3x3": conv3x3,
    "DeformAttention": deform_attention,
    "BlurUpsample": resample,
    "AliasFreeActivation": resample,
    "DeformRoIPool": roi_pool,
    "DeformPSRoIPool": roi_pool,
    "QuantizedDeformConv": quantized,
    "QuantizedConvToFloat": quantized,
    "QuantizedBlurPool": quantized,
    "QuantizedMaxBlurPool": quantized,
}
_DRAWS = 1000


@functools.cache
def table(*op_types: str) -> tuple[Case, ...]:
    """The cases of these ops, or of all."""
    cases = itertools.chain.from_iterable(module.table() for module in dict.fromkeys(_MODULES.values()))
    return tuple(case for case in cases if not op_types or case.op_type in op_types)


def random_case(op_type: str, seed: int) -> Case:
    """A small valid case. The same seed gives the same case."""
    for attempt in range(_DRAWS):
        with contextlib.suppress(OnnxShiftError):
            case = _MODULES[op_type].draw(op_type, seed * _DRAWS + attempt)
            case.output_shape()
            return case
    raise AssertionError(f"no valid case of {op_type} in {_DRAWS} draws")
