"""Measures a model on real images: how shifts move its output, and where its deformable layers look.

Reading images and plotting need the `plot` extra.
"""

import onnxshift.runtime_check  # noqa: F401
from onnxshift.analysis._agreement import NoTopClass, agreement
from onnxshift.analysis._change import OutputChange, changes
from onnxshift.analysis._offsets import OffsetReport, offsets
from onnxshift.analysis._plots import plot_offsets, plot_shift
from onnxshift.analysis._shift import ShiftReport, shift
from onnxshift.samples.images import Preprocessing

__all__ = [
    "NoTopClass",
    "OffsetReport",
    "OutputChange",
    "Preprocessing",
    "ShiftReport",
    "agreement",
    "changes",
    "offsets",
    "plot_offsets",
    "plot_shift",
    "shift",
]
