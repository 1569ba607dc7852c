"""Times the RoI ops beside their peers: `python -m benchmarks.roi [--threads 1] [--only TEXT]`.

DeformRoIPool, with offsets, faces plain RoiAlign in ONNX Runtime and OpenVINO. DeformPSRoIPool faces
OpenVINO's DeformablePSROIPooling. Results are compared before they are timed.
"""

import dataclasses
import math

import numpy as np
import onnx
import openvino
import typer

from benchmarks.engines import OPENVINO, OURS, STOCK, Engine, in_openvino, in_session
from benchmarks.tables import milliseconds, print_header, print_row
from onnxshift.cases import Case
from onnxshift.measure.error import relative_error
from onnxshift.measure.timing import take_turns

BINS, STRIDE = 7, 8


@dataclasses.dataclass(frozen=True)
class Row:
    channels: int  # of the output
    ratio: int
    classes: int = 0  # of offsets, in DeformPSRoIPool
    boxes: int = 1000
    size: tuple[int, int] = (100, 168)


ROWS = {
    "256 channels, 2 samples": Row(256, 2),
    "256 channels, adaptive": Row(256, 0),
    "256 channels, 100 boxes": Row(256, 2, boxes=100),
    "256 channels, 10 boxes": Row(256, 0, boxes=10),
    "256 channels, 1 box on 400x672": Row(256, 0, boxes=1, size=(400, 672)),
    "77 channels": Row(77, 2),
    "3 channels": Row(3, 0),
    "PS, 21 classes, an offset each": Row(21, 4, classes=21),
    "PS, 21 classes, one offset": Row(21, 4, classes=1),
    "PS, 8 channels, 2 samples": Row(8, 2, classes=1),
    "PS, 8 channels, an offset each, 1 sample": Row(8, 1, classes=8),
    "PS, 21 classes, 1 box": Row(21, 4, classes=21, boxes=1),
}


def make_case(row: Row) -> Case:
    """The boxes lie inside the image, and their sides are log-uniform from 32 to 640 pixels."""
    rng = np.random.default_rng(0)
    sides = np.exp(rng.uniform(math.log(32), math.log(640), (row.boxes, 2)))
    corners = rng.random((row.boxes, 2)) * (np.array(row.size[::-1]) * STRIDE - sides)
    rois = np.column_stack([np.zeros(row.boxes), corners, corners + sides]).astype(np.float32)
    x = rng.standard_normal((1, row.channels * (BINS**2 if row.classes else 1), *row.size), np.float32)
    offset = rng.standard_normal((row.boxes, 2 * max(row.classes, 1), BINS, BINS), np.float32)
    attributes = {"pooled_shape": [BINS, BINS], "spatial_scale": 1 / STRIDE, "sampling_ratio": row.ratio}
    return Case("roi", "DeformPSRoIPool" if row.classes else "DeformRoIPool", (x, rois, offset), attributes)


def roi_align(case: Case, threads: int) -> dict[str, Engine]:
    x, rois, _ = case.inputs
    feeds = {"X": x, "boxes": rois[:, 1:].copy(), "images": rois[:, 0].astype(np.int64)}
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 19]>
        align (float{list(x.shape)} X, float[{len(rois)}, 4] boxes, int64[{len(rois)}] images) => (Y) {{
            Y = RoiAlign<output_height={BINS}, output_width={BINS}, spatial_scale={1 / STRIDE},
                         sampling_ratio={case.spec.sampling_ratio}>(X, boxes, images)
        }}""")
    converted = openvino.Core().read_model(model.SerializeToString())
    return {
        STOCK: in_session(model, feeds, threads),
        OPENVINO: in_openvino(converted, list(feeds.values()), threads),
    }


def position_sensitive(case: Case, threads: int) -> dict[str, Engine]:
    parameters = [openvino.opset1.parameter(array.shape, np.float32) for array in case.inputs]
    ratio, channels = case.spec.sampling_ratio, case.output_shape()[1]
    node = openvino.opset1.deformable_psroi_pooling(
        *parameters[:2],
        channels,
        1 / STRIDE,
        BINS,
        "bilinear_deformable",
        ratio,
        ratio,
        0.1,
        BINS,
        parameters[2],
    )
    return {OPENVINO: in_openvino(openvino.Model(node, parameters), list(case.inputs), threads)}


def main(threads: int = 1, only: str = "", seconds: float = 1.0) -> None:
    print_header("Layer", OURS, STOCK, OPENVINO, "Ratio")
    for name in (name for name in ROWS if only in name):
        case, sensitive = make_case(ROWS[name]), bool(ROWS[name].classes)
        feeds, peers = case.feeds(), (position_sensitive if sensitive else roi_align)(case, threads)
        comparable = feeds if sensitive else feeds | {"offset": 0 * feeds["offset"]}
        ours = in_session(case.model(), comparable, threads, ours=True)()
        for peer, run in peers.items():
            if (error := relative_error(ours, run())) > 1e-4:
                raise SystemExit(f"{name}: {peer} differs from onnxshift by {error:.1e}")
        times = take_turns({OURS: in_session(case.model(), feeds, threads, ours=True), **peers}, seconds, 3)
        cells = (milliseconds(times.get(engine)) for engine in (OURS, STOCK, OPENVINO))
        print_row(name, *cells, f"{min(times[peer] for peer in peers) / times[OURS]:.1f}")


if __name__ == "__main__":
    typer.run(main)
