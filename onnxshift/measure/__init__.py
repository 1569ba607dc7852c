"""Runs models beside each other: random input, error, time and memory."""

import onnxshift.runtime_check  # noqa: F401
