"""The CUDA binding in real sessions. test_cuda_emulated.py runs this with AddressSanitizer preloaded."""

import contextlib
import ctypes
import itertools
import math
import mmap
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift import cases, opset
from onnxshift.cases import Case, table
from onnxshift.cli.check import check
from onnxshift.measure import runtime

CASES = {case.name: case for case in table()}
DENSE = CASES["DeformConv-stride-2-float32"]
OPS_AND_TYPES = {(case.op_type, case.x.dtype.name): case for case in CASES.values()}
FAILED = "failed its self-check on the GPU"
NEW_DEVICES = itertools.count(100)


class Provider:
    """The variables of disguised_provider.cc."""

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(ctypes.CDLL(onnxshift.get_library_path()), name).value

    def __setattr__(self, name, value):
        ctypes.c_int.in_dll(ctypes.CDLL(onnxshift.get_library_path()), name).value = value

    def install_card(self, multiprocessors=132, shared_kilobytes=227, defect=""):
        library = ctypes.CDLL(onnxshift.get_library_path())
        library.install_card(multiprocessors, shared_kilobytes * 1024, defect.encode())

    def plug_in(self, defect=""):
        """A device on which nothing has been checked yet."""
        self.provider_device = next(NEW_DEVICES)
        self.install_card(defect=defect)


@pytest.fixture
def provider():
    provider = Provider()
    provider.provider_device = 3
    provider.install_card()
    provider.provider_use_tf32 = provider.provider_fails_launches = provider.provider_constants_elsewhere = 0
    session(DENSE.model())  # so that no test counts its self-check
    provider.launches_at_load = provider.launches_in_runs = 0
    provider.scratch_on_stream = provider.memory_off_stream = 0
    return provider


def session(model: onnx.ModelProto):
    options = onnxshift.register(onnxruntime.SessionOptions())
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # so that each buffer is guarded
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def test_the_table(provider):
    for index, case in enumerate(CASES.values()):
        got = session(case.model(dynamic=index % 2 == 0, portable=index % 3 == 0)).run(None, case.feeds())[0]
        assert case.error(got) <= case.tolerance, case


def test_the_kernel_wins_over_the_function_body(provider):
    session(opset.attach(DENSE.model())).run(None, DENSE.feeds())
    assert provider.launches_in_runs > 0


def test_constant_weights_are_packed_at_load_and_runs_use_only_their_stream(provider):
    opened = session(DENSE.model())
    kept = provider.memory_off_stream
    assert (provider.launches_at_load, provider.launches_in_runs) == (1, 0)
    opened.run(None, DENSE.feeds())
    assert provider.launches_in_runs == 2  # staging the image, and the product
    assert (provider.launches_at_load, provider.memory_off_stream, provider.scratch_on_stream) == (1, kept, 1)


def test_constants_on_another_device_are_packed_in_each_run(provider):
    provider.provider_constants_elsewhere = 1
    assert DENSE.error(session(DENSE.model()).run(None, DENSE.feeds())[0]) <= DENSE.tolerance
    assert (provider.launches_at_load, provider.launches_in_runs) == (0, 3)


def test_weights_that_are_inputs_may_change(provider):
    case = CASES["DeformConv-varying-weights-float32"]
    opened, feeds = session(case.model()), case.feeds()
    opened.run(None, feeds | {"W": -feeds["W"]})
    assert case.error(opened.run(None, feeds)[0]) <= case.tolerance


@pytest.mark.parametrize(("option", "low", "high"), [(0, 0, 2e-6), (-1, 0, 2e-6), (1, 2e-5, 2e-3)])
def test_tf32_follows_the_provider(provider, option, low, high):
    provider.provider_use_tf32 = option  # -1: the provider has no such resource
    assert low <= DENSE.error(session(DENSE.model()).run(None, DENSE.feeds())[0]) <= high


def test_a_failed_launch_is_an_error_and_the_session_goes_on(provider):
    opened = session(DENSE.model())
    provider.provider_fails_launches = 1
    with pytest.raises(Exception, match="CUDA: invalid argument"):
        opened.run(None, DENSE.feeds())
    with pytest.raises(Exception, match="CUDA: invalid argument"):
        session(DENSE.model())
    provider.provider_fails_launches = 0
    assert DENSE.error(opened.run(None, DENSE.feeds())[0]) <= DENSE.tolerance


def test_a_wrong_shape_is_named(provider):
    feeds = DENSE.feeds()
    with pytest.raises(Exception, match="input 'offset' must have shape"):
        session(DENSE.model(dynamic=True)).run(None, feeds | {"offset": feeds["offset"][:, 1:]})


def test_io_binding_to_tensors_that_are_not_aligned(provider):
    case = CASES["DeformConv-stride-2-last-float32"]
    opened = session(case.model())
    binding = opened.io_binding()
    arrays = case.feeds() | {"Y": np.full(case.output_shape(), np.nan, np.float32)}
    views = {name: np.append(np.float32(0), array)[1:].reshape(array.shape) for name, array in arrays.items()}
    for name, view in views.items():
        bind = binding.bind_output if name == "Y" else binding.bind_input
        bind(name, "cpu", 0, np.float32, view.shape, view.ctypes.data)
    opened.run_with_iobinding(binding)
    assert case.error(views["Y"]) <= case.tolerance


def test_other_threads_launch_on_the_sessions_device(provider):
    opened = session(DENSE.model())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: opened.run(None, DENSE.feeds())[0], range(8)))
    assert all(DENSE.error(got) <= DENSE.tolerance for got in results)


def test_the_self_check_runs_at_load_once_for_each_device_op_and_type(provider):
    def is_checked(op_type, dtype):
        case = OPS_AND_TYPES[op_type, dtype]
        provider.launches_at_load = provider.launches_in_runs = 0
        session(case.model()).run(None, case.feeds())
        assert provider.launches_in_runs == 1
        return provider.launches_at_load > 0

    for _ in range(2):
        provider.plug_in()
        for key in [("BlurPool", "float32"), ("BlurPool", "float16"), ("DeformRoIPool", "float32")]:
            assert [is_checked(*key), is_checked(*key)] == [True, False]


@pytest.mark.parametrize(
    ("defect", "cause"),
    [
        ("old-driver", "CUDA: the driver is too old"),
        ("no-code", "CUDA: no kernel image"),
        ("lost-work", "is (-?nan|255.0+|-1.0+) where the CPU gives"),
    ],
)
def test_no_op_loads_on_a_device_that_cannot_run_it(provider, defect, cause):
    provider.plug_in(defect)
    for (op_type, dtype), case in OPS_AND_TYPES.items():
        with pytest.raises(Exception, match=f"{op_type}: the {dtype} kernel {FAILED} .*{cause}"):
            session(case.model())


@pytest.mark.parametrize(
    ("defect", "op_type", "dtype", "cause"),
    [
        ("tf32-load", "DeformConv", "float32", "in TF32, element"),
        ("tf32-load", "ConvBlurPool", "float32", "in TF32, element"),
        ("shuffle", "DeformConv", "float16", "where the CPU gives"),
    ],
)
def test_a_wrong_instruction_stops_only_the_ops_that_use_it(provider, defect, op_type, dtype, cause):
    provider.plug_in(defect)
    with pytest.raises(Exception, match=f"{FAILED} .*{cause}"):
        session(OPS_AND_TYPES[op_type, dtype].model())
    session(OPS_AND_TYPES["ConvBlurPool", "float16"].model())


def test_a_wrong_result_is_remembered_and_a_failed_launch_is_not(provider):
    model = OPS_AND_TYPES["BlurPool", "float32"].model()
    for defect in ("lost-work", "no-code"):
        provider.plug_in(defect)
        with pytest.raises(Exception, match=FAILED):
            session(model)
        provider.install_card()
        with pytest.raises(Exception, match=FAILED) if defect == "lost-work" else contextlib.nullcontext():
            session(model)


@pytest.mark.parametrize(("shared_kilobytes", "splits"), [(99, False), (227, True)])
def test_the_depth_is_split_only_where_the_device_holds_a_second_block(provider, shared_kilobytes, splits):
    rng = np.random.default_rng(0)
    inputs = (rng.standard_normal(s, np.float32) for s in [(1, 64, 6, 6), (128, 64, 3, 3), (1, 18, 4, 4)])
    case = Case("one-tile", "DeformConv", (*inputs, None, None), {})
    provider.install_card(1, shared_kilobytes)
    assert case.error(session(case.model()).run(None, case.feeds())[0]) <= case.tolerance
    assert provider.launches_in_runs == 2 + splits  # staging the image, the product, and adding the splits


def test_the_check_command_runs_both_precisions(provider, monkeypatch, capsys):
    def open_session(model, _options, _provider, use_tf32):
        provider.provider_use_tf32 = int(use_tf32)
        return session(onnx.load_from_string(model))

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(runtime, "open_session", open_session)
    monkeypatch.setattr(cases, "table", lambda: (DENSE, OPS_AND_TYPES["BlurPool", "float32"]))
    check("cuda")
    printed = capsys.readouterr().out
    assert re.search(r"DeformConv +float32 as TF32 +1 +\S+e-0[45]", printed) and "All 3 cases" in printed

    provider.install_card(defect="tf32-load")
    with pytest.raises(onnxshift.OnnxShiftError, match="1 of 3 cases failed"):
        check("cuda")
    assert f"{DENSE.name} as TF32" in capsys.readouterr().out


FAR = {"strides": [500, 500]}


@pytest.mark.parametrize(
    ("op_type", "image", "others", "attributes"),
    [
        ("BlurPool", (1, 2000, 2000), [None, None], {"kernel_shape": [3, 3], **FAR}),
        (
            "MaxBlurPool",
            (1, 2000, 2000),
            [None, None],
            {"kernel_shape": [3, 3], "pads": [-1995, -1700, 1, 1]},
        ),
        ("DeformConv", (2, 1000, 1000), [(2, 2, 1, 1), (2, 2, 2), None, None], FAR),
        ("DeformConv", (999, 999, 8), [(9, 8, 1, 1), (2, 2, 2), None, None], {"channels_last": 1, **FAR}),
        ("DeformRoIPool", (2, 1000, 1000), [(5,), None], {"pooled_shape": [2, 2]}),
    ],
)
def test_images_past_element_two_to_the_31(op_type, image, others, attributes):
    """Only the last image is written and only a few pixels are read, so the rest takes no memory."""
    rng, batch = np.random.default_rng(0), 2**31 // math.prod(image) + 2
    x = np.frombuffer(mmap.mmap(-1, 2 * batch * math.prod(image), mmap.MAP_PRIVATE), np.float16).reshape(
        -1, *image
    )
    x[-1] = rng.random(image, np.float32)
    rest = [
        shape and rng.normal(size=shape if len(shape) == 4 else (1, *shape)).astype(np.float16)
        for shape in others
    ]
    if op_type == "DeformRoIPool":
        rest[0] = np.float16([[0, 3, 5, 20, 30]])
    last = Case("last", op_type, (x[-1:], *rest), attributes)
    feeds = last.feeds() | {"X": x}
    if "rois" in feeds:
        feeds["rois"] = feeds["rois"] + np.float16([batch - 1, 0, 0, 0, 0])
    if "offset" in feeds:
        feeds["offset"] = feeds["offset"].repeat(batch, 0)
    assert last.error(session(last.model(dynamic=True)).run(None, feeds)[0][-1:]) <= last.tolerance
