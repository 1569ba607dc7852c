"""Times whole networks: `python -m benchmarks.networks [--only TEXT]`."""

import typer

from benchmarks.engines import OPENVINO, OURS, STOCK, engines, in_session
from benchmarks.tables import milliseconds, print_header, print_row
from models import NETWORKS, random_feeds
from onnxshift.measure.timing import take_turns


def main(threads: int = 2, only: str = "", seconds: float = 1.5) -> None:
    print_header(
        "Network",
        f"{OURS} (ms)",
        STOCK,
        OPENVINO,
        f"Speed-up on {STOCK}",
        "Plain twin (ms)",
        "Over the twin",
    )
    for name, entry in NETWORKS.items():
        if only not in name:
            continue
        model = entry.build()
        feeds = random_feeds(model)
        found = engines(model, feeds, threads, 1e-4)
        if entry.twin:
            found["twin"] = in_session(entry.twin(), feeds, threads)
        times = take_turns(found, seconds)
        print_row(
            name,
            *(milliseconds(times.get(engine)) for engine in (OURS, STOCK, OPENVINO)),
            f"{times[STOCK] / times[OURS]:.2f}",
            milliseconds(times.get("twin")),
            f"{times[OURS] / times['twin']:.2f}" if entry.twin else "",
        )


if __name__ == "__main__":
    typer.run(main)
