"""Images as people have them become the same input as a clean one."""

import numpy as np
import pytest

from onnxshift import OnnxShiftError
from onnxshift.samples import Preprocessing
from onnxshift.samples.images import Images, Picture

Image = pytest.importorskip("PIL.Image")

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = RGB[..., :1]


def read(path, image, **options):
    image.save(path, **options)
    return Picture(path).cover(6, 10)[0] * 255


def test_every_mode_gives_its_own_pixels(tmp_path):
    colour, path = Image.fromarray(RGB), tmp_path / "image.png"
    np.testing.assert_allclose(read(path, colour), RGB, atol=1e-3)
    np.testing.assert_allclose(read(path, Image.fromarray(GREY[..., 0])), GREY.repeat(3, 2), atol=1e-3)
    np.testing.assert_allclose(read(path, Image.fromarray(GREY[..., 0] > 99)), (GREY > 99).repeat(3, 2) * 255)
    palette = colour.quantize(256)
    entries = np.reshape(palette.getpalette(), (-1, 3))
    np.testing.assert_allclose(read(path, palette), entries[np.asarray(palette)], atol=1e-3)
    deep = GREY[..., 0].astype(np.uint16) * 256 + 77
    np.testing.assert_allclose(read(path, Image.fromarray(deep))[..., 1], deep / 257, atol=1e-3)
    flat = Image.new("RGB", (10, 6), (200, 40, 90)).convert("CMYK")
    np.testing.assert_allclose(read(tmp_path / "image.jpg", flat)[3, 3], (200, 40, 90), atol=3)


@pytest.mark.parametrize(
    ("dtype", "white"), [("int32", 255), ("int32", 65535), ("float32", 1), ("float32", 255)]
)
def test_a_32_bit_file_is_scaled_by_the_range_that_it_uses(tmp_path, dtype, white):
    levels = Image.fromarray((GREY[..., 0] * float(white) / 255).astype(dtype))
    np.testing.assert_allclose(read(tmp_path / "deep.tif", levels), GREY.repeat(3, 2), atol=1e-2)


def test_what_is_transparent_is_white(tmp_path):
    alpha = GREY[::-1]
    got = read(tmp_path / "alpha.png", Image.fromarray(np.dstack([RGB, alpha])))
    np.testing.assert_allclose(got, RGB * (alpha / 255) + 255 - alpha, atol=1)
    palette = Image.fromarray(RGB).quantize(256)
    got = read(tmp_path / "palette.png", palette, transparency=palette.getpixel((0, 0)))
    np.testing.assert_allclose(got[0, :2], [[255] * 3, RGB[0, 1]], atol=1e-3)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn a quarter clockwise to view.
    got = read(tmp_path / "phone.png", Image.fromarray(np.rot90(RGB)), exif=exif)
    np.testing.assert_allclose(got, RGB, atol=1e-3)


def test_a_damaged_exif_block_is_ignored(tmp_path):
    got = read(tmp_path / "image.png", Image.fromarray(RGB), exif=b"Exif\0\0no tags here")
    np.testing.assert_allclose(got, RGB, atol=1e-3)


def test_a_large_jpeg_is_decoded_small_and_keeps_its_coordinates(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 99_999)  # As for 200 megapixels.
    exif = Image.Exif()
    exif[0x0112] = 6
    ramps = np.moveaxis(np.indices((1, 601, 1003))[::-1] // 4, 0, -1)[0].astype(np.uint8)
    Image.fromarray(ramps).save(path := tmp_path / "phone.jpg", exif=exif, quality=95)
    (small, box), (full, _) = (Picture(path, side).cover(16, 16) for side in (16, 1003))
    assert box == (0, 201, 601, 802)
    assert Image.MAX_IMAGE_PIXELS == 99_999
    np.testing.assert_allclose(small, full, atol=0.02)
    monkeypatch.setattr("onnxshift.samples.images._MAX_PIXELS", 99_999)
    with pytest.raises(OnnxShiftError, match="1003x601 pixels, and the limit"):
        Picture(path)


def test_any_size_is_scaled_and_cropped_about_its_centre(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "wide.png")
    pixels, box = Picture(tmp_path / "wide.png").cover(6, 6)
    assert box == (2, 0, 8, 6)
    np.testing.assert_allclose(pixels * 255, RGB[:, 2:8], atol=1e-3)
    np.testing.assert_allclose(read(tmp_path / "dot.png", Image.new("L", (1, 1), 7)), 7, atol=1e-3)


def test_a_folder_gives_its_images_and_says_which_it_skipped(tmp_path):
    (tmp_path / "cats.jpg").mkdir()
    for name in ("B.JPG", "a.png", "cats.jpg/c.Jpeg", ".hidden.png"):
        Image.fromarray(RGB).save(tmp_path / name)
    for name in ("labels.txt", "._B.JPG", "broken.png", "phone.HEIC"):
        (tmp_path / name).write_text("not an image")
    with pytest.warns(UserWarning, match=r"(broken\.png|phone\.HEIC): it is not a JPEG") as caught:
        assert [picture.path.name for picture in Images(tmp_path).read()] == ["B.JPG", "a.png", "c.Jpeg"]
    assert len(caught) == 2


def test_an_unreadable_image_is_named_with_the_cause(tmp_path):
    Image.fromarray(RGB.repeat(9, 0).repeat(9, 1)).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:150])
    (tmp_path / "empty.png").touch()
    (tmp_path / "none").mkdir()
    causes = {"cut.png": "truncated", "empty.png": "empty", "absent.png": "No such file", "none": "holds no"}
    for name, cause in causes.items():
        with pytest.raises(OnnxShiftError, match=f"{name}.*{cause}"):
            list(Images(tmp_path / name).read())


def test_normalization():
    pixel, single = np.array([[[1.0, 0.5, 0.0]]], np.float32), np.dtype("float32")

    def apply(channels=3, dtype=single, **options):
        return Preprocessing(**options).apply(pixel, channels, np.dtype(dtype)).ravel().tolist()

    assert apply() == pytest.approx([0.515 / 0.229, 0.044 / 0.224, -0.406 / 0.225], rel=1e-5)
    assert apply(normalize="symmetric") == [1, 0, -1]
    assert apply(mean=[0.5, 0, 0], std=[2], bgr=True) == [0, 0.25, 0.25]
    assert apply(1, normalize="unit") == pytest.approx([0.299 + 0.587 / 2])
    assert apply(dtype="uint8")[::2] == [255, 0]
    for options in (
        {"normalize": "best"},
        {"std": [0]},
        {"mean": [1, 2]},
        {"layout": "chw"},
        {"size": (0, 9)},
    ):
        with pytest.raises(OnnxShiftError, match="expected"):
            Preprocessing(**options)
