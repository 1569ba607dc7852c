"""The ops as `new_ops` of `onnx.reference.ReferenceEvaluator`."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from onnxshift.reference import FUNCTIONS
from onnxshift.spec import DOMAIN


class _Runner(OpRun):
    op_domain = DOMAIN

    def _run(self, *inputs: np.ndarray | None, **attributes: Any) -> tuple[np.ndarray]:
        # The evaluator adds the defaults of the standard op of the same name.
        given = {attribute.name: attributes[attribute.name] for attribute in self.onnx_node.attribute}
        return (FUNCTIONS[type(self).__name__](*inputs, **given),)


# The evaluator finds an op by its class's name.
OPS = [type(name, (_Runner,), {}) for name in FUNCTIONS]
