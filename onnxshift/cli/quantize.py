"""`onnxshift quantize`."""

import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import complain, counted, figure, progress, say, say_json, table
from onnxshift.errors import OnnxShiftError

if TYPE_CHECKING:
    from onnxshift.quantization import Comparison, Loss
    from onnxshift.samples import Preprocessing

_LAYERS_SHOWN = 5
_FILTERS = ("Conv", "Gemm", "MatMul", "BlurPool")  # Keeping any other node in float alone gains nothing.


@_options.with_preprocessing
def quantize(
    model: _options.Model,
    output: _options.Output,
    data: _options.Data = None,
    keep_float: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE", help="A node to leave in float; * matches any text. Repeat for others."),
    ] = None,
    method: Annotated[
        str, typer.Option(metavar="minmax|percentile", help="How a tensor's range is read from the data.")
    ] = "minmax",
    reduce_range: Annotated[
        bool, typer.Option("--reduce-range", help="Use 7-bit weights, for x86 processors without VNNI.")
    ] = False,
    max_samples: _options.MaxSamples = _options.MAX_SAMPLES,
    as_json: _options.Json = False,
    *,
    preprocessing: "Preprocessing",
) -> None:
    """Quantize to 8 bits, calibrated on real inputs; this changes results.

    Reports each output's error on data that did not calibrate it, the size and the speed.
    """
    from onnxshift import quantization
    from onnxshift.cli._writing import output_path, say_declined, write_model
    from onnxshift.graph.load import load_model
    from onnxshift.samples import read_samples, split

    path, tell = output_path(output), complain if as_json else say
    if not data:
        raise OnnxShiftError(
            "quantizing needs real inputs: give --data with .npz files or a folder of images"
        )
    loaded = load_model(model)
    with progress("Reading the data") as advance:
        samples = read_samples(loaded, data, preprocessing, limit=max_samples, progress=advance)
    calibration, held_out = split(samples)
    tell(f"Calibrating on {counted(len(calibration), 'sample')}.")
    with progress("Calibrating") as advance:
        rounded = quantization.round_model(
            loaded,
            calibration,
            keep_float=keep_float or (),
            method=method,
            reduce_range=reduce_range,
            progress=advance,
        )
    if not held_out:
        complain("warning: the one sample both calibrates and judges the result, so the errors are too low")
    with progress("Measuring each layer") as advance:
        losses = quantization.layer_losses(rounded, held_out or calibration, advance)
    layers = Counter(loss.op_type for loss in losses)
    if not as_json:
        say(f"Quantized {', '.join(f'{count} {op_type}' for op_type, count in layers.most_common())}.")
        say_declined("Declined", rounded.report)
    found: list[Comparison] = []

    def compare(staged: Path) -> None:
        with progress("Comparing with float") as advance:
            found.append(quantization.compare(model, staged, held_out or calibration, advance))
        if not as_json:
            _say_comparison(found[0], len(held_out))
            _say_losses([each for each in losses if each.op_type.endswith(_FILTERS)][:_LAYERS_SHOWN])

    write_model(quantization.finish(rounded), path, compare, tell)
    if as_json:
        counts = {"calibration_samples": len(calibration), "held_out_samples": len(held_out)}
        say_json({"output": str(path), **counts, **vars(found[0]), "layers": losses})


def _say_comparison(found: "Comparison", held_out: int) -> None:
    basis = (
        f"{counted(held_out, 'sample')} that did not calibrate it" if held_out else "the calibration sample"
    )
    say()
    say(f"Error against float, on {basis}:")
    rows = [(each.name, _error(each.error), figure(each.same_top_class, ".0%")) for each in found.outputs]
    table(["output", "relative error", "same top class"], rows)
    say()
    say(f"Size: {_size(found.bytes)}, from {_size(found.float_bytes)}.")
    say(
        f"Time: {_time(found.seconds)}, from {_time(found.float_seconds)} in a float session "
        f"of onnxshift: a speed-up of {found.speedup:.2f}x."
    )
    if found.speedup < 1:
        say("The result is slower on this processor: its layers are too small or too few to gain.")


def _say_losses(losses: "list[Loss]") -> None:
    say()
    say("These layers lose most. --keep-float NODE leaves one in float.")
    table(["node", "op", "its own error"], [(x.name, x.op_type, f"{x.error:.2%}") for x in losses], 2)
    say()


def _error(error: float) -> str:
    """A detector may find another number of boxes."""
    return f"{error:.2%}" if math.isfinite(error) else "not comparable"


def _time(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9 else f"{seconds:.2f} s"


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"
