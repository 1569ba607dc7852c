"""What each op that a pattern may write means, with bounds. An impossible shape raises ValueError."""

import functools
from collections.abc import Callable

import numpy as np
from onnx import helper, numpy_helper

from onnxshift import reference
from tests.graphs import attention, bounds, dialects, integers, sampling, windows
from tests.graphs.bounds import APPROXIMATION, Bounded, exact, monotone
from tests.graphs.grid_sample import grid_sample, reduce_sum


def _ints(given: Bounded | list[int]) -> list[int]:
    """Reads what is an attribute in one opset and an input in the next."""
    return given.value.tolist() if isinstance(given, Bounded) else given


def _bounded(given: Bounded | float | None, dtype: np.dtype) -> Bounded | None:
    """Reads a number that is an attribute in one opset and an input in the next."""
    return exact(dtype.type(given)) if isinstance(given, float) else given


def _pad(x, pads, value=None, axes=None, *, mode="constant"):
    fill = _bounded(value, x.dtype)
    sides = np.zeros((2, len(x.shape)), int)
    sides[:, _ints(axes) if axes else slice(None)] = np.reshape(_ints(pads), (2, -1))
    sides = sides.ravel().tolist()
    value = windows.pad(x.value, sides, mode, fill.value.item() if fill else 0)
    return Bounded(value, windows.pad(x.error, sides, mode, fill.error.item() if fill else 0), x.dtype)


def _slice(x, starts, ends, axes, steps=None):
    index = [slice(None)] * len(x.shape)
    for at, axis in enumerate(_ints(axes)):
        index[axis] = slice(_ints(starts)[at], _ints(ends)[at], steps and steps.value[at])
    return x.moved(lambda part: part[tuple(index)])


def _split(x, split, *, axis):
    ends = np.cumsum(_ints(split))
    ranges = [range(end - size, end) for end, size in zip(ends, _ints(split), strict=True)]
    return [x.moved(functools.partial(np.take, indices=taken, axis=axis)) for taken in ranges]


def _concat(*parts, axis):
    value, error = (np.concatenate([getattr(x, name) for x in parts], axis) for name in ("value", "error"))
    return Bounded(value, error, parts[0].dtype)


def _reshape(x, shape):
    return x.moved(lambda part: part.reshape([n or x.shape[axis] for axis, n in enumerate(_ints(shape))]))


def _batch_norm(x, *parameters, epsilon=1e-5):
    gamma, beta, mean, variance = (
        p.moved(lambda a: a.reshape(-1, *[1] * (x.value.ndim - 2))) for p in parameters
    )
    scale = bounds.divide(gamma, monotone(np.sqrt, bounds.add(variance, exact(np.float32(epsilon)))))
    shift = bounds.subtract(beta, bounds.multiply(mean, scale))
    return bounds.add(bounds.multiply(x, scale), shift)


def _resize(x, scales, *, mode):
    """Upsample and the first Resize, as far as patterns use them: whole scales and the nearest pixel."""
    assert mode == "nearest"
    for axis, scale in enumerate(scales.value.astype(int)):
        x = x.moved(functools.partial(np.repeat, repeats=scale, axis=axis))
    return x


def _clip(x, low=None, high=None, **attributes):
    if attributes:
        low, high = (_bounded(attributes.get(name), x.dtype) for name in ("min", "max"))
    low, high = (limit or exact(x.dtype.type(end)) for limit, end in ((low, -np.inf), (high, np.inf)))
    for function, limit in ((np.maximum, low), (np.minimum, high)):
        x = x.finite() if np.isnan(limit.value) else monotone(function, x, limit, stores=0)
    return x


def _leaky_relu(x, *, alpha=0.01):
    negative = monotone(lambda part: np.minimum(part, 0) * alpha, x, stores=2)
    return bounds.add(monotone(lambda part: np.maximum(part, 0), x, stores=0), negative)


def _wave(function, x):
    """A frequency may be folded from several factors. A huge angle may give any value, but no larger one."""
    x = bounds.rounded(x.value, x.error, x.size, x.dtype, 2)
    value, error = (
        function(x.value),
        np.where(np.isinf(x.error), np.inf, np.minimum(x.error, 2)) + APPROXIMATION,
    )
    return bounds.rounded(value, error, np.abs(value) + error, x.dtype)


def _compare(function, a, b):
    """An error of 1 says that rounding may decide."""
    a, b = a.finite(), b.finite()
    slack = a.error + b.error
    undecided = (slack > 0) & (np.abs(a.value - b.value) <= slack)
    return Bounded(function(a.value, b.value), undecided.astype(np.float64), np.dtype(bool))


def _where(condition, a, b):
    value, error = np.where(condition.value, a.value, b.value), np.where(condition.value, a.error, b.error)
    return Bounded(np.where(condition.error, 0, value), np.where(condition.error, np.inf, error), a.dtype)


RULES: dict[str, Callable[..., Bounded | list[Bounded]]] = {
    "Abs": lambda x: Bounded(np.abs(x.value), x.error, x.dtype),
    "Add": bounds.add,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, to: bounds.cast(x, helper.tensor_dtype_to_np_dtype(to)),
    "CastLike": lambda x, like: bounds.cast(x, like.dtype),
    "Clip": _clip,
    "Concat": _concat,
    "Constant": lambda value: exact(numpy_helper.to_array(value)),
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "Cos": functools.partial(_wave, np.cos),
    "DeformConv": sampling.deform_conv,
    "DeformPSRoIPool": functools.partial(sampling.roi_pool, reference.deform_ps_roi_pool),
    "DeformRoIPool": functools.partial(sampling.roi_pool, reference.deform_roi_pool),
    "Div": bounds.divide,
    "Equal": functools.partial(_compare, np.equal),
    "Exp": lambda x: monotone(np.exp, x, stores=8),
    "Gather": lambda x, indices, axis=0: x.moved(lambda part: part.take(indices.value, axis)),
    "GlobalAveragePool": lambda x: bounds.mean(x, tuple(range(2, len(x.shape)))),
    "Greater": functools.partial(_compare, np.greater),
    "GridSample": grid_sample,
    "Identity": lambda x: x,
    "LeakyRelu": _leaky_relu,
    "Max": lambda *parts: monotone(np.maximum, *parts, stores=0),
    "MaxPool": windows.max_pool,
    "MMCVDeformRoIPool": sampling.mmcv_roi_pool,
    "Mod": lambda a, b: exact(a.value % b.value),
    "Mul": bounds.multiply,
    "Neg": bounds.negate,
    "Pad": _pad,
    "Pow": lambda x, power: functools.reduce(bounds.multiply, [x] * int(power.value)),
    "ReduceMean": lambda x, axes: bounds.mean(x, tuple(_ints(axes))),
    "ReduceSum": reduce_sum,
    "Relu": lambda x: monotone(lambda part: np.maximum(part, 0), x, stores=0),
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda x, start=0: exact(np.array(x.shape[start:], np.int64)),
    "Sigmoid": bounds.sigmoid,
    "Sin": functools.partial(_wave, np.sin),
    "Slice": _slice,
    "Softmax": bounds.softmax,
    "Split": _split,
    "Sqrt": lambda x: monotone(np.sqrt, x, stores=2),
    "Squeeze": lambda x, axes: x.moved(lambda part: part.squeeze(tuple(_ints(axes)))),
    "Sub": bounds.subtract,
    "Tanh": lambda x: monotone(np.tanh, x, absolute=APPROXIMATION),
    "Tile": lambda x, repeats: x.moved(lambda part: np.tile(part, repeats.value)),
    "Transpose": lambda x, perm: x.moved(lambda part: part.transpose(perm)),
    "TRTDCNv3": sampling.dcnv3,
    "Unsqueeze": lambda x, axes: x.moved(lambda part: np.expand_dims(part, tuple(_ints(axes)))),
    "Upsample": _resize,
    "Where": _where,
    **attention.RULES,
    **dialects.RULES,
    **integers.RULES,
}
