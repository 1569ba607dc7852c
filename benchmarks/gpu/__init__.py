"""Checks and times the CUDA kernels on a GPU: `python -m benchmarks.gpu`, from the checkout's root."""
