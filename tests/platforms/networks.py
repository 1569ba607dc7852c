"""Run on each platform as a script: whole networks give stock's results there, on our kernels."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import onnxshift
from onnxshift import models

RESNET = {"shape": (1, 3, 40, 33), "depth": 10, "width": 16, "classes": 5}
NETWORKS = {
    "MaxBlurPool": models.resnet(**RESNET),
    "DeformConv": models.resnet(**RESNET, deformable=True, dynamic=True),
}

for op_type, model in NETWORKS.items():
    content, feeds = model.SerializeToString(), models.example_inputs(model)
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = onnxshift.InferenceSession(content, options)
        (result,) = session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    (expected,) = onnxruntime.InferenceSession(content).run(None, feeds)
    assert np.linalg.norm(result - expected) < 2e-5 * np.linalg.norm(expected)
    ran = {event["args"].get("op_name", "") for event in events}
    assert op_type in ran and not ran & {"Pad", "MaxPool"}, ran
    print(*sorted(ran))
