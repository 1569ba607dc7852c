"""What a server needs of the library: limits, failed allocations, threads, processes and flat memory."""

import dataclasses
import gc
import multiprocessing
import os
import resource
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift import models
from onnxshift.cases import random_case
from onnxshift.measure.runtime import open_session, quiet_options
from onnxshift.spec import SPECS
from tests.forms import assert_right, case_of, kernel, session

MB = 2**20
every_op = pytest.mark.parametrize("op_type", SPECS)
_BUILDERS = {
    "BlurPool": lambda n, size, **options: models.blur_pool((n, 37, size, size + 5), **options),
    "MaxBlurPool": lambda n, size, **options: models.max_blur_pool((n, 37, size, size + 5), **options),
    "DeformConv": lambda n, size, **options: models.deform_conv((n, 37, size, size + 5), 40, **options),
    "ConvBlurPool": lambda n, size, **options: models.conv_blur_pool((n, 37, size, size + 5), 40, **options),
    "Conv3x3": lambda n, size, **options: models.conv3x3((n, 37, size, size + 5), 40, **options),
    "BlurUpsample": lambda n, size, **options: models.blur_upsample((n, 37, size, size + 5), **options),
    "AliasFreeActivation": lambda n, size, **options: models.alias_free_activation(
        (n, 7, 41 * size), **options
    ),
    "DeformAttention": lambda n, size, **options: models.deformable_attention(
        (n, 37, size, 21), 2, 2, **options
    ),
    "DeformRoIPool": lambda n, size, **options: models.deform_roi_pool(
        (n, 37, size, 33), n * size, **options
    ),
    "DeformPSRoIPool": lambda n, size, **options: models.deform_ps_roi_pool(
        (n, 99, size, 33), n * size, 3, **options
    ),
    "QuantizedDeformConv": lambda n, size, **options: models.quantized_deform_conv(
        (n, size, size + 5, 37), 40, **options
    ),
    "QuantizedConvToFloat": lambda n, size, **options: models.quantized_conv_to_float(
        (n, size, size + 5, 37), **options
    ),
    "QuantizedBlurPool": lambda n, size, **options: models.quantized_blur_pool(
        (n, size, size + 5, 37), **options
    ),
    "QuantizedMaxBlurPool": lambda n, size, **options: models.quantized_blur_pool(
        (n, size, size + 5, 37), max_kernel_shape=[2, 2], **options
    ),
}


def _tiny(op_type):
    return min((random_case(op_type, seed) for seed in range(20)), key=lambda case: case.x.size)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def memory():
    """Bytes of address space, and resident bytes."""
    pages = Path("/proc/self/statm").read_text().split()[:2]
    return [int(count) * resource.getpagesize() for count in pages]


def cap(spare_bytes):
    """Past this memory, allocations fail. Past a minute of work, the process is killed."""
    resource.setrlimit(resource.RLIMIT_AS, (memory()[0] + spare_bytes, resource.RLIM_INFINITY))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def zeros(*shapes, dtype=np.float32):
    return [np.zeros(shape, dtype) for shape in shapes]


def open_any(case):
    """A session for the case's node and constants that takes inputs of any shape. It checks nothing first."""
    names = [
        name
        for name, array in zip(SPECS[case.op_type].input_names(), case.inputs, strict=True)
        if array is not None
    ]
    node = onnx.helper.make_node(case.op_type, names, ["Y"], domain="ai.onnxshift", **case.attributes)
    kind = onnx.helper.np_dtype_to_tensor_dtype(case.x.dtype)
    *inputs, output = (onnx.helper.make_tensor_value_info(name, kind, None) for name in [*case.feeds(), "Y"])
    given = zip(names, case.inputs, strict=False)
    constants = [
        onnx.numpy_helper.from_array(array, name) for name, array in given if name not in case.feeds()
    ]
    graph = onnx.helper.make_graph([node], "any", inputs, [output], constants)
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("ai.onnxshift", 1)], ir_version=9
    )
    return open_session(model.SerializeToString(), onnxshift.register(quiet_options(1)))


def _refuse_absurd_nodes():
    image, volume, rois = zeros((1, 4, 5, 5), (1, 4, 5, 5, 5), (9, 5))
    blur, roi = {"kernel_shape": [3, 3]}, {"pooled_shape": [2, 2]}
    deform = [image, *zeros((4, 4, 1, 1), (1, 2, 5, 5))]
    out_of_memory = "(?i)alloc|memory"
    absurd = [
        ("BlurPool", [image], blur | {"pads": [2**62] * 4}, "pads"),
        ("BlurPool", [image], blur | {"strides": [2**63 - 1] * 2}, "strides"),
        ("BlurPool", [image], {"kernel_shape": [2**31, 2**31]}, "kernel_shape"),
        ("BlurPool", [volume], {"kernel_shape": [64] * 3, "pads": [4096] * 6}, out_of_memory),
        ("BlurPool", zeros((0, 1, 1, 2**29 + 1)), blur, "X"),
        ("MaxBlurPool", [image], blur | {"max_kernel_shape": [2**32 + 2] * 2}, "max_kernel_shape"),
        ("DeformConv", deform, {"dilations": [2**32 + 1] * 2}, "dilations"),
        ("DeformConv", deform, {"pads": [4096] * 4}, "offset"),
        ("DeformConv", deform, {"offset_group": 2**62}, "offset_group"),
        ("DeformConv", [image, *zeros((4, 4, 1, 10**5), (1, 2, 5, 5))], {}, "W"),
        ("DeformConv", zeros((0, 1, 2**16, 2**16), (1, 1, 1, 1), (0, 2, 2**16, 2**16)), {}, "X"),
        ("ConvBlurPool", [image, *zeros((64, 4, 3, 3))], blur | {"conv_pads": [4096] * 4}, out_of_memory),
        ("BlurUpsample", [image], blur | {"strides": [4096] * 2}, out_of_memory),
        ("BlurUpsample", zeros((0, 1, 1, 2**29)), blur, "once upsampled"),
        ("DeformRoIPool", [image, rois], roi | {"sampling_ratio": 10**9}, "sampling_ratio"),
        ("DeformRoIPool", [image, rois], {"pooled_shape": [2**20] * 2}, "pooled_shape"),
        ("DeformRoIPool", [image, *zeros((10**5, 5))], {"pooled_shape": [1024] * 2}, out_of_memory),
        ("DeformPSRoIPool", [image, rois], roi | {"group_shape": [2**32] * 2}, "group_shape"),
    ]
    cap(256 * MB)
    for op_type, inputs, attributes, message in absurd:
        case = case_of(op_type, *inputs, **attributes)
        with pytest.raises(Exception, match=message):
            open_any(case).run(None, case.feeds())


def test_absurd_nodes_are_refused_under_a_cap():
    in_new_process(_refuse_absurd_nodes)


def _run_cheap_extremes():
    side, blur = 2**14, {"kernel_shape": [3, 3]}
    rois = np.tile(np.float32([0, -4e6, -4e6, 4e6, 4e6]), (3000, 1))
    steep = {"kernel_shape": [64], "strides": [4096]}
    extremes = [
        case_of("BlurPool", *zeros((0, 1, 2**20, 2**29)), **blur),
        case_of("MaxBlurPool", *zeros((0, 2**20, 2**29, 2)), **blur, channels_last=1),
        case_of(
            "BlurPool", *zeros((1, 2, 3, 3, 3)), kernel_shape=[64] * 3, pads=[4096] * 6, strides=[4096] * 3
        ),
        case_of("DeformConv", *zeros((0, 64, side, side), (64, 64, 1, 1), (0, 2, side, side))),
        case_of(
            "DeformConv",
            *zeros((1, 8, 2, 2), (8, 8, 2, 2), (1, 8, 2, 2)),
            **dict.fromkeys(["strides", "dilations"], (4096,) * 2),
            pads=[4096] * 4,
        ),
        case_of("ConvBlurPool", *zeros((0, 64, side, side), (64, 64, 3, 3)), **blur),
        case_of("BlurUpsample", *zeros((1, 2, 1, 1)), **blur, strides=[4096] * 2, crops=[0] * 4),
        case_of(
            "AliasFreeActivation", *zeros((1, 2, 9)), **steep, **{f"up_{n}": v for n, v in steep.items()}
        ),
        case_of("DeformRoIPool", *zeros((1, 3, 20, 20)), rois, pooled_shape=[7, 7]),
        case_of("DeformRoIPool", *zeros((0, 2**15, 2**20, 2**20), (0, 5)), pooled_shape=[1024, 1024]),
        case_of("DeformPSRoIPool", *zeros((0, 4, 2**20, 2**20)), rois, pooled_shape=[2, 2]),
    ]
    cap(256 * MB)
    for case in extremes:
        (y,) = open_any(case).run(None, case.feeds())
        assert y.shape == case.output_shape(), case
        assert not y.any(), case


def test_extreme_nodes_with_little_work_run_under_a_cap():
    in_new_process(_run_cheap_extremes)


def _survive_failed_allocations():
    rng = np.random.default_rng(0)

    def deform(size):
        shapes = (1, 64, size, size), (1, 64, 1, 1), (1, 2, size, size)
        return case_of("DeformConv", *(rng.standard_normal(shape, np.float32) for shape in shapes))

    # The first lacks scratch, from the session's allocator. The second lacks room to pack its weights.
    small, large = deform(8), deform(400)
    weights = case_of("DeformConv", *zeros((1, 3000, 1, 1), (3000, 3000, 1, 1), (1, 2, 1, 1)))
    running = open_any(small)
    for case in (large, weights):
        cap(16 * MB)
        with pytest.raises(Exception, match=r"(?is)DeformConv.*(alloc|memory)"):
            running.run(None, case.feeds())
        assert_right(small, running.run(None, small.feeds())[0])
    cap(2000 * MB)
    assert_right(large, running.run(None, large.feeds())[0])


def test_a_failed_allocation_is_an_error_and_the_session_goes_on():
    in_new_process(_survive_failed_allocations)


@pytest.mark.parametrize(
    ("op_type", "dtype"),
    [(name, "float32") for name in SPECS]
    + [(name, "float16") for name in SPECS if "float16" in SPECS[name].TYPES],
)
def test_thread_counts_give_the_same_bits(op_type, dtype):
    model = _BUILDERS[op_type](2, 61, fused=True, dtype=dtype)
    feeds = models.example_inputs(model)
    results = {
        session(model, library=True, threads=count).run(None, feeds)[0].tobytes() for count in (1, 2, 3, 8)
    }
    assert len(results) == 1


@every_op
def test_eight_threads_call_one_session_with_different_shapes(op_type):
    model = _BUILDERS[op_type](1, 9, fused=True, dynamic=True)
    feeds = [models.example_inputs(_BUILDERS[op_type](1 + n % 3, 2 + 4 * n), n) for n in range(8)]
    shared, alone = session(model, library=True, threads=2), session(model, library=True)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda given: shared.run(None, given)[0], feeds * 4))
    expected = [alone.run(None, given)[0] for given in feeds]
    for got, wanted in zip(results, expected * 4, strict=True):
        np.testing.assert_array_equal(got, wanted)


def _growth(step, count):
    """Resident bytes gained over `count` steps, after a warm-up."""
    marks = []
    for steps in (count // 10, count):
        for index in range(steps):
            step(index)
        gc.collect()
        marks.append(memory()[1])
    return marks[1] - marks[0]


def _measure_growth():
    cases = [_tiny(op_type) for op_type in SPECS]
    sources = [case.model(dynamic=True).SerializeToString() for case in cases]
    feeds = [case.feeds() for case in cases]

    def start(index):
        running = open_session(sources[index % len(cases)], onnxshift.register(quiet_options(1)))
        running.run(None, feeds[index % len(cases)])
        return running

    sessions = [start(index) for index in range(len(SPECS))]

    def run(index):
        sessions[index % len(sessions)].run(None, feeds[index % len(sessions)])

    return _growth(run, 100_000), _growth(start, 1000)


def test_memory_stays_flat():
    """One least block of the heap, lost in each run of one op, would add half a megabyte."""
    over_runs, over_sessions = in_new_process(_measure_growth)
    assert over_runs < MB / 4
    assert over_sessions < MB


def test_options_can_be_reused_and_registered_twice():
    options = onnxshift.register(onnxshift.register(onnxruntime.SessionOptions()))
    cases = [_tiny(op_type) for op_type in SPECS]
    sessions = [onnxruntime.InferenceSession(case.model().SerializeToString(), options) for case in cases]
    del options
    gc.collect()
    for case, running in zip(cases, sessions, strict=True):
        assert_right(case, running.run(None, case.feeds())[0])


def _run_in_workers(method):
    cases = [_tiny(op_type) for op_type in SPECS]
    here = [kernel(case) for case in cases]
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as workers:
        for got, wanted in zip(workers.map(kernel, cases), here, strict=True):
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes(method):
    in_new_process(_run_in_workers, method)


def _huge(op_type, spread):
    """A case with a tensor of over 2^31 elements, and the small case that its far end amounts to."""
    rng = np.random.default_rng(0)

    def ending_with(tail, axis, size):
        """Pages of zeros cost no memory until they are written."""
        array = np.zeros((*tail.shape[:axis], size, *tail.shape[axis + 1 :]), tail.dtype)
        array.swapaxes(0, axis)[-tail.shape[axis] :] = tail.swapaxes(0, axis)
        return array

    x = rng.normal(size=(1, 16, 128, 128)).astype(np.float16)
    w = (rng.normal(size=(1, 16, 3, 3)) / 12).astype(np.float16)
    rois = np.float16([[0, 3, 5, 90, 120], [0, 100, 100, 128, 128]])
    small = {
        "BlurPool": case_of("BlurPool", x, kernel_shape=[3, 3], strides=[1, 1]),
        "MaxBlurPool": case_of("MaxBlurPool", x, kernel_shape=[3, 3]),
        "DeformConv": case_of(
            "DeformConv", x, w, rng.normal(size=(1, 18, 128, 128)).astype(np.float16), pads=[1] * 4
        ),
        "ConvBlurPool": case_of("ConvBlurPool", x, w, kernel_shape=[3, 3]),
        "DeformRoIPool": case_of("DeformRoIPool", x, rois, pooled_shape=[16, 16], sampling_ratio=1),
        "DeformPSRoIPool": case_of("DeformPSRoIPool", x, rois, pooled_shape=[2, 2]),
    }[op_type]
    inputs, count = list(small.inputs), 2**31 // x.size + 8
    if spread == "boxes":
        inputs[1] = ending_with(rois, 0, 2**31 // 4096 + 8)
    elif spread == "channels":
        inputs[0] = ending_with(x, 1, 16 * count)
    else:
        inputs[0] = ending_with(x, 0, count)
        if op_type == "DeformConv":
            inputs[2] = ending_with(inputs[2], 0, count)
    return dataclasses.replace(small, inputs=tuple(inputs)), small


@pytest.mark.skipif(
    not os.environ.get("ONNXSHIFT_TEST_HUGE"), reason="set ONNXSHIFT_TEST_HUGE=1; needs 10 GB"
)
@pytest.mark.parametrize(
    ("op_type", "spread"),
    [(op_type, "batch") for op_type in ("BlurPool", "DeformConv", "ConvBlurPool")]
    + [(op_type, "channels") for op_type in ("MaxBlurPool", "DeformRoIPool", "DeformPSRoIPool")]
    + [("DeformRoIPool", "boxes")],
)
def test_over_two_billion_elements(op_type, spread):
    huge, small = _huge(op_type, spread)
    (y,) = open_any(huge).run(None, huge.feeds())
    assert max(y.size, huge.x.size) > 2**31
    first, second = small.output_shape()[:2]
    assert_right(small, y[-first:, -second:])
    assert not y[0, 0].any() or spread == "boxes"
