"""The commands as a user runs them: what they print, what they write, and how they fail."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import onnxshift
from onnxshift import cases, cli, models
from onnxshift.measure.error import relative_error
from onnxshift.measure.runtime import runtime_errors

ROOT = Path(__file__).parent.parent
EXPORTS = ROOT / "tests" / "data" / "exports"
BLUR = EXPORTS / "timm_k3_reflect_s2__legacy_dyn.onnx"
MMCV = EXPORTS / "synthetic_mmcv_dcn_v1.onnx"
CLASSIFIER = EXPORTS / "timm_resnetblur18_narrow__dynamo_dyn.onnx"


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder. Returns its stdout, or stderr if it fails."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ONNXSHIFT_DEBUG", raising=False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging, "disable", lambda *_: None)

    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_, warnings.catch_warnings():
            cli.main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        assert (exit_.value.code or 0) == status, out + err
        if status == 1:
            assert re.fullmatch(r"(warning: .*\n)*error: .*\n", err), err
            assert "unexpected" not in err
        return err if status else out

    return command


@pytest.fixture
def photo(tmp_path):
    pytest.importorskip("matplotlib")
    image = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    image.fromarray(pixels).save(path := tmp_path / "photo.PNG")
    return path


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def save(path, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19, "acme": 1]> {text}'), path)
    return path


def op_types(path):
    return [(node.domain, node.op_type) for node in onnx.load(path).graph.node]


def assert_gives_recorded_outputs(path, export):
    recorded, session = np.load(export.with_suffix(".npz")), onnxruntime.InferenceSession(path)
    got = session.run(None, {value.name: recorded[f"in:{value.name}"] for value in session.get_inputs()})
    assert relative_error(got, [recorded[f"out:{value.name}"] for value in session.get_outputs()]) < 2e-5


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_import_nothing_heavy(option):
    result = python("-X", "importtime", "-m", "onnxshift", option)
    assert result.returncode == 0
    assert "onnxshift" in result.stdout
    assert not {line.split()[-1] for line in result.stderr.splitlines()} & {"numpy", "onnx", "onnxruntime"}


def test_optimize_reports_compares_and_writes(command):
    out = command("optimize", BLUR, "-o", "out.onnx")
    assert "Fused 1 BlurPool, from Pad, Conv" in out
    assert out.count("Compared with the original") == 2  # The model is dynamic.
    assert ("ai.onnxshift", "BlurPool") in op_types("out.onnx")
    assert_gives_recorded_outputs("out.onnx", BLUR)
    again = command("optimize", "out.onnx", "-o", "out.onnx")
    assert "already optimized" in again and "nothing to fuse" not in again


def test_optimize_and_lower_print_json(command):
    document = json.loads(command("optimize", BLUR, "-o", "out.onnx", "--json"))
    assert [(each["op_type"], each["sources"]) for each in document["fused"]] == [
        ("BlurPool", ["Pad", "Conv"])
    ]
    assert [document[key] for key in ("declined", "unknown", "notes", "output")] == [[], [], [], "out.onnx"]
    assert document["error"] < 1e-5 and len(document["check"]) == 2
    document = json.loads(command("lower", "out.onnx", "-o", "low.onnx", "--json", "--slice-pads"))
    assert document["ops"]["Concat"] == 2 and "Pad" not in document["ops"] and document["error"] < 1e-5
    assert document["nodes"] == len(onnx.load("low.onnx").graph.node)
    assert_gives_recorded_outputs("low.onnx", BLUR)
    save("unknown.onnx", "g (float[2] x) => (float[2] y) { y = DCNv2Plugin(x) }")
    document = json.loads(command("optimize", "unknown.onnx", "-o", "out.onnx", "--json"))
    assert document["unknown"] == ["DCNv2Plugin"] and document["error"] is None
    assert "will not run without a kernel" in document["notes"][0] and "did not run" in document["check"][1]


def test_optimize_says_why_it_declined(command):
    model = onnx.load(EXPORTS / "timm_k3_reflect_s2__dynamo_static.onnx")
    conv = next(node for node in model.graph.node if node.op_type == "Conv")
    conv.name = "[bold]blur\x1b[2J"
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == conv.input[1])
    model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, 1, weight.dims))
    onnx.save(model, "in.onnx")
    out = command("optimize", "in.onnx", "-o", "out.onnx")
    assert r"Declined Conv [bold]blur\x1b[2J: " in out
    assert "overridden" in out


def test_optimize_says_when_there_is_nothing_to_compare_with(command):
    out = command("optimize", MMCV, "-o", "out.onnx")
    assert "nothing to compare with" in out and "The result runs" in out
    assert_gives_recorded_outputs("out.onnx", MMCV)
    save("unknown.onnx", "g (float[2] x) => (float[2] y) { y = acme.Magic(x) }")
    out = command("optimize", "unknown.onnx", "-o", "out.onnx")
    assert "unknown custom op acme::Magic" in out and "did not run" in out
    assert "a kernel for acme::Magic" in command(
        "optimize", "unknown.onnx", "-o", "no.onnx", "--strict", status=1
    )
    assert not Path("no.onnx").exists()


def test_optimize_for_the_cpu(command):
    onnx.save(models.centernet_neck((1, 64, 9, 8), (64,)), "neck.onnx")
    out = command("optimize", "neck.onnx", "-o", "out.onnx", "--target", "cpu", "--strict")
    assert "Fused 1 Conv3x3" in out and "Wrote out.onnx" in out


def test_a_size_that_the_model_refuses_does_not_turn_the_check_off(command):
    save("in.onnx", "g (float[N] x) => (float[2,2] y) <int64[2] s = {2,2}> { y = Reshape(x, s) }")
    assert "random x [4]: relative error" in command("optimize", "in.onnx", "-o", "out.onnx", "--shape", 4)
    assert "do not suit the model" in command("optimize", "in.onnx", "-o", "no.onnx", "--shape", 5, status=1)
    assert not Path("no.onnx").exists()


@pytest.mark.parametrize(
    "place", ["/src/a.h:39 void ort::A::B(const ort::C&, bool) const", "a_attributes.h:206 Validate"]
)
def test_the_runtimes_message_loses_its_source_location_and_nothing_else(place):
    cause = "The offset (18) must be 2 * kH."
    with pytest.raises(onnxshift.OnnxShiftError) as caught, runtime_errors():
        raise RuntimeError(f"[ONNXRuntimeError] : 1 : FAIL : {place} {cause}")
    assert str(caught.value) == cause


def test_a_reader_that_leaves_early_does_not_stop_the_write(command, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        command("optimize", BLUR, "-o", "out.onnx")
    assert_gives_recorded_outputs("out.onnx", BLUR)


def test_optimize_feeds_every_type_of_input(command):
    save(
        "in.onnx",
        """g (uint8[N,H,W,3] a, int64[N,T] b, bool c, string[2] d, float16[N,4] e, double[?] f,
              seq(float[2]) s)
        => (uint8[N,H,W,3] A, int64[N,T] B, bool C, string[2] D, float16[N,4] E, double[?] F, seq(float[2]) S)
        { A = Identity(a) B = Identity(b) C = Not(c) D = Identity(d) E = Identity(e) F = Neg(f)
          S = Identity(s) }""",
    )
    out = command("optimize", "in.onnx", "-o", "out.onnx", "--shape", "a=3x5x7x3", "--dim", "T=9")
    assert "a [3, 5, 7, 3], b [3, 9], c [], d [2], e [3, 4], f [1], s [1, 2]: relative error 0.0e+00" in out


@pytest.mark.parametrize(
    "name", ["tv_dcn_v2_k3x2_s2x1_p2x0_d2x1__dynamo_dyn", "tv_roi_align_aligned__legacy_static"]
)
def test_random_offsets_and_boxes_fit_their_ops(command, name):
    assert " ms" in command("bench", EXPORTS / f"{name}.onnx", "--seconds", 0, "--no-memory")


@pytest.mark.parametrize("attribute", [ir.AttrString("border", "edge"), ir.AttrInt64s("strides", [1, 1])])
def test_a_wrong_rewrite_is_not_written(command, monkeypatch, attribute):
    model, report = onnxshift.rewrite.optimize_with_report(BLUR)
    next(node for node in model.graph if node.op_type == "BlurPool").attributes.add(attribute)
    monkeypatch.setattr(onnxshift.rewrite, "optimize_with_report", lambda *_: (model, report))
    Path("out.onnx").write_text("old")
    assert "out.onnx was not written" in command("optimize", BLUR, "-o", "out.onnx", status=1)
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_an_output_that_rounding_decides_is_named_and_not_refused(command, monkeypatch):
    text = "g (float[99] x) => (float[99] y) {{ k = Constant<value_float={}>() z = Mul(x, k) y = Sin(z) }}"
    nearly = onnxshift.rewrite.optimize_with_report(save("nearly.onnx", text.format("10000.01")))
    monkeypatch.setattr(onnxshift.rewrite, "optimize_with_report", lambda *_: nearly)
    out = command("optimize", save("in.onnx", text.format("10000.0")), "-o", "out.onnx")
    assert "Not proven: the output 'y'" in out


@pytest.mark.parametrize(("kind", "to"), [("int32", 6), ("float", 1)])
@pytest.mark.parametrize(("factor", "status"), [("50.0001", 0), ("51.0", 1)])
def test_a_few_flips_of_whole_numbers_are_not_refused(command, monkeypatch, kind, to, factor, status):
    text = f"""g (float[99999] x) => ({kind}[99999] y) {{
        k = Constant<value_float=FACTOR>() z = Mul(x, k) r = Round(z) y = Cast<to={to}>(r) }}"""
    nearly = onnxshift.rewrite.optimize_with_report(save("nearly.onnx", text.replace("FACTOR", factor)))
    monkeypatch.setattr(onnxshift.rewrite, "optimize_with_report", lambda *_: nearly)
    out = command("optimize", save("in.onnx", text.replace("FACTOR", "50.0")), "-o", "o.onnx", status=status)
    assert status or "Not proven: the output 'y'" in out


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("q = QuantizeLinear(x, s) other = DequantizeLinear(q, s) y = Mul(x, k)", 1),
        ("q = QuantizeLinear(s, s) w = DequantizeLinear(q, s) other = Mul(x, w) y = Mul(other, k)", 1),
        ("other = Mul(x, k) q = QuantizeLinear(other, s) y = DequantizeLinear(q, s)", 1),
        (
            "p = QuantizeLinear(x, s) other = DequantizeLinear(p, s) z = Mul(other, k) "
            "q = QuantizeLinear(z, s) y = DequantizeLinear(q, s)",
            0,
        ),
    ],
    ids=["another output", "a weight", "the output alone", "a quantized layer"],
)
def test_rounding_to_8_bits_excuses_no_error_of_a_float_layer(command, monkeypatch, body, status):
    text = f"""g (float[99] x) => (float[99] y, float[99] other) {{
        k = Constant<value_float=FACTOR>() s = Constant<value_float=0.02>() {body} }}"""
    nearly = onnxshift.rewrite.optimize_with_report(save("nearly.onnx", text.replace("FACTOR", "1.02")))
    monkeypatch.setattr(onnxshift.rewrite, "optimize_with_report", lambda *_: nearly)
    out = command("optimize", save("in.onnx", text.replace("FACTOR", "1.0")), "-o", "o.onnx", status=status)
    assert ("the output 'y' differs from" if status else "Not proven: the output 'y'") in out


def test_a_wrong_region_beside_a_large_value_is_not_written(command, monkeypatch):
    text = "g (float[8] x) => (float[8] y) <float[8] k = {{1e9,1e9,1e9,1e9,1e9,1,1,{}}}> {{ y = Mul(x, k) }}"
    wrong = onnxshift.rewrite.optimize_with_report(save("wrong.onnx", text.format("1.01")))
    monkeypatch.setattr(onnxshift.rewrite, "optimize_with_report", lambda *_: wrong)
    out = command("optimize", save("in.onnx", text.format("1")), "-o", "out.onnx", status=1)
    assert re.search(r"1 of 8 elements, such as \S+ for \S+ at \[7\]", out)


def test_a_file_that_is_wrong_without_the_library_is_not_written(command, monkeypatch):
    model, report = onnxshift.rewrite.optimize_with_report(BLUR)
    (body,) = model.functions.values()
    body.append(negated := ir.node("Neg", body.outputs[:], outputs=[ir.Value(name="negated")]))
    body.outputs[0] = negated.outputs[0]
    monkeypatch.setattr(onnxshift.rewrite, "optimize_with_report", lambda *_: (model, report))
    assert "without the library, the output" in command("optimize", BLUR, "-o", "out.onnx", status=1)


def test_optimize_reads_a_hugging_face_cache(command):
    snapshot, blobs = Path("models--a--b/snapshots/1"), Path("models--a--b/blobs")
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    onnx.save(onnx.load(CLASSIFIER), snapshot / "m.onnx", save_as_external_data=True, location="m.onnx_data")
    for name, blob in (("m.onnx", "aa"), ("m.onnx_data", "bb")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert "Compared with the original" in command("optimize", snapshot / "m.onnx", "-o", "out.onnx")
    assert_gives_recorded_outputs("out.onnx", CLASSIFIER)


def test_an_output_replaces_only_a_model_and_names_the_data_that_it_leaves(command):
    onnx.save(onnx.load(CLASSIFIER), "m.onnx", save_as_external_data=True, location="weights")
    Path("notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for output, cause in (("weights", "not an ONNX"), ("notes.txt", "not an ONNX"), ("new/", "a folder")):
        assert cause in command("optimize", "m.onnx", "-o", output, status=1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert f"no longer uses {Path('weights').resolve()}" in command("optimize", "m.onnx", "-o", "m.onnx")
    Path("weights").unlink()
    assert_gives_recorded_outputs("m.onnx", CLASSIFIER)


def test_a_termination_leaves_no_trace(tmp_path):
    script = f"""
import os, signal
from onnxshift.cli import _writing, main
_writing.check_against = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)
main(["optimize", {str(BLUR)!r}, "-o", {str(tmp_path / "out.onnx")!r}])
"""
    result = python("-c", script)
    assert (result.returncode, result.stderr, list(tmp_path.iterdir())) == (128 + signal.SIGTERM, "", [])


def test_lower_leaves_standard_ops(command):
    command("lower", MMCV, "-o", "out.onnx")
    assert ("", "DeformConv") in op_types("out.onnx")
    assert "Compared" not in command("optimize", BLUR, "-o", "unchecked.onnx", "--no-check")
    assert "Compared with the original" in command("lower", MMCV, "-o", "out.onnx", "--no-deform-conv")
    assert {domain for domain, _ in op_types("out.onnx")} == {""}
    assert ("", "DeformConv") not in op_types("out.onnx")
    assert_gives_recorded_outputs("out.onnx", MMCV)


@pytest.mark.parametrize("name", ["optimize", "lower", "antialias", "bench", "shift", "offsets"])
def test_each_command_names_a_bad_file(command, photo, name):
    rest = {"bench": [], "shift": ["--image", photo], "offsets": ["--image", photo]}.get(
        name, ["-o", "out.onnx"]
    )
    Path("cut.onnx").write_bytes(CLASSIFIER.read_bytes()[:999])
    assert "cut.onnx is cut off" in command(name, "cut.onnx", *rest, status=1)
    assert "cannot read absent.onnx: No such file" in command(name, "absent.onnx", *rest, status=1)
    assert not Path("out.onnx").exists()
    if name != "bench":
        assert "there is no folder" in command(name, BLUR, *rest, "-o", "absent/out.png", status=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--dim", "8"], "expected a name"),
        (["--shape", "1,3,8"], "cannot be [1, 3, 8]"),
        (["--shape", "nobody=1,3,8,8"], "no input 'nobody'"),
        (["--dim", "nothing=8"], "no dynamic dimension 'nothing'"),
        (["--dim", "h=tall"], "whole numbers"),
        (["--dim", "h=0"], "at least 1"),
        (["--provider", "abacus"], "no provider 'abacus'"),
    ],
)
def test_bench_refuses_bad_options(command, options, cause):
    assert cause in command("bench", BLUR, *options, status=1)


def test_bench_measures_each_form(command):
    (value,) = onnx.load(BLUR).graph.input
    shape = [3, value.type.tensor_type.shape.dim[1].dim_value, 31, 40]
    options = "--shape", f"{value.name}={shape}", "--threads", 1, "--seconds", 0
    result = json.loads(command("bench", BLUR, *options, "--json"))
    assert result["inputs"] == f"{value.name} {shape}"
    forms = "stock", "ours", "saved", "lowered"
    assert result["error"] < 1e-6
    assert result["speedup"] == result["stock"]["seconds"] / result["ours"]["seconds"]
    assert all(1e7 < result[engine]["peak_bytes"] < 1e9 for engine in forms)
    assert all(result[engine]["error"] < 1e-6 for engine in forms[1:])
    assert "BlurPool" in result["ours"]["ops"] and "Conv" in result["stock"]["ops"]
    assert sum(result["stock"]["ops"].values()) == pytest.approx(1)
    assert result[result["deploy"]]["seconds"] < 1.1 * min(result[engine]["seconds"] for engine in forms)


def test_bench_cuts_real_input_to_the_chosen_batch(command):
    model = save("in.onnx", "g (float[batch,3,4,4] x) => (float[batch,3,4,4] y) { y = Neg(x) }")
    odd = onnx.load(model)
    odd.graph.node[0].name = 'a "name"\n\\q'  # The runtime's profile holds it.
    onnx.save(odd, model)
    np.savez("data.npz", np.ones((6, 3, 4, 4)))
    out = command("bench", model, "--data", "data.npz", "--dim", "batch=3", "--seconds", 0, "--no-memory")
    assert "x [3, 3, 4, 4] from data.npz[0]" in out and "no layer that they speed up" in out
    np.savez("data.npz", np.ones((3, 5, 4)))
    assert "in data.npz, 'x' has shape [3, 5, 4]" in command("bench", model, "--data", "data.npz", status=1)


def test_bench_times_what_stock_cannot_open(command):
    out = command("bench", MMCV, "--seconds", 0, "--no-memory")
    assert "Stock ONNX Runtime cannot run" in out and " ms" in out and "speed-up" not in out
    assert "lower, on stock" in out and "time by op" in out and "Deploy " in out


def test_info(command):
    facts = json.loads(command("info", "--json"))
    assert facts["isa"] in facts["isas"]
    assert onnxshift.get_library_path() in command("info")


def test_demo_checks_and_times_its_models(command, monkeypatch):
    small = {"BlurPool": "blur_pool", "v2 block": "deformable_block"}
    assert all(hasattr(onnxshift.models, builder) for builder in cli.demo._MODELS.values())
    monkeypatch.setattr(cli.demo, "_MODELS", small)
    monkeypatch.setattr(cli.demo, "_SECONDS", 0)
    assert re.search(r"v2 block[ *]+DeformConv .* ms .* ms .*x", command("demo"))
    monkeypatch.setattr(cli.demo, "_TOLERANCE", -1)
    assert "BlurPool does not match stock" in command("demo", status=1)


def test_check_passes_and_can_fail(command, monkeypatch):
    few = tuple({case.op_type: case for case in cases.table()}.values())
    monkeypatch.setattr(cases, "table", lambda: few)
    assert f"All {len(few)} cases match" in command("check")
    right = cases.Case.expected
    monkeypatch.setattr(cases.Case, "expected", lambda case: right(case) + (case is few[0]))
    assert f"1 of {len(few)} cases failed" in command("check", status=1)


def test_check_never_passes_on_another_provider(command, monkeypatch):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("the provider is here")
    assert "no provider 'cuda'" in command("check", "--provider", "cuda", status=1)
    # A provider that is listed and cannot start leaves the runtime on the CPU.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(cases, "table", lambda first=cases.table()[:2]: first)  # noqa: B008
    for has_kernels, cause in ((False, "no kernels for CUDA"), (True, "CUDAExecutionProvider")):
        monkeypatch.setattr(onnxshift.library, "build_info", lambda cuda=has_kernels: {"cuda": cuda})
        assert cause in command("check", "--provider", "cuda", status=1)


def test_antialias_then_shift(command, photo):
    out = command("antialias", CLASSIFIER, "-o", "smooth.onnx", "--image", photo, "--size", 64)
    for expected in ("shortcut Conv", "Skipped Conv", "the stem", "not calibrated", "of 1 image"):
        assert expected in out
    result = json.loads(command("antialias", CLASSIFIER, "-o", "smooth.onnx", "--stem", "--json"))
    assert [change["was"] for change in result["changed"]] == ["Conv"] + ["shortcut Conv"] * 3

    arguments = "shift", CLASSIFIER, "smooth.onnx", "--image", ".", "--size", 64, "--max-shift", 4, "--layers"
    out = command(*arguments, "--plot", "shift.svg")
    for expected in ("consistency", "normalization: imagenet", "first lost at", "multiples of 32 pixels"):
        assert expected in out
    assert "<svg" in Path("shift.svg").read_text()
    first, second = json.loads(command(*arguments, "--json"))["models"]
    assert second["jitter"] < first["jitter"]
    assert len(first["images"][0]["probability"]) == len(first["layers"][0]["errors"]) == 5


def test_antialias_judges_only_what_did_not_calibrate_it(command):
    image = pytest.importorskip("PIL.Image")
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (5, 70, 70, 3), np.uint8)):
        for copy in "ab":
            image.fromarray(pixels).save(f"photos/{index}{copy}.png")
    arguments = "antialias", CLASSIFIER, "-o", "smooth.onnx", "--size", 64, "--image", "photos"
    result = json.loads(command(*arguments, "--data", "photos", "--json"))
    calibrated, judged = ([Path(name).name[0] for name in result[key]] for key in ("calibration", "images"))
    assert (calibrated, judged) == (list("0134"), ["2"])
    out = command(*arguments, "--data", "photos/0a.png", "--data", "photos/1a.png")
    assert "on 2 samples" in out and "on 6 images that did not calibrate it" in out
    assert "not calibrated" not in out


def test_antialias_writes_a_model_that_has_no_top_class(command, photo):
    body = "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) y = "
    save("mask.onnx", f"g (float[1,3,20,20] x) => (float[1,3,10,10] y) {{ {body} Softmax<axis=1>(p) }}")
    assert "% of the positions" in command("antialias", "mask.onnx", "-o", "a.onnx", "--image", photo)
    save("restorer.onnx", f"g (float[1,3,20,20] x) => (float[1,3,10,10] y) {{ {body} Neg(p) }}")
    out = command("antialias", "restorer.onnx", "-o", "b.onnx", "--image", photo)
    assert "'y': the relative error is" in out and "agrees" not in out
    assert ("ai.onnxshift", "MaxBlurPool") in op_types("b.onnx")


def test_a_plot_is_drawn_by_default_and_replaces_nothing(command, photo):
    model = save("in.onnx", "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Neg(x) }")
    Path("shift.png").write_text("mine")
    for option in ("--json", "--no-plot"):
        command("shift", model, "--image", photo, option)
    assert "Wrote shift-2.png" in command("shift", model, "--image", photo)
    assert [path.read_bytes()[:4] for path in sorted(Path().glob("shift*"))] == [b"\x89PNG", b"mine"]


def test_offsets(command, photo):
    ones = f"{{{', '.join(['1'] * 27)}}}"
    save(
        "in.onnx",
        f"""g (float[1,3,20,20] x) => (float[1,1,18,18] y)
        <float[1,3,3,3] w = {ones}, int64[4] s = {{1,18,18,18}}>
        {{ o = ConstantOfShape<value = float[1] {{1.5}}>(s) y = DeformConv(x, w, o) }}""",
    )
    out = command("offsets", "in.onnx", "--image", photo, "-o", "where.png")
    assert f"{1.5 * 2**0.5:.2f}" in out
    assert Path("where.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads(command("offsets", "in.onnx", "--image", photo, "--at", "30,20", "--json"))
    (samples,) = result["samples"]
    assert np.mean(samples["points"], 0) - samples["position"] == pytest.approx([1.5 * 50 / 20] * 2)
    assert "one of the inputs" in command("offsets", "in.onnx", "--image", photo, "-o", photo, status=1)


def test_offsets_of_attention(command, photo):
    onnx.save(onnxshift.models.deformable_attention((1, 3, 8, 8), levels=2, heads=3, fused=True), "in.onnx")
    out = command("offsets", "in.onnx", "--image", photo, "--query", 70, "-o", "where.png")
    assert "Query 70 of layer 0" in out and "kernel" not in out
    assert Path("where.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads(command("offsets", "in.onnx", "--image", photo, "--query", 3, "--group", 1, "--json"))
    (query,) = result["queries"]
    assert result["attention"][0]["levels"] == [[8, 8], [4, 4]]
    assert sum(query["weights"]) == pytest.approx(1) and query["heads"] == [1] * 8
    assert "from 0 to 79, got 80" in command("offsets", "in.onnx", "--image", photo, "--query", 80, status=1)


def test_a_missing_extra_is_named(command, photo, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert '"plot" extra' in command("shift", CLASSIFIER, "--image", photo, status=1)


def test_quantize_reports_on_data_that_did_not_calibrate_it(command, tmp_path):
    onnx.save(onnxshift.models.resnet((1, 3, 32, 32), 10, width=8, classes=10), "model.onnx")
    images = np.random.default_rng(0).standard_normal((5, 3, 32, 32), np.float32)
    np.savez("data.npz", input=images)
    printed = command("quantize", "model.onnx", "-o", "int8.onnx", "--data", "data.npz", "--reduce-range")
    for part in (
        "Calibrating on 4",
        "1 sample that did not",
        "same top class",
        "Size: ",
        "speed-up",
        "lose most",
    ):
        assert part in printed
    assert "\\n" not in printed
    worst = printed.split("its own error")[1].split()[1]
    options = "--data", "data.npz", "--keep-float", worst, "--json"
    found = json.loads(command("quantize", "model.onnx", "-o", "int8.onnx", *options))
    assert worst not in [layer["name"] for layer in found["layers"]]
    assert found["bytes"] == (tmp_path / "int8.onnx").stat().st_size
    results = [
        onnxshift.InferenceSession(name).run(None, {"input": images[2:3]})
        for name in ("int8.onnx", "model.onnx")
    ]
    assert found["outputs"][0]["error"] == pytest.approx(relative_error(*results))


def test_lower_allows_a_quantized_model_its_rounding(command):
    model = onnxshift.models.deformable_block((1, 4, 6, 6), 4)
    onnx.save(
        onnxshift.quantize(model, [np.random.default_rng(0).standard_normal((1, 4, 6, 6))]), "int8.onnx"
    )
    assert "rounding to 8 bits" in command("lower", "int8.onnx", "-o", "qdq.onnx", "--no-deform-conv")


def test_lower_takes_a_model_that_was_calibrated_far_from_the_random_input(command):
    model = onnxshift.models.deformable_block((1, 4, 6, 6), 4)
    pixels = np.random.default_rng(0).uniform(0, 255, (1, 4, 6, 6))
    onnx.save(onnxshift.quantize(model, [pixels]), "int8.onnx")
    assert "do not round" in command("lower", "int8.onnx", "-o", "qdq.onnx", "--no-deform-conv")


def test_quantize_writes_nothing_without_good_data(command, tmp_path):
    np.save("nan.npy", np.full((1, 3, 64, 64), np.nan, np.float32))
    assert "--data" in command("quantize", CLASSIFIER, "-o", "int8.onnx", status=1)
    assert "NaN" in command("quantize", CLASSIFIER, "-o", "int8.onnx", "--data", "nan.npy", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["nan.npy"]
