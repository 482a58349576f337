import os
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from flaudit.errors import InvalidInputError
from flaudit.model import samples
from flaudit.model.arrayfiles import load_arrays, save_arrays
from flaudit.roundlog.schema import Input, Preprocessing, Run

IMAGE = Input(shape=(1, 2, 3), preprocessing=Preprocessing(mean=(0.5,), std=(0.25,)))
TOKENS = Input(shape=(2,), kind="tokens", vocabulary=5)
VALUES = np.arange(6, dtype=np.float32)


def load_samples(path, expected):
    return samples.load_samples(path, Run.model_construct(input=expected))


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("suffix", [".pt", ".npy", ".safetensors"])
@pytest.mark.parametrize("shape", [(2, 3), (1, 2, 3), (1, 1, 2, 3)])
def test_sample_loads_with_or_without_leading_axes(tmp_path, suffix, shape):
    save_arrays(tmp_path / f"x{suffix}", {"": VALUES.reshape(shape)})
    found = load_samples(tmp_path / f"x{suffix}", IMAGE)
    np.testing.assert_array_equal(found, VALUES.reshape(1, 1, 2, 3), strict=True)


def test_batch_of_tokens_stays_integer(tmp_path):
    np.save(tmp_path / "x.npy", np.int16([[0, 4], [1, 2]]))
    found = load_samples(tmp_path / "x.npy", TOKENS)
    np.testing.assert_array_equal(found, np.int64([[0, 4], [1, 2]]), strict=True)


@pytest.mark.parametrize(
    ("values", "expected", "cause"),
    [
        (VALUES.reshape(3, 2), IMAGE, r"shape \[3, 2\].*takes \[1, 2, 3\]"),
        (np.zeros((0, 1, 2, 3)), IMAGE, "shape"),
        (np.full((2, 3), 1e300), IMAGE, "not finite"),
        (np.zeros((2, 3), np.uint8), IMAGE, "8-bit"),
        (np.zeros((2, 3), complex), IMAGE, "not real numbers"),
        (np.array([0, 5]), TOKENS, "token ids"),
        (np.array([0.0, 1.0]), TOKENS, "token ids"),
    ],
)
def test_unfit_sample_is_refused(tmp_path, values, expected, cause):
    np.save(tmp_path / "x.npy", values)
    with pytest.raises(InvalidInputError, match=cause):
        load_samples(tmp_path / "x.npy", expected)


def test_image_is_preprocessed_but_never_resized(tmp_path):
    Image.fromarray(np.uint8([[0, 255, 0], [255, 0, 0]])).save(tmp_path / "x.png")
    np.testing.assert_array_equal(load_samples(tmp_path / "x.png", IMAGE), [[[[-2, 2, -2], [2, -2, -2]]]])
    with pytest.raises(InvalidInputError, match="3x2"):
        load_samples(tmp_path / "x.png", IMAGE.model_copy(update={"shape": (1, 4, 4)}))
    with pytest.raises(InvalidInputError, match="no preprocessing"):
        load_samples(tmp_path / "x.png", Input(shape=IMAGE.shape))


@pytest.mark.parametrize("suffix", [".pt", ".npy", ".npz", ".safetensors", ".png", ".txt"])
@pytest.mark.parametrize("raw", [b"", b"PK\x03\x04 and nothing more"])
def test_damaged_file_is_refused(tmp_path, suffix, raw):
    (tmp_path / f"x{suffix}").write_bytes(raw)
    with pytest.raises(InvalidInputError):
        load_samples(tmp_path / f"x{suffix}", IMAGE)


@pytest.mark.parametrize("name", ["x.pt", "x.npy"])
def test_pickle_does_not_run(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(Payload(tmp_path / "ran"), tmp_path / "x.pt")
    np.save(tmp_path / "x.npy", np.array([Payload(tmp_path / "ran")]))
    with pytest.raises(InvalidInputError):
        load_samples(tmp_path / name, IMAGE)
    assert not (tmp_path / "ran").exists()


GREY = np.uint8([[0, 51, 102], [153, 204, 255]])
PLAIN = Input(shape=(1, 2, 3), preprocessing=Preprocessing())
COLOUR = Input(shape=(3, 2, 3), preprocessing=Preprocessing())
STORED_AS = {2: np.fliplr(GREY), 3: np.rot90(GREY, 2), 5: GREY.T, 6: np.rot90(GREY), 8: np.rot90(GREY, -1)}


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_image_is_turned_upright_before_its_size_counts(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(STORED_AS[orientation]).save(tmp_path / f"x{suffix}", exif=exif, lossless=True)
    np.testing.assert_allclose(load_samples(tmp_path / f"x{suffix}", PLAIN)[0, 0], GREY / 255, rtol=1e-6)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
@pytest.mark.parametrize("expected", [PLAIN, COLOUR])
def test_opaque_grey_is_the_same_in_every_mode(tmp_path, mode, expected):
    unused = {"transparency": 7} if mode in ("L", "P") else {}
    Image.fromarray(GREY).convert(mode).save(tmp_path / "x.png", **unused)
    found = load_samples(tmp_path / "x.png", expected)
    np.testing.assert_allclose(found, np.broadcast_to(GREY / 255, (1, *expected.shape)), rtol=1e-6)


@pytest.mark.parametrize(
    ("image", "name", "options", "cause"),
    [
        (Image.fromarray(GREY.T), "x.png", {}, "2x3 when it is upright"),
        (Image.new("RGBA", (3, 2), (9, 9, 9, 254)), "x.png", {}, "transparent"),
        (Image.new("LA", (3, 2)), "x.png", {}, "transparent"),
        (Image.fromarray(GREY), "x.png", {"transparency": 51}, "transparent"),
        (Image.fromarray(GREY).convert("P"), "x.png", {"transparency": 51}, "transparent"),
        (Image.fromarray(GREY).convert("RGB"), "x.png", {"transparency": (51, 51, 51)}, "transparent"),
        (Image.new("CMYK", (3, 2)), "x.jpg", {}, "CMYK"),
        (Image.new("I;16", (3, 2)), "x.png", {}, "more than 8 bits"),
        (Image.new("RGB", (3, 2), "red"), "x.png", {}, "in colour"),
        (Image.new("L", (3, 2)), "x.tif", {"save_all": True, "append_images": [Image.fromarray(GREY)]}, "2 frames"),
        (Image.new("L", (3, 2)), "x.png", {"save_all": True, "append_images": [Image.fromarray(GREY)]}, "2 frames"),
    ],
)
def test_image_that_programs_read_differently_is_refused_by_name(tmp_path, image, name, options, cause):
    image.save(tmp_path / name, **options)
    with pytest.raises(InvalidInputError, match=cause):
        load_samples(tmp_path / name, PLAIN)


def test_deep_colour_is_not_narrowed(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">2I5B", 3, 2, 16, 2, 0, 0, 0), zlib.compress(bytes(2 * 19))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    for name, raw in {"x.png": b"\x89PNG\r\n\x1a\n" + chunks, "x.ppm": b"P6 3 2 65535 " + bytes(36)}.items():
        (tmp_path / name).write_bytes(raw)
        with pytest.raises(InvalidInputError, match="more than 8 bits"):
            load_samples(tmp_path / name, COLOUR)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_mapped_file_may_have_any_name_and_is_never_written_to(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.safetensors")
    save_arrays(path, {"a": np.ones(3, np.uint8), "b": np.ones(5)})
    before, arrays = path.read_bytes(), load_arrays(path)
    arrays["b"] += 1
    assert (arrays["b"].tolist(), path.read_bytes()) == ([2] * 5, before)
