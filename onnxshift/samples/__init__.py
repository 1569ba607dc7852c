"""Reads the real inputs that `quantize`, `antialias` and `bench` take, and checks them against the model."""

from onnxshift.samples.fit import Feeds
from onnxshift.samples.images import Preprocessing
from onnxshift.samples.read import Data, read_samples
from onnxshift.samples.store import Sample, split

__all__ = ["Data", "Feeds", "Preprocessing", "Sample", "read_samples", "split"]
