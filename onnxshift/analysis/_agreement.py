"""How often two models give the same top class."""

from collections.abc import Callable

import numpy as np

from onnxshift.analysis._geometry import trace_grids
from onnxshift.analysis._network import Network, Probe
from onnxshift.analysis._outputs import Scores, find_output
from onnxshift.analysis._shift import Progress
from onnxshift.errors import OnnxShiftError
from onnxshift.graph.load import ModelSource
from onnxshift.samples.images import Images, ImageSource, Picture, Preprocessing


class NoTopClass(OnnxShiftError):
    """The model neither classifies the image nor each of its positions."""


def agreement(
    original: ModelSource,
    changed: ModelSource,
    images: ImageSource,
    *,
    preprocessing: Preprocessing | None = None,
    progress: Progress = lambda done, total: None,
) -> dict[str, float]:
    """For the centre of each image: 1 if two classifiers give the same top class, and else 0.

    For segmentation models it is the share of positions at which they do.
    """
    pictures = Images(images)
    networks = [Network(source, preprocessing) for source in (original, changed)]
    classifiers = list(map(_classifier, networks))
    shares: dict[str, float] = {}
    for picture in pictures.read(max(side for network in networks for side in network.size)):
        first, second = (classify(picture) for classify in classifiers)
        if first.shape != second.shape:
            raise OnnxShiftError(f"the two models label {first.shape} and {second.shape} positions")
        shares[str(picture.path)] = float(np.mean(first == second))
        progress(len(shares), len(pictures))
    return shares


def _classifier(network: Network) -> Callable[[Picture], np.ndarray]:
    refusal = NoTopClass(f"{network.name} has no output of class scores, so no top class")
    if (output := find_output(network, *trace_grids(network))) is None:
        raise refusal
    probe = Probe(network, [output.value])

    def classify(picture: Picture) -> np.ndarray:
        results = probe(picture.cover(*network.size)[0])
        if isinstance(output, Scores):
            if not output.is_classifier:
                raise refusal
            return output.logits(results).argmax(1)
        cells = output.grid.as_image(results[0])
        if cells.dtype.kind != "f":
            return cells
        if cells.shape[-1] == 1:
            raise refusal
        return cells.argmax(-1)

    return classify
