"""Times saved files beside the session and the original: `python -m benchmarks.saved [--only TEXT]`."""

import functools

import onnx
import typer

import onnxshift
from benchmarks.engines import Engine, Feeds, in_session
from benchmarks.tables import milliseconds, print_header, print_row
from models import NETWORKS, random_feeds
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import open_session, quiet_options
from onnxshift.measure.timing import take_turns
from onnxshift.models import Net

_BLURS = "100 blurs"


def with_library(model: onnx.ModelProto, feeds: Feeds, threads: int) -> Engine:
    session = open_session(model.SerializeToString(), onnxshift.register(quiet_options(threads)))
    return lambda: session.run(None, feeds)[0]


def time_network(name: str, model: onnx.ModelProto, threads: int, seconds: float) -> None:
    feeds, plain = random_feeds(model), onnxshift.optimize(model)
    engines = {
        "session": in_session(model, feeds, threads, ours=True),
        "cpu": with_library(onnxshift.optimize(model, target="cpu"), feeds, threads),
        "plain": with_library(plain, feeds, threads),
        "bodies": in_session(plain, feeds, threads),
        "stock": in_session(model, feeds, threads),
    }
    expected = engines["stock"]()
    for engine, run in engines.items():
        if (error := relative_error(run(), expected)) > 1e-4:
            raise SystemExit(f"{name}: {engine} differs from stock by {error:.1e}")
    times = take_turns(engines, seconds)
    session, cpu, *others = map(milliseconds, times.values())
    print_row(name, session, cpu, f"{times['cpu'] / times['session']:.2f}", *others)


def time_loading(seconds: float) -> None:
    """A chain of reflected blurs of 3 to 5 taps, with a ReLU after every other one."""
    net = Net("blurs")
    x = net.input("input", (1, 16, 32, 32))
    for index in range(100):
        x = net.blur(
            x, kernel_shape=[3 + index % 3] * 2, strides=[1, 1], activation=("none", "relu")[index % 2]
        )
    model = net.finish(x)
    files = (each.SerializeToString() for each in (model, onnxshift.optimize(model)))
    loads = {str(at): functools.partial(open_session, file, quiet_options()) for at, file in enumerate(files)}
    original, saved = map(milliseconds, take_turns(loads, seconds).values())
    print(
        f"\nWithout the library, a file of {_BLURS} loads in {saved} ms, and its original in {original} ms."
    )


def main(threads: int = 2, only: str = "", seconds: float = 1.5) -> None:
    print_header(
        "Network",
        "Session (ms)",
        "`--target cpu`",
        "Over the session",
        "No target",
        "No target, without the library",
        "The original, in stock",
    )
    for name, entry in NETWORKS.items():
        if only in name:
            time_network(name, entry.build(), threads, seconds)
    if only in _BLURS:
        time_loading(seconds)


if __name__ == "__main__":
    typer.run(main)
