"""The CPU kernels under AddressSanitizer, UBSan and ThreadSanitizer."""

import os

import onnx
import pytest

from onnxshift.cases import table
from onnxshift.library import build_info
from onnxshift.spec import SPECS
from tests.native.build import ROOT, build, run, runtime_headers, runtime_prefix
from tests.native.driver import targets, wrong_cases
from tests.native.fuzzing import FLAGS, fuzz

pytestmark = pytest.mark.toolchain
_THREAD_FLAGS = "-O1 -gline-tables-only -fsanitize=thread"


def with_address_sanitizer(program):
    """One instruction set, since each takes a minute or more to compile. ONNXSHIFT_FUZZ_ISAS names others."""
    isas = os.environ.get("ONNXSHIFT_FUZZ_ISAS", "avx2" if "avx2" in build_info()["isas"] else "baseline")
    return build("address", program, "clang++", FLAGS, ONNXSHIFT_ISAS=isas) / program


def with_thread_sanitizer(target):
    """The library gets the sanitizer's symbols from the program that loads it."""
    linking = {"CMAKE_MODULE_LINKER_FLAGS": "-Wl,--warn-unresolved-symbols"}
    return build("thread", target, "clang++", _THREAD_FLAGS, ONNXSHIFT_ISAS="baseline", **linking)


def test_the_table():
    driver = with_address_sanitizer("driver")
    assert wrong_cases([driver, targets([driver])[-1]], table()) == {}


def test_fuzzing(tmp_path):
    fuzz(with_address_sanitizer("fuzzer"), tmp_path, 10_000)


def test_eight_threads_on_one_kernel():
    assert set(run(with_thread_sanitizer("threads") / "threads", "70").split()) >= set(SPECS)


def test_eight_threads_on_one_session(tmp_path):
    libraries, program = runtime_prefix() / "lib", tmp_path / "session_threads"
    library = with_thread_sanitizer("onnxshift") / "ops" / "libonnxshift.so"
    source = ROOT / "tests" / "native" / "session_threads.cc"
    linking = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lonnxruntime"
    run(
        "clang++",
        "-std=c++17",
        *_THREAD_FLAGS.split(),
        f"-I{runtime_headers()}",
        source,
        *linking,
        "-o",
        program,
    )
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 12, "ai.onnxshift": 1]>
        every_op (float[N, 8, H, W] input) => (float[R, 2, 2, 2] output)
        <float[8, 8, 3, 3] w = {{{", ".join(["0.01"] * 576)}}},
         float[2, 8, 1, 1] pair = {{{", ".join(["0.1"] * 16)}}},
         float[1, 2, 3] signal = {{1, 2, 3, 4, 5, 6}},
         int8[2, 8, 1, 1] bytes = {{{", ".join(["3"] * 16)}}},
         int8[1, 1, 1, 2] taps = {{1, 2}},
         float[2] steps = {{0.1, 0.2}},
         int64[1, 2] levels = {{1, 2}},
         float[2, 5] boxes = {{0, 0, 0, 9, 3, 1, 1, 0, 5, 4}}> {{
            a = ai.onnxshift.ConvBlurPool<kernel_shape=[3, 3], strides=[1, 1]>(input, w)
            b = ai.onnxshift.BlurPool<kernel_shape=[3, 3]>(a)
            c = ai.onnxshift.MaxBlurPool<kernel_shape=[3, 3], max_pads=[0, 0, 1, 1]>(a)
            up = ai.onnxshift.BlurUpsample<kernel_shape=[4, 4]>(c)
            down = ai.onnxshift.BlurPool<kernel_shape=[3, 3]>(up)
            offset = ai.onnxshift.Conv3x3(down, w)
            wave = ai.onnxshift.AliasFreeActivation<kernel_shape=[4], up_kernel_shape=[4]>(signal)
            d = ai.onnxshift.DeformConv<offset_group=4>(b, pair, offset)
            stacked = Unsqueeze<axes=[1]>(d)
            places = Transpose<perm=[0, 1, 3, 4, 2]>(stacked)
            shares = ReduceMax<axes=[4], keepdims=0>(places)
            attended = ai.onnxshift.DeformAttention<softmax=1>(d, levels, places, shares)
            rounded = Cast<to=2>(b)
            last = Transpose<perm=[0, 2, 3, 1]>(rounded)
            field = ai.onnxshift.QuantizedConvToFloat(last, bytes, steps)
            sampled = ai.onnxshift.QuantizedDeformConv(last, bytes, steps, field)
            blurred = ai.onnxshift.QuantizedBlurPool<kernel_shape=[1, 2]>(sampled, taps, steps)
            pooled = ai.onnxshift.QuantizedMaxBlurPool<kernel_shape=[1, 2], max_pads=[0, 0, 1, 1]>(
                blurred, taps, steps)
            gain = ReduceMean(attended)
            e = Mul(d, gain)
            moves = ai.onnxshift.DeformRoIPool<pooled_shape=[2, 2]>(e, boxes)
            output = ai.onnxshift.DeformPSRoIPool<pooled_shape=[2, 2]>(b, boxes, moves)
        }}""")
    assert {node.op_type for node in model.graph.node if node.domain} == set(SPECS)
    onnx.save(model, tmp_path / "model.onnx")
    env = os.environ | {"TSAN_OPTIONS": "ignore_noninstrumented_modules=1", "ONNXSHIFT_ISA": ""}
    run(program, library, tmp_path / "model.onnx", env=env)
