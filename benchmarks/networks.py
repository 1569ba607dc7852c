"""Times whole networks, and the creation of their sessions: `python -m benchmarks.networks [--only TEXT]`."""

import functools
import time
from collections.abc import Callable

import numpy as np
import onnx
import typer

from benchmarks.engines import OPENVINO, OURS, STOCK, engines, in_session
from benchmarks.tables import milliseconds, print_header, print_row
from onnxshift import models
from onnxshift._measure.timing import take_turns

Builder = Callable[[], onnx.ModelProto]


def from_timm(name: str) -> onnx.ModelProto:
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model(name).eval()
    example = (torch.randn(1, 3, 224, 224),)
    return torch.onnx.export(network, example, input_names=["input"], verbose=False).model_proto


def random_feeds(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return {"input": np.random.default_rng(0).standard_normal(shape, np.float32)}


def resnet(depth: int, **settings: object) -> Builder:
    return functools.partial(models.resnet, depth=depth, **settings)


# Each network, and its twin without anti-aliasing where it has one.
NETWORKS: dict[str, tuple[Builder, Builder | None]] = {
    "resnetblur18": (resnet(18), resnet(18, blur=0)),
    "resnetblur50": (resnet(50), resnet(50, blur=0)),
    "MobileNetV2 with blurs": (models.mobilenet_v2, functools.partial(models.mobilenet_v2, blur=0)),
    "mobilenetv4_conv_blur_medium": (functools.partial(from_timm, "mobilenetv4_conv_blur_medium"), None),
    "ResNet-50, deformable c3 to c5": (resnet(50, blur=0, deformable=True), None),
    "CenterNet-style neck": (models.centernet_neck, None),
    "BiRefNet-style pyramid": (models.birefnet_pyramid, None),
    "The pyramid in the Gather form": (lambda: models.gather_form(models.birefnet_pyramid()), None),
}


def creation_seconds(model: onnx.ModelProto, threads: int, ours: bool) -> float:
    """Includes the first run, in which onnxshift packs its weights."""
    feeds = random_feeds(model)
    start = time.perf_counter()
    in_session(model, feeds, threads, ours)()
    return time.perf_counter() - start


def main(threads: int = 2, only: str = "", seconds: float = 1.5) -> None:
    print_header(
        "Network",
        f"{OURS} (ms)",
        STOCK,
        OPENVINO,
        f"Speed-up on {STOCK}",
        "Plain twin (ms)",
        "Over the twin",
        "Load and first run (ms)",
        f"In {STOCK}",
    )
    for name, (build, build_twin) in NETWORKS.items():
        if only not in name:
            continue
        model = build()
        feeds = random_feeds(model)
        found = engines(model, feeds, threads, 1e-4)
        if build_twin:
            found["twin"] = in_session(build_twin(), feeds, threads)
        times = take_turns(found, seconds)
        print_row(
            name,
            *(milliseconds(times.get(engine)) for engine in (OURS, STOCK, OPENVINO)),
            f"{times[STOCK] / times[OURS]:.2f}",
            milliseconds(times.get("twin")),
            f"{times[OURS] / times['twin']:.2f}" if build_twin else "",
            *(
                milliseconds(min(creation_seconds(model, threads, ours) for _ in range(3)))
                for ours in (True, False)
            ),
        )


if __name__ == "__main__":
    typer.run(main)
