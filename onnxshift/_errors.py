"""The error that onnxshift raises for input it cannot take."""


class OnnxShiftError(ValueError):
    """A model, file or argument is unusable. The message names it and the cause, in one line."""
