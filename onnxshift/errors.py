"""The errors that onnxshift raises."""


class OnnxShiftError(ValueError):
    """A model, file or argument is unusable. The message names it and the cause, in one line."""


class Declined(Exception):
    """Raised by a rewrite, before it changes anything, with the condition that it could not prove."""
