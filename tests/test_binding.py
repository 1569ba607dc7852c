"""The library's side of a session: registration, the private domain, and what its messages show."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxshift
from onnxshift import opset, reference
from onnxshift.library import build_info
from onnxshift.opset.bodies import BODIES
from onnxshift.spec import DOMAIN, SPECS
from tests.forms import assert_right, case_of, run

SESSION_DOMAIN = "ai.onnxshift.session"


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


X, W = normal(1, 8, 6, 7), normal(8, 8, 3, 3)
BLUR = case_of("BlurPool", X, kernel_shape=[3, 3])
DEFORM = case_of("DeformConv", X, W, normal(1, 18, 4, 5))
CONV_BLUR = case_of("ConvBlurPool", X, W, kernel_shape=[3, 3])


def with_attribute(model, name, value):
    model.graph.node[-1].attribute.append(onnx.helper.make_attribute(name, value))
    return model


def in_session_domain(model):
    model.graph.node[-1].domain = SESSION_DOMAIN
    model.opset_import.append(onnx.helper.make_opsetid(SESSION_DOMAIN, 1))
    return model


def shapeless(node, *inputs):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["ai.onnxshift": 1, "{SESSION_DOMAIN}": 1]>'
        f"g ({', '.join(f'float[] {name}' for name in inputs)}) => (float[] Y) {{ Y = {node} }}"
    )


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        (BLUR, "session_block", 8),
        (case_of("MaxBlurPool", X, kernel_shape=[3, 3]), "session_block", 8),
        (CONV_BLUR, "session_x_block", 8),
        (CONV_BLUR, "session_y_block", 8),
        (DEFORM, "session_x_block", 8),
        (DEFORM, "session_y_block", 8),
        (DEFORM, "session_offset_block", 2),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_saved_file_means_the_same_with_a_private_attribute(case, name, value):
    saved = with_attribute(opset.attach(case.model()), name, value)
    assert_right(case, run(saved, case.feeds()))
    assert_right(case, run(saved, case.feeds(), library=True))


def test_the_session_domain_obeys_private_attributes():
    model = in_session_domain(with_attribute(BLUR.model(), "session_block", 8))
    got = run(model, {"X": X.transpose(0, 2, 3, 1).reshape(X.shape)}, library=True)
    assert_right(BLUR, got.reshape(1, 3, 4, 8).transpose(0, 3, 1, 2))


def test_the_session_domain_has_only_float32():
    case = case_of("BlurPool", X.astype(np.float64), kernel_shape=[3, 3])
    with pytest.raises(Exception, match=r"tensor\(double\)"):
        run(in_session_domain(case.model()), case.feeds(), library=True)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ConvBlurPool<kernel_shape=[3, 3]>(X, W)", "8 channels, as 'W' has, got 5"),
        ("DeformConv(X, W, X)", "8 channels, as 'W' has, got 5"),
        ("DeformConv<group=2>(X, W, X)", "16 channels, as 'W' has with group = 2, got 5"),
    ],
)
def test_wrong_channels_are_blamed_on_the_image(node, message):
    with pytest.raises(Exception, match=f"input 'X' must have {message}"):
        run(shapeless(f"ai.onnxshift.{node}", "X", "W"), {"X": normal(1, 5, 6, 7), "W": W}, library=True)


@pytest.mark.parametrize(
    ("node", "other", "message"),
    [
        ("Conv3x3<session_x_block=8>(other, W)", (1, 16, 6, 7), "'X' must have as many channels as 'W' has$"),
        (
            'Conv3x3<session_y_block=8>(X, W, "", other)',
            (1, 8, 6, 6),
            r"shape \[1, C, 6, 7\], got \[1, C, 6, 6\]$",
        ),
        (
            "DeformConv<session_offset_block=8>(X, W, other)",
            (1, 24, 4, 4),
            r"'offset' must have shape \[1, C, 4, 5\], got \[1, C, 4, 4\]$",
        ),
        (
            "DeformConv<mask_in_offset=1>(X, W, other)",
            (1, 18, 4, 5),
            "'offset' has the wrong number of channels$",
        ),
        ("BlurPool<kernel_shape=[3, 3], session_block=8>(other)", (1, 24, 0, 7), "got 0 on axis 2$"),
    ],
)
def test_no_message_counts_channels_that_a_session_may_have_padded(node, other, message):
    feeds = {"X": X, "W": W, "other": normal(*other)}
    with pytest.raises(Exception, match=message):
        run(shapeless(f"{SESSION_DOMAIN}.{node}", *feeds), feeds, library=True)


def stock_session(model, options):
    return onnxruntime.InferenceSession(model, onnxshift.register(onnxshift.register(options)))


@pytest.mark.parametrize("open_session", [stock_session, onnxshift.InferenceSession])
def test_the_options_of_a_session_serve_the_next(open_session, capfd):
    model, options = BLUR.model().SerializeToString(), onnxruntime.SessionOptions()
    for _ in range(3):
        for _ in range(2):
            session = open_session(model, options)
            assert_right(BLUR, session.run(None, BLUR.feeds())[0])
        options = session.get_session_options()
    assert capfd.readouterr() == ("", "")


def test_registering_again_leaves_no_profile(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.register_custom_ops_library(onnxshift.get_library_path())
    onnxshift.register(options)
    assert options.enable_profiling and not list(tmp_path.iterdir())
    assert onnxruntime.InferenceSession(BLUR.model().SerializeToString(), options).end_profiling()


def test_the_librarys_table_agrees_with_the_spec():
    listed = {op["name"]: op for op in build_info()["ops"] if op["domain"] == DOMAIN}
    assert listed.keys() == SPECS.keys() == reference.FUNCTIONS.keys() == BODIES.keys()
    for name, spec in SPECS.items():
        assert listed[name]["inputs"] == [each._asdict() for each in spec.INPUTS], name
        assert (set(listed[name]["types"]), listed[name]["output"]) == (set(spec.TYPES), spec.OUTPUT_TYPE)
