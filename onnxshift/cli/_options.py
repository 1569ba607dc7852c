"""The arguments and options that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from onnxshift.errors import OnnxShiftError

if TYPE_CHECKING:
    from onnxshift.measure.inputs import Sizes
    from onnxshift.samples import Preprocessing

_Number = TypeVar("_Number", int, float)

# Each file is checked where it is opened, which gives a better message than typer's.
Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.", readable=False)]
Output = Annotated[
    str, typer.Option("--output", "-o", metavar="FILE", help="The file to write; it may be the input.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
Provider = Annotated[
    str, typer.Option(metavar="NAME", help="The execution provider: cpu, cuda, or a full name.")
]
Check = Annotated[bool, typer.Option(help="Compare with the original on random input before writing.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="[INPUT=]1,3,224,224", help="An input's shape. Repeat for others."),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="A named dynamic dimension. Repeat for others."),
]
Plot = Annotated[
    Path | None,
    typer.Option(
        "--plot",
        "-o",
        help="The .png, .svg or .pdf to draw in. Default: a new .png here, or none with --json.",
    ),
]
Data = Annotated[
    list[Path] | None,
    typer.Option(
        "--data",
        metavar="PATH",
        help="Real inputs: an image, an .npz or .npy file, or a folder of them. Repeat for more.",
    ),
]
MaxSamples = Annotated[
    int, typer.Option(min=1, metavar="N", help="Use at most this many samples of --data, evenly spread.")
]
MAX_SAMPLES = 100
NoPlot = Annotated[bool, typer.Option("--no-plot", help="Draw nothing.")]


def numbers(
    option: str, text: str, kind: Callable[[str], _Number], counts: tuple[int, ...] = ()
) -> list[_Number]:
    """Reads `1,3,224,224`, `1x3x224x224` or `[1, 3, 224, 224]`."""
    try:
        values = [kind(part) for part in re.split("[,x]", text.strip("[]() "))]
    except ValueError:
        values = []
    if not values or (counts and len(values) not in counts):
        amount = " or ".join(map(str, counts)) + " " if counts else ""
        noun = "whole numbers" if kind is int else "numbers"
        raise OnnxShiftError(f"expected {amount}{noun}, separated by commas, for {option}, got {text!r}")
    return values


def sizes(shapes: list[str] | None, dims: list[str] | None) -> "Sizes":
    from onnxshift.measure.inputs import Sizes

    named_dims = _assignments("--dim", dims, (1,))
    return Sizes(_assignments("--shape", shapes), {name: size for name, (size,) in named_dims.items()})


def with_preprocessing(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `_preprocessing`, and passes it the result as `preprocessing`."""
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "preprocessing"]
    shared = inspect.signature(_preprocessing).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        preprocessing = _preprocessing(**{name: given.pop(name) for name in shared})
        command(**given, preprocessing=preprocessing)

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _preprocessing(
    normalize: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="imagenet (default for float input), unit (0 to 1), symmetric (-1 to 1) or raw (0 to 255).",
        ),
    ] = None,
    mean: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="The mean to subtract from pixels of 0 to 1.")
    ] = None,
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="The deviation to divide by.")] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="The model takes blue first.")] = False,
    layout: Annotated[
        str | None, typer.Option(metavar="nchw|nhwc", help="Default: read from the input's shape.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="H,W", help="The size of a dynamic input. Default: 224.")
    ] = None,
) -> "Preprocessing":
    from onnxshift.samples import Preprocessing

    sides = None if size is None else numbers("--size", size, int, (1, 2))
    return Preprocessing(
        normalize=normalize,
        mean=None if mean is None else numbers("--mean", mean, float, (1, 3)),
        std=None if std is None else numbers("--std", std, float, (1, 3)),
        bgr=bgr,
        layout=layout and layout.lower(),  # type: ignore[arg-type]
        size=None if sides is None else (sides[0], sides[-1]),
    )


def _assignments(option: str, texts: list[str] | None, counts: tuple[int, ...] = ()) -> dict[str, list[int]]:
    found = {}
    for text in texts or ():
        name, _, values = text.rpartition("=")
        if not name and option == "--dim":
            raise OnnxShiftError(f"expected a name, = and the size for {option}, got {text!r}")
        found[name] = numbers(option, values, int, counts)
        if min(found[name]) < 1:
            raise OnnxShiftError(f"expected sizes of at least 1 for {option}, got {text!r}")
    return found
