"""`onnxshift bench`."""

from typing import TYPE_CHECKING, Annotated

import typer

from onnxshift.cli import _options
from onnxshift.cli._output import counted, figure, progress, say, say_json, table

if TYPE_CHECKING:
    from onnxshift.measure.benchmark import Benchmark
    from onnxshift.samples import Preprocessing

_TITLES = {
    "stock": "stock ONNX Runtime",
    "ours": "onnxshift session",
    "saved": "optimize, with the library",
    "lowered": "lower, on stock",
}
_LISTED_OPS = 6


@_options.with_preprocessing
def bench(
    model: _options.Model,
    data: _options.Data = None,
    max_samples: _options.MaxSamples = 4,
    shape: _options.Shapes = None,
    dim: _options.Dims = None,
    threads: Annotated[
        int, typer.Option(min=0, max=1024, help="0 is the runtime's default: one a core.")
    ] = 0,
    provider: _options.Provider = "cpu",
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each form.")] = 2.0,
    memory: Annotated[bool, typer.Option(help="Measure peak memory, in a fresh process each.")] = True,
    as_json: _options.Json = False,
    *,
    preprocessing: "Preprocessing",
) -> None:
    """Time each way to deploy a model, and say which to use.

    Compares stock ONNX Runtime, the onnxshift session, the optimized file with the library, and the lowered
    file. All get the same input: the first sample of --data, or else a random one.
    """
    from onnxshift.measure.advice import advice, best_form, explanation
    from onnxshift.measure.benchmark import benchmark
    from onnxshift.measure.runtime import find_provider

    with progress(f"Timing {model}") as advance:
        result = benchmark(
            model,
            _options.sizes(shape, dim),
            find_provider(provider),
            threads,
            seconds,
            memory,
            data=data or None,
            preprocessing=preprocessing,
            limit=max_samples,
            progress=advance,
        )
    if as_json:
        say_json(vars(result) | {"deploy": best_form(result), "advice": advice(result)})
        return
    workers = counted(threads, "thread") if threads else "default threads"
    source = f"from {result.samples[0]}" if result.samples else "at random"
    say(f"{model}: {result.inputs} {source}; {result.provider}, {workers}")
    _say_forms(result)
    for note in result.notes:
        say(note)
    if cause := explanation(result):
        say()
        _say_ops(result)
        say(cause)
    say()
    say(advice(result))


def _say_forms(result: "Benchmark") -> None:
    rows = (
        [
            title,
            f"{engine.seconds * 1e3:.3f} ms",
            result.stock and f"{result.stock.seconds / engine.seconds:.2f}x",
            engine.peak_bytes and f"{engine.peak_bytes / 1e6:,.0f} MB",
            f"{engine.load_seconds:.2f} s",
            figure(engine.error, ".1e"),
        ]
        for name, title in _TITLES.items()
        if (engine := result.engines.get(name))
    )
    table(["form", "time", "speed-up", "peak memory", "loading", "error"], rows)


def _say_ops(result: "Benchmark") -> None:
    """Each form's costliest ops. The profiler slows a run, so its shares are applied to the measured time."""
    profiles = {name: (each.ops, each.seconds) for name, each in result.engines.items() if each.ops}
    listed = dict.fromkeys(
        op for ops, _ in profiles.values() for op in list(ops)[:_LISTED_OPS] if ops[op] >= 0.01
    )
    columns = []
    for ops, seconds in profiles.values():
        shares = [*map(ops.get, listed), sum(share for op, share in ops.items() if op not in listed) or None]
        columns.append([None if s is None else f"{s * seconds * 1e3:.3f} ms {s:4.0%}" for s in shares])
    rows = zip([*listed, "all others"], *columns, strict=True)
    table(["time by op", *(_TITLES[name] for name in profiles)], (row for row in rows if any(row[1:])))
