"""`onnxshift bench`."""

from typing import Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import counted, progress, say, say_json, table


def bench(
    model: _options.Model,
    shape: _options.Shapes = None,
    dim: _options.Dims = None,
    threads: Annotated[
        int, typer.Option(min=0, max=1024, help="0 is the runtime's default: one a core.")
    ] = 0,
    provider: _options.Provider = "cpu",
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine.")] = 2.0,
    memory: Annotated[bool, typer.Option(help="Measure peak memory, in a fresh process each.")] = True,
    as_json: _options.Json = False,
) -> None:
    """Time a model in stock ONNX Runtime and in onnxshift.

    Both get the same file and the same random input.
    """
    from onnxshift.measure.benchmark import benchmark
    from onnxshift.measure.runtime import find_provider

    with progress(f"Timing {model}"):
        result = benchmark(
            model, _options.sizes(shape, dim), find_provider(provider), threads, seconds, memory
        )
    if as_json:
        say_json(result)
        return
    workers = counted(threads, "thread") if threads else "default threads"
    say(f"{model}: {result.inputs}; {result.provider}, {workers}")
    engines = {"stock ONNX Runtime": result.stock, "onnxshift": result.ours}
    table(
        ["engine", "time", "peak memory", "loading"],
        (
            [
                name,
                f"{engine.seconds * 1e3:.3f} ms",
                f"{engine.peak_bytes / 1e6:,.0f} MB" if engine.peak_bytes else None,
                f"{engine.load_seconds:.2f} s",
            ]
            for name, engine in engines.items()
            if engine
        ),
    )
    if result.speedup is not None:
        say(f"Speed-up {result.speedup:.2f}x, relative error {result.error:.1e}")
    for note in result.notes:
        say(note)
