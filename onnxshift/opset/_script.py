"""Writing graphs with onnxscript's `@script`."""

from typing import Any

from onnxscript import tensor, values

from onnxshift.reference import FUNCTIONS
from onnxshift.spec import DOMAIN, VERSION


class ScriptOp(values.Op):
    """One of our ops. It has no schema, so a call may leave out any attribute that has a default."""

    def __init__(self, op_type: str) -> None:
        super().__init__(values.Opset(DOMAIN, VERSION), op_type)

    def __call__(self, *inputs: Any, **attributes: Any) -> tensor.Tensor:
        """Eager mode runs the reference."""
        arrays = [value.value if isinstance(value, tensor.Tensor) else value for value in inputs]
        return tensor.Tensor(FUNCTIONS[self.name](*arrays, **attributes))
