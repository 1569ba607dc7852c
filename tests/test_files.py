"""Reading and writing model files: clear refusals, contained external data, and writes that lose nothing."""

import contextlib
import mmap
import os
import pickle
import shutil
import signal
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from onnxshift import OnnxShiftError, models
from onnxshift.graph import save
from onnxshift.graph.load import load_model
from onnxshift.graph.save import runnable, save_model, staged_model, to_proto
from onnxshift.graph.temporary import temporary_folder

X = np.random.default_rng(0).standard_normal((2, 40)).astype(np.float32)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00ff\nsize 12345\n"
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs named pipes or unprivileged symbolic links")


def weights(seed):
    return np.random.default_rng(seed).standard_normal((3, 40, 40)).astype(np.float32)


def expected(seed=0):
    a, b, c = weights(seed)
    return X @ a @ b @ c


def network(seed=0):
    """One weight is an initializer, one is inside a subgraph, and one is a Constant in a function."""
    a, b, c = (numpy_helper.from_array(w, name) for w, name in zip(weights(seed), "abc", strict=True))
    x, y, inner = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 40]) for name in "xyi")
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    body = [helper.make_node("Constant", [], ["c"], value=c), helper.make_node("MatMul", ["u", "c"], ["v"])]
    branches = {
        "then_branch": helper.make_graph(
            [helper.make_node("MatMul", ["xa", "b"], ["i"])], "t", [], [inner], [b]
        ),
        "else_branch": helper.make_graph([helper.make_node("Neg", ["xa"], ["i"])], "e", [], [inner]),
    }
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["xa"]),
        helper.make_node("If", ["yes"], ["xab"], **branches),
        helper.make_node("Last", ["xab"], ["y"], domain="local"),
    ]
    graph = helper.make_graph(nodes, "g", [x], [y], [a, numpy_helper.from_array(np.array(True), "yes")])
    functions = [helper.make_function("local", "Last", ["u"], ["v"], body, opsets[:1])]
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=9)


def save_external(path, seed=0, location=None):
    location = location or f"{path.name}.data"
    onnx.save(network(seed), path, save_as_external_data=True, location=location, convert_attribute=True)
    return path


def set_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())


def assert_computes(source, seed=0):
    session = onnxruntime.InferenceSession(source if isinstance(source, bytes) else str(source))
    np.testing.assert_allclose(session.run(None, {"x": X})[0], expected(seed), rtol=1e-4, atol=1e-3)


def assert_loads(path):
    assert_computes(to_proto(load_model(path)).SerializeToString())


def assert_refused(path, cause):
    with pytest.raises(OnnxShiftError, match=cause) as caught:
        load_model(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def large(monkeypatch):
    """Every model counts as too large for one file."""
    monkeypatch.setattr(save, "SINGLE_FILE_BYTES", 0)


@pytest.fixture(params=["one file", "with a data file"])
def any_size(request):
    if request.param == "with a data file":
        request.getfixturevalue("large")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "git lfs pull"),
        (pickle.dumps({"weight": [1.0]}), "pickle such as a PyTorch checkpoint"),
        ((14).to_bytes(8, "little") + b'{"weight":{}} ', "safetensors"),
        (b"\x89HDF\r\n\x1a\n" + bytes(64), "HDF5"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b"\x14\0\0\0ORTM" + bytes(64), r"\.ort format"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "is an image"),
        (b"hello, world\n", "not an ONNX model"),
        (numpy_helper.from_array(X).SerializeToString(), "not an ONNX model|damaged"),
        (network().SerializeToString()[:5000], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(tmp_path, content, cause):
    (path := tmp_path / "model.onnx").write_bytes(content)
    assert_refused(path, cause)


def test_paths_that_are_no_model(tmp_path):
    assert_refused(tmp_path / "absent.onnx", "cannot read")
    assert_refused(tmp_path, "is a folder")
    with zipfile.ZipFile(tmp_path / "weights.pt", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps({}))
    assert_refused(tmp_path / "weights.pt", "checkpoint")
    with (tmp_path / "huge.onnx").open("wb") as sparse:
        sparse.truncate(3 << 30)
    assert_refused(tmp_path / "huge.onnx", "under 2 GB")


@on_posix
def test_a_pipe_is_neither_read_nor_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "not a regular file")
    with pytest.raises(OnnxShiftError, match=r"cannot write .*not a regular file"):
        save_model(load_model(network()), tmp_path / "pipe")


def test_a_cut_at_any_byte_is_noticed():
    whole = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    ).SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises(OnnxShiftError, match="cut off"):
            load_model(whole[:length])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_a_damaged_byte_gives_a_model_or_our_error(data):
    model = network()
    model.graph.ClearField("initializer")
    model.ClearField("functions")
    model.graph.node[1].attribute[1].g.ClearField("initializer")
    content = bytearray(model.SerializeToString())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(OnnxShiftError):
        assert isinstance(load_model(bytes(content)), ir.Model)


def test_the_callers_proto_is_not_changed():
    proto = network()
    before = proto.SerializeToString()
    load_model(proto).graph.initializers["a"].const_value.name = "renamed"
    assert proto.SerializeToString() == before


def test_sparse_initializers_survive():
    proto = network()
    dense = weights(0)[0]
    del proto.graph.initializer[0]
    values, indices = numpy_helper.from_array(dense.ravel()[::-1], "a"), np.arange(dense.size)[::-1]
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(indices), dense.shape)
    )
    assert_loads(proto)


def test_external_data_is_lazy_and_survives_a_change_of_folder(tmp_path, monkeypatch):
    save_external(tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    model = load_model("model.onnx")
    monkeypatch.chdir("/")
    assert isinstance(model.graph.initializers["a"].const_value, ir.ExternalTensor)
    assert_computes(to_proto(model).SerializeToString())


def test_bytes_with_external_data_need_a_folder(tmp_path):
    content = save_external(tmp_path / "model.onnx").read_bytes()
    with pytest.raises(OnnxShiftError, match="pass the model's path"):
        load_model(content)
    assert_computes(to_proto(load_model(content, tmp_path)).SerializeToString())


def test_bad_external_data_is_named(tmp_path):
    path, data = save_external(tmp_path / "model.onnx"), tmp_path / "model.onnx.data"
    data.write_bytes(data.read_bytes()[:-1])
    assert_refused(path, "model.onnx.data', which is cut off")
    data.write_bytes(LFS_POINTER)
    assert_refused(path, "git lfs pull")
    data.unlink()
    assert_refused(path, "model.onnx.data', which is missing")
    set_entry(save_external(path), "length", "12")
    assert_refused(path, "does not fit")


def test_external_data_stays_in_the_folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    path = save_external(folder / "model.onnx")
    outside = Path(shutil.copy(folder / "model.onnx.data", tmp_path / "models.data"))
    locations = ["../models.data", "sub/../../models.data", str(outside)]
    if os.name == "posix":
        (folder / "link").symlink_to(outside)
        (folder / "up").symlink_to(tmp_path)
        locations += "link", "up/models.data"
    else:
        locations += "..\\models.data", str(outside).removeprefix(outside.drive), "Q:models.data"
    for location in locations:
        set_entry(path, "location", location)
        assert_refused(path, "outside the model's folder")


@on_posix
def test_links_that_stay_with_the_model_work(tmp_path):
    (folder := tmp_path / "real").mkdir()
    (folder / "weights").mkdir()
    path = save_external(folder / "model.onnx", location="weights/all.bin")
    os.link(folder / "weights/all.bin", tmp_path / "backup.bin")
    (tmp_path / "latest").symlink_to(folder)
    (tmp_path / "latest.onnx").symlink_to(path)
    for source in (path, tmp_path / "latest/model.onnx", tmp_path / "latest.onnx"):
        assert_loads(source)


@on_posix
@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/3f"])
def test_a_hugging_face_cache_works_and_is_not_written_through(tmp_path, store):
    snapshot, blobs = tmp_path / "models--a--b/snapshots/1234/onnx", tmp_path / "models--a--b/blobs"
    for folder in (snapshot, blobs, tmp_path / store):
        folder.mkdir(parents=True, exist_ok=True)
    path = save_external(snapshot / "model.onnx")
    for name, blob in (("model.onnx", blobs / "aa"), ("model.onnx.data", tmp_path / store / "bb")):
        (snapshot / name).rename(blob)
        (snapshot / name).symlink_to(os.path.relpath(blob, snapshot))
    assert_loads(path)
    before = contents(blobs)
    save_model(load_model(path), path)
    assert contents(blobs) == before
    assert_computes(path)


def test_saving_over_the_input_spares_a_model_that_shares_its_data(tmp_path, any_size):
    path = save_external(tmp_path / "model.onnx")
    backup = shutil.copy(path, tmp_path / "backup.onnx")
    model = load_model(path)
    model.graph.initializers["a"].const_value = ir.Tensor(-weights(0)[0], name="a")
    path.chmod(0o640)
    mode = path.stat().st_mode
    save_model(model, path)
    assert_computes(backup)
    result = onnxruntime.InferenceSession(path).run(None, {"x": X})[0]
    np.testing.assert_allclose(result, -expected(), rtol=1e-4, atol=1e-3)
    assert path.stat().st_mode == mode


def test_a_data_file_takes_a_free_name_once(tmp_path, large):
    other = save_external(tmp_path / "other.onnx", seed=1, location="out.onnx.data")
    for _ in range(2):
        assert save_model(load_model(network()), tmp_path / "out.onnx") == tmp_path / "out.onnx.1.data"
    assert len(contents(tmp_path)) == 4
    assert_computes(other, seed=1)
    assert_computes(tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx")


def test_an_interrupt_leaves_the_folder_as_it_was(tmp_path, any_size):
    path = save_external(tmp_path / "model.onnx")
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt), staged_model(load_model(path), path) as (staged, _):
        assert_computes(staged)
        assert contents(tmp_path).items() >= before.items()  # What a kill at this moment would leave.
        raise KeyboardInterrupt
    assert contents(tmp_path) == before


def test_a_write_that_runs_out_of_room_leaves_the_folder_as_it_was(tmp_path, any_size):
    resource = pytest.importorskip("resource")
    path = save_external(tmp_path / "model.onnx")
    before, model = contents(tmp_path), load_model(path)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OnnxShiftError, match=r"cannot write .*model\.onnx: File too large"):
            save_model(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(tmp_path) == before


def test_unwritable_outputs_are_named(tmp_path):
    model = load_model(save_external(tmp_path / "model.onnx"))
    causes = {
        ".": "it is a folder",
        "absent/out.onnx": "there is no folder",
        "model.onnx.data": "holds the input's weights",
        "x" * 300: "too long" if os.name == "posix" else "",
    }
    for name, cause in causes.items():
        with pytest.raises(OnnxShiftError, match=f"cannot write .*{cause}"):
            save_model(model, tmp_path / name)
    assert_computes(tmp_path / "model.onnx")


def test_runnable_opens_in_the_runtime(any_size):
    with runnable(load_model(network())) as source:
        assert_computes(source)


def test_a_temporary_folder_that_was_still_in_use_goes_later(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with temporary_folder() as folder:
        (folder / "data").write_bytes(b"weights")
        with (folder / "data").open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    assert folder.exists() == (os.name == "nt")
    mapped.close()
    with temporary_folder() as another:
        assert list(tmp_path.iterdir()) == [another]


@pytest.mark.parametrize("is_writable", [True, False])
def test_runnable_copies_large_data_only_from_a_read_only_folder(tmp_path, monkeypatch, is_writable):
    monkeypatch.setattr(save, "SINGLE_FILE_BYTES", 1000)
    monkeypatch.setattr(os, "access", lambda *_: is_writable)
    model = load_model(save_external(tmp_path / "model.onnx"))
    before = contents(tmp_path)
    with runnable(model) as source:
        assert_computes(source)
        assert (Path(source).parent == tmp_path) == is_writable
    assert contents(tmp_path) == before
    assert not Path(source).exists()


def test_a_model_over_2_gb(tmp_path):
    count = 2**31 + 4096
    with (tmp_path / "big.data").open("wb") as sparse:
        sparse.seek(count - 2)
        sparse.write(bytes([5, 7]))
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (int64[2] i) => (uint8[2] y) { y = Gather(big, i) }'
    )
    big = model.graph.initializer.add(name="big", data_type=onnx.TensorProto.UINT8, dims=[count])
    big.data_location = onnx.TensorProto.EXTERNAL
    big.external_data.add(key="location", value="big.data")
    (tmp_path / "big.onnx").write_bytes(model.SerializeToString())
    data_file = save_model(load_model(tmp_path / "big.onnx"), tmp_path / "out.onnx")
    try:
        (y,) = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"i": np.array([-1, -2])})
        assert y.tolist() == [7, 5]
    finally:
        data_file.unlink()


def test_a_tensor_with_too_little_data_names_the_file(tmp_path):
    model = models.blur_pool((1, 4, 8, 8))
    tensor = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    tensor.raw_data = tensor.raw_data[:-4]
    (tmp_path / "short.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(OnnxShiftError, match=r"short\.onnx is damaged: .* has less data"):
        load_model(tmp_path / "short.onnx")
