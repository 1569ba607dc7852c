"""Sample data, as people really have it."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image

from onnxshift import OnnxShiftError
from onnxshift.samples import Preprocessing, read_samples, split

IMAGES = np.random.default_rng(0).standard_normal((6, 3, 4, 5)).astype(np.float32)


def taking(inputs="float[batch,3,4,5] x"):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    return ir.from_proto(onnx.parser.parse_model(f"{header} g ({inputs}) => (float y) {{ y = Identity(x) }}"))


def rows(samples, name="x"):
    return np.concatenate([sample.feeds()[name] for sample in samples])


class Reader:
    def __init__(self):
        self.left = iter(IMAGES)

    def get_next(self):
        return next(({"x": image[None]} for image in self.left), None)


def refilling_one_buffer():
    buffer = np.empty((1, 3, 4, 5), np.float32)
    for image in IMAGES:
        buffer[:] = image
        yield {"x": buffer}


@pytest.mark.parametrize("batch", ["batch", "1"])
@pytest.mark.parametrize(
    "make",
    [
        Reader,
        refilling_one_buffer,
        lambda: {"x": IMAGES},
        lambda: IMAGES[:, None],
        lambda: list(IMAGES),
        lambda: [{"x": IMAGES[:4].astype(np.float64)}, {"x": IMAGES[4:].tolist()}],
    ],
)
def test_python_data_becomes_one_sample_for_each_image(make, batch):
    model = taking(f"float[{batch},3,4,5] x")
    samples = read_samples(model, make())
    assert len(samples) == 6
    np.testing.assert_array_equal(rows(samples), IMAGES, strict=True)
    assert read_samples(model, samples) == samples


@pytest.mark.parametrize(
    "save",
    [
        lambda path: np.savez(path, x=IMAGES, labels=np.arange(6)),
        lambda path: np.savez_compressed(path, IMAGES.astype(">f8")),
        lambda path: np.savez(path, *IMAGES),
        lambda path: np.savez(path, images=np.asfortranarray(IMAGES), labels=np.arange(6)),
        lambda path: np.save(path, IMAGES),
        lambda path: [np.savez(f"{path}{index}", x=image) for index, image in enumerate(IMAGES)],
    ],
)
def test_array_files_as_people_save_them(tmp_path, save):
    save(tmp_path / "data")
    (tmp_path / "notes.txt").write_text("stray")
    np.testing.assert_array_equal(rows(read_samples(taking(), tmp_path)), IMAGES, strict=True)
    np.testing.assert_array_equal(rows(read_samples(taking(), tmp_path, limit=2)), IMAGES[[1, 4]])


def test_inputs_that_share_a_batch_are_parted_together(tmp_path):
    np.savez(tmp_path / "data", IMAGES, np.arange(12, dtype=np.int32).reshape(6, 2), 0.5)
    samples = read_samples(taking("float[s0,3,4,5] x, int64[s0,2] size, float scale"), tmp_path / "data.npz")
    assert samples[4].name.endswith("data.npz[4]")
    feeds = samples[4].feeds()
    np.testing.assert_array_equal(feeds["size"], np.array([[8, 9]], np.int64), strict=True)
    assert feeds["scale"].shape == ()


def test_a_batch_that_boxes_refer_to_stays_whole():
    model = taking("float[batch,3,4,5] x, float[boxes,5] rois")
    (sample,) = read_samples(model, {"x": IMAGES, "rois": np.zeros((6, 5))})
    assert sample.feeds()["x"].shape == IMAGES.shape


def test_a_fixed_batch_is_filled():
    samples = read_samples(taking("float[4,3,4,5] x"), IMAGES)
    np.testing.assert_array_equal(rows(samples), IMAGES[[0, 1, 2, 3, 4, 5, 4, 5]])


def test_a_folder_of_mixed_images(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxshift.samples.read._STORED_IMAGES", 1)
    Image.new("RGB", (30, 9), (255, 0, 51)).save(tmp_path / "a.png")
    Image.new("L", (7, 20), 102).save(tmp_path / "b.BMP")
    (tmp_path / "broken.jpg").write_text("not an image")
    np.save(tmp_path / "labels", [1, 2])
    with pytest.warns(UserWarning) as caught:
        samples = read_samples(taking(), tmp_path, Preprocessing("unit"))
    assert ["broken.jpg" in str(each.message) for each in caught] == [False, True]
    np.testing.assert_allclose(rows(samples)[..., 2, 3], [[1, 0, 0.2], [0.4, 0.4, 0.4]], atol=1e-6)
    with pytest.raises(OnnxShiftError, match=r"images cannot fill the inputs \['size'\]"):
        read_samples(taking("float[1,3,4,5] x, int64[1,2] size"), tmp_path / "a.png")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"image": IMAGES}, r"sample 1 holds \['image'\], but the model's inputs are \['x'\]"),
        ({"x": IMAGES[..., :4]}, r"in sample 1, 'x' has shape \[6, 3, 4, 4\], but the model takes"),
        ({"x": IMAGES.transpose(0, 2, 3, 1)}, "its channels are last"),
        ({"x": IMAGES[:0]}, "in sample 1, 'x' is empty"),
        ({"x": IMAGES.astype(np.uint8)}, "is of type uint8, but the model takes float32"),
        ({"x": np.full((1, 3, 4, 5), 1e300)}, "cannot hold its values"),
        ({"x": np.where(IMAGES[2, 1, 0, 3] == IMAGES, np.nan, IMAGES)}, r"holds NaN at \[2, 1, 0, 3\]"),
        ({"x": "cat.jpg"}, "in sample 1, 'x' is of type"),
        ((IMAGES, 3), "sample 1 is of type tuple"),
    ],
)
def test_an_error_names_the_sample(bad, message):
    with pytest.raises(OnnxShiftError, match=message):
        read_samples(taking(), [{"x": IMAGES}, bad])


@pytest.mark.parametrize("data", [None, [], iter(())])
def test_no_data_is_an_error(data):
    with pytest.raises(OnnxShiftError, match="no sample data"):
        read_samples(taking(), data)


def test_unreadable_files_are_named(tmp_path):
    np.savez(tmp_path / "dict", {"x": IMAGES})
    (tmp_path / "cut.npz").write_bytes((tmp_path / "dict.npz").read_bytes()[:90])
    for name, cause in (("dict.npz", "plain arrays"), ("cut.npz", "zip"), ("absent", "no such file")):
        with pytest.raises(OnnxShiftError, match=f"cannot read .*{name}: .*{cause}"):
            read_samples(taking(), tmp_path / name)


@pytest.mark.parametrize(("count", "held"), [(1, 0), (2, 1), (10, 2), (200, 16)])
def test_held_out_samples_do_not_calibrate(count, held):
    samples = read_samples(taking(), np.resize(IMAGES, (count, 3, 4, 5)))
    calibration, held_out = split(samples)
    assert len(held_out) == held
    assert sorted(each.name for each in calibration + held_out) == sorted(each.name for each in samples)
