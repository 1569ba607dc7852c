"""Builds the CUDA kernels, checks them, times them, and writes a record."""

import argparse
import dataclasses
import importlib.util
import itertools
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.attention_layers import LAYERS, Attention
from benchmarks.gpu.build import ROOT, build, source_hash
from benchmarks.gpu.checks import check_table, sanitize
from benchmarks.gpu.layers import TOLERANCES, time_attention, time_layer
from benchmarks.gpu.resampling import time_resampling
from benchmarks.workloads import RESAMPLING, TABLES, Layer, blur, deform
from tests.native.gpu.cases import gpu_table

STEPS = ("check", "sanitize", "time", "sessions")
_PAST_THE_CACHE = [blur((64, 64, 112, 112)), blur((64, 112, 112, 64), channels_last=1)]
_REHEARSED = [
    deform((2, 16, 7, 6), 12, strides=[2, 2], group=2, offset_group=2),
    blur((2, 3, 9, 12), 4, max_kernel_shape=[2, 2]),
    blur((1, 9, 12, 8), channels_last=1, border="zero"),
]
_REHEARSED_RESAMPLING = {"upsample": [blur((2, 3, 5, 6), 4)], "activation": [blur((1, 3, 40), 12)]}


def workloads() -> list[Layer]:
    layers = (
        dataclasses.replace(layer, shape=(batch, *layer.shape[1:]))
        for layer in (*TABLES["deform"], *TABLES["blur"])
        for batch in (1, 8)
    )
    return [*layers, *_PAST_THE_CACHE]


def with_precisions(layers: list[Layer]) -> Iterator[tuple[Layer, str]]:
    return (
        (layer, precision)
        for layer in layers
        for precision in TOLERANCES
        if layer.filters or precision != "tf32"
    )


def shown(row: dict[str, Any]) -> dict[str, Any]:
    times = ", ".join(f"{name} {time:.1f} us" for name, time in row["microseconds"].items())
    print(
        f"{row['layer']}, {row['precision']}: {times}; {row['speedup']:.2f}x; error {row['error']:.1e}",
        flush=True,
    )
    return row


def summary(rows: list[dict[str, Any]], cache_bytes: int) -> dict[str, float]:
    groups = defaultdict(list)
    for row in rows:
        op = row["op"].removeprefix("Max")
        groups[f"{op}, {row['precision']}: speed-up"].append(row["speedup"])
        if row.get("input_bytes", -1) >= cache_bytes:
            groups[f"{op}, {row['precision']}: share of copy bandwidth past the cache"].append(
                row["share_of_copy"]
            )
    return {name: round(statistics.geometric_mean(values), 3) for name, values in groups.items()}


def why_no_sessions() -> str | None:
    if not all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript"))):
        return "onnxshift's dependencies are not installed"
    import onnxruntime

    return None if "CUDAExecutionProvider" in onnxruntime.get_available_providers() else "no onnxruntime-gpu"


def run_steps(record: dict[str, Any], steps: list[str], emulation: Path | None) -> Iterator[None]:
    """Fills in the record, and yields after each step."""
    failures = record["failures"]
    if emulation:
        driver, library = emulation / "emulated_driver", emulation / "libemulated_layers.so"
        cases, layers, device, cache_bytes = gpu_table()[::40], _REHEARSED, "cpu", 0
    else:
        driver, library = build(ROOT / "build" / "gpu")
        cases, layers, device = gpu_table(), workloads(), "cuda"
        cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    if "check" in steps:
        record["cases"], failures["table"] = len(cases), check_table(driver, cases)
        yield
    if "time" in steps:
        rows = record["layers"] = [
            shown(time_layer(library, *row, device)) for row in with_precisions(layers)
        ]
        attention = [Attention(((5, 7), (3, 4)), heads=2, width=8)] if emulation else LAYERS
        for layer, precision in itertools.product(attention, ("float32", "float16")):
            rows.append(shown(time_attention(library, layer, precision, device)))
        for table, listed in (_REHEARSED_RESAMPLING if emulation else RESAMPLING).items():
            for layer, precision in with_precisions(listed):
                rows.append(shown(time_resampling(library, table, layer, precision, device)))
        record["geometric_means"] = summary(rows, cache_bytes)
        failures["layers"] = [row for row in rows if not row["error"] <= TOLERANCES[row["precision"]]]
        yield
    if "sanitize" in steps and not emulation:
        failures.update(sanitize(driver, cases))
        yield
    if "sessions" in steps and not emulation and (reason := why_no_sessions()):
        record["sessions"] = f"not run: {reason}"
    elif "sessions" in steps:
        from benchmarks.gpu.sessions import time_sessions

        if not emulation:
            checked = subprocess.run(
                [sys.executable, "-m", "onnxshift", "check", "--provider", "cuda"], check=False
            )
            failures["onnxshift check"] = ["see its output"] if checked.returncode else []
        provider, seconds = ("CPUExecutionProvider", 0.0) if emulation else ("CUDAExecutionProvider", 0.1)
        chosen = with_precisions([layer for layer in layers if layer.filters])
        rows = record["sessions"] = [shown(time_sessions(*row, provider, seconds)) for row in chosen]
        # In float16 the runtime's own op may round its coordinates, so only float32 is held to a limit.
        exact = (row for row in rows if row["precision"] != "float16")
        failures["sessions"] = [row for row in exact if not row["error"] <= TOLERANCES[row["precision"]]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--record", type=Path, default=Path("gpu-record.json"))
    parser.add_argument(
        "--rehearse", type=Path, metavar="BUILD", help="a few small layers on the tests' emulation"
    )
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU")
    record: dict[str, Any] = {
        "card": "none: emulated" if arguments.rehearse else torch.cuda.get_device_name(0),
        "sources": source_hash(),
        "torch": torch.__version__,
        "steps": arguments.steps,
        "passed": False,
        "failures": {},
    }
    for _ in run_steps(record, arguments.steps, arguments.rehearse):
        arguments.record.write_text(json.dumps(record, indent=1))  # a later step may be cut off
    record["passed"] = not any(record["failures"].values())
    arguments.record.write_text(json.dumps(record, indent=1))
    print(
        json.dumps(
            {key: record.get(key) for key in ("card", "geometric_means", "failures", "passed")}, indent=1
        )
    )
    sys.exit(not record["passed"])


if __name__ == "__main__":
    main()
