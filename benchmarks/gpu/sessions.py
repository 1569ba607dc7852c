"""Times a layer in real sessions, ours beside the runtime's own ops, with the tensors on the device."""

import functools
from typing import Any

import onnxruntime

import onnxshift
from benchmarks.workloads import Layer
from onnxshift import models
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import open_session, quiet_options
from onnxshift.measure.timing import take_turns
from onnxshift.session.runtime import CUDA


def time_sessions(layer: Layer, precision: str, provider: str, seconds: float) -> dict[str, Any]:
    settings = {**layer.settings, "dtype": "float16" if precision == "float16" else "float32"}
    if layer.filters:
        model = models.deform_conv(layer.shape, layer.filters, layer.size, **settings)
    else:
        model = models.blur_pool(layer.shape, layer.size, **settings)
    device = "cuda" if provider == CUDA else "cpu"
    options = {"use_tf32": str(int(precision == "tf32"))} if provider == CUDA else {}
    feeds = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(array, device, 0)
        for name, array in models.example_inputs(model).items()
    }
    engines, outputs = {}, {}
    for name, create in (("ours", onnxshift.InferenceSession), ("peer", onnxruntime.InferenceSession)):
        session = open_session(model.SerializeToString(), quiet_options(1), provider, create, **options)
        binding = session.io_binding()
        for input_name, value in feeds.items():
            binding.bind_ortvalue_input(input_name, value)
        binding.bind_output("output", device)
        engines[name] = functools.partial(session.run_with_iobinding, binding)
        engines[name]()
        outputs[name] = binding.copy_outputs_to_cpu()
    times = {name: 1e6 * best for name, best in take_turns(engines, seconds, rounds=2).items()}
    return {
        "op": "DeformConv" if layer.filters else "BlurPool",
        "layer": str(layer),
        "precision": precision,
        "error": relative_error(outputs["ours"], outputs["peer"]),
        "microseconds": times,
        "speedup": times["peer"] / times["ours"],
    }
