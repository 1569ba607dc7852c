"""`onnxshift demo`."""

import tempfile
from pathlib import Path

from onnxshift.cli._output import progress, say, table
from onnxshift.errors import OnnxShiftError

_TOLERANCE = 1e-3  # On random input, each deformable layer of a chain multiplies the rounding error.
_SECONDS = 0.5
# A title for each builder in onnxshift.models, which is called with its default sizes.
_MODELS = {
    "BlurPool": "blur_pool",
    "MaxBlurPool": "max_blur_pool",
    "TensorFlow block": "tensorflow_block",
    "anti-aliased ResNet-18": "resnet",
    "DeformConv": "deform_conv",
    "CenterNet-style neck": "centernet_neck",
    "BiRefNet-style pyramid": "birefnet_pyramid",
}


def demo() -> None:
    """Build sample models, then optimize, check and time them.

    It downloads nothing and leaves no files.
    """
    import onnx

    from onnxshift import library, models
    from onnxshift.cli._writing import tally
    from onnxshift.measure.benchmark import benchmark
    from onnxshift.measure.inputs import Sizes
    from onnxshift.rewrite import optimize_with_report
    from onnxshift.session.runtime import onnxruntime

    say(f"ONNX Runtime {onnxruntime.__version__} beside onnxshift ({library.build_info()['isa']} kernels)")
    rows: list[list[str]] = []
    used_bodies = False
    with tempfile.TemporaryDirectory() as folder, progress("Building and timing") as advance:
        path = Path(folder, "model.onnx")
        for title, builder in _MODELS.items():
            advance(len(rows), len(_MODELS))
            # Before 1.25, stock runs DeformConv only through our function body.
            for fused in (False, True):
                onnx.save(getattr(models, builder)(fused=fused), path)
                if not fused:
                    ops = tally(fusion.op_type for fusion in optimize_with_report(path)[1].fused)
                if (result := benchmark(path, Sizes(), seconds=_SECONDS, memory=False, brief=True)).stock:
                    break
                title, used_bodies = f"{title} *", True
            if result.stock is None or result.error is None or result.error > _TOLERANCE:
                raise OnnxShiftError(f"{title} does not match stock: {result.notes or result.error}")
            times = (f"{engine.seconds * 1e3:.2f} ms" for engine in (result.stock, result.ours))
            rows.append([title, ops, *times, f"{result.speedup:.1f}x", f"{result.error:.0e}"])
    table(["model", "fused", "stock", "onnxshift", "speed-up", "error"], rows, text_columns=2)
    if used_bodies:
        say("* This ONNX Runtime has no DeformConv, so stock ran onnxshift's function body.")
    say("Every result matches stock's. Try your own model: onnxshift bench MODEL")
