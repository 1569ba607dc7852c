"""Which input of a model takes an image, and in what shape."""

import numpy as np
import onnx_ir as ir

from onnxshift.errors import OnnxShiftError
from onnxshift.graph.read import static_dim
from onnxshift.samples.images import Preprocessing

_DEFAULT_SIZE = (224, 224)


def fed_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller must give."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


class ImageInput:
    """The one input that takes an image. `name` is what messages call the model."""

    def __init__(
        self, model: ir.Model, preprocessing: Preprocessing | None = None, name: str = "the model"
    ) -> None:
        self.name = name
        self.preprocessing = preprocessing or Preprocessing()
        inputs = fed_inputs(model)
        self.input = image = self._choose_image(inputs)
        self._masks = [value for value in inputs if _is_pixel_mask(value)]
        self.other_inputs = [value for value in inputs if value not in (image, *self._masks)]

        assert image.dtype is not None
        self.dtype = image.dtype.numpy()
        self.batch, self._channels, height, width = self._dims(image)
        self.axes = (1, 2) if self._is_channels_last(image) or _is_unbatched(image) else (2, 3)
        wanted = self.preprocessing.size or _DEFAULT_SIZE
        self.size = (height or wanted[0], width or wanted[1])
        if self.preprocessing.size and self.size != tuple(wanted):
            raise OnnxShiftError(f"{self.name} has a fixed size: its input has shape {image.shape}")

    def _choose_image(self, inputs: list[ir.Value]) -> ir.Value:
        causes = {value: self._why_no_image(value) for value in inputs}
        images = [value for value in inputs if causes[value] is None]
        images = [value for value in images if self._dims(value)[1] == 3] or images  # The rest are masks.
        if len(images) > 1:
            names = ", ".join(repr(value.name) for value in images)
            raise OnnxShiftError(f"{self.name} takes {len(images)} images ({names}), not one")
        if not images:
            cause = "; ".join(f"its input {value.name!r} {causes[value]}" for value in inputs)
            raise OnnxShiftError(f"{self.name} does not take an image: {cause or 'it has no input'}")
        return images[0]

    def _why_no_image(self, value: ir.Value) -> str | None:
        if not isinstance(value.type, ir.TensorType) or value.type.dtype.numpy().kind not in "fiu":
            return f"is of type {value.type}"
        if value.shape is not None and len(value.shape) != 4 and not _is_unbatched(value):
            return f"has shape {value.shape}, not 4 axes"
        return None if self._dims(value)[1] in (1, 3) else f"has shape {value.shape}, not 1 or 3 channels"

    def _is_channels_last(self, image: ir.Value) -> bool:
        if _is_unbatched(image):
            return False
        if self.preprocessing.layout:
            return self.preprocessing.layout == "nhwc"
        return static_dim(image, 3) in (1, 3) and static_dim(image, 1) not in (1, 3)

    def _dims(self, image: ir.Value) -> tuple[int, int, int | None, int | None]:
        """The batch, channels, height and width."""
        axes = (-4, -1, -3, -2) if self._is_channels_last(image) else (-4, -3, -2, -1)
        batch, channels, height, width = (static_dim(image, axis) for axis in axes)
        return batch or 1, channels or 3, height, width

    def feeds(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """The inputs for `[H, W, 3]` pixels from 0 to 1. A fixed batch is filled with copies."""
        values = self.preprocessing.apply(pixels, self._channels, self.dtype)
        values = values if self._is_channels_last(self.input) else values.transpose(2, 0, 1)
        batch = np.stack([values] * self.batch)
        feeds = {str(self.input.name): batch[0] if _is_unbatched(self.input) else batch}
        for mask in self._masks:
            assert mask.dtype is not None
            shape = [static_dim(mask, axis) or size for axis, size in enumerate((self.batch, *self.size))]
            feeds[str(mask.name)] = np.ones(shape, mask.dtype.numpy())
        return feeds


def _is_pixel_mask(value: ir.Value) -> bool:
    """The DETR family takes a mask of the pixels that are no padding. Here that is all of them."""
    return value.name == "pixel_mask" and value.dtype is not None and len(value.shape or ()) == 3


def _is_unbatched(image: ir.Value) -> bool:
    """torchvision's and Detectron2's detectors take `[3, H, W]`."""
    return image.shape is not None and len(image.shape) == 3 and static_dim(image, 0) == 3
