"""Benchmarks. Run each from the checkout's root, as `python -m benchmarks.NAME`."""

import os

# Both runtimes report usage to their makers by default. Benchmarks send nothing anywhere.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")
